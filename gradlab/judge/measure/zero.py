"""Results that are zero in exact arithmetic, as the divergence of two equal distributions is.

They have no size to hold an error against. A plain sum of what the layer was given stands in.
"""

import math

from gradlab.backend.dtypes import is_float
from gradlab.judge.measure.distances import Distance
from gradlab.judge.measure.facts import Measurement
from gradlab.judge.thresholds import FLOAT64_NOISE, LIMIT
from gradlab.report.steps import Phase
from gradlab.stats.arrays import rms

ZERO = "zero in exact arithmetic"


def is_faint(facts: Measurement, name: str) -> bool:
    """Whether an output is within a few roundings of zero, beside what the layer was given."""
    given = [rms(it) for key, it in facts.feed.inputs.items() if key in facts.call.differentiable]
    return facts.examined("forward", name).pair.rms <= LIMIT * facts.roundoff("forward") * max(
        given, default=0
    )


def is_only_noise(facts: Measurement, phase: Phase, name: str, pair: Distance) -> bool:
    """Whether each side of the pair is within its own type's rounding of zero."""
    given = facts.feed.inputs if phase == "forward" else facts.feed.cotangents
    results = max(facts.tested(phase)[name].size, 1)
    sums = [rms(it) * math.sqrt(max(it.size / results, 1)) for it in given.values() if is_float(it.dtype)]
    reach = LIMIT * max(sums, default=0.0)
    return (
        not pair.disagreements
        and pair.rms <= reach * FLOAT64_NOISE
        and pair.error_rms <= reach * facts.roundoff(phase) < math.inf
    )
