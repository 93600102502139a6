"""Sliding windows over the trailing axes of widened arrays: their geometry, and pooling."""

import itertools
import math
import operator
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from gradlab.backend.devices import Array, device_of, namespace, to_device
from gradlab.backend.dtypes import float64

Shape = tuple[int, ...]
Tap = tuple[tuple[Any, ...], tuple[Any, ...]]


@dataclass(frozen=True)
class Window:
    kernel: Shape
    stride: Shape
    padding: tuple[tuple[int, int], ...]  # before and after each axis
    dilation: Shape
    ceil_mode: bool = False

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def extent(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def overlaps(self) -> bool:
        """Whether two windows may share an element."""
        return any(map(operator.gt, self.extent, self.stride))

    def counts(self, shape: Shape) -> Shape:
        """How many windows fit along each of the trailing axes of `shape`."""
        return _counts(self, shape[-len(self.kernel) :])


@lru_cache(256)
def _counts(window: Window, sizes: Shape) -> Shape:
    counts = []
    for size, extent, stride, (before, after) in zip(
        sizes, window.extent, window.stride, window.padding, strict=True
    ):
        count = (size + before + after - extent + window.ceil_mode * (stride - 1)) // stride + 1
        # A last window that starts in the padding is dropped.
        counts.append(count - (window.ceil_mode and (count - 1) * stride >= size + before))
    return tuple(counts)


@lru_cache(256)
def taps(window: Window, sizes: Shape, counts: Shape) -> list[Tap]:
    """For each element of the kernel: the windows where it misses the padding, and what it reads there."""
    per_axis = []
    for axis, (size, count, stride) in enumerate(zip(sizes, counts, window.stride, strict=True)):
        pairs = []
        for k in range(window.kernel[axis]):
            shift = k * window.dilation[axis] - window.padding[axis][0]
            first = max(0, -(shift // stride))
            length = max(0, min(count, (size - 1 - shift) // stride + 1) - first)
            start = first * stride + shift
            pairs.append((slice(first, first + length), slice(start, start + length * stride, stride)))
        per_axis.append(pairs)
    return [
        ((..., *(outputs for outputs, _ in tap)), (..., *(inputs for _, inputs in tap)))
        for tap in itertools.product(*per_axis)
    ]


def _taps_between(window: Window, x: Array, y: Array) -> list[Tap]:
    return taps(window, x.shape[-window.rank :], y.shape[-window.rank :])


def _pool(x: Array, window: Window, combine: Any, initial: float, dtype: np.dtype) -> Array:
    y = namespace(x).full(x.shape[: -window.rank] + window.counts(x.shape), initial, dtype)
    for outputs, inputs in _taps_between(window, x, y):
        combine(so_far := y[outputs], x[inputs], out=so_far)
    return y


def max_pool(x: Array, window: Window) -> Array:
    return _pool(x, window, namespace(x).maximum, -math.inf, x.dtype)


def max_pool_backward(x: Array, y: Array, dy: Array, window: Window) -> Array:
    """As in PyTorch, the first of equal maxima gets the whole gradient."""
    xp = namespace(x)
    dx, unclaimed = xp.zeros(x.shape, dy.dtype), xp.ones(y.shape, bool)
    bits = dy.view(f"i{dy.itemsize}")  # masked as integers, since 0 × inf would spread NaN
    overlaps, may_be_nan = window.overlaps, xp is not np or np.isnan(y).any()  # asking would stall a GPU
    for outputs, inputs in _taps_between(window, x, y):
        seen, free = xp.ascontiguousarray(x[inputs]), unclaimed[outputs]
        wins = seen == y[outputs]
        if may_be_nan:
            wins |= seen != seen
        wins &= free
        free ^= wins
        share = (bits[outputs] * wins).view(dy.dtype)
        if overlaps or xp is not np:
            dx[inputs] += share
        else:
            dx[inputs] = share
    return dx


def avg_pool(x: Array, window: Window, count_padding: bool) -> Array:
    y = _pool(x, window, namespace(x).add, 0, _sum_dtype(x, window))
    y /= _divisors(x, window, count_padding)
    return y


def avg_pool_backward(dy: Array, shape: Shape, window: Window, count_padding: bool) -> Array:
    dx = namespace(dy).zeros(shape, _sum_dtype(dy, window))
    shares = dy / _divisors(dx, window, count_padding)
    for outputs, inputs in _taps_between(window, dx, dy):
        dx[inputs] += shares[outputs]
    return dx


def _sum_dtype(x: Array, window: Window) -> np.dtype:
    """A window's terms are added one by one, so a large one needs float64."""
    return float64 if math.prod(window.kernel) > 16 else x.dtype


def _divisors(x: Array, window: Window, count_padding: bool) -> Array:
    lengths = []
    for axis, count in enumerate(window.counts(x.shape)):
        size, (before, after) = x.shape[axis - window.rank], window.padding[axis]
        low, high = (-before, size + after) if count_padding else (0, size)
        starts = np.arange(count) * window.stride[axis] - before
        lengths.append(np.minimum(starts + window.kernel[axis], high) - np.maximum(starts, low))
    return to_device(reduce(np.multiply.outer, lengths).astype(x.dtype), device_of(x))
