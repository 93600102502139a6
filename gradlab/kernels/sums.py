"""Sums for the NumPy twins that stay accurate however long they are, along any axis."""

import numpy as np

from gradlab.backend.dtypes import float64

_FEW = 4096  # elements, which are widened in less time than a second call takes


def long_sum(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The float64 sum over `axes` (counted from 0), which are kept with length 1."""
    shape = x.shape
    long = [axis for axis in axes if shape[axis] != 1]
    if not long:
        return x.astype(float64)
    # NumPy sums pairwise only along a contiguous axis. That is also its fast way, so use it where it applies.
    if x.size > _FEW and (inner := [axis for axis in long if x.strides[axis] == x.itemsize]):
        x = np.add.reduce(x, tuple(inner), keepdims=True)
        if inner == long:
            return x.astype(float64)
    return np.add.reduce(x, axes, float64, keepdims=True)
