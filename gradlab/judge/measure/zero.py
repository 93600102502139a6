"""Results that are zero in exact arithmetic, such as the divergence of two equal distributions."""

import math

from gradlab.backend.dtypes import is_float
from gradlab.judge.measure.distances import Distance
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.thresholds import FLOAT64_NOISE, LIMIT, NEXT_TO_ZERO
from gradlab.report.steps import Phase
from gradlab.stats.arrays import rms

ZERO = "the exact result is zero, so only rounding noise remains"


def is_zero(facts: Measurement, phase: Phase, name: str, pair: Distance) -> bool:
    """Whether the true value is zero, and the error is no more than a plain sum of the inputs would have."""
    given = facts.feed.inputs if phase == "forward" else facts.feed.cotangents
    results = max(facts.tested(phase)[name].size, 1)
    sums = [
        rms(array) * max(array.size / results, 1) ** 0.5 for array in given.values() if is_float(array.dtype)
    ]
    scale, change = LIMIT * max(sums, default=0.0), facts.change(facts.perturbed, phase, name)
    vanishes = pair.rms <= max(scale * FLOAT64_NOISE, NEXT_TO_ZERO * change)
    allowed = max(scale * facts.roundoff(phase), LIMIT * change)
    return vanishes and not pair.disagreements and pair.error_rms <= allowed < math.inf
