"""What a layer's tensors have beyond their values: dtypes, `requires_grad`, and ties to other layers."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gradlab import nn
from gradlab.autograd import Tensor
from gradlab.backend.dtypes import as_float, float32, is_float
from gradlab.kernels.layout import converted


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers themselves, under each name that they have."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def dtypes_of(module: nn.Module) -> dict[str, str]:
    """Of the tensors that hold floats."""
    return {name: tensor.dtype.name for name, tensor in tensors_of(module).items() if is_float(tensor.dtype)}


def frozen_in(module: nn.Module) -> list[str]:
    return [
        name for name, weight in module.named_parameters(remove_duplicate=False) if not weight.requires_grad
    ]


def set_dtype(tensor: Tensor, dtype: Any) -> None:
    tensor.data = converted(tensor.data, None, as_float(dtype))


def set_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    holder = module.get_submodule(path)
    (holder._parameters if attribute in holder._parameters else holder._buffers)[attribute] = tensor


class Placeholder(nn.Module):
    """Holds the saved tensors and modes of a layer whose code is missing. It cannot run."""

    def __init__(
        self, arrays: Mapping[str, np.ndarray], tensors: Iterable[str], modules: Iterable[str]
    ) -> None:
        """`tensors` and `modules` name what must exist even if it has no array."""
        super().__init__()
        self.has_weights = bool(arrays)  # a file omits weights that are too large
        for path in modules:
            self._create(path)
        for name, array in {**dict.fromkeys(tensors, np.empty(0, float32)), **arrays}.items():
            path, _, attribute = name.rpartition(".")
            if is_float(array.dtype):
                self._create(path)._parameters[attribute] = nn.Parameter(array.copy())
            else:
                self._create(path)._buffers[attribute] = Tensor(array.copy())

    def _create(self, path: str) -> nn.Module:
        module: nn.Module = self
        for part in filter(None, path.split(".")):
            module = module._modules.setdefault(part, nn.Module())
        return module


def inherit(new: nn.Module, old: nn.Module) -> bool:
    """Give a rebuilt layer the old one's modes, dtypes and frozen weights, and its weights if they all fit.

    Returns whether they fit.
    """
    modes = {name: module.training for name, module in old.named_modules()}
    for name, module in new.named_modules():
        module.training = modes.get(name, old.training)
    before, after = tensors_of(old), tensors_of(new)
    common = before.keys() & after.keys()
    fits = all(before[name].shape == after[name].shape for name in common)
    if fits:
        new.load_state_dict(old.state_dict(), strict=False)  # for the counters, which are not tensors
    dtypes, frozen = dtypes_of(old), frozen_in(old)
    for name, tensor in after.items():
        if fits and name in common:
            set_tensor(new, name, before[name])  # the same object, so a tied weight stays tied
        else:
            set_dtype(tensor, dtypes.get(name, next(iter(dtypes.values()), float32)))
            if name in frozen:
                tensor.requires_grad = False
    return fits
