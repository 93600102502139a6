"""Gathering and scattering, with NumPy's errors and with the same bits on every run, on both devices."""

import math
from functools import cache
from typing import Any

import numpy as np

from gradlab.backend.devices import Array, device_of, is_array, namespace, to_device
from gradlab.backend.dtypes import bfloat16, float64
from gradlab.kernels.cast import cast, widen

Key = tuple[Any, ...]


def take(x: Array, key: Key) -> Array:
    return namespace(x).asarray(_bits(x)[_checked(key, x)]).view(x.dtype)


def put(x: Array, key: Key, values: Array) -> None:
    _bits(x)[_checked(key, x)] = _bits(cast(values, x.dtype))


def take_backward(dy: Array, key: Key, shape: tuple[int, ...]) -> Array:
    xp = namespace(dy)
    if not any(is_array(part) and part.dtype != bool for part in key):  # no element is taken twice
        dx = xp.zeros(shape, dy.dtype)
        put(dx, key, dy)
        return dx
    size = math.prod(shape)
    sources = take(xp.arange(size).reshape(shape), key)
    return sum_rows(dy.reshape(dy.size, 1), sources.ravel(), size).reshape(shape)


def sum_rows(values: Array, targets: Array, count: int) -> Array:
    """`count` rows, where row i is the float64 sum of the rows of `values` whose target is i."""
    xp, width = namespace(values), values.shape[1]
    if values.size == 0:
        return xp.zeros((count, width), float64)
    if xp is np:
        from scipy.sparse import csc_array

        n = len(targets)
        return csc_array((np.ones(n), targets, np.arange(n + 1)), shape=(count, n)) @ cast(values, float64)
    # Atomic additions would land in any order, so sort, and give each sum to one thread.
    targets = targets.astype(np.int64)
    order = xp.argsort(targets)
    starts = xp.searchsorted(targets[order], xp.arange(count + 1))
    sums = xp.empty((count, width), float64)
    return _sum_rows_kernel()(xp.ascontiguousarray(widen(values)), order, starts, width, sums)


@cache
def _sum_rows_kernel() -> Any:
    import cupy

    return cupy.ElementwiseKernel(
        "raw T values, raw int64 order, raw int64 starts, int64 width",
        "float64 sums",
        """
        const long long row = i / width, column = i % width;
        double sum = 0;
        for (long long k = starts[row]; k < starts[row + 1]; ++k) sum += values[order[k] * width + column];
        sums = sum;
        """,
        "gradlab_sum_rows",
    )


def _bits(x: Array) -> Array:
    """Not all of CuPy's indexing kernels compile for bfloat16, and moving values needs no arithmetic."""
    return x.view(np.uint16) if x.dtype == bfloat16 else x


def _checked(key: Key, x: Array) -> Key:
    """`key` on the device of `x`. CuPy wraps an index that is out of range, so refuse it here."""
    device = device_of(x)
    key = tuple(to_device(part, device) if is_array(part) else part for part in key)
    if device == "cpu":
        return key
    spans = [
        0 if part is None or part is ... else part.ndim if is_array(part) and part.dtype == bool else 1
        for part in key
    ]
    axis = 0
    for part, span in zip(key, spans, strict=True):
        if is_array(part) and part.dtype.kind in "iu" and part.size and axis < x.ndim:
            for index in (int(part.min()), int(part.max())):
                if not -x.shape[axis] <= index < x.shape[axis]:
                    raise IndexError(
                        f"index {index} is out of bounds for axis {axis} with size {x.shape[axis]}"
                    )
        axis += x.ndim - sum(spans) if part is ... else span
    return key
