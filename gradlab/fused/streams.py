"""Runs array functions on PyTorch's tensors, in its memory and on its stream, with no copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch

from gradlab.backend.devices import Array, DeviceError, namespace_of, require_device
from gradlab.backend.torch_bridge import array_of, tensor_of
from gradlab.kernels.launcher import Launcher

_C: Any = torch._C


def as_array(tensor: torch.Tensor | None) -> Array:
    if tensor is not None and not (tensor.is_cpu or tensor.is_cuda):
        raise DeviceError(f"The fused layers run on 'cpu' and 'cuda', not on {tensor.device.type!r}.")
    return None if tensor is None else array_of(tensor)


def as_tensor(array: Array) -> Any:
    return None if array is None else tensor_of(array)


@contextmanager
def alongside(tensor: torch.Tensor) -> Iterator[None]:
    """Make CuPy use PyTorch's current stream and its allocator, which knows of streams and graph capture."""
    if not tensor.is_cuda:
        yield
        return
    require_device(tensor.device)
    import cupy

    device = cupy.cuda.Device(tensor.get_device())
    stream = _stream(device.id, _C._cuda_getCurrentRawStream(device.id))

    def allocate(size: int) -> Any:
        memory = tensor.new_empty(size, dtype=torch.uint8)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(memory.data_ptr(), size, memory, device.id), 0)

    with device, stream, cupy.cuda.using_allocator(allocate):
        yield


def room(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: int) -> torch.Tensor:
    """On the current GPU, as the compiler's own code allocates: in a third of `torch.empty`'s time."""
    if _C._cuda_getDevice() == device:
        return _C._dynamo.guards._empty_strided_cuda(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def run(launcher: Launcher, *given: float) -> None:
    """On PyTorch's current stream, with scratch memory from its allocator."""
    stream = _C._cuda_getCurrentRawStream(launcher.device)
    if not launcher.scratch_bytes:
        return launcher(stream, 0, *given)
    scratch = room((launcher.scratch_bytes,), (1,), torch.uint8, launcher.device)
    return launcher(stream, scratch.data_ptr(), *given)


@lru_cache(maxsize=256)
def _stream(index: int, handle: int) -> Any:
    """PyTorch's own streams have `__cuda_stream__` only from 2.10 on."""
    cupy = namespace_of("cuda")
    with cupy.cuda.Device(index):
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
