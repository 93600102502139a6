"""PyTorch tensors as arrays and back, sharing their memory and strides."""

from typing import Any

import numpy as np
import torch

from gradlab.backend.devices import Array, namespace, namespace_of, require_device
from gradlab.backend.dtypes import as_dtype, bfloat16

_PLAIN = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_PLAIN |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, as_dtype(dtype).name)


def array_of(tensor: torch.Tensor) -> Array:
    """None for tensors that no array can stand for: sparse, nested, complex, quantised or without memory."""
    dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor._is_zerotensor()
    if not dense or tensor.dtype not in _PLAIN or tensor.device.type not in ("cpu", "cuda"):
        return None
    with torch._C._DisableTorchDispatch():  # looking at a tensor is no op of the model's
        plain = tensor.detach().resolve_neg()
        is_bfloat16 = plain.dtype == torch.bfloat16  # which NumPy has no bridge for
        if is_bfloat16:
            plain = plain.view(torch.int16)
        on_host = plain.device.type == "cpu"
        array = plain.numpy() if on_host else namespace_of(require_device(plain.device)).from_dlpack(plain)
    return array.view(bfloat16) if is_bfloat16 else array


def tensor_of(array: Array) -> torch.Tensor:
    array = namespace(array).asarray(array)
    if min(array.strides, default=0) < 0 or (isinstance(array, np.ndarray) and not array.flags.writeable):
        array = array.copy()
    with torch._C._DisableTorchDispatch():
        plain = array.view(np.int16) if array.dtype == bfloat16 else array
        tensor = torch.from_numpy(plain) if isinstance(plain, np.ndarray) else torch.from_dlpack(plain)
        return tensor.view(torch.bfloat16).data if array.dtype == bfloat16 else tensor
