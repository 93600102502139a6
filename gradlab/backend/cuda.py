"""Compiles CUDA source, caches it on disk and launches it.

NVRTC is called directly. CuPy's own compiler flushes float32 subnormals to zero, and needs a driver.
"""

import hashlib
import importlib
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np

from gradlab.backend.devices import Array

OLDEST_ARCH = 75
ALIGNMENT = 16  # bytes in the widest load


@dataclass(frozen=True)
class Card:
    arch: int  # compute capability: 90 for 9.0
    processors: int
    shared_memory: int  # bytes on each processor


@dataclass(frozen=True, eq=False)
class Kernel:
    """One instantiation of a .cu file, whose entry point has the file's name. Get it from `kernel`."""

    path: Path
    settings: tuple[tuple[str, str | int], ...]

    @cached_property
    def source(self) -> str:
        macros = "".join(f"#define {name} {value}\n" for name, value in self.settings)
        return f'{macros}#include "{self.path.name}"\n'


@cache
def kernel(path: Path, **settings: str | int) -> Kernel:
    """`settings` become macros. Nothing is compiled until the first launch."""
    return Kernel(path, tuple((k, v if isinstance(v, str) else int(v)) for k, v in settings.items()))


def current_card() -> Card:
    import cupy

    return _card(cupy.cuda.runtime.getDevice())


def compile_kernel(kernel: Kernel, arch: int, form: str = "cubin") -> Path:
    """The file in the cache that holds the kernel as "cubin" or "ptx". Needs no GPU."""
    path = _path_of(kernel, arch, form)
    if not path.exists():
        from cuda.core import Program, ProgramOptions

        options = ProgramOptions(
            arch=f"sm_{arch}",
            std="c++17",
            include_path=str(kernel.path.parent),
            device_as_default_execution_space=True,
        )
        _store(path, bytes(Program(kernel.source, "c++", options).compile(form).code))
    return path


def compile_ahead(kernels: Iterable[Kernel], arch: int) -> Thread:
    """Compile kernels into the cache on a background thread, while this thread compiles others."""
    missing = [kernel for kernel in kernels if not _path_of(kernel, arch, "cubin").exists()]
    if missing:
        importlib.import_module("cuda.core")  # it fails if two threads import it at once

    def work() -> None:
        with suppress(OSError):  # the launch will raise the same error again
            for kernel in missing:
                compile_kernel(kernel, arch)

    thread = Thread(target=work)
    thread.start()
    return thread


def _path_of(kernel: Kernel, arch: int, form: str) -> Path:
    key = hashlib.sha256(f"{_toolchain(kernel.path.parent)} {arch} {kernel.source}".encode()).hexdigest()
    return cache_directory() / f"{kernel.path.stem}-{key[:24]}.{form}"


def cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gradlab"
    return Path(os.environ.get("GRADLAB_CACHE_DIR") or default).expanduser() / "kernels"


def launch(
    kernel: Kernel, blocks: int, threads: int, *arguments: Any, shared: int = 0, together: bool = False
) -> None:
    """Launch on CuPy's current device and stream.

    Arguments are packed CuPy arrays, None for a null pointer, and NumPy scalars or one-element records.
    shared: bytes of dynamic shared memory. together: the blocks wait for each other, so all must be running.
    """
    import cupy

    device = cupy.cuda.runtime.getDevice()
    for argument in arguments:
        if isinstance(argument, cupy.ndarray):
            if not is_packed(argument) or argument.data.device_id != device:
                raise ValueError(f"{kernel.path.stem} needs contiguous, aligned arrays on GPU {device}.")
        elif argument is not None and not isinstance(argument, np.generic | np.ndarray):
            raise TypeError(f"Give {kernel.path.stem} its scalars with a NumPy type, not as {argument!r}.")
    function = loaded(kernel, device, blocks, threads, shared, together)
    if blocks:
        function((blocks,), (threads,), arguments, shared, None, together)


def loaded(kernel: Kernel, device: int, blocks: int, threads: int, shared: int, together: bool) -> Any:
    """CuPy's `function(grid, block, arguments, shared, stream, together)`, on the current device."""
    function, most_blocks = _load(kernel, device, current_card().arch, threads, shared, together)
    if blocks > most_blocks:  # CuPy would shrink the grid, with only a warning
        raise RuntimeError(f"{kernel.path.stem} needs {blocks} blocks at once; this GPU runs {most_blocks}.")
    return function


def is_packed(array: Array) -> bool:
    """Whether a kernel can take the array as a plain pointer."""
    return array.flags.c_contiguous and array.data.ptr % ALIGNMENT == 0


@cache
def _card(device: int) -> Card:
    import cupy

    properties = cupy.cuda.runtime.getDeviceProperties(device)
    arch = 10 * properties["major"] + properties["minor"]
    if arch < OLDEST_ARCH:
        raise RuntimeError(f"The kernels need compute capability 7.5; this GPU has {arch / 10}. Use 'cpu'.")
    return Card(arch, properties["multiProcessorCount"], properties["sharedMemPerMultiprocessor"])


@cache
def _load(
    kernel: Kernel, device: int, arch: int, threads: int, shared: int, together: bool
) -> tuple[Any, int]:
    import cupy

    card = _card(device)
    path = compile_kernel(
        kernel, arch, "cubin" if arch == card.arch else "ptx"
    )  # only PTX runs on later cards
    module = cupy.RawModule(path=str(path), enable_cooperative_groups=together)
    function = module.get_function(kernel.path.stem)
    if shared:
        function.max_dynamic_shared_size_bytes = shared
    if not together:
        return function.kernel, 2**31 - 1
    resident = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
        function.kernel.ptr, threads, shared
    )
    return function.kernel, resident * card.processors


@cache
def _toolchain(folder: Path) -> str:
    """A digest of the compiler and the sources, which determine a binary along with its settings."""
    from cuda.bindings import nvrtc

    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("*.cu*")))
    return f"{nvrtc.nvrtcVersion()[1:]} {hashlib.sha256(sources).hexdigest()}"


def _store(path: Path, code: bytes) -> None:
    draft = path.with_name(uuid.uuid4().hex)  # another process must never see half a file
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(code)
        draft.replace(path)
    except OSError as error:
        raise OSError(
            f"Cannot keep compiled kernels in {path.parent} ({error.strerror}). "
            "Set GRADLAB_CACHE_DIR to a folder that you can write to."
        ) from error
