"""Convolution of widened arrays of any rank, as matrix products with the unfolded input."""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from gradlab.backend.devices import Array, namespace
from gradlab.kernels.cast import cast
from gradlab.kernels.linalg import matmul
from gradlab.kernels.windows import Shape, Tap, Window, taps

# Elements unfolded at a time: few enough for a CPU's cache, or enough to keep a GPU busy.
_CPU_BLOCK, _GPU_BLOCK = 2**17, 2**27
_FEWEST_COLUMNS = 512  # below this, reading the weights again costs more than the cache saves


def convolve(x: Array, weight: Array, window: Window, groups: int) -> Array:
    counts, matrix = window.counts(x.shape), _grouped(weight, groups)
    y = namespace(x).empty((len(x), len(weight), *counts), x.dtype)
    for block, columns in _unfold(x, window, counts, groups):
        target = y.swapaxes(0, 1)[block]
        target[...] = matmul(matrix, columns).reshape(target.shape)
    return y


def input_gradient(dy: Array, weight: Array, shape: Shape, window: Window, groups: int) -> Array:
    """Also the forward pass of a transposed convolution."""
    if max(window.stride) == 1:
        return _mirrored_convolve(dy, weight, window, groups)
    columns = matmul(_grouped(weight, groups).swapaxes(1, 2), _grouped(dy.swapaxes(0, 1), groups))
    columns = columns.reshape(shape[1], math.prod(window.kernel), shape[0], *dy.shape[2:])
    dx = namespace(dy).zeros(shape, dy.dtype)
    apart = all(map(operator.le, window.extent, window.stride))  # no two windows share an element
    for k, (outputs, inputs) in enumerate(taps(window, shape[2:], dy.shape[2:])):
        if apart:
            dx.swapaxes(0, 1)[inputs] = columns[:, k][outputs]
        else:
            overlap = dx.swapaxes(0, 1)[inputs]
            overlap += columns[:, k][outputs]
    return dx


def _mirrored_convolve(dy: Array, weight: Array, window: Window, groups: int) -> Array:
    """With no stride, the adjoint is a convolution by the reversed kernel: faster than adding up overlaps."""
    inputs, outputs = weight.shape[1], len(weight) // groups
    mirrored = weight.reshape(groups, outputs, inputs, -1).swapaxes(1, 2)[..., ::-1]
    spans = zip(window.extent, window.padding, strict=True)
    padding = tuple((extent - 1 - before, extent - 1 - after) for extent, (before, after) in spans)
    return convolve(
        dy, mirrored.copy().reshape(groups * inputs, -1), replace(window, padding=padding), groups
    )


def weight_gradient(x: Array, dy: Array, window: Window, groups: int) -> Array:
    shape = (groups, x.shape[1] // groups * math.prod(window.kernel), dy.shape[1] // groups)
    transposed = namespace(x).zeros(shape, np.float64)
    for block, columns in _unfold(x, window, dy.shape[2:], groups):
        transposed += matmul(columns, _grouped(dy.swapaxes(0, 1)[block], groups).swapaxes(1, 2))
    dweight = cast(transposed, x.dtype).swapaxes(1, 2).copy()
    return dweight.reshape(dy.shape[1], x.shape[1] // groups, *window.kernel)


def _grouped(x: Array, groups: int) -> Array:
    """One matrix for each group, with a row for each of its channels."""
    return x.reshape(groups, len(x) // groups, math.prod(x.shape[1:]))


def _unfold(x: Array, window: Window, counts: Shape, groups: int) -> Iterator[tuple[Any, Array]]:
    """Blocks of the output (channels first), each with a matrix for each group: a column for each window."""
    if x.size == 0:
        return
    patches = _patches(x, window, counts)
    depth = x.shape[1] * math.prod(window.kernel)
    budget = _CPU_BLOCK if isinstance(x, np.ndarray) else _GPU_BLOCK
    rows = max(1, max(_FEWEST_COLUMNS, budget // depth) // math.prod(counts[1:]))
    samples = max(1, rows // counts[0])
    for sample in range(0, len(x), samples):
        for row in range(0, counts[0], rows):
            block = (slice(None), slice(sample, sample + samples), slice(row, row + rows))
            columns = namespace(x).ascontiguousarray(patches[(slice(None),) * window.rank + block])
            yield block, columns.reshape(groups, depth // groups, -1)


def _patches(x: Array, window: Window, counts: Shape) -> Array:
    """A view of the padded input with the axes (channel, *kernel, sample, *window)."""
    xp, (sizes, (outputs, inputs)) = namespace(x), _padding(window, x.shape[2:], counts)
    if sizes == x.shape[2:] and x.flags.c_contiguous and not any(before for before, _ in window.padding):
        padded = x
    else:
        padded = xp.zeros(x.shape[:2] + sizes, x.dtype)
        padded[outputs] = x[inputs]
    sample, channel, *steps = padded.strides
    within, between = (map(operator.mul, steps, by) for by in (window.dilation, window.stride))
    shape, strides = (x.shape[1], *window.kernel, len(x), *counts), (channel, *within, sample, *between)
    if xp is np:  # at a tenth of as_strided's cost
        return np.ndarray(shape, x.dtype, padded, 0, strides)
    return xp.lib.stride_tricks.as_strided(padded, shape, strides)


@lru_cache(256)
def _padding(window: Window, sizes: Shape, counts: Shape) -> tuple[Shape, Tap]:
    """The sizes that the windows span, and where the input lies in them."""
    ones = (1,) * window.rank
    padded = tuple((n - 1) * s + e for n, s, e in zip(counts, window.stride, window.extent, strict=True))
    return padded, taps(Window(ones, ones, window.padding, ones), sizes, padded)[0]
