"""Own error that is a large share of the value, though within the budget.

A budget grows with a layer's sensitivity, so a layer that cannot be computed in a dtype would excuse itself.
"""

from collections.abc import Iterator

from gradlab.backend.dtypes import limits
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, explained_alarm
from gradlab.judge.causes import explain_sensitivity
from gradlab.judge.check_state import CheckState
from gradlab.judge.evidence import worst_element
from gradlab.judge.measure.budget import perturbed_feed
from gradlab.judge.measure.facts import Measurement
from gradlab.judge.measure.tracing import OpTrace
from gradlab.judge.measure.zero import ZERO, is_faint
from gradlab.kernels.layout import converted
from gradlab.report.text import percent
from gradlab.stats.arrays import relative

_TINY_STEP = 2.0**-30


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    for name in facts.made if "forward" not in state.unjudged else ():
        if state.is_settled("forward") or not _is_far_off(facts, name):
            continue
        if allowance := _allowance(facts, name):
            state.allow("forward", allowance)
            continue
        trace, error = OpTrace(facts, "forward"), relative(facts.examined("forward", name).pair)
        if isinstance(why := explain_sensitivity(trace, name), str):
            state.allow("forward", why)
            continue
        effect = (
            f"{worst_element(facts, 'forward', name)}. All of it is {percent(error)} off: "
            f"the layer is too sensitive for {facts.dtype('forward')}."
        )
        yield explained_alarm(trace, "forward", name, why, effect, is_faint=is_faint(facts, name))


def _is_far_off(facts: Measurement, name: str) -> bool:
    score = facts.score("forward", name) if name in facts.tested("forward") else None
    if score is None or score.pair.disagreements or facts.taint.reaches("forward", name):
        return False
    normal = score.pair.rms > limits(facts.tested("forward")[name].dtype).smallest_normal
    return normal and relative(score.pair) > thresholds.LARGE_SHARE


def _allowance(facts: Measurement, name: str) -> str | None:
    pair, roundoff = facts.examined("forward", name).pair, facts.roundoff("forward")
    change = facts.change(facts.perturbed, "forward", name)
    if pair.rms <= thresholds.NEXT_TO_ZERO * change:
        return ZERO
    smooth = (
        facts.change(facts.perturb(_TINY_STEP, 0, backward=False), "forward", name) / _TINY_STEP * roundoff
    )
    if facts.survey.sorts or thresholds.LIMIT * smooth < min(change, pair.error_rms):
        return "a choice that rounding tips"
    if facts.tested("forward")[name].size < thresholds.FEWEST_ELEMENTS:
        # Another input may come near zero too, so most of several decide.
        tries = [_is_far_off(_nearby(facts, draw), name) for draw in range(thresholds.PERTURBATIONS)]
        return None if 2 * sum(tries) > len(tries) else "near zero by chance"
    return None


def _nearby(facts: Measurement, draw: int) -> Measurement:
    moved = perturbed_feed(facts.feed, thresholds.OTHER_INPUT, facts.sides.seed + draw).arguments
    return facts.with_feed(facts.feed.map(lambda n, a: converted(moved[n], None, a.dtype), cotangents=False))
