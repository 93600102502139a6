"""Diagnose a bad step, save its report, and stop or warn."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from gradlab.frameworks.modules import walk
from gradlab.frameworks.protocols import Framework, Module
from gradlab.frameworks.training import Peers
from gradlab.report import Finding, Report
from gradlab.report.text import listed
from gradlab.stats.arrays import number
from gradlab.watch.diagnosis import Diagnosis, bare_report, describe_spike, diagnose
from gradlab.watch.fault import TrainingFault, save
from gradlab.watch.log import Log, warn
from gradlab.watch.models import Models
from gradlab.watch.options import Options
from gradlab.watch.records import Pass, Step
from gradlab.watch.rerun import Reruns
from gradlab.watch.saved_step import SavedStep

_TO_ARRIVE, _TO_DIAGNOSE = 10, 1800  # seconds that a process waits for the others


class Alarms:
    def __init__(self, framework: Framework, models: Models, log: Log, options: Options) -> None:
        self._framework, self._models, self._log, self._options = framework, models, log, options
        self.peers: Peers | None = None
        self._meetings, self._has_warned = 0, False
        self._votes: list[float] | None = None  # each rank's evidence, at the latest fault

    def nonfinite_gradients(self, step: Step, backward: Pass | None, divergence: Finding | None) -> None:
        stops = self._options.stop
        self._take_back(step, backward, stops)
        in_forward = backward is not None and not backward.is_finite
        diagnosis, origin = self._investigate(step, backward, True, float(in_forward))
        in_forward |= bool(self._votes and max(self._votes))
        what = "a NaN or Inf in forward" if in_forward else "a NaN or Inf among the gradients"
        if diagnosis and not diagnosis.is_reproduced:
            self._put_first(diagnosis, self._unexplained(step, backward, diagnosis))
        if diagnosis and divergence:
            self._put_first(diagnosis, divergence)
        self._conclude(what, _outcome(step, stops), diagnosis, origin, backward, step, stops)

    def nonfinite_update(self, step: Step, finding: Finding | None) -> None:
        """The step is yet to be taken, and would make a weight NaN or Inf. Its rank has the `finding`."""
        stops = self._options.stop
        self._take_back(step, step.latest, stops)
        diagnosis = self._put_first(Diagnosis(), finding) if finding else None
        what = "an update that is not finite"
        self._conclude(what, _outcome(step, stops), diagnosis, self._rank, step.latest, step, stops)

    def nonfinite_weights(self, step: Step, divergence: Finding | None) -> None:
        assert step.results
        if is_undone := bool(step.guard and step.guard.keeps_weights):
            self._take_back(step, step.latest, True)
        names, kind = self._nonfinite_names(step, step.results.each()), type(step.optimizer).__name__
        evidence = (
            f"The gradients were finite, but {kind}'s step made {listed(names) or 'weights'} NaN or Inf."
        )
        fix = "Check the learning rate, and the optimizer's options and state. Keep its state in float32."
        finding = divergence or _about(step, names, "overflow", evidence, fix)
        applied = "The update was applied, so the weights are no longer finite. Go back to a checkpoint."
        outcome = _outcome(step, True) if is_undone else applied
        diagnosis = self._put_first(Diagnosis(), finding)
        what, stops = "an update that is not finite", self._options.stop
        self._conclude(what, outcome, diagnosis, self._rank, step.latest, step, stops)

    def spike(self, step: Step, backward: Pass | None, norm: float, usual: float) -> None:
        stops = self._options.stop_on_spike and self._options.stop
        self._take_back(step, backward, stops)
        diagnosis, origin = self._investigate(step, backward, False, abs(step.loss or 0.0) + 1)
        evidence = f"The gradient norm is {number(norm)}, against a usual {number(usual)}."
        names = self._models.weight_names()
        shares = {
            names.get(id(weight), "a weight outside the model"): squares
            for weight, squares in zip(step.weights, step.gradients.each(), strict=True)
        }
        evidence += f" {describe_spike(shares, diagnosis or Diagnosis())}"
        if step.guard and not step.guard.keeps_weights:
            evidence += " The step was run again with the weights from after its update."
        fix = "Look at this step's batch. If such steps are expected, clip the gradients."
        finding = _about(step, [max(shares, key=shares.__getitem__)], "spike", evidence, fix)
        finding = finding if stops else replace(finding, severity="warning")
        if diagnosis:
            self._put_first(diagnosis, finding)
        outcome = _outcome(step, True) if stops else "Training goes on."
        fault = self._fault("a gradient spike", outcome, diagnosis, origin, backward, step)
        self._log.fault = fault if self._options.stop_on_spike else self._log.fault
        if stops:
            raise fault
        if not self._log.has("spike"):
            self._log.add(finding, fault.step, str(fault))

    def unapplied(self, backward: Pass, what: str, outcome: str, step: Step | None = None) -> None:
        """A NaN that has not reached the weights. Other processes know nothing of it."""
        if self._has_warned:
            return
        self._has_warned = True
        diagnosis = Diagnosis() if self._models.step_with_peers else self._diagnose(backward, step, True)
        if not diagnosis.is_reproduced:
            self._put_first(diagnosis, self._unexplained(None, backward, diagnosis))
        buffers = [tensor for call in backward.calls for tensor, _ in call.buffers.pairs()]
        if any(math.isnan(sample.sum()) for sample in self._framework.samples(buffers, 1024)):
            outcome += " The model's running statistics are now NaN, so it will fail in eval mode."
        fault = self._fault(what, outcome, diagnosis, self._rank, backward, None)
        assert fault.report and fault.report.culprit
        self._log.unapplied = fault.report
        self._log.add(fault.report.culprit, fault.step, str(fault))

    @property
    def _rank(self) -> int:
        return self.peers.rank if self.peers else 0

    def _take_back(self, step: Step, backward: Pass | None, stops: bool) -> None:
        """Before the diagnosis, which the user may interrupt."""
        if stops and step.guard:
            step.guard.undo()
        for call in reversed(backward.calls) if stops and backward else ():
            for buffer, value in call.buffers.pairs():
                self._framework.restore(buffer, value)

    def _diagnose(
        self,
        backward: Pass | None,
        step: Step | None,
        nonfinite: bool,
        plain: Callable[[Module], Module] = lambda module: module,
    ) -> Diagnosis:
        if not (backward and backward.calls):
            return Diagnosis(failure="the watch saw no call of a model that leads to it.")
        weights = step.guard.pairs() if step and step.guard else []
        return diagnose(Reruns(self._framework, self._models, backward, weights, plain), nonfinite)

    def _investigate(
        self, step: Step, backward: Pass | None, nonfinite: bool, evidence: float
    ) -> tuple[Diagnosis | None, int]:
        """The rank where it began, and on that rank the diagnosis.

        Averaging spreads a NaN to every rank. It began on the one with most `evidence`, or on the first whose
        own batch makes it again.
        """
        rank, sharded = self._rank, self._is_sharded(backward)
        votes = self._votes = self._meet(evidence, _TO_DIAGNOSE if sharded else _TO_ARRIVE)
        if votes is None:
            alone = Diagnosis(failure="the other ranks of its sharded model are not watched.")
            return (
                alone if sharded and self.peers else self._diagnose_whole(backward, step, nonfinite)
            ), rank
        suspects = [votes.index(max(votes))] if max(votes) else list(range(len(votes)))
        diagnosis = None
        for turn in [[suspect] for suspect in suspects] if sharded else [suspects]:
            latest = self._diagnose_whole(backward, step, nonfinite, takes_part=rank in turn)
            diagnosis = latest if rank in turn else diagnosis
            if any(found := self._meet(latest.is_reproduced, _TO_DIAGNOSE) or []):
                suspects = [found.index(True)]
                break
        return diagnosis if rank == suspects[0] else None, suspects[0]

    def _is_sharded(self, backward: Pass | None) -> bool:
        places = map(self._models.place_of, backward.modules if backward else [])
        return any(place and self._framework.is_sharded(place[0]) for place in places)

    def _diagnose_whole(
        self, backward: Pass | None, step: Step, nonfinite: bool, takes_part: bool = True
    ) -> Diagnosis:
        """Every rank of a sharded model must call this, since they put its weights together."""
        framework = self._framework
        gathered = cache(lambda root: dict(walk(framework.gathered(root, keep=takes_part))))
        plain = {}
        for module in backward.modules if backward else []:
            root, name = self._models.place_of(module) or (module, "")
            plain[id(module)] = gathered(root)[name] if framework.is_sharded(root) else module
        return (
            self._diagnose(backward, step, nonfinite, lambda m: plain[id(m)]) if takes_part else Diagnosis()
        )

    def _meet(self, value: float, seconds: float) -> list[float] | None:
        self._meetings += 1
        return self.peers.meet(f"meeting{self._meetings}", value, seconds) if self.peers else None

    def _nonfinite_names(self, step: Step, squares: list[float]) -> list[str]:
        names = self._models.weight_names()
        shapes = {id(w): f"a weight of shape {tuple(w.shape)} outside the model" for w in step.weights}
        return [
            f"`{names[id(weight)]}`" if id(weight) in names else shapes[id(weight)]
            for weight, value in zip(step.weights, squares, strict=True)
            if not math.isfinite(value)
        ]

    def _unexplained(self, step: Step | None, backward: Pass | None, diagnosis: Diagnosis) -> Finding:
        names = self._nonfinite_names(step, step.gradients.each()) if step else []
        seen = f"The gradient of {listed(names)} holds NaN or Inf at `step()`." if names else ""
        if diagnosis.report is None:
            why = f"The step could not be run again: {diagnosis.failure or 'its model is sharded.'}"
            fix = "Run `gl.compare` on the model with this batch, or a smaller one."
        elif backward and diagnosis.rerun and not diagnosis.rerun.loss and not backward.is_finite:
            why = "The model is finite when it is run again, so the NaN comes from the code of the loss."
            fix = "Wrap the loss function in `watch.loss(...)`, so that the diagnosis can look inside it."
        else:
            why = "Forward and backward are finite when they are run again, without compiling."
            fix = (
                "Look at the code between `backward()` and `step()` that changes gradients, and at any other "
                "`backward()`. If the model is compiled, run `gl.compare` on it."
            )
        return _about(step, names, "unknown", f"{seen} {why}".strip(), fix)

    def _put_first(self, diagnosis: Diagnosis, finding: Finding) -> Diagnosis:
        report = diagnosis.report or bare_report(self._framework, self._models, [finding])
        others = [other for other in report.findings if other is not finding]
        diagnosis.report = replace(report, findings=[finding, *others])
        return diagnosis

    def _conclude(
        self,
        what: str,
        outcome: str,
        diagnosis: Diagnosis | None,
        origin: int,
        backward: Pass | None,
        step: Step,
        stops: bool,
    ) -> None:
        self._log.fault = fault = self._fault(what, outcome, diagnosis, origin, backward, step)
        self._meet(True, _TO_ARRIVE)  # no process may end the job before the report is written
        if stops:
            raise fault
        warn(str(fault))

    def _fault(
        self,
        what: str,
        outcome: str,
        diagnosis: Diagnosis | None,
        origin: int,
        backward: Pass | None,
        step: Step | None,
    ) -> TrainingFault:
        label = step.label if step else self._log.count_updates()
        index = backward.step if backward and backward.calls else max(step.step if step else 0, label)
        where = f" (update {label})" * (step is not None and label != index)
        where += f" on rank {origin} of {self.peers.size}" if self.peers else ""
        headline = (
            f"{'Training step' if step or (backward and backward.is_logged) else 'Call'} {index}{where} had "
            f"{what}."
        )
        if not (diagnosis and diagnosis.report):
            return TrainingFault(f"{headline} {outcome}", index, origin, None, None, None, label)
        report: Report = diagnosis.report
        report.notes.insert(0, headline)
        report.environment |= {"step": str(index)} | ({"rank": str(origin)} if self.peers else {})
        rerun, path = diagnosis.rerun, None
        message = f"{headline} {outcome}\n{report.culprit or report.findings[0]}\n"
        saved = SavedStep.of(diagnosis.saved, report.on) if diagnosis.saved else None
        stem = f"gradlab-step{index}" + f"-rank{origin}" * bool(self.peers)
        try:
            path = save(report, self._options.folder, stem)
            if saved:
                saved.save(path.with_suffix(".npz"))
            message += f"Open it with gl.Lab({'model, ' * bool(saved)}{str(path)!r})."
        except OSError as error:
            message += f"The report could not be saved ({error}). It is in this fault's `.report`."
        fault = TrainingFault(message, index, origin, report, path, rerun and rerun.inputs, label)
        if rerun:
            fault._step = (
                rerun.module,
                saved if saved and rerun is diagnosis.saved else SavedStep.of(rerun, report.on),
            )
        return fault


def _about(step: Step | None, names: list[str], cause: str, evidence: str, fix: str) -> Finding:
    layer = names[0].strip("`").rpartition(".")[0] if names and " outside " not in names[0] else ""
    source = step.site.source if step else None
    return Finding(layer, "update", "error", cause, evidence, fix, source=source or None)  # type: ignore[arg-type]


def _outcome(step: Step, stops: bool) -> str:
    if not stops:
        return "The update is applied, since `stop` is off."
    if step.is_midway:
        return "The optimizer had already moved the weights in this step, and they are still finite."
    late = " The loop had moved on, so its own counters and scheduler are a step ahead." * bool(step.guard)
    return f"The update was not applied, and the buffers were restored.{late}"
