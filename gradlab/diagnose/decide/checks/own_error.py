"""A layer's own error against its budget, over the whole tensor and element by element."""

from collections.abc import Iterator
from dataclasses import replace

from gradlab.diagnose.decide.alarm import Alarm, alarm, describe, explained_alarm
from gradlab.diagnose.decide.causes import explain_error
from gradlab.diagnose.decide.checks import empty_rows
from gradlab.diagnose.decide.ruling import Ruling
from gradlab.diagnose.measure.arrays import (
    relative,
)
from gradlab.diagnose.measure.budget import Score
from gradlab.diagnose.measure.excess import Excess
from gradlab.diagnose.measure.facts import Facts
from gradlab.diagnose.measure.replays import PHASES
from gradlab.diagnose.measure.tracing import OpTrace

_NOTABLE, _VANISHING = 0.2, 1e4  # relative errors. Beyond the second, the exact value is next to zero


def check(facts: Facts, ruling: Ruling) -> Iterator[Alarm]:
    padded = False
    for phase in PHASES:
        for name in facts.tested(phase):
            if ruling.is_settled(phase) or phase in ruling.unjudged:
                break
            score = facts.score(phase, name)
            if score is None or facts.taint.reaches(phase, name):
                continue
            excess = Excess(facts, phase, name, score)
            if not excess.stands():
                if excess.in_attention and _NOTABLE < relative(score.pair) < _VANISHING:
                    yield _blurred_by_attention(facts, name, relative(score.pair))
            elif phase == "backward" and padded:
                ruling.unjudged[phase] = "a gradient reaches queries that have every key masked"
            elif phase == "forward" and empty_rows.account_for(facts, name, excess.wrong):
                padded = True
                yield empty_rows.warning(facts)
            elif raised := _explained(excess, score):
                yield raised
            else:  # the rounding of one op's operands accounts for all of it
                facts.scores[phase, name] = replace(score, budget=max(score.budget, score.pair.error_rms))


def _explained(excess: Excess, score: Score) -> Alarm | None:
    facts, phase, name = excess.facts, excess.phase, excess.name
    trace = OpTrace(facts, phase)
    if not (why := explain_error(trace, phase, name)):
        return None
    raised = explained_alarm(trace, phase, name, why, excess.sentence())
    # PyTorch's CPU kernels sum some weight gradients in half precision. Training bears that.
    librarys = facts.call.builtin and why.cause == "accumulation" and name in facts.replayed.param_grads
    mild = librarys and score.pair.error_rms < score.pair.rms / 4
    return replace(raised.but(severity="warning"), group="library sums") if mild else raised


def _blurred_by_attention(facts: Facts, name: str, error: float) -> Alarm:
    evidence = (
        f"Fused attention rounds as it should, but what its keys have in common magnifies that: "
        f"{describe('backward', name)} is off by {error:.0%}."
    )
    fix = "Subtract the keys' mean over the sequence before attention, which leaves its result as it is."
    raised = alarm(facts, "backward", "cancellation", evidence, fix, name, group="attention")
    return raised.but(severity="warning")
