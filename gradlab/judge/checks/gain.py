"""A sound layer that turns the rounding of its input into an error as large as its result."""

from collections.abc import Iterator

from gradlab.judge import symptoms, thresholds
from gradlab.judge.alarm import Alarm, alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure import distances
from gradlab.judge.measure.facts import Measurement
from gradlab.judge.measure.tracing import OpTrace
from gradlab.judge.measure.zero import is_only_noise
from gradlab.report.findings import Cause
from gradlab.report.text import percent
from gradlab.stats.arrays import number

GROUP = "gain"


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    if "forward" in state.explained or state.varies or not facts.recorded:
        return
    for name in facts.made:
        if facts.call.outputs[name].size < thresholds.FEWEST_ELEMENTS:
            continue
        pair = distances.inherited(facts, "forward", name)
        if (
            pair is None
            or pair.error_rms <= thresholds.LARGE_SHARE * pair.rms
            or facts.taint.reaches("forward", name)
        ):
            continue
        change, roundoff = facts.change(facts.perturbed, "forward", name), facts.roundoff("forward")
        # A result that is zero in exact arithmetic has no size to compare with.
        zero = pair.rms <= thresholds.NEXT_TO_ZERO * change or is_only_noise(facts, "forward", name, pair)
        if zero or change < thresholds.SENSITIVE * pair.rms:
            continue
        error, handed = pair.error_rms / pair.rms, max(distances.handed_error(facts, "forward"), roundoff / 2)
        if error < max(thresholds.LARGE_SHARE, thresholds.LEAST_GAIN * handed):
            continue
        trace = OpTrace(facts, "forward")
        subtracts = any(
            it.written and it.op.name in symptoms.SUBTRACTING and symptoms.shrinks(it) for it in trace.ops
        )
        dtype = facts.dtype("forward")
        evidence = (
            f"The layer is sound, but {dtype} keeps too few bits of what it is given: "
            f"an error of {percent(handed)} "
            f"becomes {error:.0%} of {describe('forward', name)}, a gain of {number(error / handed)}."
        )
        fix = (
            "Keep this layer's input and weights in a wider type from where they are made, "
            "or remove the input's large offset first."
        )
        cause: Cause = "cancellation" if subtracts else "precision_loss"
        raised = alarm(facts, "forward", cause, evidence, fix, name, may_be_inherited=True, group=GROUP)
        raised = raised.at(trace, None).but(error=error)
        yield raised if error >= thresholds.USELESS else raised.but(severity="warning")
