"""Own error that is a large share of the value, though within the budget.

A budget grows with a layer's sensitivity, so a layer that cannot be computed in a dtype would excuse itself.
"""

from collections.abc import Iterator

from gradlab.backend.dtypes import limits
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, describe, explained_alarm
from gradlab.judge.causes import Diagnosis, Explanation
from gradlab.judge.check_state import CheckState
from gradlab.judge.evidence import largest_gap
from gradlab.judge.measure.budget import perturbed_feed
from gradlab.judge.measure.excess import AT_JUMP, IN_LIBRARY, Excess
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.zero import ZERO, is_zero
from gradlab.judge.severity import tolerance_for
from gradlab.kernels.layout import converted
from gradlab.report.text import percent
from gradlab.stats.arrays import relative, rms, wide

_TINY_STEP = 2.0**-30  # relative. It crosses no jump


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    for phase, name, score in state.open_scores(facts, ("forward",)):
        if not (_is_far_off(facts, name) and name in facts.made):
            continue
        excess = Excess(facts, phase, name, score)
        if allowance := _allowance(excess):
            state.allow(phase, allowance)
            continue
        diagnosis = Diagnosis(facts, phase, name)
        # A value can be tiny beside the others of its op, as a confident classifier's log-probability is.
        if not diagnosis.fault:
            rounded = diagnosis.trace.replay_with_library_rounding(strict=True)
            if facts.change(rounded, phase, name) > thresholds.SPOILED * score.pair.error_rms:
                state.allow(phase, IN_LIBRARY)
                continue
        if (why := diagnosis.explanation).cause == "unknown":
            why = Explanation("precision_loss", "The layer amplifies the rounding errors of its ops", why.op)
        gap = largest_gap(describe(facts.call, phase, name), facts.tested(phase)[name], excess.exact)
        effect = (
            f"As a result, {gap}. The tensor's relative error is {percent(relative(score.pair))}: "
            f"{facts.dtype(phase)} has too little precision for this layer."
        )
        yield explained_alarm(diagnosis.trace, name, why, effect, tolerance=tolerance_for(facts, name))


def _is_far_off(facts: Measurement, name: str) -> bool:
    score = facts.score("forward", name) if name in facts.tested("forward") else None
    if score is None or score.pair.disagreements or relative(score.pair) <= thresholds.LARGE_SHARE:
        return False
    return score.pair.rms > limits(facts.tested("forward")[name].dtype).smallest_normal


def _allowance(excess: Excess) -> str | None:
    facts, name, pair = excess.facts, excess.name, excess.pair
    if is_zero(facts, "forward", name, pair):
        return ZERO
    slope = facts.change(facts.perturb(_TINY_STEP, 0, backward=False), "forward", name) / _TINY_STEP
    smooth = slope * excess.roundoff + rms(excess.jumps_and_curvature(excess.roundoff, 0)[1])
    change = facts.change(facts.perturbed, "forward", name)
    if facts.op_summary.sorts or thresholds.LIMIT * smooth < min(change, pair.error_rms):
        return AT_JUMP
    if excess.exact.size < thresholds.FEWEST_ELEMENTS and _crosses_zero(excess):
        return "the exact result happens to be near zero"
    return None


def _crosses_zero(excess: Excess) -> bool:
    """Whether nearby inputs give accurate results of both signs. A loss near its minimum has only one."""
    facts, name, accurate, flips = excess.facts, excess.name, 0, False
    for draw in range(thresholds.PERTURBATIONS):
        for size in (thresholds.OTHER_INPUT, -thresholds.OTHER_INPUT):
            nearby = _nearby(facts, size, draw)
            accurate += not _is_far_off(nearby, name)
            if (value := facts.counterpart(nearby.exact, "forward", name)) is not None:
                flips |= bool((wide(value, "cpu") * wide(excess.exact, "cpu") < 0).any())
    return flips and accurate >= thresholds.PERTURBATIONS


def _nearby(facts: Measurement, size: float, draw: int) -> Measurement:
    moved = perturbed_feed(facts.feed, size, facts.sides.seed + draw).arguments
    return facts.with_feed(
        facts.feed.map(lambda key, x: converted(moved[key], None, x.dtype), cotangents=False)
    )
