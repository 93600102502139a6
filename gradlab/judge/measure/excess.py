"""A closer look at a tensor whose error is over its budget, with better estimates of the noise."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.backend.dtypes import float32, limits
from gradlab.backend.seeds import private_generator
from gradlab.judge import thresholds
from gradlab.judge.measure.budget import Score
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.noise import AttentionNoise, constant_noise
from gradlab.judge.thresholds import LIMIT
from gradlab.report.steps import Phase
from gradlab.stats.arrays import finite_part, largest, pieces, rms, wide
from gradlab.trace.call import Listener, Outcome

IN_ATTENTION = "fused attention rounds its intermediate values"
IN_LIBRARY = "library ops round their intermediate values"
AT_JUMP = "rounding moved an input across a discontinuity"
_TINY_STEP = 2.0**-20  # relative. It crosses few jumps, and float64 still resolves its square


class Excess:
    """It widens its own copy of the budget. The measured one stays as it is."""

    def __init__(self, facts: Measurement, phase: Phase, name: str, score: Score) -> None:
        self.facts, self.phase, self.name = facts, phase, name
        self.pair, self.budget, self.roundoff = score.pair, score.budget, facts.roundoff(phase)
        self.allowance: str | None = None  # the estimate that brought the error within the budget
        self._noise: Array = 0.0  # how far noise moves each element
        self._jump = 0.0  # the largest jump of any element
        half = self.roundoff > limits(float32).roundoff
        self._element_limit = thresholds.HALF_ELEMENT_LIMIT if half else thresholds.SINGLE_ELEMENT_LIMIT

    def stands(self) -> bool:
        """Whether the error is too large under every estimate of the noise."""
        if max(self.pair.error_rms / LIMIT, self.pair.largest_error / self._element_limit) <= self.budget:
            return False
        for allowance in self._estimates():
            if not self._too_large():
                self.allowance = allowance
                return False
        return True

    def _estimates(self) -> Iterator[str | None]:
        """Widen the budget step by step, the cheapest first, and yield the name of each step."""
        facts = self.facts
        yield None
        self._add_noise(facts.perturbed, 1.0)
        yield None
        self._add_draws(1, lambda generator: partial(constant_noise, generator))
        yield "further samples showed more rounding noise than the first estimate"
        if facts.call.builtin and self.name in facts.actual.buffers:
            # A momentum near 1 keeps little of a running statistic, but its rounding scales with all of it.
            before = facts.feed.buffers[self.name]
            rounding = limits(before.dtype).roundoff * largest(before)
            self.budget = max(self.budget, max(rounding, thresholds.LIBRARY_SLACK * self.pair.rms) / LIMIT)
            yield IN_LIBRARY
        if self.phase == "backward" and facts.op_summary.has_fused_attention:
            self._add_draws(0, partial(AttentionNoise, self.roundoff))
            yield IN_ATTENTION
        least, most = (roundings * self.roundoff for roundings in thresholds.KINK_ROUNDINGS)
        reach = min(most, max(least, thresholds.KINK_REACH[0]), thresholds.KINK_REACH[1])
        for draw in range(thresholds.KINK_PROBES):
            jumps = self.jumps_and_curvature(reach, draw)[0]
            self._jump = max(self._jump, largest(jumps))
            self.budget = max(self.budget, 2 * rms(jumps) / LIMIT)
            yield AT_JUMP

    def is_reproduced_by(self, outcome: Outcome) -> bool:
        """Whether a float64 replay that was given some of the real rounding has much of this error."""
        self._add_noise(outcome, 0.0)
        self.budget = max(self.budget, rms(self._change(outcome)) / thresholds.SPOILED / LIMIT)
        return not self._too_large()

    def jumps_and_curvature(self, size: float, draw: int) -> tuple[Array, Array]:
        """How far input noise moves each element through a jump, and how far through the layer's curvature.

        Opposite noise cancels the slope. Of the rest, curvature is the part that a tiny step predicts.
        """
        perturb = partial(self.facts.perturb, cotangents=False, backward=self.phase == "backward")
        rest, tiny = (
            self._change(perturb(step, draw)) + self._change(perturb(-step, draw))
            for step in (size, _TINY_STEP)
        )
        jumps = namespace(rest).minimum(abs(rest), abs(rest - tiny * (size / _TINY_STEP) ** 2))
        return jumps, (abs(rest) - jumps) / 2

    def _add_draws(self, first: int, listener: Callable[[np.random.Generator], Listener]) -> None:
        for draw in range(first, first + thresholds.PERTURBATIONS):
            options = {"listener": listener(private_generator(draw)), "backward": self.phase == "backward"}
            outcome = self.facts.perturb(self.roundoff, draw, True, **options)
            self._add_noise(outcome, 1 / thresholds.LARGEST_OF_DRAWS)

    def _add_noise(self, outcome: Outcome, weight: float) -> None:
        self._noise = namespace(self.exact).maximum(self._noise, abs(self._change(outcome)))
        widened = self.facts.budget(self.phase, self.name, self.pair.rms, weight * rms(self._noise))
        self.budget = max(self.budget, widened)

    @cached_property
    def exact(self) -> Array:
        return wide(self.facts.counterpart(self.facts.exact, self.phase, self.name))

    def _change(self, outcome: Outcome) -> Array:
        moved = self.facts.counterpart(outcome, self.phase, self.name)
        return finite_part(wide(self.exact if moved is None else moved, device_of(self.exact)) - self.exact)

    def element_scores(self, rows: Any = ...) -> Array:
        """Each element's error, in its own budgets."""
        exact, growth = self.exact[rows], 1 + self.facts.summing(self.phase) / self.roundoff
        noise = self._noise if isinstance(self._noise, float) else self._noise[rows]
        # The whole tensor's budget is a floor: in the tails of an activation, relative error means nothing.
        budget = growth * (self.roundoff * abs(exact) + noise) + self.budget + self._jump / LIMIT
        tested = wide(self.facts.tested(self.phase)[self.name][rows], device_of(exact))
        return finite_part(abs(tested - exact) / budget)

    def _too_large(self) -> bool:
        return self.pair.error_rms > LIMIT * self.budget or any(
            float(self.element_scores(rows).max()) > self._element_limit for rows in pieces(self.exact)
        )
