"""NaN and Inf, blamed on the layer that made them and not on those that pass them on."""

from collections.abc import Iterator
from dataclasses import replace

from gradlab.backend.devices import Array, device_of, is_array, namespace
from gradlab.backend.dtypes import limits
from gradlab.judge.alarm import Alarm, alarm, capitalised, describe, explained_alarm
from gradlab.judge.causes import Diagnosis, Explanation, explain_nonfinite
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.replays import PHASES
from gradlab.judge.measure.tracing import OpTrace
from gradlab.report.findings import Cause
from gradlab.report.steps import Phase
from gradlab.stats.arrays import has_nan, is_finite, largest, number, wide
from gradlab.trace.call import Port

_MASKING = ("cast", "add", "mul")


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    for phase in PHASES:
        for name, array in facts.tested(phase).items():
            values = facts.values(phase, name)
            spoiled = (values.nans or values.infs) and not state.is_settled(phase)
            if spoiled and (raised := _blame(facts, phase, name, array)):
                yield raised


def _contents(array: Array) -> str:
    """As "is NaN", or "has 3 NaN values out of 64"."""
    xp, values = namespace(array), wide(array)
    counts = {"NaN": int(xp.isnan(values).sum()), "Inf": int(xp.isinf(values).sum())}
    if array.size == 1:
        return f"is {number(float(values.reshape(())))}"
    found = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    return f"has {found} value{'s' * (sum(counts.values()) > 1)} out of {array.size:,}"


def _blame(facts: Measurement, phase: Phase, name: str, array: Array) -> Alarm | None:
    sources = facts.taint.sources(phase, name)
    if spoiled := facts.taint.spoiling(phase, name):
        return _received(facts, phase, name, spoiled[0])

    exact = facts.counterpart(facts.exact, phase, name)
    if exact is not None and _only_in_the_test(array, exact):
        diagnosis = Diagnosis(facts, phase, name)
        trace, why = diagnosis.trace, diagnosis.fault or diagnosis.cancellation
        why = why or _unless_inside_one_op(trace, explain_nonfinite(trace)) or diagnosis.explanation
    elif sources and not has_nan(array):
        return None  # a mask passing through
    else:
        trace = OpTrace(facts, phase)
        why = explain_nonfinite(trace)
        if not has_nan(array) and phase == "forward" and (why is None or _is_mask(facts, array, why)):
            return None
        why = _rounded_to_a_pole(facts, phase, name, why) or why
    why = why or Explanation(
        "unknown", "NaN or Inf first appears in this layer, in code that gradlab cannot trace"
    )
    effect = f"As a result, {describe(facts.call, phase, name)} {_contents(array)}."
    effect += " The NaN also occurs in float64." * (exact is not None and has_nan(exact))
    return explained_alarm(trace, name, why, effect, may_be_inherited=bool(sources))


def _unless_inside_one_op(trace: OpTrace, why: Explanation | None) -> Explanation | None:
    """The float64 replay is finite.

    So the layer's first op is not singular, since it got the same operands.
    """
    first = next((traced for traced in trace.ops if not traced.op.view), None)
    if not (why and why.cause == "singularity" and why.op and why.op is first) or has_nan(why.op.result):
        return why
    sentence = (
        f"A value inside {why.op.label} exceeds the {why.op.result.dtype} maximum, although the final "
        "result would fit"
    )
    return Explanation("overflow", sentence, why.op)


def _only_in_the_test(tested: Array, exact: Array) -> bool:
    """Whether the exact result is finite in some place where the tested one is not."""
    xp = namespace(exact)
    return bool((xp.isfinite(exact) & ~xp.isfinite(wide(tested, device_of(exact)))).any())


def _received(facts: Measurement, phase: Phase, name: str, source: tuple[Phase, str]) -> Alarm:
    """The weights or the data were not finite from the start, unless an earlier layer is to blame."""
    values, theirs = facts.taint.arrays[source], facts.reference_feed.arguments.get(source[1])
    what, state = describe(facts.call, *source), source[1] in facts.feed.params | facts.feed.buffers
    if theirs is not None and source[0] == "forward" and largest(theirs) > limits(values.dtype).largest:
        evidence = (
            f"Casting {what} to {values.dtype} overflows: it reaches {number(largest(theirs))}, above the "
            f"maximum of {number(limits(values.dtype).largest)}."
        )
        fix = "Scale those values down, or use bfloat16, which has float32's range."
        return alarm(facts, phase, "overflow", evidence, fix, name, may_be_inherited=not state)
    evidence = f"{capitalised(what)} already {_contents(values)} before this layer uses it."
    cause: Cause = "invalid_data"
    if state:
        fix = (
            "Load finite weights, such as those of an earlier checkpoint, and use `gl.watch` to find the "
            "training step that corrupts them."
        )
    elif source[0] == "forward" and _is_data(facts):
        fix = "Remove or fill these values in the data, or fix the preprocessing that produces them."
    else:
        cause, fix = (
            "unknown",
            "Find where that tensor is created: in the data, or in code that was not examined.",
        )
    inherited = not state or facts.call.index > 0
    raised = alarm(facts, phase, cause, evidence, fix, name, may_be_inherited=inherited)
    # A parent's weight has no time of its own. Its gradient comes after the child's that spoils it.
    from_child = source[0] == "backward" and facts.call.children
    arrival = facts.call.times.get(source[1], raised.time) if from_child else raised.time
    return replace(raised, time=min(raised.time, arrival))


def _is_data(facts: Measurement) -> bool:
    """Whether a non-finite input came from outside, since no earlier call has a non-finite result."""
    earlier = (call for call in facts.sides.tested.calls if call.ended < facts.call.ended)
    return all(
        is_finite(x) for call in earlier if not call.children for x in call.outputs.values() if is_array(x)
    )


def _is_mask(facts: Measurement, array: Array, why: Explanation) -> bool:
    """log(0) is one way to write a mask, and letting one overflow in a cast or a sum is another."""
    final = facts.sides.tested.calls[-1].outputs
    results = (result for name, result in final.items() if not isinstance(name, Port))
    ends_finite = not facts.sides.tested.crash and all(map(is_finite, results))
    masking = why.op is not None and why.op.op.name in _MASKING and _has_no_positive_inf(why.op.result)
    return (why.cause == "singularity" or masking) and ends_finite and _has_no_positive_inf(array)


def _has_no_positive_inf(array: Array) -> bool:
    return not bool((wide(array) == float("inf")).any())


def _rounded_to_a_pole(
    facts: Measurement, phase: Phase, name: str, why: Explanation | None
) -> Explanation | None:
    """The layer is singular only because its input was rounded to exactly 0 or 1."""
    reference = facts.counterpart(facts.reference, phase, name)
    if why is None or why.cause != "singularity" or reference is None or not is_finite(reference):
        return None
    for source, mine in facts.feed.inputs.items():
        theirs = facts.reference_feed.inputs.get(source)
        if theirs is None or theirs.shape != mine.shape or source not in facts.call.differentiable:
            continue
        mine, theirs = wide(mine, "cpu"), wide(theirs, "cpu")
        for cause, pole in (("saturation", 1), ("underflow", 0)):
            if (rounded := (mine == pole) & (theirs != pole)).any():
                moved = f"was rounded from {theirs[rounded][0]:.10g} to exactly {pole}"
                sentence = f"{describe(facts.call, 'forward', source)} {moved}, so {why.sentence}"
                return Explanation(cause, sentence, why.op)  # type: ignore[arg-type]
    return None
