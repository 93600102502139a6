"""A private copy of a model and its loss, under one configuration, with every layer's call in our hands."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.devices import as_device, on_device
from gradlab.backend.dtypes import as_dtype, float32, is_float, limits
from gradlab.engines.framework import Framework, Modes, Module, Tensor, Watch, paused
from gradlab.engines.layout import converted
from gradlab.engines.modules import Placement, main_dtype, placed_copy, walk
from gradlab.engines.precision import moved, nearest, planned_layers
from gradlab.engines.protocol import LOSS, Arrays
from gradlab.engines.randomness import private_generator, seeded, set_random_state
from gradlab.engines.tree import leaves, map_arrays

_LARGEST_COTANGENT = 64.0  # as a norm. With more, the cotangent of a large output would overflow float16


@dataclass(frozen=True)
class Start:
    """A pass out of a training loop starts from this, not from a seed."""

    random_state: Any
    cotangents: Arrays | None  # by output
    buffers: list[tuple[Tensor, Tensor]]  # each of the model's, and the value that it had then


@dataclass(frozen=True)
class Problem:
    """What the user handed over. It is only ever read."""

    framework: Framework
    model: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Module | None
    target: Any
    seed: int
    start: Start | None = None
    input_gradients: bool = True


@dataclass(eq=False)
class Layer:
    name: str
    module: Module
    plain: Callable[..., Any]  # the module's own call
    placed: Callable[..., Any]  # the same, behind the casts that the configuration asks for


class Instrument:
    def __init__(
        self,
        problem: Problem,
        config: Config,
        *,
        only: set[str] | None = None,
        lifted: bool = False,
        exceptions: dict[str, Placement] | None = None,
    ) -> None:
        self.problem, self.framework, self.config, self.lifted = problem, problem.framework, config, lifted
        self.watch = Watch()
        self.handler: Callable[[Layer, tuple[Any, ...], dict[str, Any]], Any] | None = None
        self.dtype = as_dtype(config.dtype)
        self.keep_wide = set(config.keep_wide)
        self.exceptions: dict[str, Placement] = {
            name: (config.device, as_dtype(dtype)) for name, dtype in config.layers.items()
        } | (exceptions or {})
        if config.loss_scale > limits(self.dtype).largest:
            self.exceptions.setdefault(LOSS, (config.device, float32))
            self.keep_wide.add(LOSS)

        # A model that is in this dtype already keeps the layers that its author left in another.
        as_it_is = not lifted and str(main_dtype(self.framework, problem.model)) == config.dtype
        self.model = self._copy(problem.model, "", as_it_is)
        self.loss = None if problem.loss is None else self._copy(problem.loss, LOSS, False)
        self.layers: dict[int, Layer] = {}
        for name, module in walk(self.model, enter=lambda parent, _: not self.framework.is_compiled(parent)):
            if only is None or name in only or module is self.model:
                self._intercept(name, module)
        if self.loss is not None:
            self._intercept(LOSS, self.loss)

    def exception_for(self, name: str) -> Placement | None:
        return nearest(self.exceptions, name)

    def _copy(self, model: Module, prefix: str, as_it_is: bool) -> Module:
        default = (self.config.device, None if as_it_is else self.dtype)
        start = self.problem.start
        copy = placed_copy(
            self.framework,
            model,
            lambda name: self.exception_for(prefix or name) or default,
            self.lifted,
            start.buffers if start else (),
        )
        for casts in planned_layers(copy).values():  # the configuration says where the casts go
            del casts.module.__dict__["_call_impl"]
        for (_, twin), (_, original) in zip(walk(copy), walk(model), strict=False):
            self.framework.compile_like(twin, original)
        return copy

    def _intercept(self, name: str, module: Module) -> None:
        plain = module._call_impl
        placed = partial(self._call_placed, name, plain) if name in self.exceptions else plain
        layer = self.layers[id(module)] = Layer(name, module, plain, placed)

        def call(*args: Any, **kwargs: Any) -> Any:
            return self.handler(layer, args, kwargs) if self.handler else placed(*args, **kwargs)

        module.__dict__["_call_impl"] = call

    def release(self) -> None:
        """Break the cycles through the intercepted calls, so that memory is freed at once."""
        for layer in self.layers.values():
            layer.module.__dict__.pop("_call_impl", None)
        self.layers.clear()

    def _call_placed(self, name: str, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outside = (name and name != LOSS and self.exception_for(name.rpartition(".")[0])) or (
            self.config.device,
            self.dtype,
        )
        device, dtype = self.exceptions[name]
        lifted, self.watch.lifted = self.watch.lifted, False
        try:
            args, kwargs = moved(self.framework, (args, kwargs), device, dtype)
            with on_device(device), self.framework.in_modes(Modes(self.framework.modes(device).grad), device):
                result = plain(*args, **kwargs)
            return result if name in self.keep_wide else moved(self.framework, result, *outside)
        finally:
            self.watch.lifted = lifted

    @contextmanager
    def running(
        self, watch: Watch, *, device: str, tf32: bool | None, eager: bool, seed: int | None
    ) -> Iterator[None]:
        """With no seed, the random state is left alone: the code must not draw from it."""
        self.watch = watch
        with ExitStack() as stack:
            stack.callback(setattr, self, "handler", None)
            stack.enter_context(np.errstate(all="ignore"))
            stack.enter_context(on_device(device))
            stack.enter_context(self.framework.running(device, tf32, eager))
            if seed is not None:
                stack.enter_context(seeded(self.framework, self.config.device, seed))
            if watch.needed:
                stack.enter_context(self.framework.watching(watch))
            yield

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any], Any, list[Tensor]]:
        """Fresh arguments, keyword arguments and target, and the leaves whose gradients are wanted."""
        framework, sources = self.framework, []

        def bring(value: Any, differentiable: bool) -> Any:
            made: dict[int, Tensor] = {}

            def leaf(array: Any) -> Tensor:
                if id(array) not in made:
                    placed = converted(array, self.config.device, self.dtype, copy=True)
                    made[id(array)] = framework.leaf(placed, differentiable and is_float(placed.dtype))
                    if made[id(array)].requires_grad:
                        sources.append(made[id(array)])
                        made[id(array)] = framework.writable(sources[-1])
                return made[id(array)]

            return map_arrays(value, leaf)

        args, kwargs = bring((self.problem.args, self.problem.kwargs), self.problem.input_gradients)
        return args, kwargs, bring(self.problem.target, False), sources

    def begin(self) -> tuple[tuple[Any, ...], dict[str, Any], Any, list[Tensor]]:
        """`inputs`, made unwatched, and the random state that the run starts from."""
        with paused(self.watch):
            inputs = self.inputs()
        if start := self.problem.start:
            set_random_state(self.framework, self.config.device, start.random_state)
        return inputs

    def parameters(self) -> dict[str, Tensor]:
        found = {
            id(tensor): (f"{name}.{key}".lstrip("."), tensor)
            for name, module in walk(self.model)
            for key, tensor in module._parameters.items()
            if tensor is not None and tensor.requires_grad
        }
        return dict(found.values())

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any) -> Any:
        autocast = as_dtype(self.config.autocast) if self.config.autocast else None
        with self.framework.in_modes(Modes(True, autocast), self.config.device):
            result = self.model(*args, **kwargs)
            if self.loss is None:
                return result
            return (
                self.loss(result) if target is None and _takes_one(self.loss) else self.loss(result, target)
            )

    def starting_points(self, result: Any) -> tuple[list[Tensor], list[Any]]:
        """The outputs that backward starts from, and their cotangents."""
        outputs = leaves(result, self.framework.tensor_type)
        if (start := self.problem.start) and start.cotangents is not None:
            given = {name: tensor for name, tensor in outputs.items() if name in start.cotangents}
            places = [(as_device(tensor.device), as_dtype(tensor.dtype)) for tensor in given.values()]
            return [*given.values()], [
                converted(start.cotangents[n], *at, copy=True) for n, at in zip(given, places, strict=True)
            ]
        if LOSS in outputs and not outputs[LOSS].shape:  # the model computes its own loss
            outputs = {LOSS: outputs[LOSS]}
        tensors = list({id(t): t for t in outputs.values() if t.requires_grad}.values())
        generator, cotangents = private_generator(self.problem.seed), []
        for tensor in tensors:
            # A plain sum would give zero gradients through softmax and norms.
            values = np.ones(tuple(tensor.shape), float32)
            if values.size > 1 and self.loss is None:
                values = generator.standard_normal(values.shape, float32)
                values *= min(1.0, _LARGEST_COTANGENT / values.size**0.5)
            scaled = np.asarray(values * self.config.loss_scale)
            cotangents.append(converted(scaled, as_device(tensor.device), as_dtype(tensor.dtype)))
        return tensors, cotangents


def _takes_one(loss: Module) -> bool:
    try:
        inspect.signature(getattr(loss, "function", loss.forward)).bind(None, None)
    except TypeError:
        return True
    except ValueError:  # a built-in function has no signature
        return False
    return False
