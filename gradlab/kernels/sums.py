"""Sums for the NumPy twins that stay accurate however long they are, along any axis."""

import numpy as np

from gradlab.backend.dtypes import float64


def long_sum(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The float64 sum over `axes` (counted from 0), which are kept with length 1."""
    # NumPy sums pairwise only along a contiguous axis. That is also its fast way, so use it where it applies.
    inner = tuple(axis for axis in axes if x.shape[axis] > 1 and x.strides[axis] == x.itemsize)
    if inner:
        x = x.sum(inner, keepdims=True)
    return x.sum(axes, dtype=float64, keepdims=True)
