"""Rounding that noise on a layer's inputs misses, added at the results of its ops in a float64 replay."""

from dataclasses import dataclass, field

import numpy as np

from gradlab.backend.devices import Array, namespace
from gradlab.backend.dtypes import float32, is_float, limits
from gradlab.judge import thresholds
from gradlab.stats.arrays import finite_part, noise, rms
from gradlab.trace.call import Op


def constant_noise(generator: np.random.Generator, op: Op) -> None:
    """Floats that a layer makes from integers, such as positions, may be rounded to float32."""
    if not (op.random or op.view or any(is_float(array.dtype) for array in op.operands)):
        for array in op.results:
            if is_float(array.dtype):
                array *= 1 + limits(float32).roundoff * noise(array, generator) * (abs(array) != 1)


@dataclass
class AttentionNoise:
    """The rounding inside fused attention. It cannot be measured op by op: a GPU has no float64 version.

    The gradients of a row of scores sum to zero, so what all keys have in common drops out of the queries'
    gradient. A fused kernel takes that sum from its rounded output and from recomputed scores. The sum then
    misses zero by a rounding, and the keys' common part multiplies that error.
    """

    roundoff: float
    generator: np.random.Generator
    _sizes: dict[object, Array] = field(default_factory=dict)  # by autograd node

    def __call__(self, op: Op) -> None:
        """In the replay, attention is either one op that also returns its log-sums, or has a softmax."""
        if op.phase == "forward" and op.is_fused_attention and len(op.results) > 1:
            output, log_sums = op.results[:2]
            if log_sums.shape == output.shape[:-1]:
                output *= 1 + self._size(log_sums[..., None]) * noise(output, self.generator)
        elif op.name == "softmax":
            self._sizes[op.node] = self._size(finite_part(op.operands[0] * op.results[0]).sum(-1)[..., None])
        elif op.name == "softmax_backward_data" and op.node in self._sizes:
            incoming, weights = op.operands
            sums = (incoming * weights).sum(-1, keepdims=True)
            scale = abs(sums) + rms(sums)  # one sum may be small by chance, though its terms are not
            op.results[0] += weights * self._sizes[op.node] * scale * noise(sums, self.generator)

    def _size(self, scores: Array) -> Array:
        """Each row's relative rounding, from its typical score."""
        scores = namespace(scores).where(abs(scores) < thresholds.LARGEST_SCORE, abs(scores), 0.0)
        per_unit = thresholds.SCORE_ROUNDINGS * limits(float32).roundoff
        return self.roundoff + per_unit * (scores + scores.mean())
