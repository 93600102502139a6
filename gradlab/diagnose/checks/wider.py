"""A fast path that is another function than the float64 path, by less than half precision can show.

Such a path usually takes float32 too, and there the difference stands out.
"""

from collections.abc import Iterator

from gradlab.backend.devices import Array, device_of
from gradlab.backend.dtypes import float32, limits
from gradlab.diagnose.alarm import Alarm, describe, explained_alarm
from gradlab.diagnose.arrays import compare_arrays, finite_part, in_place_of, position, rms, wide
from gradlab.diagnose.budget import LIMIT
from gradlab.diagnose.causes import another_function
from gradlab.diagnose.checks import empty_rows
from gradlab.diagnose.tracing import Opening
from gradlab.diagnose.trial import PHASES, Trial
from gradlab.engines.protocol import Feed, Outcome, Setting
from gradlab.kernels.layout import converted
from gradlab.report.steps import Phase


def check(trial: Trial, explained: set[Phase]) -> Iterator[Alarm]:
    oracle = trial.oracle
    if trial.call.stock or trial.dtype("backward").itemsize > 2 or not (oracle and oracle.precise):
        return
    if "forward" in explained or trial.taint.reaches("backward"):
        return
    single = _in_float32(trial, trial.feed)
    for phase in PHASES:
        for name, tested in trial.tested(phase).items():
            if explained & {"forward", phase} or phase in trial.unjudged or trial.dtype(phase).itemsize > 2:
                break
            if (gap := _gap(trial, single, trial.exact, phase, name)) is None:
                continue
            exact = wide(trial.counterpart(trial.exact, phase, name))
            error = finite_part(wide(tested, device_of(exact)) - exact)
            if not 0.5 < float((error * gap).sum() / (gap * gap).sum()) < 1.5:
                continue  # the tested run does not share it
            if empty_rows.marked_outputs(trial):
                return
            # One value at a kink can fall on the other side in float32. That does not happen twice.
            nearby = _nearby(trial)
            if _gap(trial, _in_float32(trial, nearby), oracle(nearby), phase, name) is None:
                continue
            index, opening = position(abs(gap)), Opening(trial, phase)
            hidden = next((it for it in opening.ops if not it.op.builtin and it.op.phase == phase), None)
            # A layer that widens by itself shares float32's rounding. That is the same function still.
            rounding = (
                trial.change(trial.shaken, phase, name) * limits(float32).roundoff / trial.roundoff(phase)
            )
            if not (hidden or opening.takes_another_branch) or rms(gap) < 8 * LIMIT * rounding:
                continue
            why = (
                f"Run in float32 on {trial.device}, it differs from its exact result just as it does in "
                f"{tested.dtype}"
            )
            effect = (
                f"There {describe(phase, name)} at {list(index)} is "
                f"{in_place_of(exact[index] + gap[index], exact[index])}, far more than float32 rounds."
            )
            yield explained_alarm(opening, phase, name, another_function(phase, why, hidden), effect)


def _nearby(trial: Trial) -> Feed:
    """The nudged feed in float32, each part on the device that it came from."""
    parts = trial.feed.arguments | trial.feed.cotangents
    return trial.nudged_feed.map(lambda name, array: converted(array, device_of(parts[name]), float32))


def _in_float32(trial: Trial, feed: Feed) -> Outcome:
    setting = Setting(dtype=float32, like=trial.survey, tf32=False, attributes=trial.attributes)
    return trial.sides.tested.replay(trial.call, feed, setting)


def _gap(trial: Trial, single: Outcome, exact: Outcome, phase: Phase, name: str) -> Array | None:
    """The float32 result less the exact one, if that is a fair share of the half type's budget."""
    a, b = (trial.counterpart(outcome, phase, name) for outcome in (single, exact))
    score = trial.score(phase, name)
    # A layer may cast to its child's dtype, which this replay leaves narrow.
    if a is None or b is None or score is None or single.of(phase)[name].itemsize < 4:
        return None
    pair = compare_arrays(a, b)
    # A result that is zero in exact arithmetic has a budget of next to nothing.
    if score.budget > pair.rms or (
        pair.error_rms < score.budget / 20 and pair.largest_error < 4 * score.budget
    ):
        return None
    return finite_part(wide(a, device_of(b)) - wide(b))
