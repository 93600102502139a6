"""Matrix products and convolutions. A bias is added before the result is rounded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gradlab.autograd.checks import DTypeError, ShapeError, require_indices, require_same_dtype
from gradlab.autograd.function import Builtin
from gradlab.autograd.ops.elementwise import operand
from gradlab.backend.devices import Array
from gradlab.backend.dtypes import is_float, promote, widened
from gradlab.kernels import convolution, indexing, linalg
from gradlab.kernels.cast import cast, widen
from gradlab.kernels.reductions import total
from gradlab.kernels.windows import Window

if TYPE_CHECKING:
    from gradlab.autograd.tensors import Tensor

Gradients = tuple[Array | None, ...]


def _as_matrices(a: Array, b: Array, dtype: np.dtype) -> tuple[Array, Array]:
    a, b = cast(a, widened(dtype)), cast(b, widened(dtype))
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b


class MatMul(Builtin):
    name = "matmul"

    @staticmethod
    def forward(ctx: Any, a: Array, b: Array) -> Array:
        left, right = np.shape(a), np.shape(b)
        if not left or not right or left[-1] != right[-min(2, len(right))]:
            raise ShapeError(
                f"Cannot multiply matrices of shapes {left} and {right}: the inner sizes must agree."
            )
        if a.dtype != b.dtype and is_float(a.dtype) and is_float(b.dtype):
            raise DTypeError(
                f"`matmul` got {a.dtype} on its left and {b.dtype} on its right. Cast one of them, with "
                f"x.astype('{b.dtype}'), or the model, with model.to(dtype='{a.dtype}')."
            )
        ctx.save_for_backward(a, b)
        dtype = promote(a.dtype, b.dtype)
        y = linalg.matmul(*_as_matrices(a, b, dtype))
        ctx.shape = y.shape
        return cast(y, dtype).reshape(y.shape[:-2] + left[-2:-1] + (right[-1:] if b.ndim > 1 else ()))

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Gradients:
        a, b = _as_matrices(ctx.saved_tensors[0], ctx.saved_tensors[1], dy.dtype)
        dy, da, db = widen(dy).reshape(ctx.shape), None, None
        if ctx.needs_input_grad[0]:
            da = linalg.matmul(dy, b.swapaxes(-1, -2))
        if ctx.needs_input_grad[1]:
            if b.ndim == 2:
                a, dy = linalg.rows(a), linalg.rows(dy)
            db = linalg.matmul(a.swapaxes(-1, -2), dy)
            db = db[..., 0] if ctx.saved_tensors[1].ndim == 1 else db
        return da, db


def matmul(a: Any, b: Any) -> Tensor:
    """Return the matrix product of `a` and `b`, with NumPy's broadcasting. The same as `a @ b`.

    Example:
        >>> gl.matmul(gl.ones(5, 2, 3), gl.ones(3, 4)).shape
        (5, 2, 4)
    """
    return MatMul.apply(operand(a), operand(b))


class Linear(Builtin):
    name = "linear"

    @staticmethod
    def forward(ctx: Any, x: Array, weight: Array, bias: Array | None) -> Array:
        require_same_dtype("linear", x, weight, bias)
        if x.shape[-1:] != weight.shape[1:]:
            raise ShapeError(
                f"`linear` needs {weight.shape[1]} features on the last axis, but its input has shape "
                f"{x.shape}. Change in_features, or flatten the input first."
            )
        ctx.save_for_backward(x, weight)
        y = linalg.matmul(linalg.rows(widen(x)), widen(weight).T)
        if bias is not None:
            y += widen(bias)
        return cast(y, x.dtype).reshape(*x.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Gradients:
        (x, weight), dy = ctx.saved_tensors, linalg.rows(widen(dy))
        needs_x, needs_weight, _ = ctx.needs_input_grad
        return (
            linalg.matmul(dy, widen(weight)).reshape(x.shape) if needs_x else None,
            linalg.matmul(dy.T, linalg.rows(widen(x))) if needs_weight else None,
            dy,
        )


def _check_channels(op: str, x: Array, channels: int, window: Window) -> None:
    if x.ndim != window.rank + 2 or x.shape[1] != channels:
        layout = ", ".join(["N", str(channels), *"DHW"[-window.rank :]])
        raise ShapeError(
            f"`{op}` needs an input of shape ({layout}), not {x.shape}. Change in_channels, or reshape it."
        )


def check_fit(op: str, x: Array, window: Window) -> None:
    if min(window.counts(x.shape)) < 1:
        raise ShapeError(
            f"`{op}` has a window of {window.extent}, which does not fit in its input of shape {x.shape}. "
            "Use a smaller kernel_size, more padding or a larger input."
        )


def _add_bias(y: Array, bias: Array | None) -> Array:
    if bias is not None:
        y += widen(bias).reshape(-1, *[1] * (y.ndim - 2))
    return y


def _bias_gradient(dy: Array) -> Array:
    return total(dy, (0, *range(2, dy.ndim))).ravel()


class Conv(Builtin):
    name = "conv"

    @staticmethod
    def forward(ctx: Any, x: Array, weight: Array, bias: Array | None, window: Window, groups: int) -> Array:
        require_same_dtype("conv", x, weight, bias)
        _check_channels("conv", x, weight.shape[1] * groups, window)
        check_fit("conv", x, window)
        ctx.save_for_backward(x, weight, window, groups)
        return cast(_add_bias(convolution.convolve(widen(x), widen(weight), window, groups), bias), x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Gradients:
        (x, weight, window, groups), dy = ctx.saved_tensors, widen(dy)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        dbias = _bias_gradient(dy) if needs_bias else None
        if needs_x and needs_weight:
            return *convolution.both_gradients(widen(x), dy, widen(weight), window, groups), dbias
        return (
            convolution.input_gradient(dy, widen(weight), x.shape, window, groups) if needs_x else None,
            convolution.weight_gradient(widen(x), dy, window, groups) if needs_weight else None,
            dbias,
        )


class ConvTranspose(Builtin):
    """The adjoint of `Conv`. Output padding is given as less padding after each axis."""

    name = "conv_transpose"

    @staticmethod
    def forward(ctx: Any, x: Array, weight: Array, bias: Array | None, window: Window, groups: int) -> Array:
        require_same_dtype("conv_transpose", x, weight, bias)
        _check_channels("conv_transpose", x, len(weight), window)
        axes = zip(x.shape[2:], window.stride, window.extent, window.padding, strict=True)
        sizes = [(count - 1) * stride + extent - sum(padding) for count, stride, extent, padding in axes]
        if min(sizes) < 1:
            raise ShapeError(
                f"`conv_transpose` would give an empty output for an input of shape {x.shape}. Use less "
                "padding."
            )
        ctx.save_for_backward(x, weight, window, groups)
        shape = (len(x), weight.shape[1] * groups, *sizes)
        y = convolution.input_gradient(widen(x), widen(weight), shape, window, groups)
        return cast(_add_bias(y, bias), x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Gradients:
        (x, weight, window, groups), dy = ctx.saved_tensors, widen(dy)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        return (
            convolution.convolve(dy, widen(weight), window, groups) if needs_x else None,
            convolution.weight_gradient(dy, widen(x), window, groups) if needs_weight else None,
            _bias_gradient(dy) if needs_bias else None,
        )


class Embedding(Builtin):
    name = "embedding"

    @staticmethod
    def forward(ctx: Any, indices: Array, weight: Array, padding_idx: int | None) -> Array:
        require_indices("embedding", "indices", indices, len(weight))
        ctx.save_for_backward(indices, len(weight), padding_idx)
        return indexing.take(weight, (indices.ravel(),)).reshape(*indices.shape, weight.shape[1])

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Gradients:
        indices, count, padding_idx = ctx.saved_tensors
        dweight = indexing.sum_rows(linalg.rows(dy), indices.ravel(), count)
        if padding_idx is not None:
            dweight[padding_idx] = 0
        return None, dweight
