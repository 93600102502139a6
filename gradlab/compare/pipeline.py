"""From two recorded runs to findings: measure and judge each call, and then the run's ends."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from gradlab.backend.dtypes import limits
from gradlab.backend.heap import trim_heap
from gradlab.compare.selection import Selection
from gradlab.explain.call import explain
from gradlab.judge import ends
from gradlab.judge.alarm import Alarm
from gradlab.judge.control_flow import FORK
from gradlab.judge.double_backward import nan_origin
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.replays import PHASES
from gradlab.judge.measure.shares import Share, share_of
from gradlab.judge.measure.sides import Sides
from gradlab.judge.measure.summaries import summarise
from gradlab.judge.run_checks import run_checks
from gradlab.judge.whole_run import add_missing_steps, judge_run
from gradlab.replay.run import Run
from gradlab.report import Step
from gradlab.report.text import plural
from gradlab.trace.call import Call, Listener

Progress = Callable[[int, int], None]  # (done, total). Raising from it cancels the comparison.
_MANY_WEIGHTS, _FEW_WEIGHTS = 1 << 20, 1 << 27
_HARMLESS = (
    "host_transfer",
    "dtype_leak",
    "tf32",
    "no_gradient",
)  # causes that explain no difference in the results


@dataclass
class Results:
    """It holds no tensors."""

    steps: list[Step] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)
    unexamined: list[str] = field(default_factory=list)
    left_out: int = 0


def diagnose(
    sides: Sides, selection: Selection, progress: Progress, try_fixes: bool, record: Callable[[Listener], Run]
) -> Results:
    """`record` makes the tested run again, with a listener."""
    run, results = sides.tested, Results()
    every = [
        call
        for call in sorted(run.calls + run.hook_calls, key=lambda call: call.ended)
        if not call.only_routes
    ]
    calls = [call for call in every if selection.judges(call.layer)]
    for done, facts in enumerate(_measured(sides, calls)):
        progress(done, len(calls))
        _judge_call(results, facts, try_fixes)
        del facts
        if sides.against.device == "cpu" and _weights(calls[done]) > _MANY_WEIGHTS:
            trim_heap()
    progress(len(calls), len(calls))
    forward, backward = ([step for step in results.steps if step.phase == phase] for phase in PHASES)
    results.steps = forward + backward[::-1]

    of_weights = [*ends.long_sums(sides), *ends.without_gradient(sides)]
    alarms = results.alarms + [alarm for alarm in of_weights if selection.judges(alarm.finding.layer)]
    spoiled = math.inf in sides.ends.errors.values() and any(call.differentiates for call in calls)
    if spoiled and (origin := nan_origin(sides, record)):
        alarms = [origin, *(alarm for alarm in alarms if not alarm.may_be_inherited)]
    results.alarms, notes = judge_run(alarms, results.steps, sides)
    results.notes += [*notes, *ends.notes(sides.ends)]
    results.left_out = len({call.layer for call in every} - {call.layer for call in calls})
    if results.left_out:
        results.notes.append(
            f"The layer selection excludes {plural(results.left_out, 'layer')} from the checks."
        )
    results.unexamined = list(ends.unexamined(sides))
    if not (results.left_out or results.unexamined or sides.crashes):
        _judge_ends(results, sides, calls)
    return results


def _weights(call: Call) -> int:
    return sum(array.size for array in call.feed.params.values())


def _measured(sides: Sides, calls: list[Call]) -> Iterator[Measurement]:
    """A GPU works on the next call's replay while the host judges this one, if memory allows."""
    ahead: list[Measurement] = []
    overlaps = sides.against.device != "cpu" and not sides.tested.streams
    for call, following in zip(calls, [*calls[1:], None], strict=False):
        ahead = ahead or [Measurement.of(sides, call)]
        if overlaps and following and max(_weights(call), _weights(following)) < _FEW_WEIGHTS:
            ahead[0].finish()
            ahead.append(Measurement.of(sides, following))
            ahead[1].start()
        yield ahead.pop(0)


def _judge_call(results: Results, facts: Measurement, try_fixes: bool) -> None:
    call = facts.call
    alarms, state = run_checks(facts)
    alarms, ops = explain(alarms, try_fixes and not call.is_hook)
    results.alarms += alarms
    results.notes += [f"{call.layer or 'The model'}: {remark}." for remark in state.remarks]
    shown = {*call.unseen, *(alarm.finding.phase for alarm in alarms), *["forward"] * (not call.is_hook)}
    if facts.feed.cotangents and call.differentiable and call.tracked and "backward" in state.unjudged:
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


def _judge_ends(results: Results, sides: Sides, calls: list[Call]) -> None:
    """If each layer was judged on its real tensors, a difference at the ends is their rounding."""
    paths_agree = [
        call.key for call in sorted(sides.tested.calls, key=lambda call: call.started)
    ] == sides.reference.order
    judged = not any(step.unjudged for step in results.steps)
    finite = math.inf not in sides.ends.errors.values()
    if judged and paths_agree and finite and not sides.separate_models:
        if sides.ends.structure:
            results.notes.append(f"Rounding changes what the model selects: its {sides.ends.structure}.")
        return
    explaining = [a for a in results.alarms if a.finding.cause not in _HARMLESS and a.group != FORK]
    if explaining or any(call.packed for call in calls):
        return
    floor = limits(sides.tested.config.autocast or sides.tested.config.dtype).smallest_subnormal
    roundoff = max([limits(sides.against.dtype).roundoff, *(share.roundoff for share in results.shares)])
    if alarm := ends.unexplained(sides, results.steps, ends.Rounding(roundoff, floor / 2), sides.seed):
        results.alarms.append(alarm)
        add_missing_steps(results.steps, [alarm.finding], sides)
