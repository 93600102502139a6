"""A fast path that is another function than the float64 path, by less than half precision can show.

Such a path usually takes float32 too, and there the difference stands out.
"""

from collections.abc import Iterator

from gradlab.backend.devices import Array, device_of
from gradlab.backend.dtypes import float32, limits
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, describe, explained_alarm
from gradlab.judge.causes import another_function
from gradlab.judge.check_state import CheckState
from gradlab.judge.checks import empty_rows
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.tracing import OpTrace
from gradlab.kernels.layout import converted
from gradlab.report.steps import Phase
from gradlab.stats.arrays import compare_arrays, finite_part, in_place_of, position, rms, wide
from gradlab.trace.call import CallInputs, Outcome, ReplayOptions


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    oracle = facts.oracle
    if facts.call.builtin or facts.call.packed or facts.runs_the_same_code:
        return
    if facts.dtype("backward").itemsize > 2 or not (oracle and oracle.precise):
        return
    if "forward" in state.explained or facts.taint.reaches("backward"):
        return
    single = _in_float32(facts, facts.feed)
    for phase, name, _ in state.open_scores(facts):
        if facts.dtype(phase).itemsize > 2 or (gap := _gap(facts, single, facts.exact, phase, name)) is None:
            continue
        tested, exact = facts.tested(phase)[name], wide(facts.counterpart(facts.exact, phase, name))
        error = finite_part(wide(tested, device_of(exact)) - exact)
        if not abs(float((error * gap).sum() / (gap * gap).sum()) - 1) < thresholds.SHARED_GAP:
            continue  # the tested run does not have that difference
        if empty_rows.marked_outputs(facts):
            return
        # One value at a kink can fall on the other side in float32. That does not happen twice.
        nearby = _nearby(facts)
        if _gap(facts, _in_float32(facts, nearby), oracle(nearby), phase, name) is None:
            continue
        # A layer that upcasts by itself has float32's rounding in both runs, but is the same function.
        rounding = (
            facts.change(facts.perturbed, phase, name) * limits(float32).roundoff / facts.roundoff(phase)
        )
        index, trace = position(abs(gap)), OpTrace(facts, phase)
        if (trace.kernel or trace.takes_another_branch) and rms(gap) >= thresholds.WIDER_LIMIT * rounding:
            why = (
                f"In float32 on {facts.device}, the layer has the same error as in {tested.dtype}, so "
                "precision is not the cause"
            )
            effect = (
                f"In float32, {describe(facts.call, phase, name)} at {list(index)} is "
                f"{in_place_of(exact[index] + gap[index], exact[index])}, a much larger error than "
                "rounding can explain."
            )
            yield explained_alarm(trace, name, another_function(phase, why, trace.kernel), effect)


def _nearby(facts: Measurement) -> CallInputs:
    """The nudged feed in float32, each part on the device that it came from."""
    parts = facts.feed.arguments | facts.feed.cotangents
    return facts.nudged_feed.map(lambda name, array: converted(array, device_of(parts[name]), float32))


def _in_float32(facts: Measurement, feed: CallInputs) -> Outcome:
    options = ReplayOptions(dtype=float32, like=facts.op_summary, tf32=False, attributes=facts.attributes)
    return facts.sides.tested.replay(facts.call, feed, options)


def _gap(facts: Measurement, single: Outcome, exact: Outcome, phase: Phase, name: str) -> Array | None:
    """The float32 result minus the exact one, unless that is too small to find in half precision."""
    a, b = (facts.counterpart(outcome, phase, name) for outcome in (single, exact))
    score = facts.score(phase, name)
    # A layer may cast to its child's dtype, which this replay leaves narrow.
    if a is None or b is None or score is None or single.of(phase)[name].itemsize < 4:
        return None
    pair = compare_arrays(a, b)
    gap = max(pair.error_rms / thresholds.LEAST_GAP, pair.largest_error / thresholds.LEAST_ELEMENT_GAP)
    return finite_part(wide(a, device_of(b)) - wide(b)) if score.budget <= min(gap, pair.rms) else None
