"""A call's own error, and its budget: what rounding alone may cost it."""

from functools import cached_property
from typing import Any

from gradlab.backend.dtypes import format_limits, limits
from gradlab.backend.tf32 import TF32_ROUNDOFF
from gradlab.judge import thresholds
from gradlab.judge.measure import tf32
from gradlab.judge.measure.budget import Score, perturbed_feed, summing_roundoff
from gradlab.judge.measure.replays import PHASES, Replays
from gradlab.report.steps import Phase
from gradlab.stats.arrays import compare_arrays
from gradlab.trace.call import Outcome


class Measurement(Replays):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.scores: dict[tuple[Phase, str], Score] = {}  # a second look may refine one

    def perturb(self, size: float, draw: int, cotangents: bool = True, **changes: Any) -> Outcome:
        """The exact result of a feed with relative noise."""
        if self.oracle is None:
            return Outcome()
        feed = perturbed_feed(self._feed_at_oracle(), size, self.sides.seed + draw, cotangents=cotangents)
        return self.oracle(feed, **changes)

    @cached_property
    def perturbed(self) -> Outcome:
        return self.perturb(max(map(self.roundoff, PHASES)), 0)

    # The budget

    def roundoff(self, phase: Phase) -> float:
        return self._roundoffs[phase]

    @cached_property
    def _roundoffs(self) -> dict[Phase, float]:
        """Backward reads what forward rounded."""
        found, least = {}, TF32_ROUNDOFF if self.tf32_errors else 0.0
        least = max(least, thresholds.QUANTISED if self.call.packed else 0.0)
        for phase in PHASES:
            least = max(
                [least, *(format_limits(dtype).roundoff for dtype in self.op_summary.formats.get(phase, ()))]
            )
            # A reversible block takes its gradients at inputs that it works out again.
            drift = max(call.drift for call in (self.call, *self.call.children.values())) * (
                phase == "backward"
            )
            found[phase] = max(limits(self.dtype(phase)).roundoff, least, drift * (drift <= thresholds.DRIFT))
        return found

    def summing(self, phase: Phase) -> float:
        return self._summing[phase]

    @cached_property
    def _summing(self) -> dict[Phase, float]:
        longest = max((max(array.shape, default=1) for array in self.feed.arguments.values()), default=1)
        return {
            phase: summing_roundoff(self.dtype(phase), self.op_summary, phase, longest) for phase in PHASES
        }

    @cached_property
    def tf32_errors(self) -> dict[Phase, float]:
        return tf32.errors_of(self)

    def change(self, perturbed: Outcome, phase: Phase, name: str) -> float:
        """How far a perturbed replay moved a tensor."""
        exact, moved = self.counterpart(self.exact, phase, name), self.counterpart(perturbed, phase, name)
        return 0.0 if exact is None or moved is None else compare_arrays(moved, exact).error_rms

    def budget(self, phase: Phase, name: str, size: float, change: float) -> float:
        roundoff, summing = self.roundoff(phase), self.summing(phase)
        # A sum's error follows its terms, and not its result: where those have both signs, as in a weight's
        # gradient, and where a stock norm subtracts its mean.
        if name in self.actual.param_grads or self.call.builtin:
            change *= 1 + summing / roundoff
        floor = max(
            limits(dtype).smallest_subnormal for dtype in (self.dtype(phase), self.tested(phase)[name].dtype)
        )
        return (roundoff + summing) * size + change + floor

    def score(self, phase: Phase, name: str) -> Score | None:
        if (phase, name) not in self.scores:
            if self.counterpart(self.exact, phase, name) is None:
                return None
            pair = self.examined(phase, name).pair
            budget = self.budget(phase, name, pair.rms, 0.0)
            if pair.error_rms > thresholds.PLAINLY_SOUND * budget:
                budget = self.budget(phase, name, pair.rms, self.change(self.perturbed, phase, name))
            self.scores[phase, name] = Score(pair, budget)
        return self.scores[phase, name]

    @cached_property
    def needs_replay(self) -> bool:
        """Whether the real results could be wrong for a reason that only a replay, as tested, can show."""
        return not self.is_plain or any(
            self._is_suspect(phase, name) for phase in PHASES for name in self.tested(phase)
        )

    def _is_suspect(self, phase: Phase, name: str) -> bool:
        if (score := self.score(phase, name)) is None:
            return True
        return (
            score.budgets > thresholds.LIMIT
            or score.pair.largest_error
            > thresholds.LIMIT
            * thresholds.LIMIT
            * max(score.budget, self.roundoff(phase) * self.values(phase, name).largest)
        )

    def budgets_of(self, outcome: Outcome, phase: Phase) -> float:
        """The worst score of another outcome of this feed."""
        worst = float("inf") if outcome.crash else 0.0
        for name in self.tested(phase):
            score, value = self.score(phase, name), self.counterpart(outcome, phase, name)
            other = self.counterpart(self.exact, phase, name)
            if score and value is not None and other is not None:
                worst = max(worst, Score(compare_arrays(value, other), score.budget).budgets)
        return worst
