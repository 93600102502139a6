"""An output that was rounded to exactly 1, in front of a layer that needs its distance from 1."""

from collections.abc import Iterator

from gradlab.backend.devices import Array, namespace
from gradlab.diagnose.alarm import Alarm, explained_alarm
from gradlab.diagnose.arrays import in_place_of, position, wide
from gradlab.diagnose.causes import Explanation
from gradlab.diagnose.symptoms import SQUASHING, saturation
from gradlab.diagnose.tracing import Opening
from gradlab.diagnose.trial import Trial
from gradlab.engines.protocol import Arrays, Feed, Outcome
from gradlab.kernels.statistics import value_statistics
from gradlab.report.steps import Phase


def _flow(feed: Feed, outputs: Arrays, outcome: Outcome) -> list[Array]:
    """The output, its gradient and the input's, if the layer has all three in one shape."""
    arrays = [outputs.get("output"), feed.cotangents.get("output"), outcome.input_grads.get("input")]
    shapes = {getattr(array, "shape", None) for array in arrays}
    return arrays if len(shapes) == 1 and None not in shapes else []


def _stops_at_one(trial: Trial, y: Array, dy: Array, dx: Array) -> bool:
    """Whether the output goes no further than 1, or passes no gradient where it is 1."""
    if (peak := trial.values("forward", "output").largest) <= 1:
        return peak == 1
    stopped = trial.values("backward", "input").exponents
    if stopped[0] + stopped[-1] <= value_statistics(dy).exponents[0]:
        return False
    return bool(((abs(wide(y)) == 1) & ~(abs(wide(dx)) > 0) & (wide(dy) != 0)).any())


def check(trial: Trial, explained: set[Phase]) -> Iterator[Alarm]:
    if (
        "backward" in explained
        or not trial.recorded
        or not any(op.name in SQUASHING for op in trial.survey.ops)
    ):
        return
    mine = _flow(trial.feed, trial.tested("forward"), trial.replayed)
    if not (mine and _stops_at_one(trial, *mine)):
        return
    feed, reference = trial.reference_feed, trial.reference
    theirs = _flow(feed, reference.outputs, reference)
    if not theirs or theirs[0].shape != mine[0].shape:
        return
    y, dy, dx, true_y, true_dy, true_dx = (wide(array, trial.home) for array in mine + theirs)
    # Where the next layer saw 1 and sent back another gradient, which this layer could not undo.
    lost = (
        (abs(y) == 1)
        & (abs(true_y) != 1)
        & (abs(dy - true_dy) > abs(true_dy) / 2)
        & (abs(dx - true_dx) > abs(true_dx) / 2)
    )
    lost &= abs(true_dx) > 0.1 * abs(true_dx).max()
    if not bool(lost.any()):
        return
    opening = Opening(trial, "backward")
    guilty = next(
        (it for it in reversed(opening.ops) if it.op.name in SQUASHING and it.op.phase == "forward"), None
    )
    if guilty and (sentence := saturation(guilty, [])):
        index = position(namespace(y).where(lost, abs(true_dx), 0))
        effect = f"So the gradient of the input at {list(index)} is {in_place_of(dx[index], true_dx[index])}."
        yield explained_alarm(
            opening,
            "backward",
            "input",
            Explanation("saturation", sentence, guilty),
            effect,
            may_be_inherited=True,
        )
