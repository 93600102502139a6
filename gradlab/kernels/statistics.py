"""Reduce a tensor, or a pair of tensors, to a few numbers in one pass. Sums are in float64."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradlab.backend.devices import Array, device_of, namespace, on_device, to_numpy
from gradlab.backend.dtypes import float64
from gradlab.kernels.cast import cast

EXPONENT_BIAS = 1023
EXPONENTS = 2048


@dataclass(frozen=True)
class PairStatistics:
    """`a` against `b`. The sums cover the `count` elements that are finite in both."""

    count: int
    squares: float  # of b
    error_squares: float  # of a − b
    error_dot: float  # of (a − b)·b
    largest_error: float
    flushed_squares: float  # of b, where a is zero
    disagreements: int  # elements that are NaN or Inf in one, and not the same in the other

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / max(self.count, 1))

    @property
    def error_rms(self) -> float:
        return math.sqrt(self.error_squares / max(self.count, 1))


@dataclass(frozen=True)
class ValueStatistics:
    squares: float  # of the finite values, like `largest`
    largest: float
    nans: int
    infs: int
    exponents: np.ndarray  # counts by float64's exponent field: zeros first, NaN and Inf last


def _chunks(array: Array) -> Iterator[Array]:
    """Flat float64 pieces: small enough to stay in a CPU's cache, large enough to fill a GPU."""
    size = 1 << (15 if device_of(array) == "cpu" else 24)
    flat = array.reshape(-1)
    for start in range(0, flat.size, size):
        yield cast(flat[start : start + size], float64)


@np.errstate(all="ignore")
def pair_statistics(a: Array, b: Array) -> PairStatistics:
    """The two have one shape and one device, and any float dtypes."""
    xp = namespace(b)
    count = disagreements = 0
    sums, largest = np.zeros(4), 0.0
    with on_device(device_of(b)):
        for x, y in zip(_chunks(a), _chunks(b), strict=True):
            error = x - y
            peak = float(xp.abs(error).max())
            if not math.isfinite(peak):
                finite = xp.isfinite(x) & xp.isfinite(y)
                disagreements += int((~(finite | (x == y) | (xp.isnan(x) & xp.isnan(y)))).sum())
                x, y, error = x[finite], y[finite], error[finite]
                peak = float(xp.abs(error).max()) if error.size else 0.0
            flushed = y * (x == 0)
            products = [(y, y), (error, error), (error, y), (flushed, flushed)]
            sums += to_numpy(xp.stack([_dot(left, right) for left, right in products]))
            count, largest = count + error.size, max(largest, peak)
    squares, error_squares, error_dot, flushed_squares = sums.tolist()
    return PairStatistics(count, squares, error_squares, error_dot, largest, flushed_squares, disagreements)


@np.errstate(all="ignore")
def value_statistics(a: Array) -> ValueStatistics:
    xp = namespace(a)
    squares = largest = 0.0
    nans = 0
    exponents = np.zeros(EXPONENTS, np.int64)
    with on_device(device_of(a)):
        for x in _chunks(a):
            size = xp.abs(x)
            counts = to_numpy(xp.bincount(size.view(np.int64) >> 52 & (EXPONENTS - 1), minlength=EXPONENTS))
            if counts[-1]:
                nans += int(xp.isnan(size).sum())
                size = xp.where(xp.isfinite(size), size, 0.0)
            exponents += counts
            squares, largest = squares + float(_dot(size, size)), max(largest, float(size.max()))
    return ValueStatistics(squares, largest, nans, int(exponents[-1]) - nans, exponents)


def _dot(a: Array, b: Array) -> Array:
    # Not BLAS on the CPU: waking its threads costs more than a chunk does.
    return np.einsum("i,i->", a, b) if isinstance(a, np.ndarray) else (a * b).sum()
