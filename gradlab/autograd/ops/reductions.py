"""Reductions, with NumPy's arguments. Sums accumulate in float64."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradlab.autograd.checks import ShapeError
from gradlab.autograd.function import Builtin
from gradlab.backend.devices import Array, namespace
from gradlab.backend.dtypes import float32, float64, is_float, widened
from gradlab.kernels.cast import cast, widen
from gradlab.kernels.reductions import total

if TYPE_CHECKING:
    from gradlab.autograd.tensors import Tensor

Axes = int | tuple[int, ...] | list[int] | None


class Reduction(Builtin):
    """`value` and `gradient` work with the reduced axes, `ctx.axes`, kept at length 1."""

    @classmethod
    def forward(cls, ctx: Any, x: Array, axis: Axes, keepdims: bool, **options: Any) -> Array:
        ctx.axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
        ctx.shape, ctx.count = x.shape, math.prod(x.shape[axis] for axis in ctx.axes)
        y = namespace(x).asarray(cls.value(ctx, x, **options))
        if is_float(y.dtype):
            y = cast(y, x.dtype if is_float(x.dtype) else float32)
        ctx.kept = y.shape
        return y if keepdims else y.reshape([n for axis, n in enumerate(y.shape) if axis not in ctx.axes])

    @classmethod
    def backward(cls, ctx: Any, dy: Array) -> Array:
        return cls.gradient(ctx, dy.reshape(ctx.kept))

    value: Any
    gradient: Any


def _spread(dy: Array, shape: tuple[int, ...]) -> Array:
    """A real array, not a broadcast view: the next rule may be a user's kernel that ignores strides."""
    dx = namespace(dy).empty(shape, dy.dtype)
    dx[...] = dy
    return dx


class Sum(Reduction):
    name = "sum"

    @staticmethod
    def value(ctx: Any, x: Array) -> Array:
        return total(x, ctx.axes) if is_float(x.dtype) else x.sum(ctx.axes, dtype=np.int64, keepdims=True)

    @staticmethod
    def gradient(ctx: Any, dy: Array) -> Array:
        return _spread(dy, ctx.shape)


class Mean(Reduction):
    name = "mean"

    @staticmethod
    def value(ctx: Any, x: Array) -> Array:
        return total(x, ctx.axes) / ctx.count

    @staticmethod
    def gradient(ctx: Any, dy: Array) -> Array:
        return _spread(cast(namespace(dy).asarray(widen(dy) / ctx.count), dy.dtype), ctx.shape)


class Var(Reduction):
    name = "var"

    @staticmethod
    def deviations(ctx: Any) -> Array:
        x = cast(ctx.saved_tensors[0], float64)
        return x - total(x, ctx.axes) / ctx.count

    @staticmethod
    def value(ctx: Any, x: Array, ddof: float) -> Array:
        ctx.save_for_backward(x)
        ctx.freedom = max(ctx.count - ddof, 0)
        return total(Var.deviations(ctx) ** 2, ctx.axes) / ctx.freedom

    @staticmethod
    def gradient(ctx: Any, dy: Array) -> Array:
        return Var.deviations(ctx) * (2 * cast(dy, float64) / ctx.freedom)


class Std(Reduction):
    name = "std"

    @staticmethod
    def value(ctx: Any, x: Array, ddof: float) -> Array:
        ctx.std = namespace(x).sqrt(Var.value(ctx, x, ddof))
        return ctx.std

    @staticmethod
    def gradient(ctx: Any, dy: Array) -> Array:
        return Var.gradient(ctx, namespace(dy).where(ctx.std == 0, 0, widen(dy) / (2 * ctx.std)))


class Max(Reduction):
    name = "max"

    @classmethod
    def value(cls, ctx: Any, x: Array) -> Array:
        if ctx.count == 0:
            raise ShapeError(f"`{cls.name}` has no value over an empty axis, as in shape {x.shape}.")
        y = getattr(widen(x), cls.name)(ctx.axes, keepdims=True)
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def gradient(ctx: Any, dy: Array) -> Array:
        """Ties share the gradient evenly."""
        x, y = ctx.saved_tensors
        x, dy = widen(x), widen(dy)
        wins = (x == y) | (x != x)
        return namespace(x).where(wins, dy / wins.sum(ctx.axes, keepdims=True).astype(dy.dtype), 0)


class Min(Max):
    name = "min"


class LogSumExp(Reduction):
    name = "logsumexp"

    @staticmethod
    def value(ctx: Any, x: Array) -> Array:
        xp, x = namespace(x), cast(x, widened(x.dtype) if is_float(x.dtype) else float32)
        top = x.max(ctx.axes, keepdims=True)
        top = xp.where(xp.isfinite(top), top, 0)
        ctx.terms = xp.exp(x - top)
        ctx.sums = total(ctx.terms, ctx.axes)
        return top + xp.log(ctx.sums)

    @staticmethod
    def gradient(ctx: Any, dy: Array) -> Array:
        return ctx.terms * (widen(dy) / ctx.sums)


class Query(Builtin):
    """A reduction with no gradient: the array method of that name."""

    @classmethod
    def label(cls, *args: Any) -> str:
        return args[1]

    @staticmethod
    def forward(ctx: Any, x: Array, method: str, axis: Axes, keepdims: bool) -> Array:
        return getattr(widen(x), method)(axis, keepdims=keepdims)


class CumSum(Builtin):
    name = "cumsum"

    @staticmethod
    def forward(ctx: Any, x: Array, axis: int) -> Array:
        ctx.axis = normalize_axis_index(axis, x.ndim)
        if not is_float(x.dtype):
            return x.cumsum(ctx.axis, dtype=np.int64)
        return cast(cast(x, float64).cumsum(ctx.axis), x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Array:
        xp = namespace(dy)
        return xp.flip(xp.flip(cast(dy, float64), ctx.axis).cumsum(ctx.axis), ctx.axis).copy()


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the sum of `x`. Floats are accumulated in float64.

    Args:
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> gl.sum(gl.ones(2, 3), axis=1)
        tensor([3., 3.], dtype=float32)
    """
    return Sum.apply(x, axis, keepdims)


def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the mean of `x`, accumulated in float64.

    Args:
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> gl.mean(gl.tensor([1.0, 3.0]))
        tensor(2., dtype=float32)
    """
    return Mean.apply(x, axis, keepdims)


def var(x: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """Return the variance of `x`, computed in float64.

    Args:
        axis: The axis or axes to reduce. By default, all of them.
        ddof: The divisor is the number of elements minus `ddof`. The default is 0, where PyTorch uses 1.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> gl.var(gl.tensor([0.0, 4.0]))
        tensor(4., dtype=float32)
    """
    return Var.apply(x, axis, keepdims, ddof=ddof)


def std(x: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """Return the standard deviation of `x`, computed in float64.

    Args:
        axis: The axis or axes to reduce. By default, all of them.
        ddof: The divisor is the number of elements minus `ddof`. The default is 0, where PyTorch uses 1.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> gl.std(gl.tensor([0.0, 4.0]))
        tensor(2., dtype=float32)
    """
    return Std.apply(x, axis, keepdims, ddof=ddof)


def amax(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the largest value of `x`. Ties share the gradient equally.

    Args:
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> gl.max(gl.tensor([1.0, 3.0]))
        tensor(3., dtype=float32)
    """
    return Max.apply(x, axis, keepdims)


def amin(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the smallest value of `x`. Ties share the gradient equally.

    Args:
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> gl.min(gl.tensor([1.0, 3.0]))
        tensor(1., dtype=float32)
    """
    return Min.apply(x, axis, keepdims)


def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return `log(sum(exp(x)))` of `x`, without overflow.

    Args:
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> gl.logsumexp(gl.zeros(2))
        tensor(0.6931, dtype=float32)
    """
    return LogSumExp.apply(x, axis, keepdims)


def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the index of the first largest value of `x`.

    Args:
        axis: The axis to search along. By default, the flattened tensor is searched.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> gl.argmax(gl.tensor([1.0, 3.0]))
        tensor(1, dtype=int64)
    """
    return Query.apply(x, "argmax", axis, keepdims)


def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the index of the first smallest value of `x`.

    Args:
        axis: The axis to search along. By default, the flattened tensor is searched.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> gl.argmin(gl.tensor([1.0, 3.0]))
        tensor(0, dtype=int64)
    """
    return Query.apply(x, "argmin", axis, keepdims)


def any_of(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return whether any element of `x` is true.

    Args:
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> gl.tensor([True, False]).any()
        tensor(True, dtype=bool)
    """
    return Query.apply(x, "any", axis, keepdims)


def all_of(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return whether every element of `x` is true.

    Args:
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> gl.tensor([True, False]).all()
        tensor(False, dtype=bool)
    """
    return Query.apply(x, "all", axis, keepdims)


def cumsum(x: Any, axis: int | None = None) -> Tensor:
    """Return the cumulative sum of `x` along `axis`. By default, `x` is flattened first.

    Example:
        >>> gl.cumsum(gl.ones(3))
        tensor([1., 2., 3.], dtype=float32)
    """
    return CumSum.apply(x.reshape(-1), 0) if axis is None else CumSum.apply(x, axis)
