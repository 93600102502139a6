"""The rounding inside fused attention that no perturbation of its inputs shows.

The gradients of a row of scores add up to zero, so whatever all keys have in common drops out of the queries'
gradient. A fused kernel gets that sum from its rounded output, and from scores that it computes a second
time. The sum then misses zero by a rounding, and the keys' common part multiplies that.
"""

from dataclasses import dataclass, field

import numpy as np

from gradlab.backend.devices import Array, namespace
from gradlab.backend.dtypes import float32, limits
from gradlab.judge import thresholds
from gradlab.stats.arrays import finite_part, noise, rms
from gradlab.trace.call import Op


def _gives_log_sums(op: Op) -> bool:
    return len(op.results) > 1 and op.results[1].shape == op.results[0].shape[:-1]


@dataclass
class AttentionPerturbation:
    """A listener for an exact replay, where attention is either one op or spelt out with a softmax."""

    roundoff: float
    generator: np.random.Generator
    _sizes: dict[object, Array] = field(default_factory=dict)  # by node

    def __call__(self, op: Op) -> None:
        if op.phase == "forward" and op.is_fused_attention and _gives_log_sums(op):
            output, log_sums = op.results[:2]
            output *= 1 + self._size(log_sums[..., None]) * noise(output, self.generator)
        elif op.name == "softmax":
            scores = finite_part(op.operands[0] * op.results[0])
            self._sizes[op.node] = self._size(scores.sum(-1, keepdims=True))
        elif op.name == "softmax_backward_data" and op.node in self._sizes:
            incoming, weights = op.operands
            sums = (incoming * weights).sum(-1, keepdims=True)
            # One sum may be small by chance, though its terms are not.
            slip = self._sizes[op.node] * (abs(sums) + rms(sums)) * noise(sums, self.generator)
            op.results[0] += weights * slip

    def _size(self, scores: Array) -> Array:
        """Each row's relative rounding, from its typical score."""
        scores = namespace(scores).where(abs(scores) < thresholds.LARGEST_SCORE, abs(scores), 0.0)
        return self.roundoff + thresholds.SCORE_ROUNDINGS * limits(float32).roundoff * (
            scores + scores.mean()
        )
