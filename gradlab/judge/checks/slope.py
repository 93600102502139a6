"""A constant factor that is too small for the budget, but the same in every element."""

import math
from collections.abc import Iterator

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, describe, explained_alarm
from gradlab.judge.causes import another_function
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.facts import Measurement
from gradlab.judge.measure.replays import PHASES
from gradlab.judge.measure.tracing import OpTrace
from gradlab.kernels.layout import converted
from gradlab.stats.arrays import finite_part, wide


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    if facts.call.builtin and not facts.sides.separate_models:
        return
    for phase in PHASES:
        for name, tested in facts.tested(phase).items():
            if state.is_settled(phase) or phase in state.unjudged:
                break
            score = facts.score(phase, name)
            if score is None or not score.pair.squares or facts.taint.reaches(phase, name):
                continue
            # In float32, a constant that is right to the last digit but one already has a slope.
            by_library = any(op.builtin and op.is_product for op in facts.survey.ops)
            floor = thresholds.LIBRARY_SLOPE if by_library else thresholds.LEAST_SLOPE
            least = max(
                floor * facts.roundoff(phase),
                thresholds.CONSTANT_SLOPE + thresholds.LIMIT * facts.summing(phase),
            )
            if (
                abs(score.pair.error_dot / score.pair.squares) < least
                or thresholds.LIMIT * score.budget > score.pair.rms
            ):
                continue
            exact = wide(facts.counterpart(facts.exact, phase, name))
            slope, error = _fit(tested, exact)
            if abs(slope) < max(least, thresholds.SIGNIFICANT * error):
                continue
            # The same code rounds its constants, and that gives a slope too.
            trace = OpTrace(facts, phase)
            hidden = next((it for it in trace.ops if not it.op.builtin and it.op.phase == phase), None)
            foreign = (
                facts.oracle is not None
                and facts.oracle.foreign
                and not (isinstance(facts.own, tuple) and facts.own[0].precise)
            )
            if (
                foreign
                or trace.takes_another_branch
                or (hidden and abs(slope) * score.pair.rms > score.budget)
            ):
                why = another_function(
                    phase,
                    f"{describe(phase, name)} is {1 + slope:.6g} times the exact value throughout",
                    hidden,
                )
                times = f"{abs(slope) / error:.0f}" if abs(slope) < 1000 * error else "over 1,000"
                effect = f"That is {times} standard errors from 1; rounding has no such bias."
                yield explained_alarm(trace, phase, name, why, effect)


def _fit(tested: Array, exact: Array) -> tuple[float, float]:
    """The slope of error on value, and its standard error.

    A row or a channel shares its rounded statistics, so the error is the largest over groupings by each axis.
    Equal values share their rounding too, as all of a sum's gradient does, so they are one more grouping.
    """
    # Against the rounded value: data with few distinct values rounds with a bias.
    error = finite_part(wide(tested, device_of(exact)) - wide(converted(exact, None, tested.dtype)))
    exact = finite_part(exact)
    squares = float((exact * exact).sum())
    slope = float((error * exact).sum()) / squares
    residual = (error - slope * exact) * exact
    xp, axes = namespace(exact), range(exact.ndim)
    _, kinds = xp.unique(exact.astype("float32").ravel(), return_inverse=True)
    by_value = xp.bincount(kinds, residual.ravel())
    if exact.size < thresholds.FEWEST_FOR_SLOPE or by_value.size < thresholds.FEWEST_GROUPS:
        return slope, math.inf
    groupings = [residual, by_value] + [residual.sum(axis=axis) for axis in axes]
    groupings += [residual.sum(axis=tuple(set(axes) - {axis})) for axis in axes]
    spreads = [
        float((it * it).sum()) * it.size / (it.size - 1)
        for it in groupings
        if it.size >= thresholds.FEWEST_GROUPS
    ]
    return slope, math.sqrt(max(spreads)) / squares
