"""Compare one model under pairs of configurations, reusing a side that did not change."""

import copy
import math
from collections.abc import Callable, Iterator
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
)
from gradlab.backend.dtypes import as_dtype
from gradlab.compare.inspector import RUN_LOCK, LiveInspector
from gradlab.compare.pipeline import Progress, diagnose
from gradlab.compare.request import Request
from gradlab.compare.runs import Runs
from gradlab.compare.selection import Selection
from gradlab.explain import reruns, whole
from gradlab.judge.alarm import Alarm
from gradlab.judge.checks import underflow
from gradlab.judge.measure.sides import Sides
from gradlab.replay.engine import StepHook, engine_for
from gradlab.report import Finding, Report
from gradlab.report.builder import build_report
from gradlab.report.findings import Whole
from gradlab.stats import statistics_gpu
from gradlab.stats.arrays import compare_arrays
from gradlab.stats.readback import reading_in_batches
from gradlab.trace.call import LOSS

_MOST_CONFIRMED = 3  # findings. Each fix takes a comparison of its own

_DRAWS_DIFFER = (
    "The whole model's error was not measured, because a fused op draws different random numbers, such as "
    "dropout masks, in the two runs. Compare in eval mode to measure it."
)


@dataclass(frozen=True)
class Drift:
    """Both sides after one more optimizer step."""

    tested_loss: float
    reference_loss: float
    # Of all together. A bias whose true gradient is zero wanders by rounding alone, and harms nothing.
    weights: float
    by_parameter: dict[str, float] = field(default_factory=dict)  # each one's share of that, squared


class Comparer:
    def __init__(self, request: Request, framework: str = "") -> None:
        self.separate_models = request.reference_model is not None
        given = request.inputs, request.loss, request.target, request.seed, request.start
        self.engine = self.reference_engine = engine_for(request.model, *given, framework)
        self.seed = self.engine.task.seed
        if self.separate_models:
            self.reference_engine = engine_for(request.reference_model, *given, self.engine.name)
        self.selection = Selection(
            self.engine.layer_names(), request.include, request.exclude, request.accept
        )
        self._runs = Runs(self.engine, self.reference_engine, self.seed)

    @property
    def names_agree(self) -> bool:
        """Whether the reference model's layers can be found by name, or has none to find."""
        mine, theirs = (
            set(engine.layer_names()) - {"", LOSS} for engine in (self.engine, self.reference_engine)
        )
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
        on_verdict: Callable[[Report], None] | None = None,
    ) -> Report:
        """A fix is tried on its layer, and confirmed by comparing the whole model again.

        That takes longest, so `on_verdict` is given the report before it.
        """
        on, against = self.configs(on, against)
        try:
            with RUN_LOCK, self.engine.guarded({on.device, against.device}), reading_in_batches():
                progress = progress or (lambda done, total: None)
                report, alarms = self._judge(on, against, progress, try_fixes, try_fixes and confirm_fixes)
                if on_verdict and try_fixes and any(map(_has_fix_to_try, alarms)):
                    on_verdict(report)
                if try_fixes:
                    report = replace(
                        report, findings=self._with_fixes(report, alarms, progress, confirm_fixes)
                    )
                return report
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

    def _judge(
        self, on: Config, against: Config, progress: Progress, try_fixes: bool, name_sources: bool
    ) -> tuple[Report, list[Alarm]]:
        progress(0, 1)
        if array_device(on.device) != "cpu":
            statistics_gpu.prepare(as_dtype(on.autocast or on.dtype), current_card())
        sides = self.sides(on, against)
        results = diagnose(sides, self.selection, progress, try_fixes, partial(self._runs.record, on))
        summary = whole.sum_up(sides, results.shares, results.steps, results.alarms)
        if sides.draws_differ and math.inf not in (summary.output, summary.gradients):
            summary = Whole(reason=_DRAWS_DIFFER)
        elif name_sources and not any(alarm.finding.severity == "error" for alarm in results.alarms):
            summary = whole.with_sources(summary, sides, results.shares, self.engine.record_ends)
        findings = [alarm.finding for alarm in results.alarms]
        report = build_report(
            self.engine.kind,
            on,
            against,
            results.steps,
            [self.selection.mark(f if f.cause == "tf32" else replace(f, remedies=())) for f in findings],
            results.unexamined,
            seed=self.seed,
            notes=self.engine.notes + results.notes,
            environment=self.engine.environment(on, against),
            inspector=LiveInspector(lambda: self.sides(on, against)),
            whole=replace(summary, padded=sides.ends.padded),
            left_out=results.left_out,
        )
        return report, results.alarms

    def _with_fixes(
        self, report: Report, alarms: list[Alarm], progress: Progress, confirm: bool
    ) -> list[Finding]:
        on, rerun = report.on, partial(self._rerun, report.against, progress)
        findings, before = [], [alarm.finding for alarm in alarms]
        fixable = [alarm for alarm in alarms if alarm.finding.remedies and alarm.finding.cause != "tf32"]
        confirmed = sorted(fixable, key=lambda alarm: alarm.finding.severity)[: _MOST_CONFIRMED * confirm]
        for alarm in alarms:
            finding = alarm.finding
            if _loses_gradients(alarm):
                finding = reruns.try_loss_scale(finding, report.steps, on, lambda config: rerun(config, {}))
            elif alarm in fixable:
                finding = reruns.confirm(alarm, before, on, rerun if alarm in confirmed else None)
            findings.append(self.selection.mark(finding))
        return findings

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
            gaps = {
                name: math.inf if pair.disagreements else pair.error_squares for name, pair in pairs.items()
            }
            gap, size = sum(gaps.values()), sum(pair.squares for pair in pairs.values())
            if step:
                shares = {name: share / (gap or 1) for name, share in gaps.items()}
                yield Drift(loss, true_loss, math.sqrt(gap / (size or 1)), shares)


def _loses_gradients(alarm: Alarm) -> bool:
    return alarm.group == underflow.GROUPS["backward"] and alarm.finding.severity == "error"


def _has_fix_to_try(alarm: Alarm) -> bool:
    tried_on_model = (
        remedy.worked and remedy.kind in ("dtype", "epsilon") for remedy in alarm.finding.remedies
    )
    return _loses_gradients(alarm) or any(tried_on_model)
