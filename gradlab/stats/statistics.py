"""Reduce a tensor, or a pair of tensors, to a few numbers in one pass. Sums are in float64."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gradlab.backend.devices import Array, memory_order
from gradlab.backend.dtypes import float64
from gradlab.kernels.cast import cast
from gradlab.kernels.gpu import on_gpu
from gradlab.stats import statistics_gpu
from gradlab.stats.statistics_gpu import EXPONENTS

EXPONENT_BIAS = 1023
CHUNK = 1 << 15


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


@np.errstate(all="ignore")
def pair_statistics(a: Array, b: Array) -> PairStatistics:
    """The two have one shape and one device, and any float dtypes."""
    if a.shape != b.shape:
        raise ValueError(f"Cannot compare a tensor of shape {a.shape} with one of shape {b.shape}.")
    if on_gpu(b):
        return PairStatistics(*statistics_gpu.pair_figures(a, b))
    count = disagreements = 0
    sums, largest = np.zeros(4), 0.0
    order = memory_order(b)  # sums do not care about order, and this one needs no copy
    for x, y in zip(_chunks(a.transpose(order)), _chunks(b.transpose(order)), strict=True):
        error = x - y
        peak = float(np.abs(error).max())
        if not math.isfinite(peak):
            finite = np.isfinite(x) & np.isfinite(y)
            disagreements += int((~(finite | (x == y) | (np.isnan(x) & np.isnan(y)))).sum())
            x, y, error = x[finite], y[finite], error[finite]
            peak = float(np.abs(error).max()) if error.size else 0.0
        flushed = y * (x == 0)
        sums += [_dot(y, y), _dot(error, error), _dot(error, y), _dot(flushed, flushed)]
        count, largest = count + error.size, max(largest, peak)
    squares, error_squares, error_dot, flushed_squares = sums.tolist()
    return PairStatistics(count, squares, error_squares, error_dot, largest, flushed_squares, disagreements)


def queue_value_statistics(a: Array) -> Callable[[], ValueStatistics]:
    """Start computing the statistics of `a`. On a GPU, only the returned function waits for them."""
    if on_gpu(a):
        read = statistics_gpu.queue_figures(a.transpose(memory_order(a)), None)
        return lambda: ValueStatistics(*read().values)
    values = value_statistics(a)
    return lambda: values


@np.errstate(all="ignore")
def value_statistics(a: Array) -> ValueStatistics:
    if on_gpu(a):
        return queue_value_statistics(a)()
    squares = largest = 0.0
    nans = 0
    exponents = np.zeros(EXPONENTS, np.int64)
    for x in _chunks(a.transpose(memory_order(a))):
        size = np.abs(x)
        counts = np.bincount(size.view(np.int64) >> 52 & (EXPONENTS - 1), minlength=EXPONENTS)
        if counts[-1]:
            nans += int(np.isnan(size).sum())
            size = np.where(np.isfinite(size), size, 0.0)
        exponents += counts
        squares, largest = squares + _dot(size, size), max(largest, float(size.max()))
    return ValueStatistics(squares, largest, nans, int(exponents[-1]) - nans, exponents)


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Flat float64 pieces, small enough to stay in the cache."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, CHUNK):
        yield cast(flat[start : start + CHUNK], float64)


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.einsum("i,i->", a, b))  # not BLAS: waking its threads costs more than a chunk does
