"""PyTorch tensors as arrays and back, sharing their memory and strides.

Where no array can reach a device's memory, the array is a copy on the host: see `devices.array_device`.
An array does not stop its tensor from being resized, and must not be read after that.
"""

from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from gradlab.backend.devices import Array, array_device, namespace_of
from gradlab.backend.dtypes import as_dtype, bfloat16

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_DTYPES = {getattr(torch, name): as_dtype(name) for name in _NAMES}
_C: Any = torch._C
FLOAT8 = {dtype for name, dtype in vars(torch).items() if name.startswith(("float8_e4", "float8_e5"))}
# Dtypes that arrays lack: a complex number is stored as a pair, and a float8 as the same value in bfloat16.
_ARRAY_DTYPES = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}
_ARRAY_DTYPES |= dict.fromkeys(FLOAT8, torch.bfloat16)
PLAIN = (torch.Tensor, torch.nn.Parameter)


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, as_dtype(dtype).name)


def array_of(tensor: torch.Tensor) -> Array:
    """None for a tensor that is sparse, nested, packed, or has no memory."""
    with torch._C.DisableTorchFunction():  # the model's modes must not see these calls
        if not _has_array(tensor) or _lacks_memory(tensor):
            return None
        if tensor.dtype in _ARRAY_DTYPES:
            with torch._C._DisableTorchDispatch():
                plain = tensor.detach().resolve_conj()
                tensor = torch.view_as_real(plain) if plain.is_complex() else plain.bfloat16()
        if type(tensor) not in PLAIN or tensor.is_neg() or not shares_memory(tensor):
            with torch._C._DisableTorchDispatch():
                tensor = tensor.detach().resolve_neg().to(tensor.device if shares_memory(tensor) else "cpu")
        if tensor.is_cpu:
            return _by_pointer(tensor) if tensor.numel() else np.empty(tensor.shape, _DTYPES[tensor.dtype])
        by_pointer = tensor.numel() and on_one_stream(tensor.get_device())
        return _by_pointer(tensor) if by_pointer else _by_dlpack(tensor)


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether it has elements but no memory for them, as after `untyped_storage().resize_(0)`."""
    return _has_array(tensor) and _lacks_memory(tensor)


def _lacks_memory(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether writing into `array_of(tensor)` changes the tensor."""
    return tensor.is_cpu or (tensor.is_cuda and array_device("cuda") != "cpu")


def outline_of(tensor: torch.Tensor) -> Array:
    """A zero-memory array with the shape and dtype of `array_of(tensor)`, which is much faster to get."""
    with torch._C.DisableTorchFunction():
        if not _has_array(tensor):
            return None
        return _zeros(
            (*tensor.shape, *(2,) * tensor.is_complex()), _ARRAY_DTYPES.get(tensor.dtype, tensor.dtype)
        )


@lru_cache(1024)
def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    return np.broadcast_to(np.zeros((), _DTYPES[dtype]), shape)


def _has_array(tensor: torch.Tensor) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor._is_zerotensor()
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor) or is_wrapper(tensor)
    return (
        dense
        and (tensor.dtype in _DTYPES or tensor.dtype in _ARRAY_DTYPES)
        and not (tensor.is_meta or wrapped)
    )


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that keeps its values elsewhere, as a quantised weight does."""
    return type(tensor) not in PLAIN and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def special_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """The tensor's dtype if its array has a different one, or else None."""
    return tensor.dtype if tensor.dtype in _ARRAY_DTYPES else None


def on_one_stream(index: int) -> bool:
    return (
        torch._C._cuda_getCurrentRawStream(index) == namespace_of("cuda").cuda.get_current_stream(index).ptr
    )


def lazy_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with no history, which shares memory until one of the two is written to, if PyTorch can."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        # A storage that cannot be resized is shared with NumPy, whose pointer a write would invalidate.
        if type(tensor) in PLAIN and _has_array(tensor) and tensor.untyped_storage().resizable():
            if not _C._is_cow_tensor(tensor):
                storage = tensor.untyped_storage()
                vars(storage)["resize_"] = partial(_resize_shared, StorageWeakRef(storage))
            with suppress(RuntimeError):  # not all allocators allow it
                return torch._lazy_clone(tensor.detach())
    return tensor.detach().clone()


def _resize_shared(reference: StorageWeakRef, size: int) -> torch.UntypedStorage:
    """`resize_` for a storage that has had a lazy copy. PyTorch's own would make the next write fail."""
    storage: Any = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
    del storage.resize_
    storage.data_ptr()  # asking for a writable pointer ends the sharing
    return storage.resize_(size)


class _HostMemory:
    """Exposes a tensor's memory to NumPy, and keeps it alive.

    Unlike `.numpy()`, the tensor stays resizable.
    """

    def __init__(self, tensor: torch.Tensor, address: int, lazy: bool) -> None:
        self.storage, self.snapshot = tensor.untyped_storage(), tensor if lazy else None
        self.__array_interface__ = {
            "version": 3,
            "data": (address, lazy),  # a lazy copy's memory is also its original's, so it is read-only
            "shape": tuple(tensor.shape),
            "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
            "typestr": f"<u{tensor.itemsize}",
        }


@cache
def _gpu_snapshot() -> type:
    return type("GpuSnapshot", (namespace_of("cuda").cuda.UnownedMemory,), {"snapshot": None})


def _by_pointer(tensor: torch.Tensor) -> Array:
    """Faster than DLPack, which would also force a lazy copy to allocate its own memory."""
    lazy, dtype = _C._is_cow_tensor(tensor), _DTYPES[tensor.dtype]
    tensor = lazy_copy(tensor) if lazy else tensor
    address, offset = _C._data_address(tensor), tensor.storage_offset() * dtype.itemsize
    if tensor.is_cpu:
        return np.asarray(_HostMemory(tensor, address + offset, lazy)).view(dtype)
    cupy, storage = namespace_of("cuda"), tensor.untyped_storage()
    kind = _gpu_snapshot() if lazy else cupy.cuda.UnownedMemory
    memory = kind(address, storage.nbytes(), storage, tensor.get_device())
    if lazy:
        memory.snapshot = tensor
    strides = None if tensor.is_contiguous() else [step * dtype.itemsize for step in tensor.stride()]
    return cupy.ndarray(tuple(tensor.shape), dtype, cupy.cuda.MemoryPointer(memory, offset), strides)


def _snapshot_behind(array: Array) -> torch.Tensor | None:
    owner = array if isinstance(array, np.ndarray) else array.data.mem
    while isinstance(owner, np.ndarray):
        owner = owner.base
    snapshot = getattr(owner, "snapshot", None)
    return snapshot if snapshot is not None and snapshot.shape == array.shape else None


def _by_dlpack(tensor: torch.Tensor) -> Array:
    """For a GPU tensor on another stream than CuPy's, which DLPack synchronises."""
    with torch._C._DisableTorchDispatch():
        is_bfloat16 = tensor.dtype == torch.bfloat16  # which CuPy's DLPack does not take
        plain = tensor.detach().view(torch.int16) if is_bfloat16 else tensor.detach()
        array = namespace_of("cuda").from_dlpack(plain)
    return array.view(bfloat16) if is_bfloat16 else array


def tensor_of(array: Array, device: Any = None, special: torch.dtype | None = None) -> torch.Tensor:
    """On `device`, or else where the array is. Writing into it never reaches a lazy copy's original.

    With a `special_dtype`, pairs become complex again, and bfloat16 becomes float8. Wider floats stay wide.
    """
    array = np.asarray(array) if isinstance(array, np.generic) else array
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        snapshot = _snapshot_behind(array)
        tensor = _imported(array) if snapshot is None else lazy_copy(snapshot)
        tensor = tensor if device is None else tensor.to(device)
        if special is not None and special.is_complex:
            least = torch.float16 if special == torch.complex32 else torch.float32
            wide = tensor.to(torch.promote_types(tensor.dtype, least))
            pairs = wide.contiguous() if wide.numel() else wide.new_empty(wide.shape)  # its strides count too
            return torch.view_as_complex(pairs).data
        return tensor.to(special) if special is not None and tensor.dtype == torch.bfloat16 else tensor


def _imported(array: Array) -> torch.Tensor:
    on_host = isinstance(array, np.ndarray)
    if min(array.strides, default=0) < 0 or (on_host and not array.flags.writeable):
        array = array.copy()
    plain = array.view(np.int16) if array.dtype == bfloat16 else array
    if on_host:
        tensor = torch.from_numpy(plain)
    elif torch.cuda.is_initialized() and on_one_stream(array.device.id):
        tensor = torch.from_dlpack(plain.__dlpack__(stream=-1))
    else:
        tensor = torch.from_dlpack(plain)
    return tensor.view(torch.bfloat16).data if array.dtype == bfloat16 else tensor
