"""`gl.watch`."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

from gradlab.backend import Config
from gradlab.backend.dtypes import float32
from gradlab.frameworks import framework_for
from gradlab.frameworks.modules import main_dtype
from gradlab.frameworks.training import Guard
from gradlab.report import Finding, Report
from gradlab.report.builder import build_report
from gradlab.watch.entries import Entries
from gradlab.watch.fault import TrainingFault, explain_spike, save
from gradlab.watch.moment import StepSnapshot
from gradlab.watch.passes import Passes, Suspect, Trouble
from gradlab.watch.saved_step import SavedStep
from gradlab.watch.updates import Updates

_MOST_SKIPS = 32  # in a row. A scaler that has halved its scale so often is not fighting overflow
_MOST_OPEN = 64  # forward passes that no backward has reached
_TROUBLES = {
    Trouble.FORWARD: "a NaN or Inf in forward",
    Trouble.BACKWARD: "a NaN or Inf among the gradients",
    Trouble.SPIKE: "a gradient spike",
}


class _Late(NamedTuple):
    """An update that was taken before its check, under a guard."""

    moment: StepSnapshot
    guard: Guard
    number: int


class Watch:
    def __init__(
        self,
        model: Any,
        optimizers: list[Any],
        folder: Path,
        every: int,
        spike: float | None,
        stop: bool,
        keep: int,
    ) -> None:
        self.fault: TrainingFault | None = None
        self.count_updates: Callable[[], int] = lambda: self._updates.counts[id(optimizers[0])]
        self._framework = framework_for(model)
        self._model, self._optimizers = self._framework.unwrapped(model), optimizers
        self._folder, self._stop = folder, stop
        self._passes = passes = Passes(self._framework, self._model, every, spike, keep)
        self.history, self.pulses, self.listeners = passes.history, passes.pulses, passes.listeners
        self._device = passes.device
        self._suspect: Suspect | None = None  # the worst pass since the last update
        self._late: _Late | None = None
        self._skips = 0
        self._updates = Updates(self._framework, passes, every)
        self.findings = self._updates.findings  # what did not stop training
        self._hooks = ExitStack()

    @property
    def step(self) -> int:
        """Counts the model's forward passes with gradients, from 0."""
        return self._passes.step

    def __enter__(self) -> Self:
        framework, passes = self._framework, self._passes
        self._hooks.callback(Entries(framework, self._model, self._begin, self._end).remove)
        for optimizer in self._optimizers:
            self._hooks.callback(framework.before_step(optimizer, partial(self._before_update, optimizer)))
            self._hooks.callback(framework.after_step(optimizer, self._after_update))
        self._hooks.callback(lambda: [listener(True) for listener in self.listeners])
        sums = self._updates.follow_gradients()
        own = (
            []
            if framework.keeps_own_gradients
            else framework.on_own_gradients(self._model, passes.keep_gradient)
        )
        self._hooks.callback(lambda: [handle.remove() for handle in (*sums, *own)])
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        with self._hooks:
            if kind is None or issubclass(kind, Exception):
                self._catch_up()
            if kind is None and self._passes.open and not self.fault:
                self._decide(updating=False)
        self._passes.open, self._suspect, self._late = [], None, None

    def loss(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `loss(output, target)`, so that a diagnosis can look inside it too."""
        return self._passes.loss(function)

    def _begin(
        self, name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> StepSnapshot | None:
        if self.fault or not self._framework.modes(self._device).grad:
            self._catch_up()
            return None
        # No update followed those: a scaler skipped it, or gradients are being accumulated.
        if any(it.cotangents for it in self._passes.open) or len(self._passes.open) >= _MOST_OPEN:
            self._decide(updating=False)
        return self._passes.begin(name, module, args, kwargs)

    def _end(self, moment: StepSnapshot, result: Any) -> None:
        self._catch_up()
        self._passes.end(moment, result)

    def _decide(self, updating: bool) -> None:
        latest, earlier = self._passes.worst(), self._suspect
        self._skips = self._skips + 1 if latest.trouble >= Trouble.BACKWARD and not updating else 0
        # A scaler threw the earlier pass away.
        thrown = updating and earlier and earlier.trouble == Trouble.BACKWARD >= latest.trouble
        if thrown and math.isfinite(self._passes.gradient_norm()):
            earlier = None
        self._suspect = earlier if earlier and earlier.trouble >= latest.trouble else latest
        worst, framework = self._suspect.trouble, self._framework
        # Processes meet only at an update: they may make different numbers of passes before it.
        if updating:
            troubles, rank = framework.share(worst, self._device)
        else:
            # A sharded model cannot be put together by one process alone.
            stuck = self._skips >= _MOST_SKIPS and not framework.is_sharded(self._model)
            due = stuck or (worst == Trouble.FORWARD and not framework.is_distributed)
            troubles, rank = [worst if due else 0], 0
        if max(troubles):
            self._raise_alarm(self._suspect, troubles, rank)
        elif not latest.trouble:
            self._passes.spare_buffers = latest.moment.buffers
        self._suspect = self._suspect if worst else None

    # The update

    def _before_update(self, optimizer: Any, skipping: bool, again: bool) -> None:
        if self.fault:
            return
        self._catch_up()
        passes, due = self._passes, self._updates.is_due(optimizer)
        ordinary = not (due or skipping or again or self._suspect or passes.is_sampling)
        if ordinary and self._stop and len(passes.open) == 1 and not self._framework.is_distributed:
            passes.ask(moment := passes.open[0])
            if guard := self._framework.guard_step(optimizer, passes.buffers(), moment.buffers):
                self._late, passes.open = _Late(moment, guard, self.count_updates()), []
                self._updates.count(optimizer)
                return
        self._check_update(optimizer, skipping, again)

    def _after_update(self) -> None:
        if late := self._late:
            late.guard.settle(self._passes.ask(late.moment).on_device, self._passes.largest_sound_norm)

    def _catch_up(self) -> None:
        """Hear how a guarded update went. By the end of the next forward, that keeps no GPU waiting."""
        if self._late:
            later, self._passes.open = self._passes.open, [self._late.moment]
            try:
                self._decide(updating=True)
            finally:
                self._late = None
            self._passes.open = later

    def _check_update(self, optimizer: Any, skipping: bool, again: bool) -> None:
        latest = self._passes.open[-1] if self._passes.open else None
        if latest:
            self._decide(updating=not skipping)
        elif self.step < 0:
            self._without_forward(skipping)
        if skipping or again or self.fault:
            return
        if self._updates.is_due(optimizer):
            self._judge_update(optimizer, latest)
        self._updates.count(optimizer)

    def _without_forward(self, skipping: bool) -> None:
        if not self._updates.counts:
            warnings.warn(
                "gl.watch sees an update, but no forward pass of the model or its children. It can stop a "
                "NaN, but not say where it arose. Watch the module that the loop calls, after compiling it.",
                RuntimeWarning,
                stacklevel=4,
            )
        if not (skipping or math.isfinite(self._passes.gradient_norm())):
            message = f"Update {self.count_updates()} had {_TROUBLES[Trouble.BACKWARD]}, and was not applied."
            self._stop_with(TrainingFault(message, self.step, 0, None, None, None, self.count_updates()))

    def _judge_update(self, optimizer: Any, latest: StepSnapshot | None) -> None:
        findings = self._updates.judge(optimizer)
        error = next((finding for finding in findings if finding.severity == "error"), None)
        troubles, rank = self._framework.share(int(bool(error)), self._device)
        if max(troubles):
            origin = troubles.index(1)
            report = self._report_of(error) if error and rank == origin else None
            self._finish(
                f"Training step {self.step} had an update that is not finite.",
                report,
                latest,
                origin,
                troubles,
            )
        self._updates.warn_of(findings)

    def _report_of(self, finding: Finding) -> Report:
        dtype = main_dtype(self._framework, self._model) or float32
        return build_report(
            self._framework.kind(self._model),
            Config(self._device, dtype.name),
            Config("cpu", "float64"),
            [],
            [finding],
        )

    # A fault

    def _raise_alarm(self, suspect: Suspect, troubles: list[int], rank: int) -> None:
        framework, origin, report, detail = self._framework, troubles.index(max(troubles)), None, ""
        moment = suspect.moment
        if self._late:
            self._late.guard.undo()
        if framework.is_sharded(self._model):
            whole = framework.gathered(self._model, keep=rank == origin)
            moment = replace(moment, module=whole.get_submodule(moment.name))
        if rank == origin:
            try:
                report = moment.diagnose(framework, self._passes.buffers())
                spike = suspect.detail and explain_spike(framework, report, moment)
                detail = f"{suspect.detail}. {spike}".rstrip(". ")
            except Exception as error:  # the other processes are waiting
                detail = f"{suspect.detail}. It could not be diagnosed ({type(error).__name__}: {error})"
        where = f" on rank {origin} of {len(troubles)}" if len(troubles) > 1 else ""
        message = f"Training step {moment.step}{where} had {_TROUBLES[Trouble(max(troubles))]}{detail}."
        self._finish(message, report, moment, origin, troubles)

    def _finish(
        self,
        message: str,
        report: Report | None,
        moment: StepSnapshot | None,
        origin: int,
        troubles: list[int],
    ) -> None:
        step, path, shared = moment.step if moment else self.step, None, len(troubles) > 1
        if moment and self._stop:
            for buffer, value in zip(self._passes.buffers(), moment.buffers, strict=False):
                self._framework.restore(buffer, value)
        saved = (
            SavedStep.of(self._framework, moment, report.on) if report and report.steps and moment else None
        )
        if report:
            report.notes.insert(0, message)
            report.environment |= {"step": str(step)} | ({"rank": str(origin)} if shared else {})
            message += " The weights, buffers and optimizer are as before it." * self._stop
            message += " The loop had moved on: its own counters and scheduler are a step ahead." * bool(
                self._late
            )
            message += f"\n{report.culprit}\n" if report.culprit else " "
            try:
                path = save(report, saved, self._folder, f"gradlab-step{step}" + f"-rank{origin}" * shared)
                message += f"Open it with gl.Lab({'model, ' * bool(saved)}{str(path)!r})."
            except OSError as error:
                message += f"The report could not be saved ({error}). It is in this fault's `.report`."
        if shared:  # no process may end the job before the report is written
            self._framework.share(0, self._device)
        inputs = moment.inputs if moment and report else None
        count = self._late.number if self._late else self.count_updates()
        fault = TrainingFault(message, step, origin, report, path, inputs, count)
        fault._step = (moment.module, saved) if moment and saved else None
        self._stop_with(fault)

    def _stop_with(self, fault: TrainingFault) -> None:
        self.fault, self._suspect = fault, None
        if self._stop:
            self._hooks.close()  # a trainer tells its callbacks of no exception
            raise fault
        warnings.warn(str(fault), RuntimeWarning, stacklevel=2)


def watch(
    model: Any,
    optimizer: Any,
    *,
    folder: str | PathLike[str] = ".",
    every: int = 100,
    spike: float | None = 100.0,
    stop: bool = True,
    keep: int = 200,
) -> Watch:
    """Put a training loop under `with gl.watch(model, optimizer):`.

    At the first non-finite value or gradient spike, before the update, that step is diagnosed, its report is
    saved in `folder`, and `TrainingFault` is raised; with `stop=False` it is a warning instead.

    optimizer: one, or a list of them.
    every: outputs and gradients are checked at each step; layers' figures and the update every so many.
    spike: how many times the usual gradient norm counts as a spike. None turns that alarm off.
    keep: how many of the latest samples `history` holds.
    """
    if not hasattr(model, "_modules") or not list(model.parameters()):
        raise TypeError("gl.watch needs the module that is being trained, with its parameters.")
    # Accelerate and Lightning wrap the optimizer that takes the step.
    optimizers = [
        getattr(it, "optimizer", it)
        for it in (optimizer if isinstance(optimizer, list | tuple) else [optimizer])
    ]
    if not optimizers or not all(callable(getattr(optimizer, "step", None)) for optimizer in optimizers):
        raise TypeError(f"gl.watch needs the optimizer, to act before its step, not {optimizer!r}.")
    if every < 1 or keep < 1 or (spike is not None and not spike > 1):
        raise ValueError("`every` and `keep` must be at least 1, and `spike` above 1 or None.")
    directory = Path(folder).expanduser()
    directory.mkdir(parents=True, exist_ok=True)  # now, not after 40,000 steps
    return Watch(model, optimizers, directory, every, spike, stop, keep)
