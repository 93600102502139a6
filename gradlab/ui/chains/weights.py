"""What a layer's tensors have beyond their values: dtypes, `requires_grad`, and ties to other layers."""

from typing import Any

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
    return [name for name, weight in module.named_parameters() if not weight.requires_grad]


def set_dtype(tensor: Tensor, dtype: Any) -> None:
    tensor.data = converted(tensor.data, None, as_float(dtype))


def set_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(path), attribute, tensor)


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
