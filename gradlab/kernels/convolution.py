"""Convolution of widened arrays of any rank, as matrix products with the unfolded input."""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gradlab.backend.devices import Array, namespace
from gradlab.backend.dtypes import float64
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
    apart, by_channel = not window.overlaps, dx.swapaxes(0, 1)
    for k, (outputs, inputs) in enumerate(taps(window, shape[2:], dy.shape[2:])):
        if apart:
            by_channel[inputs] = columns[:, k][outputs]
        else:
            overlap = by_channel[inputs]
            overlap += columns[:, k][outputs]
    return dx


def _mirrored_convolve(dy: Array, weight: Array, window: Window, groups: int) -> Array:
    """With no stride, the adjoint is a convolution by the reversed kernel: faster than adding up overlaps."""
    return convolve(dy, _mirrored_weight(weight, groups), _mirrored(window), groups)


def _mirrored_weight(weight: Array, groups: int) -> Array:
    """Reverses the kernel, and swaps each group's input and output channels."""
    inputs, outputs = weight.shape[1], len(weight) // groups
    mirrored = weight.reshape(groups, outputs, inputs, -1).swapaxes(1, 2)[..., ::-1]
    return mirrored.copy().reshape(groups * inputs, outputs, *weight.shape[2:])


@lru_cache(256)
def _mirrored(window: Window) -> Window:
    spans = zip(window.extent, window.padding, strict=True)
    padding = tuple((extent - 1 - before, extent - 1 - after) for extent, (before, after) in spans)
    return replace(window, padding=padding)


def weight_gradient(x: Array, dy: Array, window: Window, groups: int) -> Array:
    shape, total = (dy.shape[1], x.shape[1] // groups, *window.kernel), None
    for block, columns in _unfold(x, window, dy.shape[2:], groups):
        total = _add(total, matmul(columns, _grouped(dy.swapaxes(0, 1)[block], groups).swapaxes(1, 2)))
    if total is None:
        return namespace(x).zeros(shape, x.dtype)
    return cast(total, x.dtype).swapaxes(1, 2).copy().reshape(shape)


def both_gradients(x: Array, dy: Array, weight: Array, window: Window, groups: int) -> tuple[Array, Array]:
    """Of the input and the weight. Where the CPU can, it takes both from one unfolding of `dy`."""
    if not (
        isinstance(x, np.ndarray)
        and x.size
        and dy.size
        and max(window.stride) == 1
        and x.shape[2:] == dy.shape[2:]
    ):
        return input_gradient(dy, weight, x.shape, window, groups), weight_gradient(x, dy, window, groups)
    matrix, dx = _grouped(_mirrored_weight(weight, groups), groups), np.empty(x.shape, dy.dtype)
    total: Array = None
    for block, columns in _unfold(dy, _mirrored(window), x.shape[2:], groups):
        target = dx.swapaxes(0, 1)[block]
        target[...] = matmul(matrix, columns).reshape(target.shape)
        total = _add(total, matmul(columns, _grouped(x.swapaxes(0, 1)[block], groups).swapaxes(1, 2)))
    if not np.isfinite(total).all():  # an Inf in `x` times the padding of `dy` is a NaN that should not be
        return dx, weight_gradient(x, dy, window, groups)
    by_output = cast(total, x.dtype).reshape(groups, len(weight) // groups, -1, weight.shape[1])
    return dx, by_output.swapaxes(2, 3)[..., ::-1].copy().reshape(weight.shape)


def _add(total: Array | None, part: Array) -> Array:
    """A running sum, which is in float64 from its second part on."""
    if total is None:
        return part
    total = cast(total, float64)
    total += part
    return total


def _grouped(x: Array, groups: int) -> Array:
    """One matrix for each group, with a row for each of its channels."""
    return x.reshape(groups, len(x) // groups, math.prod(x.shape[1:]))


def _unfold(x: Array, window: Window, counts: Shape, groups: int) -> Iterator[tuple[Any, Array]]:
    """Blocks of the output (channels first), each with a matrix for each group: a column for each window."""
    if x.size == 0:
        return
    xp = namespace(x)
    plan = _plan(window, x.shape, counts, x.itemsize, _CPU_BLOCK if xp is np else _GPU_BLOCK)
    if plan.is_padded or not x.flags.c_contiguous:
        padded, (outputs, inputs) = xp.zeros(plan.padded_shape, x.dtype), plan.interior
        padded[outputs] = x[inputs]
    else:
        padded = x
    if xp is not np:
        patches = xp.lib.stride_tricks.as_strided(padded, plan.shape, plan.strides)
    elif plan.row is None:
        patches = np.ndarray(plan.shape, x.dtype, padded, 0, plan.strides)  # at a tenth of as_strided's cost
    else:  # NumPy copies short rows three times faster if each is a single element
        patches = np.ndarray((*plan.shape[:-1], 1), plan.row, padded, 0, plan.strides)
    for block in plan.blocks:
        columns = xp.ascontiguousarray(patches[(slice(None),) * window.rank + block])
        columns = columns if columns.dtype == x.dtype else columns.view(x.dtype)
        yield block, columns.reshape(groups, plan.depth // groups, -1)


class _Plan(NamedTuple):
    """How to unfold an input of one shape."""

    padded_shape: Shape  # what the windows span
    is_padded: bool
    interior: Tap  # where the input lies in it
    shape: Shape  # of a view of it with the axes (channel, *kernel, sample, *window)
    strides: Shape
    row: np.dtype | None  # the view's last axis as one element, if it is contiguous and no block splits it
    depth: int  # the elements of a window
    blocks: list[tuple[slice, slice, slice]]


@lru_cache(256)
def _plan(window: Window, shape: Shape, counts: Shape, itemsize: int, budget: int) -> _Plan:
    (batch, channels), ones = shape[:2], (1,) * window.rank
    sizes = tuple((n - 1) * s + e for n, s, e in zip(counts, window.stride, window.extent, strict=True))
    padded = (batch, channels, *sizes)
    per_sample, per_channel, *steps = (
        itemsize * math.prod(padded[axis + 1 :]) for axis in range(len(padded))
    )
    within, between = (map(operator.mul, steps, by) for by in (window.dilation, window.stride))
    depth = channels * math.prod(window.kernel)
    rows = max(1, max(_FEWEST_COLUMNS, budget // depth) // math.prod(counts[1:]))
    samples = max(1, rows // counts[0])
    is_padded = padded != shape or any(before for before, _ in window.padding)
    whole_rows = window.stride[-1] == 1 and (window.rank > 1 or rows >= counts[0])
    return _Plan(
        padded,
        is_padded,
        taps(Window(ones, ones, window.padding, ones), shape[2:], sizes)[0],
        (channels, *window.kernel, batch, *counts),
        (per_channel, *within, per_sample, *between),
        np.dtype((np.void, counts[-1] * itemsize)) if whole_rows else None,
        depth,
        [
            (slice(None), slice(sample, sample + samples), slice(row, row + rows))
            for sample in range(0, batch, samples)
            for row in range(0, counts[0], rows)
        ],
    )
