"""A model with its inputs and its loss, from which runs are recorded."""

import itertools
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.devices import array_device, on_device
from gradlab.backend.dtypes import as_dtype, float32, float64, is_float
from gradlab.backend.jit import quick_compiles
from gradlab.capture.policy import CapturePolicy, StatsOnly, Window
from gradlab.frameworks import framework_for, frameworks
from gradlab.frameworks.events import private_run
from gradlab.frameworks.modules import (
    count_weights,
    entries,
    is_from,
    is_heavy,
    join,
    layers_of,
    main_dtype,
    walk,
    weights_of,
)
from gradlab.frameworks.object_graph import ObjectGraph
from gradlab.frameworks.protocols import Module, OpHooks, Tensor
from gradlab.frameworks.randomness import host_state, set_host_state
from gradlab.frameworks.tree import arrays_in, leaves
from gradlab.kernels.layout import converted, differing
from gradlab.replay.copying import Copier, Placement, adapted
from gradlab.replay.instrument import Instrument
from gradlab.replay.padding import real_positions
from gradlab.replay.precision import planned_layers
from gradlab.replay.recorder import Draws, ReplayRecorder
from gradlab.replay.reference import Reference
from gradlab.replay.run import Run
from gradlab.replay.task import (
    Arguments,
    Task,
    as_arguments,
    as_arrays,
    as_module,
    is_numbers,
    labels_among,
    require_weights,
    with_counts_on_host,
)
from gradlab.trace.call import LOSS, Arrays, Call, Crash, Diverged, Listener, Start

LARGE = 1 << 22  # elements of weights and inputs, above which only statistics of the reference run are kept
_REFUSAL = re.compile("requires.grad|derivative for .* is not implemented")
_WANTS_HOST = re.compile("CPU int64 tensor|to be on cpu")  # for example, for the lengths of packed sequences

Exceptions = dict[str, Placement]
StepHook = Callable[[Any, Any, dict[str, Any]], None]  # given the framework, the optimizer and the weights
Fallbacks = dict[str, tuple[Crash, str]]


class Engine:
    def __init__(self, task: Task) -> None:
        framework = self._framework = task.framework
        self.name, self.version, self.kind = framework.name, framework.version, framework.kind(task.model)
        self._layers = layers_of(framework, task.model)
        self._weights, self._heavy, self._loss = count_weights(task.model), is_heavy(task.model), task.loss
        reach = task.objects
        compiled = any(map(framework.is_compiled, self._layers.values()))
        self.notes: list[str] = []  # how the copy differs from the model
        self._compiles = bool(reach.compiled)
        model, loss, hooks = self._snapshot(task, reach)
        streams = not compiled and any(map(framework.is_on_disk, weights_of(task.model).values()))
        self._task = replace(task, model=model, loss=loss, hooks=hooks, streams=streams)

    def _snapshot(self, task: Task, reach: ObjectGraph) -> tuple[Module, Module, Any]:
        """Copy the model, because a report replays steps later, when the model may have changed.

        Very large weights are not copied.
        """
        framework, heavy = task.framework, self._heavy
        earlier = {id(tensor): value for tensor, value in (task.start.buffers if task.start else ())}

        def place(tensor: Tensor) -> Tensor:
            tensor = earlier.get(id(tensor), tensor)
            return tensor if heavy else framework.placed(tensor, None, None)

        copier = Copier(framework, reach, place)
        copier.compile_alike(runs=False)
        return copier(task.model), copier(task.loss), copier(task.hooks)

    def with_attributes(self, layer: str, attributes: Mapping[str, Any]) -> "Engine":
        other = Engine(self._task)
        modules = layers_of(self._framework, other._task.model) | {LOSS: other._task.loss}
        vars(modules[layer]).update(attributes)
        return other

    @property
    def task(self) -> Task:
        return self._task

    @property
    def dtype(self) -> np.dtype:
        task = self._task
        if root := planned_layers(task.model).get(""):
            return root.outside or root.inside
        given = (array.dtype for array in arrays_in((task.args, task.kwargs)) if is_float(array.dtype))
        return main_dtype(task.framework, task.model) or next(given, float32)

    @property
    def best_device(self) -> str:
        return self._framework.best_device(self._task.model)

    def require(self, config: Config) -> None:
        self._framework.require_device(config)

    def environment(self, *configs: Config) -> dict[str, str]:
        """For a report: the versions, and the name of the first GPU among the configs."""
        found = {"engine": f"{self.name} {self.version}", "python": platform.python_version()}
        gpus = [config.device for config in configs if config.device != "cpu"]
        return found | ({"gpu": self._framework.device_name(gpus[0])} if gpus else {})

    @contextmanager
    def guarded(self, devices: set[str]) -> Iterator[None]:
        """All runs and replays of one report happen inside this."""
        # Or the CPU, if no config uses a GPU.
        framework, gpu = self._framework, max(map(array_device, devices))
        with (
            framework.guarding_switches(),
            framework.sharing_memory(gpu),
            np.errstate(all="ignore"),
            on_device(gpu),
            quick_compiles(gpu),
        ):
            yield

    def layer_names(self) -> list[str]:
        return [*self._layers, *self._task.hooks] + [LOSS] * (self._task.loss is not None)

    def real_positions(self, shape: tuple[int, ...]) -> np.ndarray | None:
        return real_positions(self._task, shape)

    def layer(self, call: Call) -> Any:
        module: Any = self._loss if call.is_loss else self._layers.get(call.layer)
        return module.function if is_from("gradlab.frameworks", type(module)) else module

    def with_plan(self, config: Config) -> Config:
        planned = {
            name: layer for name, layer in planned_layers(self._task.model).items() if not layer.is_default
        }
        wider = {
            name: casts
            for name, casts in planned.items()
            if casts.inside.itemsize > as_dtype(config.autocast or config.dtype).itemsize
        }
        layers = {name: casts.inside.name for name, casts in wider.items()} | dict(config.layers)
        kept = {name for name, casts in wider.items() if casts.outside is None} | set(config.keep_wide)
        return replace(config, layers=layers, keep_wide=tuple(kept))

    def record(self, config: Config, only: set[str] | None = None, listener: Listener | None = None) -> Run:
        """Run under exactly `config`. Layers outside `only` count as their parent's code."""
        record = partial(self._record, config, CapturePolicy, only=only, listener=listener)
        run = record()
        drew = [call for call in run.calls if call.random and (call.compiled or not call.builtin)]
        if not self._task.recompiles and any(call.compiled or self._compiles for call in drew):
            self._task = replace(self._task, recompiles=True)
            run.release()
            return self.record(config, only, listener)
        if hidden := {call.layer for call in run.calls if call.builtin and call.summary.hidden_draws}:
            # cuDNN's recurrent layers do not expose their dropout masks, so they run without dropout.
            layers = layers_of(self._framework, self._task.model)
            if names := sorted(name for name in hidden & layers.keys() if vars(layers[name]).get("dropout")):
                for name in names:
                    layers[name].dropout = 0.0
                    self.notes.append(
                        f"{name or 'The model'} runs with its dropout off, since a fused op hides the masks."
                    )
                self._task = replace(self._task)  # its objects have changed
                return self.record(config, only, listener)
        if (
            run.crash
            and not (self._task.tracked_inputs or self._task.refusal)
            and _REFUSAL.search(run.crash.summary)
        ):
            # gradlab asked for the inputs' gradients, not the user, and some models do not support them.
            self._task = replace(self._task, refusal=run.crash.summary)
            if not (retry := record()).crash:
                return retry
            self._task = replace(self._task, refusal=None)
        return run

    def record_ends(self, config: Config) -> Run:
        """A run that keeps only its outputs and the sketches of its parameters' gradients."""
        return self._record(config, partial(Window, set(), 1.0))

    def run_inside(
        self,
        config: Config,
        block: Callable[[Any], AbstractContextManager[Any]],
        backward: bool,
        given: Arrays | None = None,
    ) -> Any:
        """`given` has the gradients that backward starts from, by output."""
        instrument = Instrument(self._task, config)
        running = instrument.running(
            OpHooks(), device=config.device, tf32=config.tf32, eager=False, seed=self._task.seed
        )
        with running, block(instrument.model) as result:
            args, kwargs, target, sources = instrument.begin()
            returned = instrument.forward(args, kwargs, target)
            outputs, cotangents = instrument.starting_points(returned)
            if given:
                named = leaves(returned, self._framework.tensor_type, "output", objects=False)
                named = {n: t for n, t in named.items() if n in given and given[n].shape == tuple(t.shape)}
                outputs, device = [t for t in named.values() if t.requires_grad], array_device(config.device)
                cotangents = [
                    converted(given[name], device, self._framework.outline(tensor).dtype, copy=True)
                    for name, tensor in named.items()
                    if tensor.requires_grad
                ]
            if backward and outputs:
                self._framework.backward(outputs, cotangents, [*sources, *instrument.parameters().values()])
        instrument.release()
        return result

    def reference(
        self, config: Config, scale: float, tested: Run | None, only: set[str] | None = None
    ) -> Reference | None:
        """Run with the random numbers of `tested`, and each layer as close to `config` as it can go.

        A large model's reference can be made before the tested run takes memory. None if it needs that run.
        """
        task, like = self._task, Draws()
        if tested:
            if task.refusal != tested.refusal:  # the other model may have rejected input gradients
                self._task = replace(task, refusal=tested.refusal)
            like = {call.key: call.summary for call in tested.calls + tested.hook_calls if call.summary.draws}
        size = self._weights + sum(array.size for array in arrays_in((task.args, task.kwargs)))
        large = size > LARGE and only is None and not (config.autocast or (tested and tested.crash))
        attempts = [(StatsOnly, frugal) for frugal in dict.fromkeys((self._heavy, False)) if large]
        for policy, frugal in [*attempts, *[(CapturePolicy, False)] * bool(tested)]:
            record = partial(self._record, config, like=like, only=only, frugal=frugal)
            run, exceptions, fallbacks = self._with_fallbacks(
                partial(record, partial(policy, scale)), config, tested, frugal
            )
            if tested is None and (run.crash or any(call.random for call in run.calls + run.hook_calls)):
                return None
            if run.replayable or not run.crash:
                again = partial(_record_again, partial(record, exceptions=exceptions))
                return Reference(run, scale, again, fallbacks)
        return None

    def _record(self, config: Config, policy: Callable[[], CapturePolicy], **options: Any) -> Run:
        before, run = host_state(), self._record_once(config, policy, **options)
        if not (self._task.borrows or run.crash or options.get("listener")) and host_state() != before:
            # Either another thread drew, or this run did. Only the latter changes the run's results.
            again = self._record_once(config, partial(Window, set(), 1.0), **options)
            if differing({name: (a, again.outputs.get(name, a)) for name, a in run.outputs.items()}):
                set_host_state(before)
                self._task = replace(self._task, borrows=True)
                return self._record(config, policy, **options)
        task = self._task
        # gradlab moved the inputs to the device, not the user, and some must stay on the host.
        if not (run.crash and _WANTS_HOST.search(run.crash.summary)):
            return run
        for variant in with_counts_on_host(task):
            self._task = variant
            retry = self._record_once(config, policy, **options)
            if not (retry.crash and retry.crash.phase == "forward"):
                return retry
        self._task = task
        return run

    def _record_once(
        self,
        config: Config,
        policy: Callable[[], CapturePolicy],
        like: Draws | None = None,
        listener: Listener | None = None,
        **options: Any,
    ) -> Run:
        lifted = like is not None and config.dtype == "float64"
        instrument = Instrument(self._task, config, lifted=lifted, streams=self._task.streams, **options)
        recorder = ReplayRecorder(instrument, policy(), like, listener)
        try:
            recorder.run_model()
        except BaseException:
            instrument.release()
            raise
        return Run(recorder)

    def _with_fallbacks(
        self, record: Callable[..., Run], config: Config, tested: Run | None, frugal: bool
    ) -> tuple[Run, Exceptions, Fallbacks]:
        """A layer that cannot run under `config` falls back, by dtype and by device, towards the tested
        configuration.
        """
        home, there = (
            (side.device, as_dtype(side.dtype)) for side in (config, tested.config if tested else config)
        )
        places = ((device, dtype) for dtype in (home[1], float32, there[1]) for device in (home[0], there[0]))
        ladder = [place for place in dict.fromkeys(places) if place != home and tested]
        failed = tested and tested.crash and tested.crash.call
        exceptions: Exceptions = {}
        rungs: dict[str, int] = {}
        reasons: dict[str, Crash] = {}
        while True:
            run = record(exceptions=dict(exceptions))
            crash, stuck = run.crash, run.crash and run.crash.call
            if (
                not (crash and stuck and tested)
                or (failed and failed.layer == stuck.layer)
                or rungs.get(stuck.layer, 0) == len(ladder)
                or isinstance(crash.error, Diverged)
                or (frugal and crash.phase == "backward")
            ):
                return run, exceptions, {name: (why, run.departures[name]) for name, why in reasons.items()}
            # Layers of one class share their kernels, so trying them one by one would only take longer.
            alike = {call.layer for call in tested.calls if call.kind == stuck.kind != "Lambda"}
            reasons.setdefault(stuck.layer, Crash(crash.phase, crash.error.with_traceback(None)))
            rung = rungs.get(stuck.layer, 0)
            for name in alike | {stuck.layer}:
                exceptions[name], rungs[name] = ladder[rung], rung + 1

    def train(
        self, config: Config, optimizer: str, rate: float, tested: bool, before_step: StepHook | None = None
    ) -> Iterator[tuple[float, Arrays]]:
        lifted = not tested and config.dtype == "float64"
        instrument = Instrument(self._task, config, only=set(config.layers), lifted=lifted)
        framework, parameters = instrument.framework, instrument.parameters()
        if not parameters:
            raise ValueError("This model has no parameters to train. Add a layer that has weights.")
        stepper = framework.optimizer(optimizer, list(parameters.values()), rate)
        for seed in itertools.count(self._task.seed):
            hooks = OpHooks(lifted=lifted)
            with instrument.running(
                hooks, device=config.device, tf32=config.tf32, eager=not tested, seed=seed
            ):
                outputs, cotangents = instrument.starting_points(instrument.forward(*instrument.inputs()[:3]))
                if len(outputs) != 1 or cotangents[0].size != 1:
                    raise ValueError("Training needs a loss that is one number. Pass `loss` and `target`.")
                grads = framework.gradients(outputs, cotangents, list(parameters.values()))
                for parameter, grad in zip(parameters.values(), grads, strict=True):
                    if grad is not None and config.loss_scale != 1:
                        grad = converted(converted(grad, None, float64) / config.loss_scale, None, grad.dtype)
                    framework.set_grad(parameter, grad)
                loss = float(converted(framework.array(outputs[0]), "cpu", float64).sum())
            yield loss, {name: framework.array(parameter) for name, parameter in parameters.items()}
            if before_step:
                before_step(framework, stepper, parameters)
            with private_run():
                stepper.step()


def _record_again(record: Callable[..., Run], policy: CapturePolicy, listener: Listener | None) -> Run:
    return record(lambda: policy, listener=listener)


def engine_for(
    model: Any, inputs: Any, loss: Any, target: Any, seed: int, start: Start | None = None, name: str = ""
) -> Engine:
    """`name` picks the framework for a plain function whose inputs are arrays."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    framework, seed = framework_for(model, inputs), int(seed)
    if not isinstance(model, framework.module_type):
        framework = next((framework for framework in frameworks() if framework.name == name), framework)
    if loss is None and target is not None:
        raise ValueError("A target was given without a loss. Pass `loss` too, such as cross_entropy.")
    if loss is not None and (isinstance(loss, type) or not callable(loss)):
        raise TypeError(f"`loss` must be a function loss(output, target) or a loss object, not {loss!r}.")
    given_whole, model = isinstance(model, framework.module_type), as_module(framework, model)
    if framework.is_sharded(model):
        if not given_whole:
            raise TypeError("This function calls a sharded model. Pass that module itself, on every rank.")
        model = framework.gathered(model)
    model, loss = adapted(framework, model, as_module(framework, loss, model))
    require_weights(framework, model)
    given, target = (
        as_arguments(framework, model, inputs),
        np.asarray(target) if is_numbers(target) else target,
    )
    (args, kwargs, target), forms = as_arrays(frameworks(), (*given, target))

    def tracked(value: Any) -> bool:
        return any(leaf.requires_grad for leaf in leaves(value, framework.tensor_type).values())

    theirs, copies = (
        labels_among(framework, model, arguments) for arguments in (given, Arguments(args, kwargs))
    )
    labels = frozenset(() if tracked(theirs) else map(id, arrays_in(copies)))
    hooks = {
        join(name, key): found
        for name, module in walk(model)
        for key, weight in entries(module._parameters)
        if (found := framework.autograd.parameter_hooks(weight))
    }
    return Engine(
        Task(
            framework, model, args, kwargs, loss, target, seed, start, hooks, forms, labels, tracked([*given])
        )
    )
