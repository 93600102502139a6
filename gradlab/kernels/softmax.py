"""Softmax and log-softmax along one axis."""

import math
from functools import lru_cache

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradlab.backend import cuda
from gradlab.backend.devices import Array, device_of, namespace, on_device
from gradlab.kernels.cast import cast, widen
from gradlab.kernels.gpu import on_gpu, packed
from gradlab.kernels.operands import check_operands
from gradlab.kernels.planning import plan
from gradlab.kernels.routines import Routine
from gradlab.kernels.sums import long_sum
from gradlab.kernels.tiling import Job, Sets


@np.errstate(all="ignore")
def softmax(x: Array, axis: int, log: bool = False) -> Array:
    """An entry of -inf gets probability 0. As in PyTorch, a row of nothing else gives NaN."""
    if x.ndim == 0:
        return softmax(x.reshape(1), axis, log).reshape(())
    axis = normalize_axis_index(axis, x.ndim)
    check_operands("softmax", x)
    if on_gpu(x):
        return _launch(x, None, axis, log)
    wide = widen(x)
    y = wide - wide.max(axis, keepdims=True, initial=-np.inf)
    if log:
        y -= np.log(long_sum(np.exp(y), (axis,))).astype(y.dtype)
    else:
        np.exp(y, out=y)
        y /= long_sum(y, (axis,)).astype(y.dtype)
    return cast(y, x.dtype)


@np.errstate(all="ignore")
def softmax_backward(y: Array, dy: Array, axis: int, log: bool = False) -> Array:
    """The gradient at the input, from the output `y`."""
    if y.ndim == 0:
        return softmax_backward(y.reshape(1), dy.reshape(1), axis, log).reshape(())
    axis = normalize_axis_index(axis, y.ndim)
    check_operands("softmax", y, gradient=(dy, y.shape))
    if on_gpu(y):
        return _launch(y, cast(dy, y.dtype), axis, log)
    wide, dy = widen(y), widen(dy)
    if log:
        dx = dy - np.exp(wide) * long_sum(dy, (axis,)).astype(dy.dtype)
    else:
        dx = dy - long_sum(dy * wide, (axis,)).astype(dy.dtype)
        dx *= wide
    return cast(dx, y.dtype)


@lru_cache(maxsize=4096)
def softmax_routine(
    shape: tuple[int, ...], dtype: np.dtype, card: cuda.Card, log: bool, backward: bool
) -> Routine:
    """Along the last axis."""
    tiles = plan(Job(Sets("ROWS", math.prod(shape[:-1]), shape[-1]), dtype, card, 1 + backward))
    return tiles.routine("softmax", "out", "x", "dy", LOG=log, BACKWARD=backward)


def _launch(x: Array, dy: Array | None, axis: int, log: bool) -> Array:
    """The kernel works on rows, so any other axis is first made the last, by a copy."""
    with on_device(device_of(x)):
        x, dy = (None if array is None else packed(array.swapaxes(axis, -1)) for array in (x, dy))
        out = namespace(x).empty(x.shape, x.dtype)
        if x.size:
            routine = softmax_routine(x.shape, x.dtype, cuda.current_card(), log, dy is not None)
            routine.run(out=out, x=x, dy=dy)
    return out.swapaxes(axis, -1)
