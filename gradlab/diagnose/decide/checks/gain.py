"""A sound layer that turns the rounding of its input into an error as large as its result."""

from collections.abc import Iterator

from gradlab.diagnose import thresholds
from gradlab.diagnose.decide import symptoms
from gradlab.diagnose.decide.alarm import Alarm, alarm, describe
from gradlab.diagnose.decide.ruling import Ruling
from gradlab.diagnose.measure import distances
from gradlab.diagnose.measure.arrays import number
from gradlab.diagnose.measure.facts import Facts
from gradlab.diagnose.measure.tracing import OpTrace
from gradlab.diagnose.measure.zero import is_only_noise
from gradlab.report.findings import Cause
from gradlab.report.text import percent

GROUP = "gain"


def check(facts: Facts, ruling: Ruling) -> Iterator[Alarm]:
    if "forward" in ruling.explained or ruling.varies or not facts.recorded:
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
