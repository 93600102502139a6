"""Backward runs a layer again, as under gradient checkpointing, but not as forward ran it."""

from collections.abc import Iterator

from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.checks.repeat import difference
from gradlab.judge.measure.measurement import Measurement
from gradlab.report.steps import Phase
from gradlab.report.text import off
from gradlab.stats.arrays import relative_error

REDRAWN, DRIFTED = "redrawn", "drifted"


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    call = facts.call
    if not facts.recorded or facts.actual.crash or state.varies or not facts.tested("backward"):
        return
    suspects: dict[Phase, bool] = {"forward": call.redrawn, "backward": facts.op_summary.draws_again}
    for phase in (candidate for candidate, suspect in suspects.items() if suspect):
        # A faithful recomputation gives the same gradient from either random state.
        first, other = facts.replayed.grads, facts.rerun(redraw=phase).grads
        if found := difference(facts, "backward", first, other):
            name = found[0]
            error = relative_error(
                *((other[name], first[name]) if call.redrawn else (first[name], other[name]))
            )
            yield _redrawn(facts, name, error)
            return
    if call.drift > thresholds.DRIFT:
        state.unjudged.setdefault("backward", "the backward pass recomputed the layer on a different input")
        yield _drifted(facts)


def _redrawn(facts: Measurement, name: str, error: float) -> Alarm:
    evidence = (
        "The backward pass recomputes this layer, as in gradient checkpointing, but with different random "
        f"numbers than the forward pass. As a result, {describe(facts.call, 'backward', name)} is "
        f"{off(error)}."
    )
    fix = (
        "Save the random state in forward, and restore it before the recomputation. "
        "With `torch.utils.checkpoint`, leave `preserve_rng_state` on."
    )
    raised = alarm(facts, "backward", "wrong_backward", evidence, fix, name, numeric=False, group=REDRAWN)
    return raised.but(error=error)


def _drifted(facts: Measurement) -> Alarm:
    evidence = (
        f"The backward pass recomputes this layer on an input that is {off(facts.call.drift)} compared with "
        "the forward pass, so the gradient is taken at a different point."
    )
    fix = (
        "No change is needed if this is intended, as in an ODE solver's adjoint. In a reversible or "
        "checkpointed "
        "block, fix how the input is reconstructed, or reconstruct it in a higher precision."
    )
    raised = alarm(facts, "backward", "wrong_backward", evidence, fix, numeric=False, group=DRIFTED)
    return raised.but(severity="warning")
