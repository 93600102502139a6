"""A layer's own error against its budget, over the whole tensor and element by element."""

from collections.abc import Iterator
from dataclasses import replace

from gradlab.diagnose.alarm import Alarm, alarm, describe, explained_alarm
from gradlab.diagnose.arrays import (
    relative,
)
from gradlab.diagnose.budget import Score
from gradlab.diagnose.causes import explain_error
from gradlab.diagnose.checks import empty_rows
from gradlab.diagnose.excess import Excess
from gradlab.diagnose.tracing import Opening
from gradlab.diagnose.trial import PHASES, Trial
from gradlab.report.steps import Phase

_NOTABLE, _VANISHING = 0.2, 1e4  # relative errors. Beyond the second, the exact value is next to zero


def check(trial: Trial, explained: set[Phase]) -> Iterator[Alarm]:
    padded = False
    for phase in PHASES:
        for name in trial.tested(phase):
            if explained & {"forward", phase} or phase in trial.unjudged:
                break
            score = trial.score(phase, name)
            if score is None or trial.taint.reaches(phase, name):
                continue
            excess = Excess(trial, phase, name, score)
            if not excess.stands():
                if excess.in_attention and _NOTABLE < relative(score.pair) < _VANISHING:
                    yield _blurred_by_attention(trial, name, relative(score.pair))
            elif phase == "backward" and padded:
                trial.unjudged[phase] = "a gradient reaches queries that have every key masked"
            elif phase == "forward" and empty_rows.account_for(trial, name, excess.wrong):
                padded = True
                yield empty_rows.warning(trial)
            elif raised := _explained(excess, score):
                yield raised
            else:  # the rounding of one op's operands accounts for all of it
                trial.scores[phase, name] = replace(score, budget=max(score.budget, score.pair.error_rms))


def _explained(excess: Excess, score: Score) -> Alarm | None:
    trial, phase, name = excess.trial, excess.phase, excess.name
    opening = Opening(trial, phase)
    if not (why := explain_error(opening, phase, name)):
        return None
    raised = explained_alarm(opening, phase, name, why, excess.sentence())
    # PyTorch's CPU kernels sum some weight gradients in half precision. Training bears that.
    librarys = trial.call.stock and why.cause == "accumulation" and name in trial.replayed.param_grads
    mild = librarys and score.pair.error_rms < score.pair.rms / 4
    return replace(raised.but(severity="warning"), group="library sums") if mild else raised


def _blurred_by_attention(trial: Trial, name: str, error: float) -> Alarm:
    evidence = (
        f"Fused attention rounds as it should, but what its keys have in common magnifies that: "
        f"{describe('backward', name)} is off by {error:.0%}."
    )
    fix = "Subtract the keys' mean over the sequence before attention, which leaves its result as it is."
    raised = alarm(trial, "backward", "cancellation", evidence, fix, name, group="attention")
    return raised.but(severity="warning")
