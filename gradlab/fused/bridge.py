"""Runs array functions on PyTorch's tensors, in its memory and on its stream, with no copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from gradlab.backend.devices import Array, DeviceError, namespace_of, require_device
from gradlab.backend.dtypes import as_dtype, bfloat16
from gradlab.kernels.gpu import on_gpu
from gradlab.kernels.routines import BLANK, Routine


def as_array(tensor: torch.Tensor | None) -> Array:
    if tensor is None:
        return None
    if tensor.is_cuda:
        import cupy

        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        return cupy.ndarray(tuple(tensor.shape), as_dtype(tensor.dtype), _pointer(tensor), strides)
    if not tensor.is_cpu:
        raise DeviceError(f"The fused layers run on 'cpu' and 'cuda', not on {tensor.device.type!r}.")
    if tensor.dtype == torch.bfloat16:  # NumPy has no type of its own for it
        return tensor.detach().view(torch.int16).numpy().view(bfloat16)
    return tensor.detach().numpy()


def as_tensor(array: Array) -> Any:
    if array is None:
        return None
    if on_gpu(array):
        return torch.from_dlpack(array)
    if array.dtype == bfloat16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16).detach()
    return torch.from_numpy(array)


@contextmanager
def alongside(tensor: torch.Tensor) -> Iterator[None]:
    """Make CuPy use PyTorch's current stream and its allocator, which knows of streams and graph capture."""
    if not tensor.is_cuda:
        yield
        return
    device, stream = place_of(tensor)
    import cupy

    def allocate(size: int) -> Any:
        return _pointer(tensor.new_empty(size, dtype=torch.uint8))

    with device, stream, cupy.cuda.using_allocator(allocate):
        yield


def place_of(tensor: torch.Tensor) -> tuple[Any, Any]:
    """A GPU tensor's device and PyTorch's current stream there, as CuPy's context managers."""
    index = tensor.get_device()
    stream = _stream(torch.accelerator.current_stream(index))
    return namespace_of("cuda").cuda.Device(index), stream


def run(routine: Routine, tensors: dict[str, Any], **scalars: Any) -> None:
    """On packed tensors, which may be None, within their `place_of`. Scratch memory is PyTorch's."""
    for name, size, blank in routine.scratch:
        tensors[name] = tensors["x"].new_empty(size, dtype=torch.uint8)
        if blank:
            tensors[name].fill_(BLANK)
    addresses = {name: None if t is None else np.uint64(t.data_ptr()) for name, t in tensors.items()}
    routine.launch(addresses | scalars)


@lru_cache(maxsize=256)
def _stream(current: torch.Stream) -> Any:
    require_device(current.device)
    import cupy

    with cupy.cuda.Device(current.device_index):
        return cupy.cuda.Stream.from_external(torch.cuda.current_stream(current.device))


def _pointer(tensor: torch.Tensor) -> Any:
    import cupy

    size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), size, tensor, tensor.device.index)
    return cupy.cuda.MemoryPointer(memory, 0)
