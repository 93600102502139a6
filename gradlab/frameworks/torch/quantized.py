"""bitsandbytes' layers, whose weights are integer codes with their scales in attributes.

A comparison leaves the codes as they are, and runs the library's kernels on them. Those have no float64 path,
so for float64 inputs the layer multiplies by its dequantised weight.
"""

import copy
import sys
import types
from typing import Any

import torch

_PRIVATE = "_gradlab_quantized"


def _classes(*names: str) -> tuple[type, ...]:
    module = sys.modules.get("bitsandbytes.nn")
    return tuple(getattr(module, name) for name in names) if module else ()


def is_layer(module: torch.nn.Module) -> bool:
    return isinstance(module, _classes("Linear4bit", "Linear8bitLt"))


def is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, _classes("Params4bit", "Int8Params"))


def moved(weight: Any, device: Any) -> Any:
    """A private copy on `device`. The weight's own `.to()` would move or quantise the original."""
    twin: Any = torch.Tensor._make_subclass(type(weight), weight.data, weight.requires_grad)
    vars(twin).update(vars(weight), module=None, quant_state=copy.deepcopy(vars(weight).get("quant_state")))
    twin = twin.to(device or weight.device)
    vars(twin)[_PRIVATE] = True
    return twin


def is_opaque(tensor: torch.Tensor) -> bool:
    """Whether it is such a copy. A replay must not swap it for a plain tensor, which has no scales."""
    return _PRIVATE in vars(tensor)


def adapt(layer: Any) -> None:
    """Prepare a copy of a layer, which still shares its tensors with the original."""
    weight = layer._parameters["weight"] = moved(layer.weight, None)
    state = vars(layer).get("state")
    if state is not None and state.SCB is not None:  # an 8-bit layer's first call moved its scales here
        weight.SCB, state.CB, state.SCB = state.SCB, None, None
    layer.forward = types.MethodType(_forward, layer)


def _forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.float64:
        return type(layer).forward(layer, x)
    weight = layer.weight
    if not vars(weight).get("has_fp16_weights"):  # such an 8-bit layer quantises on each call
        with torch._C._DisableTorchDispatch():  # the library's kernels must not be upcast
            weight = _dequantized(layer)
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    return torch.nn.functional.linear(x, torch.Tensor.to(weight, x.device, x.dtype), bias)


def _dequantized(layer: Any) -> torch.Tensor:
    weight, functional = layer.weight, sys.modules["bitsandbytes.functional"]
    if vars(weight).get("quant_state") is not None:
        codes, state = weight.data, weight.quant_state
        if getattr(state, "packing_format_for_cpu", False):  # inference on some CPUs reorders the codes
            codes, state = functional._convert_weight_packed_for_cpu_inverse(codes, copy.deepcopy(state))
        return functional.dequantize_4bit(codes, state)
    scales = layer.state.SCB if weight.SCB is None else weight.SCB
    return weight.data * scales.double().unsqueeze(1) / 127
