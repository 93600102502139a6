"""A recording's weights: the gradient of each, and its counterpart in the other run."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from gradlab.backend.dtypes import limits
from gradlab.diff.state import DiffState
from gradlab.trace import Recording
from gradlab.trace.summaries import sample_of


@dataclass(frozen=True)
class Gradient:
    """A signed sum of recorded values."""

    recording: Recording
    terms: dict[int, int]

    @classmethod
    def of(cls, recording: Recording, name: str | None, final: bool) -> "Gradient | None":
        if name is None:
            return None
        if final and recording.final_gradients:
            stale = {recording.earlier_gradients[name]: -1} if name in recording.earlier_gradients else {}
            return cls(recording, {recording.final_gradients[name]: 1} | stale)
        first = recording.gradients.get(recording.weights[name])
        numbers = recording.pass_gradients.get(name) or ([] if first is None else [first])
        return cls(recording, dict.fromkeys(numbers, 1)) if numbers else None

    @property
    def number(self) -> int:
        return next(iter(self.terms))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.recording.values[self.number].shape

    @property
    def is_whole(self) -> bool:
        return self.recording.values[self.number].kept == "whole"

    @property
    def is_finite(self) -> bool:
        return not any(self.recording.values[n].nans or self.recording.values[n].infs for n in self.terms)

    def values(self, whole: bool) -> np.ndarray:
        total = sum(sign * self.recording.arrays[n].astype(np.float64) for n, sign in self.terms.items())
        total = np.nan_to_num(total, posinf=0, neginf=0)
        return sample_of(total) if self.is_whole and not whole else total

    @property
    def rms(self) -> float:
        if len(self.terms) == 1:
            return self.recording.values[self.number].rms
        return math.sqrt(float(np.square(self.values(self.is_whole)).mean()))

    @property
    def squares(self) -> float:
        return self.rms * self.rms * math.prod(self.shape)


def has_gradient(recording: Recording, name: str) -> bool:
    return Gradient.of(recording, name, False) is not None


def twins_of(state: DiffState) -> dict[str, str]:
    """Each weight's counterpart: its namesake in the twin layer, or else the only one of the same size."""
    mine, theirs, twins = state.mine.recording, state.theirs.recording, {}
    by_count = defaultdict(list)
    for name, number in theirs.weights.items():
        by_count[math.prod(theirs.values[number].shape)].append(name)
    for name, number in mine.weights.items():
        value, (layer, _, key) = mine.values[number], name.rpartition(".")
        node = state.mine.nodes.get((layer, 0))
        twin = state.twin_of(node) if node else None
        namesake = f"{twin.key[0] if twin else state.matcher.twin_name(layer)}.{key}".lstrip(".")
        fitting = by_count[math.prod(value.shape)]
        if namesake not in theirs.weights or math.prod(
            theirs.values[theirs.weights[namesake]].shape
        ) != math.prod(value.shape):
            rounding = limits(value.dtype).roundoff if "float" in value.dtype else 0.0
            sizes = ((other, theirs.values[theirs.weights[other]].rms) for other in fitting)
            alike = [other for other, rms in sizes if abs(rms - value.rms) <= rounding * rms]
            if len(alike) != 1 or not value.rms:
                continue
            namesake = alike[0]
        twins[name] = namesake
    return twins
