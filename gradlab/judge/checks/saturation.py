"""An output that was rounded to exactly 1, in front of a layer that needs its distance from 1."""

from collections.abc import Iterator

from gradlab.backend.devices import Array, namespace
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, explained_alarm
from gradlab.judge.causes import Explanation
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.tracing import OpTrace
from gradlab.judge.symptoms import SQUASHING, saturation
from gradlab.stats.arrays import in_place_of, position, wide
from gradlab.stats.statistics import value_statistics
from gradlab.trace.call import Arrays, CallInputs, Outcome


def _flow(feed: CallInputs, outputs: Arrays, outcome: Outcome) -> list[Array]:
    """The output, its gradient and the input's, if the layer has all three in one shape."""
    arrays = [outputs.get("output"), feed.cotangents.get("output"), outcome.input_grads.get("input")]
    shapes = {getattr(array, "shape", None) for array in arrays}
    return arrays if len(shapes) == 1 and None not in shapes else []


def _stops_at_one(facts: Measurement, y: Array, dy: Array, dx: Array) -> bool:
    """Whether the output goes no further than 1, or passes no gradient where it is 1."""
    if (peak := facts.values("forward", "output").largest) <= 1:
        return peak == 1
    stopped = facts.values("backward", "input").exponents
    if stopped[0] + stopped[-1] <= value_statistics(dy).exponents[0]:
        return False
    return bool(((abs(wide(y)) == 1) & ~(abs(wide(dx)) > 0) & (wide(dy) != 0)).any())


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    if (
        "backward" in state.explained
        or not facts.recorded
        or not any(op.name in SQUASHING for op in facts.op_summary.ops)
    ):
        return
    mine = _flow(facts.feed, facts.tested("forward"), facts.actual)
    if not (mine and _stops_at_one(facts, *mine)):
        return
    feed, reference = facts.reference_feed, facts.reference
    theirs = _flow(feed, reference.outputs, reference)
    if not theirs or theirs[0].shape != mine[0].shape:
        return
    y, dy, dx, true_y, true_dy, true_dx = (wide(array, facts.home) for array in mine + theirs)
    # Where the next layer saw 1 and sent back another gradient, which this layer could not undo.
    lost = (abs(y) == 1) & (abs(true_y) != 1)
    lost &= (abs(dy - true_dy) > abs(true_dy) / 2) & (abs(dx - true_dx) > abs(true_dx) / 2)
    lost &= abs(true_dx) > thresholds.SIZABLE_GRADIENT * abs(true_dx).max()
    if not bool(lost.any()):
        return
    trace = OpTrace(facts, "backward")
    forward = (traced for traced in reversed(trace.ops) if traced.op.phase == "forward")
    guilty = next((traced for traced in forward if traced.op.name in SQUASHING), None)
    if guilty and (sentence := saturation(guilty, [])):
        index = position(namespace(y).where(lost, abs(true_dx), 0))
        effect = (
            f"As a result, the gradient of the input at {list(index)} is "
            f"{in_place_of(dx[index], true_dx[index])}."
        )
        why = Explanation("saturation", sentence, guilty)
        yield explained_alarm(trace, "input", why, effect, may_be_inherited=True)
