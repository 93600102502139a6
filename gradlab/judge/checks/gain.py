"""A correct layer that turns the rounding of its input into an error as large as its result."""

from collections.abc import Iterator
from dataclasses import replace

from gradlab.backend.dtypes import is_float, limits
from gradlab.judge import symptoms, thresholds
from gradlab.judge.alarm import ADVICE, Alarm, alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure import distances
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.tracing import OpTrace, TracedOp, trace_ops
from gradlab.judge.measure.zero import is_zero
from gradlab.kernels.layout import same_bits
from gradlab.report.findings import Cause
from gradlab.report.text import percent
from gradlab.stats.arrays import number, rms
from gradlab.trace.call import ReplayOptions

GROUP = "gain"


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    if "forward" in state.explained or state.varies or not facts.recorded:
        return
    for name in facts.made:
        pair = distances.inherited(facts, "forward", name)
        if pair is None or pair.error_rms <= thresholds.LARGE_SHARE * pair.rms:
            continue
        if facts.call.outputs[name].size < thresholds.FEWEST_ELEMENTS or facts.taint.reaches("forward", name):
            continue
        # The input's type may be narrower than the one that the layer computes in.
        given = [limits(x.dtype).roundoff for x in facts.feed.inputs.values() if is_float(x.dtype)]
        roundoff = max([facts.roundoff("forward"), *given])
        received = max(distances.input_error(facts, "forward"), roundoff / 2)
        amplified = pair.error_rms >= thresholds.LEAST_GAIN * received * pair.rms
        if not amplified or is_zero(facts, "forward", name, pair):
            continue
        change = facts.change(facts.perturb(roundoff, 0, backward=False), "forward", name)
        if not thresholds.SENSITIVE * pair.rms <= change < pair.rms / thresholds.NEXT_TO_ZERO:
            continue
        error = pair.error_rms / pair.rms
        trace = OpTrace(facts, "forward")
        subtracts = any(map(_cancels, trace.ops))
        evidence = (
            "The layer is correct, but it amplifies the rounding error of its input: an input error of "
            f"{percent(received)} becomes an error of {percent(error)} in "
            f"{describe(facts.call, 'forward', name)}, "
            f"a factor of {number(error / received)}."
        )
        fix = (
            "Keep this layer's input and weights in a higher precision from the point where they are "
            "computed, "
            "or remove the input's large offset first."
        )
        cause: Cause = "cancellation" if subtracts else "precision_loss"
        raised = alarm(facts, "forward", cause, evidence, fix, name, may_be_inherited=True, group=GROUP)
        severity = "error" if error >= thresholds.USELESS else "warning"
        raised = raised.at(trace, None).but(error=error, severity=severity)
        yield raised if subtracts else _at_the_cast(facts, raised) or raised


def _cancels(traced: TracedOp) -> bool:
    subtracts = traced.written and traced.op.name in symptoms.SUBTRACTING and bool(traced.operands)
    return subtracts and thresholds.CANCELLED * rms(traced.result) < rms(traced.operands[0])


def _at_the_cast(facts: Measurement, raised: Alarm) -> Alarm | None:
    """If the parent's own code rounded this layer's input with a cast, the finding belongs there."""
    run, call = facts.sides.tested, facts.call
    parent = next((other for other in run.calls if call in other.children.values()), None)
    if parent is None:
        return None
    given = [x for x in call.feed.inputs.values() if is_float(x.dtype)]
    feed = run.feed(parent)
    ops = trace_ops(lambda **options: run.replay(parent, feed, ReplayOptions(backward=False, **options)))
    for cast in (traced for traced in ops if traced.written and traced.op.name == "cast" and traced.error):
        alike = (x for x in given if (x.size, x.dtype) == (cast.result.size, cast.result.dtype))
        if any(same_bits(x.ravel(), cast.result.ravel()) for x in alike):
            effect = f"the result of `{call.layer}` is off by {percent(raised.finding.error or 0.0)}"
            evidence = f"{symptoms.precision_loss(cast)}. That rounding error is amplified later: {effect}."
            place = {"layer": parent.layer, "call": parent.index, "op": "cast", "source": cast.site.source}
            return replace(raised.but(evidence=evidence, fix=ADVICE["precision_loss"], **place), trace=None)
    return None
