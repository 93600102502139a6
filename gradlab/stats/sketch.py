"""A few thousand sums that stand for a tensor when its distance from another is wanted: a count sketch.

Each element is added, with a fixed pseudo-random sign, to one of the buckets. The sketch is linear, so the
norm of two sketches' difference estimates that of the tensors', to about 1%, wherever the difference lies.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from gradlab.backend.dtypes import float64, limits
from gradlab.kernels.cast import cast

BUCKETS, PERIOD = 4093, 65_521  # of the sums and of the signs. Primes, which line up with no axis
PACK = 4  # this many consecutive elements take their signs from one hash
SCRAMBLE = 0x9E3779B1
MASK_VALUE = -1e8  # at or below this, a number stands for minus infinity
_CHUNK = 8 * BUCKETS


@dataclass(frozen=True)
class Sketch:
    sums: np.ndarray
    count: int  # masks, NaN and Inf are left out
    squares: float = math.nan


@dataclass(frozen=True)
class Estimate:
    """The part of `PairStatistics` that can be estimated from two sketches."""

    rms: float
    error_rms: float
    count: int  # of the elements that both cover
    disagreements: int = 0


@cache
def mask_level(dtype: np.dtype) -> float:
    return max(MASK_VALUE, -0.49 * limits(dtype).largest)


def estimate(a: Sketch, b: Sketch) -> Estimate | None:
    """`a` against `b`, or None if they left out different elements."""
    if a.count != b.count:
        return None
    gaps, count = a.sums - b.sums, max(b.count, 1)
    error = math.sqrt(float(np.dot(gaps, gaps)) / count)
    # Further digits are noise, and on a GPU they depend on the order of the atomic sums.
    return (
        Estimate(math.sqrt(b.squares / count), float(f"{error:.3g}"), b.count)
        if math.isfinite(error)
        else None
    )


@np.errstate(all="ignore")
def sketch_on_cpu(array: np.ndarray, level: float) -> Sketch:
    flat, sums, count, squares = array.reshape(-1), np.zeros(BUCKETS), 0, 0.0
    for start in range(0, flat.size, _CHUNK):
        values = cast(flat[start : start + _CHUNK], float64)
        first = start % (PERIOD * PACK)
        signed = values * _signs()[first : first + values.size]
        count += values.size
        if not (values.min() > level and values.max() < math.inf):
            left_out = ~((values > level) & (values < math.inf))
            signed[left_out], count = 0.0, count - int(left_out.sum())
        whole = signed.size - signed.size % BUCKETS
        sums += signed[:whole].reshape(-1, BUCKETS).sum(axis=0)
        sums[: signed.size - whole] += signed[whole:]
        squares += float(np.einsum("i,i->", signed, signed))
    return Sketch(sums, count, squares)


@cache
def _signs() -> np.ndarray:
    bits = np.arange(PERIOD + _CHUNK // PACK, dtype=np.uint32) % PERIOD * np.uint32(SCRAMBLE)
    for shift in (15, 13):
        bits = (bits ^ bits >> shift) * np.uint32(SCRAMBLE)
    return 1.0 - 2.0 * (bits[:, None] >> 31 - np.arange(PACK) & 1).reshape(-1)
