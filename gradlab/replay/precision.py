"""Layers that run in another dtype than their model, in a comparison or in `with_precision`'s copy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.devices import on_device
from gradlab.backend.dtypes import as_dtype
from gradlab.frameworks.modules import entries, walk
from gradlab.frameworks.protocols import Framework, Modes, Module, Tensor
from gradlab.frameworks.tree import leaves, map_leaves
from gradlab.replay.copying import Placement, placed_copy, placements
from gradlab.trace.call import LOSS


def nearest(by_layer: dict[str, Any], name: str) -> Any:
    """The entry of this layer, or else of its nearest ancestor that has one."""
    while name not in by_layer and name and name != LOSS:
        name = name.rpartition(".")[0]
    return by_layer.get(name)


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
    """Replaces a layer's `_call_impl`, so the layer keeps its name and its state dict."""

    framework: Framework
    module: Module
    inside: np.dtype
    outside: np.dtype | None  # None leaves the result wide
    is_default: bool = False  # the user did not choose this dtype for the layer, so autocast stays on
    devices: tuple[str | None, str | None] = (None, None)  # inside and outside, if the layer moves too
    tied: frozenset[str] = frozenset()  # see `tied_to_wider`

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(partial(type(self.module)._call_impl, self.module), args, kwargs)

    def around(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        framework = self.framework
        args, kwargs = moved(framework, (args, kwargs), self.devices[0], self.inside)
        tensors = leaves((args, kwargs), framework.tensor_type, objects=False).values()
        device = self.devices[0] or next((str(tensor.device) for tensor in tensors), "cpu")
        modes = framework.modes(device)
        with (
            on_device(self.devices[0] or "cpu"),
            framework.in_modes(modes if self.is_default else Modes(modes.grad), device),
            self._tied_weights_cast(),
        ):
            result = call(*args, **kwargs)
        return result if self.outside is None else moved(framework, result, self.devices[1], self.outside)

    @contextmanager
    def _tied_weights_cast(self) -> Iterator[None]:
        """A weight that is tied to a wider layer is stored wide. This layer reads a cast of it."""
        swapped = [
            (table, key, weight)
            for table in (self.module._parameters, self.module._buffers)
            for key, weight in entries(table)
            if key in self.tied
        ]
        try:
            for table, key, _ in swapped:
                table[key] = self.framework.convert(table[key], self.devices[0], self.inside)
            yield
        finally:
            for table, key, weight in swapped:
                table[key] = weight


def tied_to_wider(model: Module, placement: Callable[[str], Placement]) -> dict[str, frozenset[str]]:
    """For each layer that shares weights or buffers with a layer in a wider dtype, their keys."""
    places, found = placements(walk(model), placement), {}
    for name, module in walk(model):
        dtype = placement(name)[1]
        tensors = (*entries(module._parameters), *entries(module._buffers))
        if keys := frozenset(key for key, tensor in tensors if places[id(tensor)][1] != dtype):
            found[name] = keys
    return found


def planned_layers(model: Module) -> dict[str, Casts]:
    found = ((name, vars(module).get("_call_impl")) for name, module in walk(model))
    return {name: casts for name, casts in found if isinstance(casts, Casts)}


def copy_with_precision(framework: Framework, model: Module, config: Config) -> Module:
    default = as_dtype(config.dtype)
    dtypes = {name: as_dtype(dtype) for name, dtype in config.layers.items()}

    def placement(name: str) -> Placement:
        return config.device, nearest(dtypes, name) or default

    copy = placed_copy(framework, model, placement, strays=False)
    tied = tied_to_wider(copy, placement)
    for name, module in walk(copy):
        module.__dict__.pop("_call_impl", None)
        if name in dtypes or name in tied:
            inside = nearest(dtypes, name) or default
            outside = (name and nearest(dtypes, name.rpartition(".")[0])) or default
            module.__dict__["_call_impl"] = Casts(
                framework,
                module,
                inside,
                None if name in config.keep_wide else outside,
                is_default=name not in dtypes,
                tied=tied.get(name, frozenset()),
            )
    copy.__dict__.setdefault("_call_impl", Casts(framework, copy, default, None, is_default=True))
    return copy
