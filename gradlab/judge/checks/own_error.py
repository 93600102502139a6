"""A layer's own error against its budget, over the whole tensor and element by element."""

from collections.abc import Iterator
from dataclasses import replace

from gradlab.backend.dtypes import is_float, limits
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, describe, explained_alarm, warning
from gradlab.judge.causes import BY_ROUNDING, Diagnosis
from gradlab.judge.check_state import CheckState
from gradlab.judge.checks import empty_rows, underflow
from gradlab.judge.evidence import over_the_limit
from gradlab.judge.measure.excess import IN_ATTENTION, IN_LIBRARY, Excess
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.zero import ZERO, is_zero
from gradlab.judge.thresholds import LIMIT
from gradlab.stats.arrays import relative, relative_error, wide


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    padded = False
    for phase, name, score in state.open_scores(facts):
        excess = Excess(facts, phase, name, score)
        if not excess.stands():
            state.allow(phase, excess.allowance)
            large = thresholds.LARGE_SHARE < relative(score.pair) < 1 / thresholds.NEXT_TO_ZERO
            if large and excess.allowance == IN_ATTENTION:
                yield _magnified_by_attention(facts, name, relative(score.pair))
        elif phase == "backward" and padded:
            state.unjudged[phase] = "a gradient reaches queries that have every key masked"
        elif phase == "forward" and empty_rows.account_for(facts, name, excess.element_scores() > LIMIT):
            padded = True
            yield empty_rows.alarm(facts)
        elif reason := _why_incomparable(diagnosis := Diagnosis(facts, phase, name)):
            state.unjudged |= {phase: reason, "backward": reason}
        elif allowance := _allowance(excess, diagnosis):
            state.allow(phase, allowance)
        else:
            yield _alarm(excess, diagnosis)


def _why_incomparable(diagnosis: Diagnosis) -> str | None:
    """Where the layer makes a choice, the exact replay may make another one that is no better."""
    for traced in diagnosis.trace.ops:
        exacts = traced.exact.op.results if traced.exact and traced.op.is_decomposition else []
        for tested, exact in zip(traced.op.results, exacts, strict=False):
            comparable = is_float(tested.dtype) and tested.shape == exact.shape
            if comparable and LIMIT * relative_error(abs(wide(tested)), abs(exact)) < relative_error(
                tested, exact
            ):
                return "a matrix decomposition returns vectors with different, equally valid signs in float64"
    facts = diagnosis.facts
    if facts.op_summary.sorts and facts.counterpart(facts.perturbed, diagnosis.phase, diagnosis.name) is None:
        return "rounding the inputs changes which elements are selected, so the error cannot be bounded"
    return None


def _allowance(excess: Excess, diagnosis: Diagnosis) -> str | None:
    if diagnosis.fault:
        return None
    if is_zero(excess.facts, excess.phase, excess.name, excess.pair):
        return ZERO
    if not diagnosis.cancellation and excess.is_reproduced_by(diagnosis.trace.replay_with_library_rounding()):
        return IN_LIBRARY
    return None


def _alarm(excess: Excess, diagnosis: Diagnosis) -> Alarm:
    facts, pair, backward, why = excess.facts, excess.pair, excess.phase == "backward", diagnosis.explanation
    raised = explained_alarm(diagnosis.trace, excess.name, why, over_the_limit(excess))
    if not (facts.call.builtin or facts.op_summary.pure):
        return raised
    # The layer consists of library ops and their rules, so only the size of the error is in question.
    if (
        backward
        and why.cause in ("underflow", "unknown")
        and pair.rms < limits(facts.dtype("backward")).smallest_normal
    ):
        return replace(
            raised.but(cause="underflow"), group=underflow.GROUPS["backward"], may_be_inherited=True
        )
    harmless = thresholds.HARMLESS_GRADIENT if backward else thresholds.HARMLESS_ROUNDING
    if facts.call.builtin and why.cause == "accumulation" and excess.name in facts.actual.param_grads:
        harmless = thresholds.LIBRARY_SUM
    error = max(pair.error_rms, pair.largest_error / thresholds.SINGLE_ELEMENT_LIMIT)
    if why.cause in BY_ROUNDING and error < harmless * pair.rms and not pair.disagreements:
        return replace(raised.but(severity="warning"), group=f"slight {why.cause}")
    return raised


def _magnified_by_attention(facts: Measurement, name: str, error: float) -> Alarm:
    evidence = (
        "The keys of this fused attention share a large offset, which amplifies its normal rounding error: "
        f"{describe(facts.call, 'backward', name)} is off by {error:.0%}."
    )
    fix = "Subtract the keys' mean over the sequence before attention. That does not change its result."
    return warning(facts, "backward", "cancellation", evidence, fix, name, group="attention")
