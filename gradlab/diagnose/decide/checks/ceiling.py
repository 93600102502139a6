"""Own error that is a large share of the value, though within the budget.

A budget grows with a layer's sensitivity, so a layer that cannot be computed in a dtype would excuse itself.
"""

from collections.abc import Iterator

from gradlab.backend.dtypes import limits
from gradlab.diagnose import thresholds
from gradlab.diagnose.decide.alarm import Alarm, explained_alarm
from gradlab.diagnose.decide.causes import explain_sensitivity
from gradlab.diagnose.decide.evidence import worst_element
from gradlab.diagnose.decide.ruling import Ruling
from gradlab.diagnose.measure.arrays import relative
from gradlab.diagnose.measure.budget import perturbed_feed
from gradlab.diagnose.measure.facts import Facts
from gradlab.diagnose.measure.tracing import OpTrace
from gradlab.diagnose.measure.zero import ZERO, is_faint
from gradlab.kernels.layout import converted
from gradlab.report.text import percent

_TINY_STEP = 2.0**-30


def check(facts: Facts, ruling: Ruling) -> Iterator[Alarm]:
    for name in facts.made if "forward" not in ruling.unjudged else ():
        if ruling.is_settled("forward") or not _is_far_off(facts, name):
            continue
        if allowance := _allowance(facts, name):
            ruling.allow("forward", allowance)
            continue
        trace, error = OpTrace(facts, "forward"), relative(facts.examined("forward", name).pair)
        if isinstance(why := explain_sensitivity(trace, name), str):
            ruling.allow("forward", why)
            continue
        effect = (
            f"{worst_element(facts, 'forward', name)}. All of it is {percent(error)} off: "
            f"the layer is too sensitive for {facts.dtype('forward')}."
        )
        yield explained_alarm(trace, "forward", name, why, effect, is_faint=is_faint(facts, name))


def _is_far_off(facts: Facts, name: str) -> bool:
    score = facts.score("forward", name) if name in facts.tested("forward") else None
    if score is None or score.pair.disagreements or facts.taint.reaches("forward", name):
        return False
    normal = score.pair.rms > limits(facts.tested("forward")[name].dtype).smallest_normal
    return normal and relative(score.pair) > thresholds.LARGE_SHARE


def _allowance(facts: Facts, name: str) -> str | None:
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


def _nearby(facts: Facts, draw: int) -> Facts:
    moved = perturbed_feed(facts.feed, thresholds.OTHER_INPUT, facts.sides.seed + draw).arguments
    return facts.with_feed(facts.feed.map(lambda n, a: converted(moved[n], None, a.dtype), cotangents=False))
