"""A private copy of a model and its loss, under one configuration, with every layer's call intercepted."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.devices import as_device, on_device
from gradlab.backend.dtypes import as_dtype, float32, is_float, limits
from gradlab.backend.seeds import private_generator
from gradlab.frameworks import why_foreign
from gradlab.frameworks.intercept import Tap
from gradlab.frameworks.modules import is_heavy, is_large, layers_of, main_dtype, walk, weights_of
from gradlab.frameworks.object_graph import is_open
from gradlab.frameworks.protocols import Modes, Module, OpHooks, Tensor, TensorMeta, WeightOffload, paused
from gradlab.frameworks.randomness import Randomness
from gradlab.frameworks.tree import is_generator, leaves, map_arrays
from gradlab.kernels.layout import converted
from gradlab.replay.copying import AS_IT_IS, Copier, Placement, placements
from gradlab.replay.padding import real_positions
from gradlab.replay.precision import Casts, nearest, planned_layers, tied_to_wider
from gradlab.replay.task import Task, takes
from gradlab.trace.call import LOSS, Refusal

_LARGEST_COTANGENT = 64.0  # as a norm. With more, the cotangent of a large output would overflow float16


@dataclass(eq=False)
class Site:
    """Where one layer's calls are intercepted."""

    name: str
    module: Module
    plain: Callable[..., Any]  # the module's own call
    placed: Callable[..., Any]  # the same, with the casts that the configuration asks for


Handler = Callable[[Site, tuple[Any, ...], dict[str, Any]], Any]


class Instrument:
    def __init__(
        self,
        task: Task,
        config: Config,
        *,
        only: set[str] | None = None,
        lifted: bool = False,
        exceptions: dict[str, Placement] | None = None,
        frugal: bool = False,
        streams: bool = False,
    ) -> None:
        """A `frugal` copy takes little memory, but its calls cannot be replayed. See `Task.streams`."""
        self.task, self.framework, self.config, self.lifted = task, task.framework, config, lifted
        self.hooks = OpHooks()
        self.handler: Handler | None = None
        self.dtype = as_dtype(config.dtype)
        self.keep_wide = set(config.keep_wide)
        self.exceptions: dict[str, Placement] = {
            name: (config.device, as_dtype(dtype)) for name, dtype in config.layers.items()
        } | (exceptions or {})
        if config.loss_scale > limits(self.dtype).largest:
            self.exceptions.setdefault(LOSS, (config.device, float32))
            self.keep_wide.add(LOSS)

        self.offload: WeightOffload | None = (
            self.framework.offload(task.model, frugal) if frugal or streams else None
        )
        self._tied = tied_to_wider(task.model, self._placement) if self.exceptions else {}
        self._copy()
        self.sites: dict[int, Site] = {}
        self._taps: list[Tap] = []
        self._passed: dict[int, Any] = {}  # the objects that layers were given in this run
        for name, module in layers_of(self.framework, self.model).items():
            if only is None or name in only or name in self._tied or module is self.model:
                self._intercept(name, module)
        if self.loss is not None:
            self._intercept(LOSS, self.loss)

    def exception_for(self, name: str) -> Placement | None:
        return nearest(self.exceptions, name)

    def _placement(self, name: str) -> Placement:
        return self.exception_for(name) or (self.config.device, self.dtype)

    @property
    def departures(self) -> dict[str, str]:
        return {name: f"{device}/{dtype}" for name, (device, dtype) in self.exceptions.items()}

    def _copy(self) -> None:
        task, framework = self.task, self.framework
        cast: Placement = (self.config.device, self.dtype)
        # A model that is in this dtype already keeps the layers that its author left in another.
        as_it_is = not self.lifted and main_dtype(framework, task.model) == self.dtype
        default: Placement = (cast[0], None) if as_it_is else cast
        places = (
            placements(walk(task.loss), lambda _: self.exception_for(LOSS) or cast)
            if task.loss is not None
            else {}
        )
        places |= placements(walk(task.model), lambda name: self.exception_for(name) or default)
        reach = task.objects
        heavy = is_heavy(task.model)
        tables = {id(module._parameters) for _, module in walk(task.model)}

        def place(tensor: Tensor) -> Tensor:
            # Tensors other than weights and buffers are not converted, as with `.to()`.
            where = places.get(id(tensor), default if self.lifted else AS_IT_IS)
            share = heavy and is_large(tensor) and framework.outline(tensor) is not None
            if (
                share
                and self.offload
                and all(id(holder) in tables for holder, _ in reach.holders[id(tensor)])
            ):
                return self.offload.placed(tensor, *where)
            return framework.placed(tensor, *where, share=share)

        copier = Copier(framework, reach, place)
        self.model, self.loss = copier(task.model), copier(task.loss)
        self.parameter_hooks = copier(task.hooks)
        self._modules = {id(twin) for twin in copier.twins.values()}
        self.variables = copier.variables()
        generators = [twin for twin in copier.twins.values() if is_generator(twin)]
        self.randomness = Randomness(framework, self.config.device, generators, self.task.borrows)
        for casts in planned_layers(self.model).values():  # the configuration says where the casts go
            del casts.module.__dict__["_call_impl"]
        copier.compile_alike(runs=True, afresh=task.recompiles)
        if self.offload:
            self.offload.prepare(self.model)

    def _intercept(self, name: str, module: Module) -> None:
        plain = placed = module._call_impl
        if name in self.exceptions or name in self._tied:
            device, dtype = self._placement(name)
            parent = name and name != LOSS and self.exception_for(name.rpartition(".")[0])
            outer_device, outer = parent or (self.config.device, self.dtype)
            assert dtype is not None
            outer = None if name in self.keep_wide else outer
            casts = Casts(self.framework, module, dtype, outer, devices=(device, outer_device))
            casts.is_default, casts.tied = name not in self.exceptions, self._tied.get(name, frozenset())
            placed = partial(self._call_apart, casts, plain)
        if self.offload:
            placed = partial(self.offload.call, module, placed, self.randomness)
        site = self.sites[id(module)] = Site(name, module, plain, placed)
        self._taps.append(Tap(module, partial(self._around, site)))

    def _around(self, site: Site, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Inside vmap or a traced branch, a tensor has no values. The call counts as its parent's code.
        if self.framework.is_tracing():
            return site.placed(*args, **kwargs)
        self._passed |= {id(arg): arg for arg in (*args, *kwargs.values()) if _is_object(arg)}
        return self.handler(site, args, kwargs) if self.handler else site.placed(*args, **kwargs)

    def _call_apart(self, casts: Casts, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a layer that has its own placement. It runs unchanged, even in a lifted run."""
        lifted, self.hooks.lifted = self.hooks.lifted, False
        try:
            return casts.around(call, args, kwargs)
        finally:
            self.hooks.lifted = lifted

    def release(self) -> None:
        """Break the cycles through the intercepted calls, so that memory is freed at once."""
        while self._taps:
            self._taps.pop().remove()
        self.sites.clear()

    @contextmanager
    def running(
        self, hooks: OpHooks, *, device: str, tf32: bool | None, eager: bool, seed: int | None
    ) -> Iterator[None]:
        """With no seed, the random state is left alone: the code must not draw from it."""
        self.hooks = hooks
        hooks.private_draws = seed is not None and not self.framework.draws_alike
        with ExitStack() as stack:
            stack.callback(setattr, self, "handler", None)
            stack.callback(self._passed.clear)
            stack.enter_context(np.errstate(all="ignore"))
            stack.enter_context(on_device(device))
            stack.enter_context(self.framework.running(device, None if hooks.lifted else tf32, eager))
            if seed is not None:
                stack.enter_context(self.randomness.seeded(seed))
            if hooks.needed:
                stack.enter_context(self.framework.watching(hooks))
            yield

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any], Any, list[Tensor]]:
        """Fresh arguments, keyword arguments and target, and the leaves whose gradients are wanted."""
        framework, task, sources = self.framework, self.task, []

        def bring(value: Any, differentiable: bool) -> Any:
            made: dict[int, Tensor] = {}

            def leaf(array: Any) -> Tensor:
                if id(array) not in made:
                    form = task.forms.get(id(array), TensorMeta(None))
                    form = form._replace(device=form.device or self.config.device)
                    dtype = None if form.special is not None and not self.lifted else self.dtype
                    placed = converted(array, form.device, dtype, copy=True)
                    wanted = differentiable and is_float(placed.dtype) and id(array) not in task.labels
                    made[id(array)] = framework.leaf(placed, wanted, form)
                    if made[id(array)].requires_grad:
                        sources.append(made[id(array)])
                        made[id(array)] = framework.writable(sources[-1])
                return made[id(array)]

            return map_arrays(value, leaf)

        args, kwargs = bring((task.args, task.kwargs), not task.refusal)
        return args, kwargs, bring(task.target, False), sources

    def begin(self) -> tuple[tuple[Any, ...], dict[str, Any], Any, list[Tensor]]:
        """Return `inputs`, created without observing ops, and the random state that the run starts from."""
        with paused(self.hooks):
            inputs = self.inputs()
            for generator in filter(is_generator, (*inputs[0], *inputs[1].values())):
                self.randomness.add(generator)
            if start := self.task.start:
                self.randomness.restore(start.random_state)
        return inputs

    def parameters(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in weights_of(self.model).items() if weight.requires_grad}

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any) -> Any:
        autocast = as_dtype(self.config.autocast) if self.config.autocast else None
        with (
            self.framework.in_modes(Modes(True, autocast), self.config.device),
            self.framework.refusing_others(self._modules, self.model),
        ):
            result = self.model(*args, **kwargs)
            if not leaves(result, self.framework.tensor_type) and (reason := why_foreign(result)):
                raise Refusal(reason)
            if self.loss is None:
                return result
            alone = target is None and not takes(self.loss, 2)
            return self.loss(result) if alone else self.loss(result, target)

    def starting_points(self, result: Any) -> tuple[list[Tensor], list[Any]]:
        """The outputs that backward starts from, and their cotangents."""
        outputs = leaves(result, self.framework.tensor_type)
        if (start := self.task.start) and start.cotangents is not None:
            given = {name: tensor for name, tensor in outputs.items() if name in start.cotangents}
            places = [(as_device(tensor.device), as_dtype(tensor.dtype)) for tensor in given.values()]
            return [*given.values()], [
                converted(start.cotangents[n], *at, copy=True) for n, at in zip(given, places, strict=True)
            ]
        if LOSS in outputs and not outputs[LOSS].shape:  # the model computes its own loss
            outputs = {LOSS: outputs[LOSS]}
        # No loss reads a key-value cache, though the model returns the one that its layers filled.
        kind = self.framework.tensor_type
        cached = {id(leaf) for leaf in leaves(list(self._passed.values()), kind).values()}
        cached -= {id(leaf) for leaf in leaves(result, kind, objects=False).values()}
        self._passed.clear()
        outputs = {
            name: output
            for name, output in outputs.items()
            if output.requires_grad and id(output) not in cached
        } or outputs
        flowing = (
            output
            for output in outputs.values()
            if output.requires_grad and self.framework.outline(output) is not None
        )
        tensors = list({id(tensor): tensor for tensor in flowing}.values())
        generator, cotangents = private_generator(self.task.seed), []
        for tensor in tensors:
            # A plain sum would give zero gradients through softmax and norms.
            outline = self.framework.outline(tensor)
            if outline.size > 1 and self.loss is None:
                values = generator.standard_normal(outline.shape, float32)
                values *= min(1.0, _LARGEST_COTANGENT / outline.size**0.5)
                if (real := real_positions(self.task, outline.shape)) is not None:
                    values[~real] = 0  # a loss ignores padding
            else:
                values = np.ones(outline.shape, float32)
            values *= self.config.loss_scale
            cotangents.append(converted(values, as_device(tensor.device), outline.dtype))
        return tensors, cotangents


def _is_object(value: Any) -> bool:
    kind: Any = type(value)
    return is_open(kind) and not callable(value)
