"""The engine protocol, for any framework whose models are trees of modules."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.dtypes import as_dtype, float32, float64, is_float
from gradlab.engines.framework import Watch
from gradlab.engines.instrument import Instrument, Problem
from gradlab.engines.layout import converted
from gradlab.engines.modules import Placement, is_from, main_dtype, walk
from gradlab.engines.precision import planned_layers
from gradlab.engines.protocol import LOSS, Arrays, Call, CallKey, Crash, Run, Skim, Survey
from gradlab.engines.run import RecordedRun
from gradlab.engines.tree import arrays_in


def _draws(run: Run) -> dict[CallKey, Survey]:
    surveys = {call.key: run.survey(call) for call in run.calls if call.random}
    return {key: survey for key, survey in surveys.items() if survey.draws}


class ModuleEngine:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.name, self.version = problem.framework.name, problem.framework.version
        self.kind = problem.framework.kind(problem.model)

    @property
    def dtype(self) -> np.dtype:
        problem = self._problem
        if root := planned_layers(problem.model).get(""):
            return root.outside or root.inside
        given = (array.dtype for array in arrays_in((problem.args, problem.kwargs)) if is_float(array.dtype))
        return main_dtype(problem.framework, problem.model) or next(given, float32)

    @property
    def size(self) -> int:
        problem = self._problem
        weights = sum(math.prod(weight.shape) for weight in problem.model.parameters())
        return weights + sum(array.size for array in arrays_in((problem.args, problem.kwargs)))

    def layer_names(self) -> list[str]:
        is_compiled = self._problem.framework.is_compiled
        layers = walk(self._problem.model, enter=lambda parent, _: not is_compiled(parent))
        return [name for name, _ in layers] + [LOSS] * (self._problem.loss is not None)

    def layer(self, call: Call) -> Any:
        problem = self._problem
        module: Any = problem.loss if call.is_loss else dict(walk(problem.model)).get(call.layer)
        return module.function if is_from("gradlab.engines", type(module)) else module

    def with_plan(self, config: Config) -> Config:
        planned = {name: it for name, it in planned_layers(self._problem.model).items() if not it.is_default}
        wider = {
            name: it for name, it in planned.items() if it.inside.itemsize > as_dtype(config.dtype).itemsize
        }
        layers = {name: casts.inside.name for name, casts in wider.items()} | dict(config.layers)
        kept = {name for name, casts in wider.items() if casts.outside is None} | set(config.keep_wide)
        return replace(config, layers=layers, keep_wide=tuple(kept))

    def record(self, config: Config, only: set[str] | None = None) -> Run:
        run = RecordedRun(Instrument(self._problem, config, only=only))
        if run.crash and self._problem.input_gradients and re.search("requires.grad", run.crash.summary):
            # Asking for the inputs' gradients was our idea, and some models refuse it.
            problem = replace(self._problem, input_gradients=False)
            if not (retry := RecordedRun(Instrument(problem, config, only=only))).crash:
                self._problem, run = problem, retry
        return run

    def skim_reference(self, config: Config, scale: float, tested: Run | None) -> Skim | None:
        if (skim := self._problem.framework.skim) is None or config.autocast:
            return None
        instrument = Instrument(self._problem, config, lifted=config.dtype == "float64")
        return skim(instrument, tested and _draws(tested), scale)

    def record_reference(self, config: Config, tested: Run, only: set[str] | None = None) -> Run:
        like, failed = _draws(tested), tested.crash.call if tested.crash else None
        home, there = (
            (config.device, as_dtype(config.dtype)),
            (tested.config.device, as_dtype(tested.config.dtype)),
        )
        nearest = itertools.product((home[1], float32, there[1]), (home[0], there[0]))
        ladder = [
            place for place in dict.fromkeys((device, dtype) for dtype, device in nearest) if place != home
        ]

        exceptions: dict[str, Placement] = {}
        rungs: dict[str, int] = {}
        reasons: dict[str, Crash] = {}
        while True:
            instrument = Instrument(
                self._problem, config, only=only, lifted=home[1] == float64, exceptions=exceptions
            )
            run = RecordedRun(instrument, like)
            stuck = run.crash.call if run.crash else None
            if (
                run.crash is None
                or stuck is None
                or (failed and failed.layer == stuck.layer)
                or rungs.get(stuck.layer, 0) == len(ladder)
            ):
                run.fallbacks = {name: (crash, run.departures[name]) for name, crash in reasons.items()}
                return run
            # Layers of one class share their kernels, so trying them one by one would only take longer.
            alike = {call.layer for call in tested.calls if call.kind == stuck.kind != "Lambda"}
            reasons.setdefault(stuck.layer, run.crash)
            rung = rungs.get(stuck.layer, 0)
            for name in alike | {stuck.layer}:
                exceptions[name], rungs[name] = ladder[rung], rung + 1

    def train(
        self, config: Config, optimizer: str, rate: float, tested: bool
    ) -> Iterator[tuple[float, Arrays]]:
        lifted = not tested and config.dtype == "float64"
        instrument = Instrument(self._problem, config, only=set(config.layers), lifted=lifted)
        framework, parameters = instrument.framework, instrument.parameters()
        if not parameters:
            raise ValueError("This model has no parameters to train. Add a layer that has weights.")
        stepper = framework.optimizer(optimizer, list(parameters.values()), rate)
        for seed in itertools.count(self._problem.seed):
            watch = Watch(lifted=lifted)
            with instrument.running(
                watch, device=config.device, tf32=config.tf32, eager=not tested, seed=seed
            ):
                outputs, cotangents = instrument.starting_points(instrument.forward(*instrument.inputs()[:3]))
                if len(outputs) != 1 or cotangents[0].size != 1:
                    raise ValueError("Training needs a loss that is one number. Pass `loss` and `target`.")
                grads = framework.gradients(outputs, cotangents, list(parameters.values()))
                for parameter, grad in zip(parameters.values(), grads, strict=True):
                    if grad is not None and config.loss_scale != 1:
                        grad = converted(converted(grad, None, float64) / config.loss_scale, None, grad.dtype)
                    framework.set_grad(parameter, grad)
                stepper.step()
                loss = float(converted(framework.array(outputs[0]), "cpu", float64).sum())
            yield loss, {name: framework.array(parameter) for name, parameter in parameters.items()}
