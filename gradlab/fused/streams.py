"""Runs array functions on PyTorch's tensors, in its memory and on its stream, with no copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from gradlab.backend.devices import Array, DeviceError, namespace_of, require_device
from gradlab.backend.torch_bridge import array_of, tensor_of
from gradlab.kernels.routines import BLANK, Routine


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
    device, stream = place_of(tensor)
    import cupy

    def allocate(size: int) -> Any:
        memory = tensor.new_empty(size, dtype=torch.uint8)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(memory.data_ptr(), size, memory, device.id), 0)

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
