"""The built-in layers, and their arguments as the text of a form."""

import ast
import inspect
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from gradlab import nn
from gradlab.kernels.activations import FORMULAS

GROUPS = {
    "Weights": "Linear Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d Embedding "
    "SelfAttention",
    "Norms": "BatchNorm InstanceNorm GroupNorm LayerNorm RMSNorm",
    "Activations": "ReLU LeakyReLU ELU GELU SiLU Mish Softplus Sigmoid Tanh Softmax LogSoftmax",
    "Sizes": "MaxPool AvgPool AdaptiveAvgPool Upsample Flatten Reshape",
    "Blocks": "Residual SkipConcat Chain",
    "Other": "Dropout Identity",
}
MENU = {group: kinds.split() for group, kinds in GROUPS.items()}
_RANKED = [f"{pool}{rank}d" for pool in ("MaxPool", "AvgPool", "AdaptiveAvgPool") for rank in (1, 2, 3)]
KINDS: dict[str, type[nn.Module]] = {
    kind: getattr(nn, kind) for kinds in [*MENU.values(), _RANKED] for kind in kinds
}
BLOCKS = MENU["Blocks"]

REQUIRED = inspect.Parameter.empty
# Left blank, these take the size of this axis of the layer's input.
INPUT_AXES = {
    "in_features": -1,
    "normalized_shape": -1,
    "embed_dim": -1,
    "in_channels": 1,
    "num_features": 1,
    "num_channels": 1,
}
CHOICES = {
    "activation": [name for name in FORMULAS if name != "identity"],
    "approximate": ["none", "tanh"],
    "mode": ["nearest", "linear", "bilinear", "trilinear"],
    "padding_mode": ["zeros", "reflect", "replicate", "circular"],
}
_STARTERS = {
    "out_features": "16",
    "out_channels": "8",
    "kernel_size": "3",
    "num_groups": "1",
    "num_heads": "1",
    "num_embeddings": "100",
    "embedding_dim": "16",
    "output_size": "1",
    "shape": "-1",
    "scale_factor": "2",
}
MOST_VALUES = 2**27
LONGEST_TEXT = 200


@cache
def defaults(kind: str) -> dict[str, Any]:
    hidden = ("device", "dtype", "inplace", "layers", "args", "kwargs")
    parameters = inspect.signature(KINDS[kind]).parameters
    return {name: parameter.default for name, parameter in parameters.items() if name not in hidden}


def starters(kind: str) -> dict[str, str]:
    """Default arguments with which a new layer works immediately."""
    found = {name: _STARTERS[name] for name in defaults(kind) if name in _STARTERS}
    return found | {"kernel_size": "2"} if kind in ("MaxPool", "AvgPool") else found


def parse(name: str, text: str) -> Any:
    """A value as people type it: 3, 1e-5, (3, 3), 3×3, true, none, relu."""
    text = text.strip()
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"{name} is longer than {LONGEST_TEXT} characters.")
    if text.isidentifier():
        words = {} if text in CHOICES.get(name, ()) else {"true": True, "false": False, "none": None}
        return words.get(text.lower(), text)
    try:
        value = ast.literal_eval(text.replace("×", ",").replace("x", ",") if text[:1].isdigit() else text)
    except (ValueError, SyntaxError, TypeError):
        value = ...
    value = tuple(value) if isinstance(value, list) else value
    if not _is_plain(value):
        raise ValueError(f"Cannot read {text!r} as {name}. Write a number, a word, or sizes such as 3, 3.")
    return value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else repr(value)


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return all(
        isinstance(item, int | str | None) or (isinstance(item, float) and math.isfinite(item))
        for item in items
    )


def values_of(module: nn.Module) -> dict[str, Any] | None:
    """The arguments that would make this layer again, or None unless the palette can make it."""
    kind = type(module).__name__
    if KINDS.get(kind) is not type(module):
        return None
    values = {name: getattr(module, name) for name in defaults(kind)}
    if "bias" in values and not isinstance(values["bias"], bool):
        values["bias"] = values["bias"] is not None or module.weight is None
    if "Pool" in kind and values.get("stride") == values.get("kernel_size"):
        values.pop("stride", None)
    for name, value in values.items():
        if isinstance(value, tuple) and len(set(value)) == 1 and (len(value) == 1 or "Conv" in kind):
            values[name] = value[0]
    return without_defaults(kind, values) if all(map(_is_plain, values.values())) else None


def without_defaults(kind: str, values: Mapping[str, Any]) -> dict[str, Any]:
    known = defaults(kind)
    return {name: values[name] for name in known if name in values and values[name] != known[name]}


def _wrong_kind(name: str, default: Any, value: Any) -> str | None:
    """Check the type of an argument that the layer does not validate itself."""
    if isinstance(default, float) and name != "momentum" and not isinstance(value, int | float):
        return "a number"
    if name in ("dim", "start_dim", "end_dim", "padding_idx") and not isinstance(value, int):
        return "a whole number"
    if name == "shape" and not all(
        isinstance(size, int) for size in (value if isinstance(value, tuple) else [value])
    ):
        return "whole numbers, such as 4, -1"
    return None


def construct(kind: str, values: Mapping[str, Any], *children: Any) -> nn.Module:
    for name, default in defaults(kind).items():
        if default is REQUIRED and name not in values:
            raise ValueError(f"{name} needs a value.")
        if isinstance(default, bool) and values.get(name, default) not in (True, False):
            raise ValueError(f"{name} must be True or False, not {values[name]!r}.")
        if name in values and (wanted := _wrong_kind(name, default, values[name])):
            raise ValueError(f"{name} must be {wanted}, not {values[name]!r}.")
    make: Any = KINDS[kind]
    return make(values["shape"]) if kind == "Reshape" else make(*children, **values)


def check_size(kind: str, values: Mapping[str, Any], shape: tuple[int, ...]) -> None:
    """A typo in a size must not exhaust the memory and kill the kernel."""
    rank = max(len(shape) - 2, 1)

    def volume(name: str, axes: int = 1) -> float:
        value = values.get(name, 1)
        items = value if isinstance(value, tuple) else (value,) * axes
        return math.prod(min(max(abs(item), 1), 1e30) for item in items if isinstance(item, int | float))

    widths = [*INPUT_AXES, "out_features", "out_channels", "num_embeddings", "embedding_dim", "embed_dim"]
    weights = math.prod(map(volume, widths)) * volume("kernel_size", rank) / volume("groups")
    growth = volume("scale_factor", rank) * volume("embedding_dim")
    growth *= volume("stride", rank) if "Transpose" in kind else 1
    growth *= volume("out_features") * volume("out_channels") / volume("in_features") / volume("in_channels")
    planes = math.prod(shape[:2]) * volume("out_channels") / volume("in_channels")
    plane = max(volume(name, rank) for name in ("size", "output_size", "padding"))
    if (count := max(weights, math.prod(shape) * growth, planes * plane)) > MOST_VALUES:
        raise ValueError(
            f"This layer would need about {count:.2g} values, above the limit of {MOST_VALUES:,}. Use "
            "smaller sizes."
        )


def call_text(kind: str, values: Mapping[str, Any]) -> str:
    """The arguments as Python."""
    known = defaults(kind)
    return ", ".join(
        repr(value) if known[name] is REQUIRED else f"{name}={value!r}" for name, value in values.items()
    )
