"""PyTorch tensors as arrays and back, sharing their memory and strides."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from gradlab.backend.devices import Array, namespace_of, require_device
from gradlab.backend.dtypes import as_dtype, bfloat16

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_DTYPES = {getattr(torch, name): as_dtype(name) for name in _NAMES}


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, as_dtype(dtype).name)


def array_of(tensor: torch.Tensor) -> Array:
    """None for tensors that no array can stand for: sparse, nested, complex, quantised or without memory."""
    with torch._C.DisableTorchFunction():  # looking at a tensor is no op of the model's
        if not _has_array(tensor):
            return None
        array = _by_pointer(tensor) if tensor.is_cuda else None
        return _exported(tensor) if array is None else array


def outline_of(tensor: torch.Tensor) -> Array:
    """Zeros on the host that take no memory, in the shape and dtype of `array_of`, and far quicker to get."""
    with torch._C.DisableTorchFunction():
        return _zeros(tensor.shape, tensor.dtype) if _has_array(tensor) else None


@lru_cache(1024)
def _zeros(shape: torch.Size, dtype: torch.dtype) -> np.ndarray:
    return np.broadcast_to(np.zeros((), _DTYPES[dtype]), shape)


def _has_array(tensor: torch.Tensor) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor._is_zerotensor()
    return dense and tensor.dtype in _DTYPES and (tensor.is_cuda or tensor.is_cpu)


def on_one_stream(index: int) -> bool:
    return (
        torch._C._cuda_getCurrentRawStream(index) == namespace_of("cuda").cuda.get_current_stream(index).ptr
    )


def _by_pointer(tensor: torch.Tensor) -> Array:
    """Quicker than DLPack, but only for a plain tensor, and with no streams to bring into step."""
    cupy, index = namespace_of("cuda"), tensor.get_device()
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_neg() or not tensor.numel():
        return None
    if not on_one_stream(index):
        return None
    storage, dtype = tensor.untyped_storage(), _DTYPES[tensor.dtype]
    memory = cupy.cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), storage, index)
    start = cupy.cuda.MemoryPointer(memory, tensor.storage_offset() * dtype.itemsize)
    strides = None if tensor.is_contiguous() else [step * dtype.itemsize for step in tensor.stride()]
    return cupy.ndarray(tuple(tensor.shape), dtype, start, strides)


def _exported(tensor: torch.Tensor) -> Array:
    with torch._C._DisableTorchDispatch():
        plain = tensor.detach().resolve_neg()
        is_bfloat16 = plain.dtype == torch.bfloat16  # which NumPy has no bridge for
        if is_bfloat16:
            plain = plain.view(torch.int16)
        array = (
            plain.numpy() if plain.is_cpu else namespace_of(require_device(plain.device)).from_dlpack(plain)
        )
    return array.view(bfloat16) if is_bfloat16 else array


def tensor_of(array: Array) -> torch.Tensor:
    array = np.asarray(array) if isinstance(array, np.generic) else array
    on_host = isinstance(array, np.ndarray)
    if min(array.strides, default=0) < 0 or (on_host and not array.flags.writeable):
        array = array.copy()
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        plain = array.view(np.int16) if array.dtype == bfloat16 else array
        if on_host:
            tensor = torch.from_numpy(plain)
        elif torch.cuda.is_initialized() and on_one_stream(array.device.id):
            tensor = torch.from_dlpack(plain.__dlpack__(stream=-1))
        else:
            tensor = torch.from_dlpack(plain)
        return tensor.view(torch.bfloat16).data if array.dtype == bfloat16 else tensor
