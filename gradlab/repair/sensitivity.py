"""Estimate what each layer's rounding adds to the model's error, from one forward and one backward pass.

The model runs in the wide type, and each layer's narrow twin runs beside it. To first order, a difference `e`
between their outputs moves the error by `g * e`, where `g` is the gradient there. The elements of `e` are
taken as independent, so a layer adds `sum((g * e) ** 2)` to the squared error.
"""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.devices import Array, device_of, namespace
from gradlab.backend.dtypes import as_dtype
from gradlab.backend.seeds import private_generator
from gradlab.frameworks.modules import walk, weights_of
from gradlab.frameworks.protocols import Modes, Module, OpHooks, Tensor
from gradlab.frameworks.tree import map_leaves
from gradlab.kernels.layout import converted
from gradlab.repair.trial import Trials, forward
from gradlab.replay.instrument import Site
from gradlab.replay.padding import real_positions
from gradlab.stats.arrays import rms, wide


@dataclass
class Sensitivity:
    """Of one layer, over all its calls."""

    inner: float = 0.0  # the squared error that running it wide removes, without that of its children
    result: float = 0.0  # the squared error from rounding its result, which goes only if that stays wide
    elements: int = 0  # of its results, if it calls no other layer
    receivers: set[str] = field(default_factory=set)  # the layers that are called with its result
    is_last: bool = True  # no layer with weights runs after it
    is_returned: bool = False  # its result is an output of the model


class Probe:
    """One such pass. It adds to `found`, by layer, so that several batches add up."""

    def __init__(self, trials: Trials, found: defaultdict[str, Sensitivity], config: Config) -> None:
        self._trials, self._framework, self._found, self._config = trials, trials.framework, found, config
        self._narrow = as_dtype(config.autocast or config.dtype)
        self._twins: dict[str, Module] = {}
        self._errors: list[tuple[str, Tensor, Array | None, Array]] = []  # layer, tap, inner error, rounding
        self._makers: dict[int, tuple[Tensor, list[str]]] = {}  # the layers that returned each tensor
        self._running: list[str] = []
        self._finished: list[str] = []  # since a layer with weights last started
        self._calls, self._rounds = 0, True

    def run(self, wide_model: Module, wide_config: Config, narrow_model: Module, only: list[str]) -> None:
        """With `only`, the other layers are taken to be exact."""
        self._twins = {name: twin for name, twin in walk(narrow_model) if not only or name in only}
        self._rounds = not only
        task = replace(self._trials.task, model=wide_model)
        with self._trials.opened(task, wide_config, OpHooks()) as instrument:
            instrument.handler = self._call
            output, _ = forward(instrument, with_loss=False)
            instrument.handler = None
            for tensor in self._trials.floats(output).values():
                for layer in self._makers.get(id(tensor), (None, []))[1]:
                    self._found[layer].is_returned = True
            starts, cotangents = self._metric_gradient(output) or self._random_direction(output)
            taps = [tap for _, tap, _, _ in self._errors]
            gradients = self._framework.gradients(starts, cotangents, taps) if starts and taps else []
        for (layer, _, inner, rounding), gradient in zip(self._errors, gradients, strict=False):
            if gradient is not None:
                rounded = _effect(gradient, rounding)
                if inner is None:  # the layer's own code made this value, and passed it to a child
                    self._found[layer].inner += rounded
                else:
                    self._found[layer].inner += _effect(gradient, inner)
                    self._found[layer].result += rounded

    def _call(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, module = site.name, site.module
        entry, has_children = self._found[name], any(module._modules.values())
        self._calls += 1
        calls_before = self._calls
        if weights_of(module):
            for earlier in self._finished:
                self._found[earlier].is_last = False
            self._finished.clear()
        for tensor in self._trials.floats((args, kwargs)).values():
            for maker in self._makers.get(id(tensor), (None, []))[1]:
                self._found[maker].receivers.add(name)
        narrow: dict[str, Tensor] = {}
        if name in self._twins and not (has_children and self._rounds):
            if self._running:
                args, kwargs = self._tapped((args, kwargs), self._running[-1], None)
            narrow = self._twin_output(name, args, kwargs)
        self._running.append(name)
        try:
            result = site.placed(*args, **kwargs)
        finally:
            self._running.pop()
        if self._calls == calls_before:
            entry.elements += sum(math.prod(t.shape) for t in self._trials.floats(result).values())
        if name in self._twins:
            result = self._tapped(result, name, narrow)
        for tensor in _distinct(self._trials.floats(result)):
            self._makers.setdefault(id(tensor), (tensor, []))[1].append(name)
        self._finished.append(name)
        return result

    def _twin_output(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        """Empty if it cannot be compared with the wide layer's."""
        framework, config = self._framework, self._config
        state, dtype = (
            framework.random_state(config.device),
            as_dtype(config.layer_dtype(name) or config.dtype),
        )
        args, kwargs = map_leaves(
            (args, kwargs), framework.tensor_type, lambda _, t: framework.placed(t.detach(), None, dtype)
        )
        modes = Modes(False, as_dtype(config.autocast) if config.autocast else None)
        # A layer may need some input in a dtype of its own. It is then ranked by its result's rounding alone.
        with suppress(RuntimeError, TypeError), framework.in_modes(modes, config.device):
            result = self._twins[name](*args, **kwargs)
            if framework.random_state(config.device) == state:
                return self._trials.floats(result)
        return {}

    def _tapped(self, value: Any, layer: str, narrow: dict[str, Tensor] | None) -> Any:
        """`value` rounded as the narrow model rounds it, by adding a tensor whose gradient is read later."""
        framework, floats = self._framework, self._trials.floats(value)

        def tap(path: str, tensor: Tensor) -> Tensor:
            if path not in floats:
                return tensor
            exact = framework.array(tensor)
            # Autocast rounds inside a layer's ops, and some layers' results not at all.
            stays_wide = self._config.autocast and (
                narrow is None or (path in narrow and narrow[path].dtype.itemsize > self._narrow.itemsize)
            )
            rounded = converted(exact, None, self._narrow) if self._rounds and not stays_wide else exact
            rounding, inner = _difference(rounded, exact), None
            if narrow is not None:
                twin = framework.array(narrow.get(path, tensor))
                inner = _difference(
                    twin if path in narrow and twin.shape == exact.shape else rounded, rounded
                )
            if not (rounding.any() or (inner is not None and inner.any())):
                return tensor
            leaf = framework.leaf(converted(rounding, None, exact.dtype), True, framework.meta_of(tensor))
            self._errors.append((layer, leaf, inner, rounding))
            return tensor + leaf

        return map_leaves(value, framework.tensor_type, tap, "output", objects=False)

    def _metric_gradient(self, output: Any) -> tuple[list[Tensor], list[Array]] | None:
        """None if the metric has no gradient, as when it returns a Python number."""
        framework, metric = self._framework, self._trials.metric
        if metric is None:
            return None
        # The metric may be flat at the reference itself, so it is differentiated a rounding step away.
        starts, generator = self._trials.floats(output), private_generator(self._trials.task.seed)
        moved: dict[str, Tensor] = {}
        for name, tensor in starts.items():
            exact = framework.array(tensor)
            noise = converted(
                generator.standard_normal(exact.shape, np.float32), device_of(exact), exact.dtype
            )
            moved[name] = framework.leaf(exact + exact * noise / 256, True, framework.meta_of(tensor))
        try:
            given = map_leaves(
                output, framework.tensor_type, lambda path, t: moved.get(path, t), "output", objects=False
            )
            value = metric(given, self._trials.reference_output(self._config.device))
            one = converted(np.ones(value.shape), self._config.device, framework.array(value).dtype)
            gradients = framework.gradients([value], [one], list(moved.values()))
        except Exception:  # it has worked on plain outputs, so it only refuses those that need a gradient
            return None
        pairs = [
            (tensor, gradient)
            for tensor, gradient in zip(starts.values(), gradients, strict=True)
            if tensor.requires_grad and gradient is not None and 0 < rms(gradient) < math.inf
        ]
        return ([tensor for tensor, _ in pairs], [gradient for _, gradient in pairs]) if pairs else None

    def _random_direction(self, output: Any) -> tuple[list[Tensor], list[Array]]:
        """On average, this gives the sum of the outputs' squared relative errors."""
        starts = [tensor for tensor in _distinct(self._trials.floats(output)) if tensor.requires_grad]
        generator, cotangents = private_generator(self._trials.task.seed), []
        for tensor in starts:
            exact = self._framework.array(tensor)
            values = np.array(generator.standard_normal(exact.shape, np.float32))
            values /= (rms(exact) or 1.0) * math.sqrt(exact.size)
            if (real := real_positions(self._trials.task, exact.shape)) is not None:
                values[~real] = 0
            cotangents.append(converted(values, device_of(exact), exact.dtype))
        return starts, cotangents


def _distinct(tensors: dict[str, Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors.values()}.values())


def _difference(a: Array, b: Array) -> Array:
    """Zero where it is not finite, as in an attention mask."""
    xp = namespace(b)
    difference = xp.asarray(wide(a) - wide(b), np.float32)
    return xp.where(xp.isfinite(difference), difference, np.float32(0))


def _effect(gradient: Array, error: Array) -> float:
    effect = float(((wide(gradient) * error) ** 2).sum())
    return effect if math.isfinite(effect) else 0.0
