"""A layer's own error against its budget, over the whole tensor and element by element."""

from collections.abc import Iterator
from dataclasses import replace

from gradlab.backend.dtypes import limits
from gradlab.judge import symptoms, thresholds
from gradlab.judge.alarm import Alarm, alarm, describe, explained_alarm
from gradlab.judge.causes import BY_ROUNDING, Explanation, explain_error
from gradlab.judge.check_state import CheckState
from gradlab.judge.checks import empty_rows, underflow
from gradlab.judge.evidence import over_the_limit
from gradlab.judge.measure.budget import is_within
from gradlab.judge.measure.excess import IN_ATTENTION, Excess
from gradlab.judge.measure.facts import Measurement
from gradlab.judge.measure.replays import PHASES
from gradlab.judge.measure.tracing import OpTrace
from gradlab.report.steps import Phase
from gradlab.stats.arrays import relative


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    padded = False
    for phase in PHASES:
        for name in facts.tested(phase):
            if state.is_settled(phase) or phase in state.unjudged:
                break
            score = facts.score(phase, name)
            if score is None or facts.taint.reaches(phase, name):
                continue
            excess = Excess(facts, phase, name, score)
            if not excess.stands():
                if excess.allowance:
                    state.allow(phase, excess.allowance)
                error = relative(score.pair)
                if (
                    excess.allowance == IN_ATTENTION
                    and thresholds.LARGE_SHARE < error < 1 / thresholds.NEXT_TO_ZERO
                ):
                    yield _blurred_by_attention(facts, name, error)
            elif phase == "backward" and padded:
                state.unjudged[phase] = "a gradient reaches queries that have every key masked"
            elif phase == "forward" and empty_rows.account_for(facts, name, excess.wrong):
                padded = True
                yield empty_rows.warning(facts)
            elif reason := _why_incomparable(trace := OpTrace(facts, phase), phase, name):
                state.unjudged |= dict.fromkeys((phase, PHASES[-1]), reason)
            elif isinstance(why := explain_error(trace, phase, name), str):
                state.allow(phase, why)
            else:
                yield _explained(excess, trace, why)


def _why_incomparable(trace: OpTrace, phase: Phase, name: str) -> str | None:
    """Where the layer makes a choice, the exact replay may make another that is no better."""
    if any(map(symptoms.chooses_other_signs, trace.ops)):
        return "a decomposition gives its vectors other signs in float64, and neither is wrong"
    facts = trace.facts
    if facts.survey.sorts and facts.counterpart(facts.perturbed, phase, name) is None:
        return "one rounding of its inputs makes it select other elements, so it has no budget"
    return None


def _explained(excess: Excess, trace: OpTrace, why: Explanation) -> Alarm:
    facts, name = excess.facts, excess.name
    raised = explained_alarm(trace, excess.phase, name, why, over_the_limit(excess))
    tiny = excess.score.pair.rms < limits(facts.dtype(excess.phase)).smallest_normal
    is_stock = facts.call.builtin or facts.survey.pure
    if excess.phase == "backward" and tiny and is_stock and why.cause in ("underflow", "unknown"):
        # The library's rules lose subnormal gradients. As with all lost gradients, the harm decides.
        return replace(
            raised.but(cause="underflow"), group=underflow.GROUPS["backward"], may_be_inherited=True
        )
    if why.cause in BY_ROUNDING and is_stock and is_within(excess.score.pair, thresholds.HARMLESS_ROUNDING):
        return replace(raised.but(severity="warning"), group="harmless rounding")
    # The library's rules take a slope from the rounded output, in any type. Near 1 that always costs bits.
    slope = (excess.phase, why.cause) == ("backward", "saturation")
    if slope and is_stock and relative(excess.score.pair) < thresholds.HARMLESS_GRADIENT:
        return replace(raised.but(severity="warning"), group="slight saturation")
    librarys = facts.call.builtin and why.cause == "accumulation" and name in facts.actual.param_grads
    mild = librarys and relative(excess.score.pair) < thresholds.LIBRARY_SUM
    return replace(raised.but(severity="warning"), group="library sums") if mild else raised


def _blurred_by_attention(facts: Measurement, name: str, error: float) -> Alarm:
    evidence = (
        f"Fused attention rounds as it should, but what its keys have in common magnifies that: "
        f"{describe('backward', name)} is off by {error:.0%}."
    )
    fix = "Subtract the keys' mean over the sequence before attention, which leaves its result as it is."
    raised = alarm(facts, "backward", "cancellation", evidence, fix, name, group="attention")
    return raised.but(severity="warning")
