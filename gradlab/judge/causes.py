"""Name the cause of a fault from the ops inside the layer, or from experiments where none can be seen."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gradlab.backend.devices import Array, namespace
from gradlab.backend.dtypes import float32, float64, limits
from gradlab.judge import symptoms, thresholds
from gradlab.judge.measure.budget import is_within
from gradlab.judge.measure.facts import Measurement
from gradlab.judge.measure.tracing import OpTrace, TracedOp
from gradlab.judge.measure.zero import ZERO, is_only_noise
from gradlab.judge.thresholds import LIMIT
from gradlab.kernels.layout import converted
from gradlab.report.findings import Cause
from gradlab.report.steps import Phase
from gradlab.stats.arrays import (
    compare_arrays,
    has_nan,
    is_finite,
    largest,
    number,
    relative,
    relative_error,
    wide,
)
from gradlab.trace.call import Outcome

BY_ROUNDING = ("cancellation", "accumulation", "precision_loss", "underflow")


@dataclass(frozen=True)
class Explanation:
    cause: Cause
    sentence: str
    op: TracedOp | None = None


def another_function(phase: Phase, why: str, op: TracedOp | None = None) -> Explanation:
    return Explanation("mismatch" if phase == "forward" else "wrong_backward", why, op)


def explain_error(trace: OpTrace, phase: Phase, name: str) -> Explanation | str:
    """Why a tensor differs from its exact value. If it is rounding after all, the name of that allowance."""
    facts = trace.facts
    if facts.call.builtin and name in facts.actual.buffers and _only_momentum_rounds(facts, name):
        return "the rounding of a momentum"
    if persistent := _persists_when_wide(facts, phase):
        return another_function(phase, persistent, next((it for it in trace.ops if not it.op.builtin), None))
    if not is_finite(facts.tested(phase)[name]) and (overflow := _first_overflow(trace)):
        return overflow
    is_spoiled = _spoiled_test(facts, phase, name)
    suspects = trace.suspects(is_spoiled) if trace.exact_ops else trace.ops
    for index, traced in enumerate(suspects):
        if explanation := _plain_symptom(trace, traced, is_spoiled):
            return _traced_back(trace, explanation, suspects[:index])
    if trace.takes_another_branch:
        branch = next((it for it in suspects if it.written), None)
        return another_function(
            phase, f"In {facts.dtype(phase)} the layer runs other code than in float64", branch
        )
    guilty = next((it for it in suspects if it.op.name == "cast"), suspects[-1] if suspects else None)
    if guilty is None or not guilty.op.builtin or guilty.exact_result is None:
        return _by_experiment(facts, phase, guilty)
    if is_only_noise(facts, phase, name, facts.examined(phase, name).pair):
        return ZERO
    return _amplified_rounding(trace, guilty, phase, name)


def _only_momentum_rounds(facts: Measurement, name: str) -> bool:
    """A momentum near 1 keeps little of a running statistic, but its own rounding weighs on all of it."""
    pair, before = facts.examined("forward", name).pair, facts.feed.buffers[name]
    within = not pair.disagreements and pair.largest_error <= limits(before.dtype).roundoff * largest(before)
    return within or relative(pair) < thresholds.LIBRARY_SLACK


def explain_sensitivity(trace: OpTrace, name: str) -> Explanation | str:
    """Why a layer makes much of a rounding: the first op whose own rounding spoils the result."""
    why = explain_error(trace, "forward", name)
    if why == ZERO:
        return why
    # The loss of a confident classifier is next to zero, and its gradient does not depend on it.
    if any("nll" in it.op.name for it in trace.ops) if isinstance(why, str) else why.cause != "unknown":
        return why
    suspects = trace.suspects(_spoiled_test(trace.facts, "forward", name)) if trace.exact_ops else []
    guilty = next((it for it in suspects if it.op.name == "cast"), suspects[-1] if suspects else None)
    sentence = guilty and symptoms.precision_loss(guilty)
    return Explanation("precision_loss", sentence or "Its ops only round", guilty if sentence else None)


def _traced_back(trace: OpTrace, why: Explanation, earlier: list[TracedOp]) -> Explanation:
    """Fused attention has no float64 twin on a GPU, so its symptoms show only in a later op."""
    if why.op and why.op.op.only_copies:
        earlier = trace.ops[: trace.ops.index(why.op)]
    fused = next((it for it in reversed(earlier) if it.op.is_fused_attention and not it.exact), None)
    return Explanation(why.cause, f"behind {fused.label}, {why.sentence}", fused) if fused else why


def explain_nonfinite(trace: OpTrace) -> Explanation | None:
    """Why the exact replay is not finite either. None if an infinity was put there on purpose."""
    if overflow := _first_overflow(trace):
        return overflow
    makers = [traced for traced in trace.ops if symptoms.makes_nonfinite(traced)]
    if not makers:
        return None
    index = next((i for i, it in enumerate(makers) if has_nan(it.result)), 0)
    # A NaN that comes of an infinity goes back to the op that made that.
    guilty = makers[index if not index or all(map(is_finite, makers[index].operands)) else index - 1]
    return Explanation("singularity", symptoms.singularity(guilty), guilty)


def _first_overflow(trace: OpTrace) -> Explanation | None:
    backward = any(it.op.phase == "backward" for it in trace.ops)
    for traced in trace.ops:
        sentence = symptoms.overflow(traced) if symptoms.makes_nonfinite(traced) else None
        if sentence := sentence or (symptoms.overflow_of_saved(traced) if backward else None):
            return Explanation("overflow", sentence, traced)
    return None


def _spoiled_test(facts: Measurement, phase: Phase, name: str) -> Callable[[Outcome], bool]:
    exact = facts.counterpart(facts.exact, phase, name)
    observed = compare_arrays(facts.tested(phase)[name], exact)

    def is_spoiled(outcome: Outcome) -> bool:
        value = facts.counterpart(outcome, phase, name)
        if value is None:
            return True
        pair = compare_arrays(value, exact)
        return bool(pair.disagreements) or (
            not observed.disagreements and pair.error_rms > thresholds.SPOILED * observed.error_rms
        )

    return is_spoiled


def _persists_when_wide(facts: Measurement, phase: Phase) -> str | None:
    """Rounding shrinks in a wider type. Another function does not."""
    assert facts.oracle is not None
    if not facts.oracle.foreign and facts.oracle.options.device == facts.device:
        return None
    tested = facts.budgets_of(facts.actual, phase)
    for dtype in (float64, float32):
        if limits(dtype).roundoff >= facts.roundoff(phase) and dtype != float64:
            break
        outcome = facts.rerun(dtype=dtype, lifted=dtype == float64, like=facts.survey, tf32=False)
        if outcome.crash is None:
            if not tested / 2 < facts.budgets_of(outcome, phase) < 2 * tested:
                return None
            other = "the reference model's layer" if facts.oracle.foreign else f"its own on {facts.home}"
            return f"Even in {dtype}, its result on {facts.device} differs from {other}"
    return None


def _after(trace: OpTrace, traced: TracedOp) -> list[TracedOp]:
    return trace.ops[trace.ops.index(traced) :]


def _plain_symptom(
    trace: OpTrace, traced: TracedOp, is_spoiled: Callable[[Outcome], bool]
) -> Explanation | None:
    def underflow() -> str | None:
        """The far tail of an activation underflows too, and that harms nothing."""
        sentence = symptoms.underflow(traced)
        harmless = sentence and traced.exact and not is_spoiled(trace.with_underflow_of(traced))
        return None if harmless else sentence

    narrowing = (
        traced.op.name == "cast"
        and traced.result is not None
        and (limits(traced.result.dtype).roundoff > trace.facts.roundoff("backward"))
    )
    readings: list[tuple[Cause, Callable[[], str | None]]] = [
        ("overflow", lambda: symptoms.overflow(traced)),
        ("accumulation", lambda: symptoms.accumulation(traced, trace.ops)),
        ("underflow", underflow),
        ("precision_loss", lambda: symptoms.precision_loss(traced) if narrowing else None),
        ("saturation", lambda: symptoms.saturation(traced, _after(trace, traced))),
    ]
    if not traced.op.builtin:
        readings = readings[:1]
    for cause, read in readings:
        if sentence := read():
            return Explanation(cause, sentence, traced)
    return None


def _is_half(traced: TracedOp) -> bool:
    return traced.result is not None and traced.result.itemsize == 2


def _error_of(traced: TracedOp) -> float:
    exact = traced.exact_result
    return (
        0.0
        if exact is None or traced.result is None or exact.shape != traced.result.shape
        else relative_error(traced.result, exact)
    )


def _amplified_rounding(trace: OpTrace, guilty: TracedOp, phase: Phase, name: str) -> Explanation | str:
    """The guilty op may only have rounded. Find the op that made much of that."""
    facts = trace.facts
    roundoff = facts.roundoff(phase) + facts.summing(phase)
    later = [
        it for it in _after(trace, guilty) if it.result is not None and phase in ("backward", it.op.phase)
    ]
    jump = next((it for it in later if _error_of(it) > LIMIT * roundoff), None)
    shares = {it: symptoms.cancelled_share(it, facts.roundoff(phase)) for it in later if it.written}
    subtractions = [it for it, share in shares.items() if share > 0]
    strong = [it for it in subtractions if it is jump or shares[it] > thresholds.CANCELLING_SHARE]
    stored = guilty.op.name == "cast" or not guilty.operands
    weak = [] if stored or jump is guilty else [it for it in subtractions if it.op.phase == phase]
    if cancelling := strong or weak:
        worst = max(cancelling, key=shares.__getitem__)
        return Explanation("cancellation", symptoms.cancellation(worst), worst)
    if not symptoms.only_vanishes(guilty, roundoff):
        return _inside_a_library_op(facts, guilty, phase, name)
    # In backward, autograd's own rules subtract too. That is no choice of the user's.
    by_library = jump.op.phase == "backward" and not jump.written if jump else phase == "backward"
    if by_library or jump is guilty or not guilty.written or (jump and "nll" in jump.op.name):
        return "the rounding of a library op's operands"
    sentence = symptoms.precision_loss(guilty)
    magnified = f", and {jump.label} magnifies that" if jump else ""
    return Explanation("precision_loss", f"{sentence}{magnified}", guilty)


def _inside_a_library_op(facts: Measurement, guilty: TracedOp, phase: Phase, name: str) -> Explanation | str:
    # There float32 rounds what no perturbation reaches: a resampling's coordinates, or a CTC loss's paths.
    allowance, error = "the rounding inside a library op", _error_of(guilty)
    if is_within(facts.examined(phase, name).pair, thresholds.LIBRARY_SLACK):
        return allowance
    if (why := _by_experiment(facts, phase, guilty)).cause != "unknown":
        return why
    if sentence := symptoms.picks_others(guilty):
        return Explanation("precision_loss", sentence, guilty)
    terms = guilty.op.longest_sum
    if terms >= thresholds.LONG_SUM and _is_half(guilty) and is_finite(guilty.result):
        summed = f"{guilty.label} sums up to {terms:,} terms, and errs by more than one rounding"
        return Explanation("accumulation", summed, guilty)
    if error < thresholds.LIBRARY_SLACK:
        return allowance
    if error <= LIMIT * facts.roundoff(phase) and (sentence := symptoms.precision_loss(guilty)):
        return Explanation("precision_loss", f"{sentence}, and later ops magnify that", guilty)
    return why


def _by_experiment(facts: Measurement, phase: Phase, op: TracedOp | None) -> Explanation:
    """The fault is inside one op. See which change to its input cures it."""
    what = op.label if op else "The layer"
    inputs = [array for name, array in facts.feed.inputs.items() if name in facts.call.differentiable]
    size = number(max(map(largest, inputs), default=0.0))

    def centred(values: Array) -> Array:
        return values - values.mean()

    experiments: list[tuple[Cause, Callable[[Array], Array], str]] = [
        ("cancellation", centred, "is right once the input's mean is taken away"),
        (
            "overflow",
            lambda values: values / max(largest(values), 1.0),
            f"fails on inputs up to {size}, and is right on small ones",
        ),
        (
            "underflow",
            lambda values: values / min(largest(values) or 1.0, 1.0),
            f"fails on inputs up to {size}, and is right on larger ones",
        ),
    ]
    tested = facts.tested(phase).values()
    if not all(map(is_finite, tested)):
        experiments.insert(0, experiments.pop(1))
    for cause, change, sentence in experiments:
        changed = {
            name: converted(namespace(array).asarray(change(wide(array))), None, array.dtype)
            for name, array in facts.feed.inputs.items()
            if name in facts.call.differentiable and array.size
        }
        variant = facts.with_feed(replace(facts.feed, inputs=facts.feed.inputs | changed))
        sound = variant.oracle and variant.budgets_of(variant.actual, phase) <= LIMIT / 2
        if sound and facts.budgets_of(facts.actual, phase) > LIMIT:
            return Explanation(cause, f"{what} {sentence}", op)
    if facts.oracle and facts.oracle.foreign and not isinstance(facts.own, tuple):
        return another_function(phase, f"{what} differs from the reference model's layer", op)
    if facts.call.compiled:
        return another_function(phase, "The compiled code differs from its eager self")
    return Explanation("unknown", f"{what} is wrong, and its ops show no reason", op)
