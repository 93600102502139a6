"""PyTorch's tensors as arrays, and copies of them on other devices and in other dtypes."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from gradlab.backend.cuda import ALIGNMENT
from gradlab.backend.devices import Array, as_device, gpu_count, namespace_of
from gradlab.backend.dtypes import FLOATS, float64
from gradlab.backend.torch_bridge import (
    FLOAT8,
    PLAIN,
    array_of,
    is_freed,
    is_wrapper,
    lazy_copy,
    on_one_stream,
    outline_of,
    special_dtype,
    tensor_of,
    torch_dtype,
)
from gradlab.frameworks.protocols import TensorMeta
from gradlab.frameworks.torch import packed, quantized
from gradlab.frameworks.torch.backward import Activation, Bridge
from gradlab.frameworks.torch.offload import STORED
from gradlab.frameworks.tree import is_plain
from gradlab.frameworks.tree import leaves as leaves_of
from gradlab.stats.summary_queue import GpuMemory

_LARGEST_DENSE_COPY = 1 << 27  # elements. A graph's adjacency matrix may not fit in memory
_FLOATS = {torch_dtype(dtype): dtype for dtype in FLOATS}
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


class TorchTensors:
    def array(self, tensor: torch.Tensor) -> Array:
        if quantized.is_opaque(tensor):
            return None
        return array_of(vars(tensor).get(STORED, tensor) if type(tensor) is torch.nn.Parameter else tensor)

    def readable(self, tensor: torch.Tensor) -> Array:
        if torch.nn.parameter.is_lazy(tensor):
            return None
        if (array := self.array(tensor)) is not None or tensor.is_meta or tensor.is_nested:
            return array
        if tensor.is_quantized:
            return array_of(tensor.dequantize())
        if tensor.layout is not torch.strided and tensor.numel() <= _LARGEST_DENSE_COPY:
            return array_of(tensor.detach().to_dense())
        if type(tensor) is torch.Tensor and tensor.dtype in _UNSIGNED:
            return tensor.cpu().clone().numpy()
        return None

    def gpu_memory(self, tensor: torch.Tensor) -> GpuMemory | None:
        with torch._C.DisableTorchFunction():  # the model's modes must not see these calls
            if not (type(tensor) in PLAIN and tensor.is_cuda and gpu_count()):
                return None
            address, device = packed_address(tensor), tensor.get_device()
            if not (
                address and device == namespace_of("cuda").cuda.runtime.getDevice() and on_one_stream(device)
            ):
                return None
            return GpuMemory(address, tuple(tensor.shape), _FLOATS[tensor.dtype], tensor.numel(), device)

    def shape_and_dtype(self, tensor: torch.Tensor) -> tuple[tuple[int, ...], str]:
        shape = (tensor.size(0), *[0] * (tensor.dim() - 1)) if tensor.is_nested else tuple(tensor.shape)
        return shape, str(tensor.dtype).removeprefix("torch.")

    def unpacked(self, weight: torch.Tensor) -> tuple[Array, float] | None:
        if quantized.is_opaque(weight):
            return None, 0.0
        values = packed.unpacked(weight) if is_wrapper(weight) else None
        return None if values is None else (array_of(values), packed.relative_step(weight))

    def why_unfit(self, tensor: torch.Tensor) -> str | None:
        if tensor.is_meta:
            return "a tensor on the meta device, which has no values. Give real data"
        if is_freed(tensor):
            return "a tensor whose storage has been resized to 0. Give real data"
        if tensor.is_nested:
            return "a nested tensor. Pad it, and build the nested one inside the model"
        if tensor.layout is not torch.strided:
            return "a sparse tensor. Pass `.to_dense()`, and call `.to_sparse()` inside the model"
        return None if type(tensor) is torch.Tensor else f"a {type(tensor).__name__}"

    def why_empty(self, tensor: torch.Tensor) -> str | None:
        if torch.nn.parameter.is_lazy(tensor):
            return "it is a lazy module. Run the model once on a batch first."
        if is_freed(tensor):
            return "a weight's storage has been resized to 0. Restore its values first."
        return "it is on the meta device. Load its weights first." if tensor.is_meta else None

    def host_parts(self, inputs: Any, alone: bool = False) -> list[torch.Tensor]:
        found = [inputs] if alone else leaves_of(inputs, PackedSequence).values()
        return [value.batch_sizes for value in found if isinstance(value, PackedSequence)]

    def outline(self, tensor: torch.Tensor) -> Array:
        if quantized.is_opaque(tensor):
            return None
        return outline_of(
            torch.empty((), dtype=tensor.dtype).expand(tensor.shape) if is_wrapper(tensor) else tensor
        )

    def meta_of(self, tensor: torch.Tensor) -> TensorMeta:
        marks = tuple(item for item in vars(tensor).items() if is_plain(item[1]))
        return TensorMeta(tensor.device, special_dtype(tensor), tensor.is_complex(), marks)

    def is_weight(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)

    def leaf(self, array: Array, requires_grad: bool, form: TensorMeta) -> torch.Tensor:
        return tensor_of(array, form.device, form.special).requires_grad_(requires_grad)

    def placed(
        self, tensor: torch.Tensor, device: str | None, dtype: np.dtype | None, share: bool = False
    ) -> torch.Tensor:
        with torch.inference_mode(False), torch.no_grad():
            if quantized.is_weight(tensor):
                return quantized.moved(tensor, device)
            if is_freed(tensor):  # a workspace between two uses
                tensor = torch.empty_like(tensor)
            if is_wrapper(tensor):
                return self._placed_wrapper(tensor, device, dtype)
            stays_float8 = tensor.dtype in FLOAT8 and not _is_float64(dtype)
            copy = self.convert(tensor, device, None if stays_float8 else dtype)
            if copy is tensor:
                copy = lazy_copy(tensor) if share and not tensor.is_inference() else tensor.detach().clone()
            if not self.is_weight(tensor):
                return copy
            weight = torch.nn.Parameter(copy, tensor.requires_grad)
        if type(weight) is torch.nn.Parameter:
            vars(weight).update(vars(tensor))
        return weight

    def _placed_wrapper(
        self, tensor: torch.Tensor, device: str | None, dtype: np.dtype | None
    ) -> torch.Tensor:
        if _is_float64(dtype) and (values := packed.unpacked(tensor)) is not None:
            return torch.nn.Parameter(self.convert(values, device, dtype), requires_grad=False)
        moved = self.convert(tensor, device, dtype) if self._must_move(tensor, device, dtype) else tensor
        try:
            return deepcopy(tensor) if moved is tensor else moved
        except Exception:  # a subclass that cannot be copied does not support writes either
            return tensor

    def _must_move(self, tensor: torch.Tensor, device: str | None, dtype: np.dtype | None) -> bool:
        retyped = dtype is not None and tensor.is_floating_point() and tensor.dtype != torch_dtype(dtype)
        return retyped or (device is not None and as_device(tensor.device) != device)

    def writable(self, leaf: torch.Tensor, values: Array = None) -> torch.Tensor:
        return Activation.apply(leaf, values)

    def freeze(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    def overwrite(self, tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return tensor.copy_(value)

    def bridge(
        self, results: list[torch.Tensor], sources: list[torch.Tensor], grads: list[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        return Bridge.apply(grads, *results, *sources)

    def history(self, tensor: torch.Tensor) -> object:
        return tensor.grad_fn if tensor.requires_grad else self.version_of(tensor)

    def version_of(self, tensor: torch.Tensor) -> int:
        return 0 if tensor.is_inference() else tensor._version

    def convert(self, tensor: torch.Tensor, device: str | None, dtype: np.dtype | None) -> torch.Tensor:
        if tensor.is_complex() and _is_float64(dtype):
            return tensor.to(device=device).to(torch.complex128)
        if dtype is None or not tensor.is_floating_point():
            return tensor.to(device=device)
        if _is_float64(dtype):  # the device that it leaves may have no float64
            tensor = tensor.to(device=device)
        return tensor.to(dtype=torch_dtype(dtype)).to(device=device)

    def relocate(self, value: Any, device: str) -> Any:
        return torch.device(device) if isinstance(value, torch.device) else value


def packed_address(tensor: torch.Tensor) -> int:
    """The address of a plain tensor's floats, if they are contiguous and aligned. Otherwise 0."""
    dense = tensor.dtype in _FLOATS and tensor.layout is torch.strided and not tensor.is_nested
    if not dense or torch._C._functorch.is_functorch_wrapped_tensor(tensor) or STORED in vars(tensor):
        return 0
    if tensor.is_neg() or tensor._is_zerotensor() or not (tensor.numel() and tensor.is_contiguous()):
        return 0
    # `data_ptr` would end a lazy copy's sharing. A storage that was freed has the address 0.
    start = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    address = start and start + tensor.storage_offset() * tensor.itemsize
    return 0 if address % ALIGNMENT else address


def _is_float64(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype == float64  # NumPy treats None as float64
