"""Name the cause of an error from the ops inside the layer, or by experiment where none can be seen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from gradlab.backend.devices import Array, namespace
from gradlab.backend.dtypes import float32, float64, limits
from gradlab.judge import singularities, symptoms, thresholds
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.tracing import OpTrace, TracedOp
from gradlab.judge.thresholds import LIMIT
from gradlab.kernels.layout import converted
from gradlab.report.findings import Cause
from gradlab.report.steps import Phase
from gradlab.stats.arrays import compare_arrays, has_nan, is_finite, largest, number, wide
from gradlab.trace.call import Outcome

BY_ROUNDING = ("cancellation", "accumulation", "precision_loss", "underflow", "saturation")


@dataclass(frozen=True)
class Explanation:
    cause: Cause
    sentence: str
    op: TracedOp | None = None
    fix: str | None = None  # if the general advice for the cause does not apply


def another_function(phase: Phase, why: str, op: TracedOp | None = None) -> Explanation:
    return Explanation("mismatch" if phase == "forward" else "wrong_backward", why, op)


class Diagnosis:
    """Why one tensor of a layer differs from its exact value. Each part is worked out when first needed."""

    def __init__(self, facts: Measurement, phase: Phase, name: str) -> None:
        self.facts, self.phase, self.name, self.trace = facts, phase, name, OpTrace(facts, phase)
        self._roundoff = facts.roundoff(phase) + facts.summing(phase)

    @property
    def explanation(self) -> Explanation:
        return self.fault or self.cancellation or self._magnified_rounding()

    @cached_property
    def fault(self) -> Explanation | None:
        """A cause other than ordinary rounding that the layer magnifies."""
        facts, phase, trace = self.facts, self.phase, self.trace
        if persistent := _persists_when_wide(facts, phase):
            return another_function(phase, persistent, trace.kernel)
        if not is_finite(facts.tested(phase)[self.name]) and (overflow := _first_overflow(trace)):
            return overflow
        for traced in self._suspects:
            if why := self._symptom(traced):
                # Fused attention has no float64 version on a GPU, so its symptoms show only in a later op.
                earlier = trace.ops if traced.op.only_copies else self._suspects
                unpaired = [before for before in earlier[: earlier.index(traced)] if not before.exact]
                fused = next((before for before in reversed(unpaired) if before.op.is_fused_attention), None)
                return (
                    replace(why, sentence=f"after {fused.label}, {why.sentence}", op=fused) if fused else why
                )
        if trace.takes_another_branch:
            branch = next((traced for traced in self._suspects if traced.written), None)
            sentence = f"In {facts.dtype(phase)} the layer takes a different code path than in float64"
            return another_function(phase, sentence, branch)
        guilty = self._guilty
        opaque = guilty is None or not guilty.op.builtin or guilty.exact_result is None
        return _by_experiment(facts, phase, guilty) if opaque else None

    @cached_property
    def cancellation(self) -> Explanation | None:
        """A subtraction in the user's code that magnifies the guilty op's rounding."""
        guilty, roundoff = self._guilty, self.facts.roundoff(self.phase)
        assert guilty is not None
        # A few elements of any sum cancel by chance. They count only if nothing else explains the error.
        few_suffice = guilty.op.name != "cast" and guilty.operands and self._magnifier is not guilty
        candidates = []
        for traced in self._from(guilty):
            if traced.written and (found := symptoms.cancellation(traced, roundoff)):
                strong = traced is self._magnifier or found[0] > thresholds.CANCELLING_SHARE
                if strong or (few_suffice and traced.op.phase == self.phase):
                    candidates.append(((strong, found[0]), Explanation("cancellation", found[1], traced)))
        return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None

    @cached_property
    def _suspects(self) -> list[TracedOp]:
        return self.trace.suspects(self._is_spoiled)

    @cached_property
    def _guilty(self) -> TracedOp | None:
        """The op whose rounding starts the error."""
        casts = [traced for traced in self._suspects if traced.op.name == "cast" and traced.error]
        return max(casts, key=lambda cast: cast.error, default=self._suspects[-1] if self._suspects else None)

    @cached_property
    def _magnifier(self) -> TracedOp | None:
        """The first op from the guilty one on whose result is off by more than rounding."""
        later = self._from(self._guilty) if self._guilty else []
        return next((traced for traced in later if traced.error > LIMIT * self._roundoff), None)

    def _from(self, first: TracedOp) -> list[TracedOp]:
        return self.trace.ops[self.trace.ops.index(first) :]

    def _is_spoiled(self, outcome: Outcome) -> bool:
        """Whether another replay has much of the tested error."""
        facts, phase, name = self.facts, self.phase, self.name
        if (value := facts.counterpart(outcome, phase, name)) is None:
            return True
        tested = facts.examined(phase, name).pair
        pair = compare_arrays(value, facts.counterpart(facts.exact, phase, name))
        large = not tested.disagreements and pair.error_rms > thresholds.SPOILED * tested.error_rms
        return large or bool(pair.disagreements)

    def _symptom(self, traced: TracedOp) -> Explanation | None:
        trace = self.trace
        if sentence := symptoms.overflow(traced):
            return Explanation("overflow", sentence, traced)
        if not traced.op.builtin:
            return None
        if sentence := symptoms.accumulation(traced, trace.ops):
            return Explanation("accumulation", sentence, traced)
        # The far tail of an activation underflows too, and does no harm.
        if (sentence := symptoms.underflow(traced)) and (
            not traced.exact
            or self._is_spoiled(trace.replay_with(trace.ops[: trace.ops.index(traced)], traced))
        ):
            return Explanation("underflow", sentence, traced)
        narrower = limits(traced.result.dtype).roundoff > self.facts.roundoff("backward")
        if traced.op.name == "cast" and narrower and (sentence := symptoms.precision_loss(traced)):
            return Explanation("precision_loss", sentence, traced)
        sentence = symptoms.saturation(traced, self._from(traced))
        return Explanation("saturation", sentence, traced) if sentence else None

    def _magnified_rounding(self) -> Explanation:
        guilty, magnifier = self._guilty, self._magnifier
        assert guilty is not None
        if sentence := symptoms.picks_others(guilty):
            return Explanation("precision_loss", sentence, guilty)
        within_budget = self.facts.budgets_of(self.facts.actual, self.phase) <= LIMIT
        if magnifier is guilty and within_budget:  # the op only magnifies a rounding inside it
            return Explanation("precision_loss", str(symptoms.precision_loss(guilty)), guilty)
        if magnifier is not guilty and guilty.result_error <= LIMIT * self._roundoff:
            magnified = f", and {magnifier.label} amplifies that rounding error" if magnifier else ""
            return Explanation("precision_loss", f"{symptoms.precision_loss(guilty)}{magnified}", guilty)
        why, terms = _by_experiment(self.facts, self.phase, guilty), guilty.op.longest_sum
        in_half = guilty.result.itemsize == 2 and is_finite(guilty.result)
        if why.cause == "unknown" and terms >= thresholds.LONG_SUM and in_half:
            sentence = f"{guilty.label} sums up to {terms:,} terms, and rounding errors build up in that sum"
            return Explanation("accumulation", sentence, guilty)
        return why


def explain_nonfinite(trace: OpTrace) -> Explanation | None:
    """Why the exact replay is not finite either. None if an infinity was put there on purpose."""
    if overflow := _first_overflow(trace):
        return overflow
    if not (makers := [traced for traced in trace.ops if symptoms.makes_nonfinite(traced)]):
        return None
    index = next((index for index, traced in enumerate(makers) if has_nan(traced.result)), 0)
    # A NaN that comes from an infinity is blamed on the op that made the infinity.
    guilty = makers[index if not index or all(map(is_finite, makers[index].operands)) else index - 1]
    sentence, fix = singularities.explain(guilty)
    return Explanation("singularity", sentence, guilty, fix)


def _first_overflow(trace: OpTrace) -> Explanation | None:
    for traced in trace.ops:
        made = symptoms.overflow(traced) if symptoms.makes_nonfinite(traced) else None
        saved = symptoms.overflow_of_saved(traced) if trace.phase == "backward" else None
        if sentence := made or saved:
            return Explanation("overflow", sentence, traced)
    return None


def _persists_when_wide(facts: Measurement, phase: Phase) -> str | None:
    """Rounding error shrinks in a wider type. The difference between two functions does not."""
    assert facts.oracle is not None
    if not facts.oracle.foreign and facts.oracle.options.device == facts.device:
        return None
    tested = facts.budgets_of(facts.actual, phase)
    for dtype in [float64] + [float32] * (limits(float32).roundoff < facts.roundoff(phase)):
        outcome = facts.rerun(dtype=dtype, lifted=dtype == float64, like=facts.op_summary, tf32=False)
        if outcome.crash is None:
            other = "the reference model's layer" if facts.oracle.foreign else f"its result on {facts.home}"
            persists = tested / 2 < facts.budgets_of(outcome, phase) < 2 * tested
            return f"Even in {dtype}, its result on {facts.device} differs from {other}" if persists else None
    return None


def _by_experiment(facts: Measurement, phase: Phase, op: TracedOp | None) -> Explanation:
    """For a fault inside one op, find out which change to the layer's input removes it."""
    what, feed = op.label if op else "The layer", facts.feed
    inputs = {name: x for name, x in feed.inputs.items() if name in facts.call.differentiable and x.size}
    fails = f"fails on inputs up to {number(max(map(largest, inputs.values()), default=0.0))}"
    experiments: list[tuple[Cause, Callable[[Array], Array], str]] = [
        (
            "cancellation",
            lambda x: x - x.mean(),
            "is inaccurate on this input, but correct once the input's mean is subtracted",
        ),
        ("overflow", lambda x: x / max(largest(x), 1.0), f"{fails}, but is correct on small ones"),
        ("underflow", lambda x: x / min(largest(x) or 1.0, 1.0), f"{fails}, but is correct on larger ones"),
    ]
    if not all(map(is_finite, facts.tested(phase).values())):
        experiments.insert(0, experiments.pop(1))
    for cause, change, sentence in experiments if facts.budgets_of(facts.actual, phase) > LIMIT else ():
        changed = {
            name: converted(namespace(x).asarray(change(wide(x))), None, x.dtype)
            for name, x in inputs.items()
        }
        variant = facts.with_feed(replace(feed, inputs=feed.inputs | changed))
        if variant.oracle and variant.budgets_of(variant.actual, phase) <= LIMIT / 2:
            return Explanation(cause, f"{what} {sentence}", op)
    if facts.oracle and facts.oracle.foreign and not isinstance(facts.own, tuple):
        return another_function(phase, f"{what} differs from the reference model's layer", op)
    if facts.call.compiled:
        return another_function(phase, "The compiled code differs from the same code in eager mode")
    return Explanation(
        "unknown", f"{what} gives a wrong result, and gradlab could not find the cause in its ops", op
    )
