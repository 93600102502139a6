"""A constant factor that is too small for the budget, but the same in every element."""

import math
from collections.abc import Iterator

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, describe, explained_alarm
from gradlab.judge.causes import another_function
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.tracing import OpTrace
from gradlab.kernels.layout import converted
from gradlab.stats.arrays import finite_part, wide


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    if facts.call.builtin and not facts.sides.separate_models:
        return
    # In float32, a constant that is right to the last digit but one already has a slope.
    has_products = any(op.builtin and op.is_product for op in facts.op_summary.ops)
    roundings = thresholds.LIBRARY_SLOPE if has_products else thresholds.LEAST_SLOPE
    for phase, name, score in state.open_scores(facts):
        pair, of_constants = score.pair, thresholds.CONSTANT_SLOPE + thresholds.LIMIT * facts.summing(phase)
        least = max(roundings * facts.roundoff(phase), of_constants)
        if abs(pair.error_dot) <= least * pair.squares or thresholds.LIMIT * score.budget > pair.rms:
            continue
        slope, error = _fit(facts.tested(phase)[name], wide(facts.counterpart(facts.exact, phase, name)))
        if abs(slope) < max(least, thresholds.SIGNIFICANT * error):
            continue
        # The same code rounds its constants, which gives a slope too. So there must be other code.
        trace, has_float64 = OpTrace(facts, phase), isinstance(facts.own, tuple) and facts.own[0].precise
        foreign = facts.oracle and facts.oracle.foreign and not has_float64
        if foreign or trace.takes_another_branch or (trace.kernel and abs(slope) * pair.rms > score.budget):
            sentence = (
                f"every value of {describe(facts.call, phase, name)} is {1 + slope:.6g} times the exact value"
            )
            times = f"{abs(slope) / error:.0f}" if abs(slope) < 1000 * error else "over 1,000"
            effect = (
                f"That factor is {times} standard errors from 1, a systematic bias that rounding cannot "
                "cause."
            )
            yield explained_alarm(trace, name, another_function(phase, sentence, trace.kernel), effect)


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
    usable = (sums for sums in groupings if sums.size >= thresholds.FEWEST_GROUPS)
    spreads = [float((sums * sums).sum()) * sums.size / (sums.size - 1) for sums in usable]
    return slope, math.sqrt(max(spreads)) / squares
