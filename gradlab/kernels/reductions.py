"""Sums that stay accurate however long they are, along any axis, on both devices."""

import numpy as np

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import float64
from gradlab.kernels.cast import cast, widen
from gradlab.kernels.sums import long_sum


def total(x: Array, axes: tuple[int, ...]) -> Array:
    """The float64 sum over `axes` (counted from 0), which are kept with length 1."""
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(long_sum(widen(np.asarray(x)), axes))
    return widen(x).sum(axes, dtype=float64, keepdims=True) if axes else cast(x, float64)


def sum_to(x: Array, shape: tuple[int, ...]) -> Array:
    """Undo the broadcasting of `shape` to `x.shape`."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    return total(x, tuple(axis for axis in range(x.ndim) if padded[axis] != x.shape[axis])).reshape(shape)
