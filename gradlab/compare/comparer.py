"""Compare one model under pairs of configurations, reusing a side that did not change."""

import copy
import math
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.cuda import current_card
from gradlab.backend.devices import (
    DeviceError,
    array_device,
    lost_the_gpu,
    on_device,
)
from gradlab.backend.dtypes import as_dtype
from gradlab.backend.jit import quick_compiles
from gradlab.compare.inspector import RUN_LOCK, LiveInspector
from gradlab.compare.pipeline import Progress, diagnose
from gradlab.compare.request import Request
from gradlab.compare.runs import Runs
from gradlab.compare.selection import Selection
from gradlab.explain import reruns
from gradlab.judge.checks import underflow
from gradlab.judge.measure.sides import Sides
from gradlab.replay.engine import engine_for
from gradlab.report import Report
from gradlab.stats import statistics_gpu
from gradlab.stats.arrays import compare_arrays
from gradlab.stats.readback import reading_in_batches
from gradlab.trace.call import LOSS, Start, StepHook

_MOST_CONFIRMED = 3  # findings. Each fix takes a comparison of its own


@dataclass(frozen=True)
class Drift:
    """Both sides after one more optimizer step."""

    tested_loss: float
    reference_loss: float
    # Of all together. A bias whose true gradient is zero wanders by rounding alone, and harms nothing.
    weights: float
    by_parameter: dict[str, float] = field(default_factory=dict)  # each one's share of that, squared


class Comparer:
    def __init__(self, request: Request, start: Start | None = None, framework: str = "") -> None:
        """The request's two configurations are left to each call."""
        if not isinstance(request.seed, int | np.integer) or request.seed < 0:
            raise ValueError(f"seed must be a whole number, 0 or more, not {request.seed!r}.")
        self.seed, self.separate_models = int(request.seed), request.reference_model is not None
        given = request.inputs, request.loss, request.target, self.seed, start
        self.engine = self.reference_engine = engine_for(request.model, *given, framework)
        if self.separate_models:
            self.reference_engine = engine_for(request.reference_model, *given, self.engine.name)
        self.selection = Selection(
            self.engine.layer_names(), request.include, request.exclude, request.accept
        )
        self._runs = Runs(self.engine, self.reference_engine, self.seed)

    @property
    def names_agree(self) -> bool:
        """Whether the reference model's layers can be found by name, or has none to find."""
        mine, theirs = (set(it.layer_names()) - {"", LOSS} for it in (self.engine, self.reference_engine))
        return 2 * len(mine & theirs) >= min(len(mine), len(theirs))

    def configs(self, on: Config | str | None, against: Config | str) -> tuple[Config, Config]:
        dtype = self.engine.dtype.name
        device = self.engine.best_device
        on = Config(device, dtype) if on is None else Config.parse(on, device=device, dtype=dtype)
        against = Config.parse(against, device="cpu", dtype="float64")
        for config in (on, against):
            self.engine.require(config)
            self.selection.require_layers(config.layers)
        return self.engine.with_plan(on), against

    def sides(self, on: Config, against: Config) -> Sides:
        return self._runs.sides(on, against)

    def forget(self) -> None:
        self._runs.forget()

    def report(
        self,
        on: Config | str | None = None,
        against: Config | str = "cpu/float64",
        progress: Progress | None = None,
        *,
        try_fixes: bool = True,
        confirm_fixes: bool = True,
    ) -> Report:
        """A fix is tried on its layer, and confirmed by comparing the whole model again."""
        on, against = self.configs(on, against)
        gpu = max(array_device(on.device), array_device(against.device))  # or the CPU, if both are there
        try:
            with (
                RUN_LOCK,
                self.engine.guarded({on.device, against.device}),
                np.errstate(all="ignore"),
                on_device(gpu),
                quick_compiles(gpu),
                reading_in_batches(),
            ):
                return self._report(
                    on, against, progress or (lambda done, total: None), try_fixes, confirm_fixes
                )
        except MemoryError as error:
            self.forget()
            raise MemoryError(
                f"There is not enough memory to compare {on} against {against} "
                f"({str(error).partition(chr(10))[0]}). "
                "A comparison keeps each layer's input and gradient. Use a smaller batch, "
                "or put the reference on the device that has more memory."
            ) from None
        except Exception as error:
            if (reason := lost_the_gpu(error)) and not isinstance(error, DeviceError):
                raise DeviceError(
                    f"A kernel failed ({reason}), and this process cannot use the GPU again. The usual "
                    "cause is an index or a class label out of range. Restart Python and compare with "
                    "on='cpu', which names the layer; or set CUDA_LAUNCH_BLOCKING=1 first, and the "
                    "traceback shows the line."
                ) from error
            raise

    def _report(
        self, on: Config, against: Config, progress: Progress, try_fixes: bool, confirm_fixes: bool
    ) -> Report:
        progress(0, 1)
        if array_device(on.device) != "cpu":
            statistics_gpu.prepare(as_dtype(on.autocast or on.dtype), current_card())
        results = diagnose(self.sides(on, against), self.selection, progress, try_fixes)
        rerun = partial(self._rerun, against, progress)
        findings, before = [], [alarm.finding for alarm in results.alarms]
        fixable = [it for it in results.alarms if it.finding.remedies and it.finding.cause != "tf32"]
        confirmed = sorted(fixable, key=lambda it: it.finding.severity)[: _MOST_CONFIRMED * confirm_fixes]
        for alarm in results.alarms:
            finding = alarm.finding
            if try_fixes and alarm.group == underflow.GROUPS["backward"] and finding.severity == "error":
                finding = reruns.try_loss_scale(finding, results.steps, on, lambda it: rerun(it, {}))
            elif alarm in fixable and try_fixes:
                finding = reruns.confirm(alarm, before, on, rerun if alarm in confirmed else None)
            elif alarm in fixable:
                finding = replace(finding, remedies=())
            findings.append(self.selection.mark(finding))
        environment = {
            "engine": f"{self.engine.name} {self.engine.version}",
            "python": platform.python_version(),
        }
        if gpus := [config.device for config in (on, against) if config.device != "cpu"]:
            environment["gpu"] = self.engine.device_name(gpus[0])
        inspector = LiveInspector(lambda: self.sides(on, against))
        return Report(
            self.engine.kind,
            on,
            against,
            results.steps,
            findings,
            self.seed,
            results.notes,
            environment,
            inspector,
            whole=results.whole,
            left_out=results.left_out,
        )

    def _rerun(
        self, against: Config, progress: Progress, on: Config, attributes: dict[str, dict[str, Any]]
    ) -> Report:
        other = copy.copy(self)
        for layer, values in attributes.items():
            self.forget()
            other.engine = other.engine.with_attributes(layer, values)
            other._runs = Runs(
                other.engine, self.reference_engine if self.separate_models else other.engine, self.seed
            )
        other.selection = self.selection.accepting_nothing()
        return other.report(on, against, progress, try_fixes=False)

    def drift(
        self,
        on: Config | str | None,
        against: Config | str,
        steps: int,
        optimizer: str = "SGD",
        rate: float = 0.01,
        before_step: StepHook | None = None,
    ) -> Iterator[Drift]:
        """Train a copy on each side, on this one batch. The hook is for the tested side."""
        if optimizer not in ("SGD", "Adam", "RAdam"):
            raise ValueError(f"Unknown optimizer {optimizer!r}. Use 'SGD', 'Adam' or 'RAdam'.")
        on, against = self.configs(on, against)
        tested = self.engine.train(on, optimizer, rate, tested=True, before_step=before_step)
        reference = self.reference_engine.train(against, optimizer, rate, tested=False)
        for step in range(steps + 1):
            with RUN_LOCK, np.errstate(all="ignore"):
                (loss, mine), (true_loss, theirs) = next(tested), next(reference)
            pairs = {name: compare_arrays(mine[name], theirs[name]) for name in mine if name in theirs}
            gaps = {name: math.inf if it.disagreements else it.error_squares for name, it in pairs.items()}
            gap, size = sum(gaps.values()), sum(it.squares for it in pairs.values())
            if step:
                shares = {name: it / (gap or 1) for name, it in gaps.items()}
                yield Drift(loss, true_loss, math.sqrt(gap / (size or 1)), shares)
