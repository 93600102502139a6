"""A second look at a tensor that is over its budget, in which chance and kinks are ruled out."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.backend.dtypes import float32, is_float, limits
from gradlab.backend.seeds import private_generator
from gradlab.judge import thresholds
from gradlab.judge.measure.attention import AttentionPerturbation
from gradlab.judge.measure.budget import Score, element_limit
from gradlab.judge.measure.facts import Measurement
from gradlab.judge.thresholds import LIMIT
from gradlab.report.steps import Phase
from gradlab.stats.arrays import finite_part, largest, noise, pieces, rms, wide
from gradlab.trace.call import Op, Outcome

IN_ATTENTION = "the rounding inside fused attention"


@dataclass
class Excess:
    facts: Measurement
    phase: Phase
    name: str
    score: Score
    sensitivity: Array = 0.0  # how far perturbations move each element
    jump: float = 0.0  # the largest jump of any element across a kink
    allowance: str | None = None  # what brought it within its budget, if more than the usual perturbation

    def stands(self) -> bool:
        """Whether the error is still too large once chance has been ruled out."""
        facts, pair = self.facts, self.score.pair
        if (
            pair.error_rms <= LIMIT * self.score.budget
            and pair.largest_error <= self.element_limit * self.score.budget
        ):
            return False
        if not self._too_large():
            return False
        self.sensitivity = self._moved(facts.perturbed)
        self._widen(facts.budget(self.phase, self.name, pair.rms, rms(self.sensitivity)))
        if not self._too_large():
            return False

        # One perturbation may have missed what rounding can do: to a small tensor, or to a value at a kink.
        perturb = partial(facts.perturb, backward=self.phase == "backward")
        roundoff = facts.roundoff(self.phase)
        for draw in range(1, 1 + thresholds.PERTURBATIONS):
            self._feel(perturb(roundoff, draw, listener=partial(_perturb_constants, private_generator(draw))))
        self._widen(
            facts.budget(self.phase, self.name, pair.rms, rms(self.sensitivity) / thresholds.LARGEST_OF_DRAWS)
        )
        if self.phase == "backward" and facts.survey.has_fused_attention and self._too_large():
            for draw in range(thresholds.PERTURBATIONS):
                self._feel(
                    perturb(roundoff, draw, listener=AttentionPerturbation(roundoff, private_generator(draw)))
                )
            self._widen(
                facts.budget(
                    self.phase, self.name, pair.rms, rms(self.sensitivity) / thresholds.LARGEST_OF_DRAWS
                )
            )
            if not self._too_large():
                self.allowance = IN_ATTENTION
                return False
        if not self._too_large():
            return False
        least, most = (it * roundoff for it in thresholds.KINK_ROUNDINGS)
        reach = min(most, max(least, thresholds.KINK_REACH[0]), thresholds.KINK_REACH[1])
        for draw in range(thresholds.KINK_PROBES):
            if not self._too_large():
                break
            self.allowance = "a kink that rounding crossed"
            # Opposite perturbations cancel where the layer is smooth, and leave its jumps.
            there, back = (perturb(size, draw, cotangents=False) for size in (reach, -reach))
            jumps = abs(self._moved(there, signed=True) + self._moved(back, signed=True))
            self.jump = max(self.jump, largest(jumps))
            self._widen(rms(jumps) * 2 / LIMIT)
        return self._too_large()

    def _feel(self, perturbed: Outcome) -> None:
        self.sensitivity = namespace(self.exact).maximum(self.sensitivity, self._moved(perturbed))

    def _widen(self, budget: float) -> None:
        self.score = replace(self.score, budget=max(self.score.budget, budget))
        self.facts.scores[self.phase, self.name] = self.score

    @property
    def element_limit(self) -> float:
        return element_limit(self.facts.roundoff(self.phase))

    @cached_property
    def exact(self) -> Array:
        return wide(self.facts.counterpart(self.facts.exact, self.phase, self.name))

    @cached_property
    def tested(self) -> Array:
        return wide(self.facts.tested(self.phase)[self.name], device_of(self.exact))

    def _moved(self, outcome: Outcome, signed: bool = False) -> Array:
        moved = self.facts.counterpart(outcome, self.phase, self.name)
        change = finite_part(
            (self.exact if moved is None else wide(moved, device_of(self.exact))) - self.exact
        )
        return change if signed else abs(change)

    def element_scores(self, rows: Any = ...) -> Array:
        roundoff, exact = self.facts.roundoff(self.phase), self.exact[rows]
        growth = 1 + self.facts.summing(self.phase) / roundoff
        sensitivity = self.sensitivity if isinstance(self.sensitivity, float) else self.sensitivity[rows]
        # The whole tensor's budget is a floor: in the tails of an activation, relative error means nothing.
        budget = growth * (roundoff * abs(exact) + sensitivity) + self.score.budget + self.jump / LIMIT
        tested = wide(self.facts.tested(self.phase)[self.name][rows], device_of(exact))
        return finite_part(abs(tested - exact) / budget)

    @property
    def wrong(self) -> Array:
        return self.element_scores() > LIMIT

    def _too_large(self) -> bool:
        return self.score.pair.error_rms > LIMIT * self.score.budget or any(
            float(self.element_scores(rows).max()) > self.element_limit for rows in pieces(self.exact)
        )


def _perturb_constants(generator: np.random.Generator, op: Op) -> None:
    """Floats that a layer makes from integers, such as positions, may be rounded as float32 inputs are."""
    if not (op.random or op.view or any(is_float(array.dtype) for array in op.operands)):
        for array in op.results:
            if is_float(array.dtype):
                array *= 1 + limits(float32).roundoff * noise(array, generator) * (abs(array) != 1)
