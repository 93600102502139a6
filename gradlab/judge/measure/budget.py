"""What rounding alone may cost a layer."""

import math
from dataclasses import dataclass

import numpy as np

from gradlab.backend.devices import Array, namespace
from gradlab.backend.dtypes import float32, is_float, limits
from gradlab.backend.seeds import private_generator
from gradlab.judge import thresholds
from gradlab.kernels.layout import is_broadcast, laid_out_as
from gradlab.report.steps import Phase
from gradlab.stats.arrays import noise, rms, wide
from gradlab.stats.statistics import PairStatistics
from gradlab.trace.call import Call, CallInputs, OpSummary

_PIECE = 1 << 22  # elements perturbed at a time, to spare memory


@dataclass(frozen=True)
class Score:
    """A tensor of the run under test against its exact value."""

    pair: PairStatistics
    budget: float

    @property
    def budgets(self) -> float:
        return math.inf if self.pair.disagreements else self.pair.error_rms / self.budget


def compute_dtype(call: Call, op_summary: OpSummary, phase: Phase) -> np.dtype | None:
    """The narrowest type that the layer was asked to use, and did use.

    A narrower type that only appears inside the layer does not count: that is a loss of precision.
    """
    results = {array.dtype for array in call.outputs.values() if is_float(array.dtype)}
    given = {array.dtype for array in call.feed.arguments.values() if is_float(array.dtype)}
    used = {dtype for op in op_summary.ops if phase == "backward" or op.phase == phase for dtype in op.dtypes}
    allowed = results | given | {call.autocast, call.placed}
    made = {call.outputs[name].dtype for name in call.made}
    hidden = call.compiled or not all(op.builtin for op in op_summary.ops)
    candidates = {dtype for dtype in allowed if dtype is not None and (hidden or dtype in used)} | made
    return max(candidates or results | given, key=lambda dtype: limits(dtype).roundoff, default=None)


def summing_roundoff(dtype: np.dtype, op_summary: OpSummary, phase: Phase, longest_axis: int) -> float:
    """What one long sum inside a library op adds. It runs in float32 at least, whatever the layer's type."""
    sums = (op.terms for op in op_summary.ops if phase in ("backward", op.phase) and not op.host_read)
    terms = min(max(sums, default=longest_axis), thresholds.LONGEST_SUM)
    return min(limits(dtype).roundoff, limits(float32).roundoff) * math.sqrt(terms) * thresholds.SUM_GROWTH


def perturb(array: Array, size: float, generator: np.random.Generator, gradient: bool = False) -> Array:
    """A float64 copy with relative noise. Zeros and ones stay: they are masks and flags, and are exact.

    A gradient has no flags. The ones that a sum broadcasts each move, or rounding would seem to cost nothing.
    """
    # Gradients often live among the subnormals, where a rounding is not relative.
    floor = limits(array.dtype).smallest_subnormal / 2 if gradient else 0.0
    xp, flat = namespace(array), array.reshape(-1)
    perturbed = xp.empty(array.size)
    for start in range(0, array.size, _PIECE):
        values = wide(flat[start : start + _PIECE])
        step = size * values + xp.sign(values) * floor if floor else size * values
        exact = xp.isinf(values) if gradient and array.size > 1 else (abs(values) == 1) | xp.isinf(values)
        perturbed[start : start + _PIECE] = xp.where(exact, values, values + step * noise(values, generator))
    perturbed = perturbed.reshape(array.shape)
    dense = array.flags.c_contiguous or (gradient and is_broadcast(array))
    return perturbed if dense else laid_out_as(array, perturbed)


def nudged(feed: CallInputs, names: set[str], seed: int) -> CallInputs:
    """A nearby feed without ties or zeros. Values keep their signs and stay inside bounds such as 1."""
    generator = private_generator(seed)

    def nudge(name: str, array: Array) -> Array:
        if name not in names:
            return array
        values, amount = wide(array), thresholds.NUDGE * (1 + noise(array, generator) / 4)
        return laid_out_as(
            array, values * (1 - amount) + amount * (values == 0) * (min(rms(array), 1.0) or 1.0)
        )

    return feed.map(nudge, cotangents=False)


def perturbed_feed(feed: CallInputs, size: float, seed: int, *, cotangents: bool = True) -> CallInputs:
    """With a negative `size`, the same noise the other way."""
    generator = private_generator(seed)
    forward = feed.map(lambda _, array: perturb(array, size, generator), cotangents=False)
    if not cotangents:
        return forward
    flowing = {name: perturb(grad, size, generator, gradient=True) for name, grad in feed.cotangents.items()}
    return CallInputs(forward.inputs, forward.params, forward.buffers, flowing)
