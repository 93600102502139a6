"""Take each call of the tested run through the three stages: measure, decide, explain."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gradlab.backend.heap import trim_heap
from gradlab.compare.selection import Selection
from gradlab.explain.call import explain
from gradlab.explain.whole import sum_up
from gradlab.judge.alarm import Alarm
from gradlab.judge.measure.facts import Measurement
from gradlab.judge.measure.replays import PHASES
from gradlab.judge.measure.shares import Share, output_error, share_of
from gradlab.judge.measure.sides import Sides
from gradlab.judge.measure.summaries import summarise
from gradlab.judge.run_checks import run_checks
from gradlab.judge.whole_run import judge_run
from gradlab.report import Step
from gradlab.report.findings import Whole
from gradlab.trace.call import Call

Progress = Callable[[int, int], None]  # (done, total). Raising from it cancels the comparison.
_MANY_WEIGHTS = 1 << 20


@dataclass
class Results:
    """It holds no tensors."""

    steps: list[Step] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)
    whole: Whole = field(default_factory=Whole)
    left_out: int = 0


def diagnose(sides: Sides, selection: Selection, progress: Progress, try_fixes: bool) -> Results:
    calls = [call for call in sides.tested.calls if not call.only_routes and selection.judges(call.layer)]
    results = Results()
    for done, call in enumerate(calls):
        progress(done, len(calls))
        _add_call(results, sides, call, try_fixes)
        if sides.against.device == "cpu" and sum(it.size for it in call.feed.params.values()) > _MANY_WEIGHTS:
            trim_heap()
    progress(len(calls), len(calls))
    forward, backward = ([step for step in results.steps if step.phase == phase] for phase in PHASES)
    results.steps = forward + backward[::-1]
    results.alarms, notes = judge_run(results.alarms, results.steps, results.shares, sides)
    results.notes += notes
    results.whole = sum_up(output_error(sides), results.shares, results.steps)
    results.left_out = len(
        {it.layer for it in sides.tested.calls if not (it.only_routes or selection.judges(it.layer))}
    )
    if results.left_out:
        results.notes.append(f"{results.left_out} layer(s) were left out by name, and are not judged.")
    return results


def _add_call(results: Results, sides: Sides, call: Call, try_fixes: bool) -> None:
    facts = Measurement.of(sides, call)
    alarms, state = run_checks(facts)
    alarms, ops = explain(alarms, try_fixes)
    results.alarms += alarms
    results.notes += [f"{call.layer or 'The model'}: {remark}." for remark in state.remarks]
    shown = {"forward", *call.unseen, *(it.finding.phase for it in alarms)}
    if facts.feed.cotangents and call.differentiable and call.tracked and "backward" in facts.obstacles:
        shown.add("backward")
    steps = [
        replace(
            summarise(facts, phase),
            ops=ops.get(phase, ()),
            unjudged=state.unjudged.get(phase),
            allowances=tuple(state.allowances.get(phase, ())),
        )
        for phase in PHASES
        if phase in shown or facts.tested(phase)
    ]
    results.steps += steps
    results.shares.append(share_of(facts, steps))
