"""Softmax and log-softmax along one axis."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradlab.backend.devices import Array
from gradlab.kernels.cast import cast, widen
from gradlab.kernels.sums import long_sum


@np.errstate(all="ignore")
def softmax(x: Array, axis: int, log: bool = False) -> Array:
    """An entry of -inf gets probability 0. As in PyTorch, a row of nothing else gives NaN."""
    if x.ndim == 0:
        return softmax(x.reshape(1), axis, log).reshape(())
    axis = normalize_axis_index(axis, x.ndim)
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
    wide, dy = widen(y), widen(dy)
    if log:
        dx = dy - np.exp(wide) * long_sum(dy, (axis,)).astype(dy.dtype)
    else:
        dx = dy - long_sum(dy * wide, (axis,)).astype(dy.dtype)
        dx *= wide
    return cast(dx, y.dtype)
