"""What a check reports: a finding, and what it takes to weigh it against those of other layers."""

from dataclasses import dataclass, replace
from typing import Any

from gradlab.diagnose.causes import Explanation
from gradlab.diagnose.fixes import find_fix
from gradlab.diagnose.tracing import Opening
from gradlab.diagnose.trial import Trial
from gradlab.report import Finding
from gradlab.report.findings import Cause
from gradlab.report.steps import Phase


@dataclass(frozen=True)
class Alarm:
    finding: Finding
    time: int  # when it happened in forward; backward runs the other way
    may_be_inherited: bool = False  # it stands only if no error came before it
    numeric: bool = True  # a wrong value, which a fault earlier in the same layer would explain
    group: str | None = None  # a report shows only the first of a group

    @property
    def order(self) -> tuple[bool, int]:
        backward = self.finding.phase == "backward"
        return backward, -self.time if backward else self.time

    def but(self, **changes: Any) -> "Alarm":
        """This alarm with changes to its finding."""
        return replace(self, finding=replace(self.finding, **changes))


def alarm(
    trial: Trial, phase: Phase, cause: Cause, evidence: str, fix: str, name: str = "", **weight: Any
) -> Alarm:
    """An error at the trial's layer; `name` is the tensor in which it shows."""
    call = trial.call
    finding = Finding(call.layer, phase, "error", cause, evidence, fix, call.index)
    return Alarm(finding, call.times.get(name, call.ended) if call.children else call.ended, **weight)


def explained_alarm(
    opening: Opening, phase: Phase, name: str, why: Explanation, effect: str, **weight: Any
) -> Alarm:
    """An error whose cause was found inside the layer, with the fixes that were tried."""
    trial = opening.trial
    fix, remedies = find_fix(trial, phase, why.cause)
    trial.ops[phase] = opening.statistics(phase, why.op)
    evidence = f"{why.sentence[0].upper()}{why.sentence[1:]}. {effect}"
    raised = alarm(trial, phase, why.cause, evidence, fix, name, **weight).but(remedies=remedies)
    return raised.but(op=why.op.op.name, source=why.op.source or None) if why.op else raised


def describe(phase: Phase, name: str) -> str:
    """A tensor of a step, in words."""
    child, _, port = name.rpartition(":")
    what = (
        f"the {port} of `{child}`"
        if child
        else f"the {name}"
        if name.startswith(("input", "output"))
        else f"`{name}`"
    )
    return what if phase == "forward" else f"the gradient of {what}"
