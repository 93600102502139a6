"""Devices, and the choice between NumPy and CuPy. CuPy is imported only once a GPU is asked about."""

import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array
_FATAL = re.compile("device-side assert|illegal (memory access|instruction)|misaligned address")
_NO_SWITCH = nullcontext()
_ON_HOST = (np.ndarray, np.generic)
ACCELERATORS = ("cuda", "mps", "xpu", "mtia", "hpu", "npu", "xla")  # as PyTorch names them; ROCm is "cuda"


class DeviceError(RuntimeError):
    """A device is missing or has failed, or an op received values on two devices."""


def lost_the_gpu(error: BaseException) -> str | None:
    """CUDA's error message, if a kernel failed in a way that the process cannot recover from."""
    found = _FATAL.search(str(error))
    return found[0] if found else None


def as_device(spec: Any) -> str:
    """The canonical name of a device: "cpu", "cuda" for the first GPU, "cuda:1" for the second."""
    match = re.fullmatch(rf"cpu(?::0)?|(gpu|{'|'.join(ACCELERATORS)})(?::(\d+))?", str(spec).strip().lower())
    if match is None:
        raise ValueError(
            f"Unknown device {spec!r}. Use 'cpu', 'cuda' or 'cuda:1'; for PyTorch, 'mps' or 'xpu' too."
        )
    if match[1] is None:
        return "cpu"
    kind, index = match[1].replace("gpu", "cuda"), int(match[2] or 0)
    return f"{kind}:{index}" if index else kind


def gpu_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


@cache
def _probe() -> tuple[int, str]:
    # CuPy reads this on import. It then parses its headers once, not once for each kernel.
    os.environ.setdefault("CUPY_NVRTC_USE_PCH", "1")
    try:
        import cupy
    except ImportError:
        return 0, (
            "CuPy is not installed. On a machine with an NVIDIA GPU, run "
            "`pip install '.[cuda13]'` (or '.[cuda12]', for an older driver) in gradlab's checkout."
        )
    if cupy.cuda.runtime.is_hip:
        return 0, "gradlab's own kernels need an NVIDIA card."
    try:
        # Importing CuPy succeeds without a driver. Only counting the devices shows that it is missing.
        return cupy.cuda.runtime.getDeviceCount(), "CUDA sees no device."
    except RuntimeError as error:
        return 0, f"CuPy finds no working NVIDIA driver or card ({error})."


def gpu_count() -> int:
    """Return the number of NVIDIA GPUs that CuPy can use. It is 0 if CuPy or the driver is missing.

    Example:
        >>> device = "cuda" if gl.gpu_count() else "cpu"
    """
    return _probe()[0]


def why_no_gpu() -> str | None:
    count, reason = _probe()
    return None if count else reason


def best_device() -> str:
    return "cuda" if gpu_count() else "cpu"


def array_device(device: str) -> str:
    """The device that holds the arrays of tensors on `device`: itself if CuPy supports it, or else the
    CPU.
    """
    return device if device.startswith("cuda") and gpu_count() else "cpu"


def require_device(spec: Any) -> str:
    """Return the canonical name of `device`, or raise if it cannot hold arrays."""
    device = as_device(spec)
    if not device.startswith(("cpu", "cuda")):
        raise DeviceError(f"Only a PyTorch model runs on {device!r}. Use 'cpu' or 'cuda'.")
    if device != "cpu" and gpu_index(device) >= gpu_count():
        reason = why_no_gpu() or f"This machine has {gpu_count()} GPU(s), numbered from 0."
        raise DeviceError(f"Cannot run on {device!r}: there is no such GPU. {reason} Or use 'cpu'.")
    return device


def device_name(device: str) -> str:
    if device == "cpu":
        return "CPU"
    properties = namespace_of(device).cuda.runtime.getDeviceProperties(gpu_index(device))
    return properties["name"].decode()


def is_array(value: Any) -> bool:
    return type(value) is np.ndarray or _is_array_type(type(value))  # type: ignore[arg-type]


@lru_cache(256)
def _is_array_type(kind: type) -> bool:
    return issubclass(kind, np.ndarray) or any(
        base.__module__.partition(".")[0] == "cupy" and base.__name__ == "ndarray" for base in kind.__mro__
    )


def device_of(array: Array) -> str:
    if isinstance(array, _ON_HOST):
        return "cpu"
    index = array.device.id
    return f"cuda:{index}" if index else "cuda"


@cache
def namespace_of(device: str) -> Any:
    """The array module of a device: NumPy or CuPy."""
    if device == "cpu":
        return np
    import cupy

    return cupy


def namespace(array: Array) -> Any:
    """The array module of an array: NumPy or CuPy."""
    return np if type(array) is np.ndarray else namespace_of(device_of(array))


def on_device(device: str) -> AbstractContextManager[Any]:
    """Make `device` the one that CuPy allocates and launches on."""
    if device == "cpu" or array_device(device) == "cpu":
        return _NO_SWITCH
    return namespace_of(device).cuda.Device(gpu_index(device))


def memory_order(array: Array) -> list[int]:
    """The axes, from the largest stride to the smallest."""
    strides = array.strides
    return sorted(range(array.ndim), key=lambda axis: -abs(strides[axis]))


def untranspose(array: Array, order: Sequence[int]) -> Array:
    return array.transpose([order.index(axis) for axis in range(array.ndim)])


def to_device(array: Array, device: str) -> Array:
    """`array` itself if it is there already, and otherwise a copy with its axes in the same memory order."""
    source = device_of(array)
    if source == device:
        return array
    require_device(device)
    order = memory_order(array)
    host = array.transpose(order)
    if source != "cpu":
        with on_device(source):
            host = host.get()
    with on_device(device):
        return untranspose(namespace_of(device).asarray(host), order)


def to_numpy(array: Array) -> np.ndarray:
    return to_device(array, "cpu")
