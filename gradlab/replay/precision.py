"""Layers that run in another type than their model: in a comparison, and in a copy for use outside one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.devices import on_device
from gradlab.backend.dtypes import as_dtype
from gradlab.frameworks.modules import walk
from gradlab.frameworks.protocols import Framework, Modes, Module, Tensor
from gradlab.frameworks.tree import leaves, map_leaves
from gradlab.replay.copying import Placement, placed_copy
from gradlab.trace.call import LOSS


def nearest(placements: dict[str, Any], name: str) -> Any:
    """The entry of the nearest layer, from this one upwards, that has its own."""
    while name not in placements and name and name != LOSS:
        name = name.rpartition(".")[0]
    return placements.get(name)


def moved(framework: Framework, value: Any, device: str | None, dtype: np.dtype | None) -> Any:
    """`value` with its tensors on `device` and its floats in `dtype`. Gradients flow through the move."""
    made: dict[int, Tensor] = {}

    def move(_: str, tensor: Tensor) -> Tensor:
        if id(tensor) not in made:
            made[id(tensor)] = framework.convert(tensor, device, dtype)
        return made[id(tensor)]

    # Objects such as caches are left alone: the layer must write into the caller's own.
    return map_leaves(value, framework.tensor_type, move, objects=False)


@dataclass(eq=False)
class Casts:
    """Stands in for a layer's `_call_impl`, so the layer keeps its name and its state dict."""

    framework: Framework
    module: Module
    inside: np.dtype
    outside: np.dtype | None  # None leaves the result wide
    is_default: bool = False  # it only brings the model's inputs to the model's dtype
    devices: tuple[str | None, str | None] = (None, None)  # inside and outside, if the layer moves too

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(partial(type(self.module)._call_impl, self.module), args, kwargs)

    def around(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        framework = self.framework
        args, kwargs = moved(framework, (args, kwargs), self.devices[0], self.inside)
        tensors = leaves((args, kwargs), framework.tensor_type, objects=False).values()
        device = self.devices[0] or next((str(it.device) for it in tensors), "cpu")
        modes = framework.modes(device)
        with (
            on_device(self.devices[0] or "cpu"),
            framework.in_modes(modes if self.is_default else Modes(modes.grad), device),
        ):
            result = call(*args, **kwargs)
        return result if self.outside is None else moved(framework, result, self.devices[1], self.outside)


def planned_layers(model: Module) -> dict[str, Casts]:
    found = ((name, vars(module).get("_call_impl")) for name, module in walk(model))
    return {name: casts for name, casts in found if isinstance(casts, Casts)}


def copy_with_precision(framework: Framework, model: Module, config: Config) -> Module:
    default = as_dtype(config.dtype)
    dtypes = {name: as_dtype(dtype) for name, dtype in config.layers.items()}

    def placement(name: str) -> Placement:
        return config.device, nearest(dtypes, name) or default

    copy = placed_copy(framework, model, placement, strays=False)
    for name, module in walk(copy):
        module.__dict__.pop("_call_impl", None)
        if name in dtypes:
            outside = (name and nearest(dtypes, name.rpartition(".")[0])) or default
            kept = name in config.keep_wide
            module.__dict__["_call_impl"] = Casts(framework, module, dtypes[name], None if kept else outside)
    copy.__dict__.setdefault("_call_impl", Casts(framework, copy, default, None, is_default=True))
    return copy
