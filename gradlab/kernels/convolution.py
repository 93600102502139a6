"""Convolution of widened arrays of any rank, as a matrix product with the unfolded input."""

import math

from gradlab.backend.devices import Array, namespace
from gradlab.kernels.linalg import matmul
from gradlab.kernels.windows import Shape, Window, taps


def convolve(x: Array, weight: Array, window: Window, groups: int) -> Array:
    counts = window.counts(x.shape)
    y = matmul(_grouped(weight, groups), _unfold(x, window, counts, groups))
    return namespace(x).ascontiguousarray(y.reshape(len(weight), len(x), *counts).swapaxes(0, 1))


def input_gradient(dy: Array, weight: Array, shape: Shape, window: Window, groups: int) -> Array:
    """Also the forward pass of a transposed convolution."""
    columns = matmul(_grouped(weight, groups).swapaxes(1, 2), _grouped(dy.swapaxes(0, 1), groups))
    columns = columns.reshape(shape[1], math.prod(window.kernel), shape[0], *dy.shape[2:])
    dx = namespace(dy).zeros(shape, dy.dtype)
    for k, (outputs, inputs) in enumerate(taps(window, shape[2:], dy.shape[2:])):
        dx.swapaxes(0, 1)[inputs] += columns[:, k][outputs]
    return dx


def weight_gradient(x: Array, dy: Array, window: Window, groups: int) -> Array:
    columns = _unfold(x, window, dy.shape[2:], groups)
    dweight = matmul(_grouped(dy.swapaxes(0, 1), groups), columns.swapaxes(1, 2))
    return dweight.reshape(dy.shape[1], x.shape[1] // groups, *window.kernel)


def _grouped(x: Array, groups: int) -> Array:
    """One matrix for each group, with a row for each of its channels."""
    return x.reshape(groups, len(x) // groups, math.prod(x.shape[1:]))


def _unfold(x: Array, window: Window, counts: Shape, groups: int) -> Array:
    """One matrix for each group, with a column for each window of each sample."""
    samples, channels = x.shape[:2]
    columns = namespace(x).zeros((channels, math.prod(window.kernel), samples, *counts), x.dtype)
    for k, (outputs, inputs) in enumerate(taps(window, x.shape[2:], counts)):
        columns[:, k][outputs] = x.swapaxes(0, 1)[inputs]
    return _grouped(columns.reshape(channels * columns.shape[1], samples * math.prod(counts)), groups)
