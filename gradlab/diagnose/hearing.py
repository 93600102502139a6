"""Put every call of the tested run on trial, and gather what comes of it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gradlab.backend.heap import trim_heap
from gradlab.diagnose import whole_run
from gradlab.diagnose.alarm import Alarm
from gradlab.diagnose.judge import judge, weigh
from gradlab.diagnose.measure import measure
from gradlab.diagnose.selection import Selection
from gradlab.diagnose.sides import Sides
from gradlab.diagnose.trial import Trial
from gradlab.report import Step

Progress = Callable[[int, int], None]  # (done, total). Raising from it cancels the comparison.
_MANY_WEIGHTS = 1 << 20


@dataclass
class Hearing:
    """It holds no tensors."""

    steps: list[Step] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def hear(sides: Sides, selection: Selection, progress: Progress) -> Hearing:
    hearing = _try_each_call(sides, selection, progress)
    steps, alarms, notes = hearing.steps, hearing.alarms, hearing.notes
    alarms += whole_run.crashes(sides, located=any(alarm.finding.cause == "crash" for alarm in alarms))
    notes += whole_run.fallback_notes(sides)
    if parting := whole_run.parting(sides):
        alarms.append(parting)
        notes.append(parting.finding.evidence)
    weighed = weigh([whole_run.weigh_underflow(alarm, steps) for alarm in alarms])
    alarms = [replace(it, finding=whole_run.weigh_overflow(it.finding, steps)) for it in weighed]
    whole_run.add_missing_steps(steps, [alarm.finding for alarm in alarms], sides)
    if left_out := {call.layer for call in sides.tested.calls if not selection.judges(call.layer)}:
        notes.append(f"{len(left_out)} layer(s) were left out by name, and are not judged.")
    return Hearing(steps, alarms, notes)


def _try_each_call(sides: Sides, selection: Selection, progress: Progress) -> Hearing:
    calls = [call for call in sides.tested.calls if not call.only_routes and selection.judges(call.layer)]
    hearing, backward = Hearing(), []
    for done, call in enumerate(calls):
        progress(done, len(calls))
        trial = Trial.of(sides, call)
        raised = judge(trial)
        hearing.alarms += raised
        hearing.notes += [f"{call.layer or 'The model'}: {remark}." for remark in trial.remarks]
        hearing.steps.append(measure(trial, "forward"))
        if trial.tested("backward") or any(alarm.finding.phase == "backward" for alarm in raised):
            backward.append(measure(trial, "backward"))
        del trial  # before the next one takes its memory
        if sides.against.device == "cpu" and sum(it.size for it in call.feed.params.values()) > _MANY_WEIGHTS:
            trim_heap()
    progress(len(calls), len(calls))
    hearing.steps += reversed(backward)
    return hearing
