"""Ops that only move values: views, indexing, joining, padding, casts and device moves."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradlab.autograd.checks import ShapeError, common_device
from gradlab.autograd.function import Builtin, unwrap
from gradlab.autograd.ops.elementwise import operand, where
from gradlab.backend.devices import Array, device_of, is_array, namespace, to_device
from gradlab.backend.dtypes import promote
from gradlab.kernels import indexing
from gradlab.kernels.cast import cast

if TYPE_CHECKING:
    from gradlab.autograd.tensors import Tensor


def as_shape(sizes: tuple[Any, ...]) -> tuple[int, ...]:
    """The sizes of a call written as `f(2, 3)` or as `f((2, 3))`."""
    if len(sizes) == 1 and isinstance(sizes[0], Sequence):
        sizes = tuple(sizes[0])
    return tuple(map(operator.index, sizes))


def as_key(key: Any) -> tuple[Any, ...]:
    """The parts of an index, with lists as arrays."""
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(
        np.asarray(p, None if p else int) if isinstance(p, list | tuple | range) else p for p in parts
    )


def _along(axis: int, part: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, part)


class Cast(Builtin):
    name = "cast"

    @staticmethod
    def forward(ctx: Any, x: Array, dtype: np.dtype) -> Array:
        return cast(x, dtype)

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Array:
        return dy


class Copy(Cast):
    name = "copy"

    @staticmethod
    def forward(ctx: Any, x: Array, order: Any) -> Array:
        return x.copy(order)


class ToDevice(Builtin):
    name = "to_device"

    @staticmethod
    def forward(ctx: Any, x: Array, device: str) -> Array:
        ctx.source = device_of(x)
        return to_device(x, device)

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Array:
        return to_device(dy, ctx.source)


class Reshape(Builtin):
    name = "reshape"

    @staticmethod
    def forward(ctx: Any, x: Array, shape: tuple[int, ...]) -> Array:
        ctx.shape = x.shape
        try:
            return x.reshape(shape)
        except ValueError:
            raise ShapeError(f"Cannot reshape {x.shape}, which has {x.size} elements, to {shape}.") from None

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Array:
        return dy.reshape(ctx.shape)


class Transpose(Builtin):
    name = "transpose"

    @staticmethod
    def forward(ctx: Any, x: Array, axes: tuple[int, ...]) -> Array:
        if len(axes) != x.ndim:
            raise ShapeError(
                f"transpose needs an order for all {x.ndim} axes, not {axes}. To exchange two, use swapaxes."
            )
        ctx.axes = normalize_axis_tuple(axes, x.ndim)
        return x.transpose(ctx.axes)

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Array:
        return dy.transpose([ctx.axes.index(axis) for axis in range(dy.ndim)])


class BroadcastTo(Cast):
    name = "broadcast_to"

    @staticmethod
    def forward(ctx: Any, x: Array, shape: Any) -> Array:
        return namespace(x).broadcast_to(x, shape).copy()


class GetItem(Builtin):
    name = "getitem"
    mixes_devices = True

    @staticmethod
    def forward(ctx: Any, x: Array, *key: Any) -> Array:
        ctx.key, ctx.shape = key, x.shape
        return indexing.take(x, key)

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Array:
        return indexing.take_backward(dy, ctx.key, ctx.shape)


class SetItem(Builtin):
    """A copy of `x` with `values` at `key`."""

    name = "setitem"
    mixes_devices = True

    @staticmethod
    def forward(ctx: Any, x: Array, values: Any, *key: Any) -> Array:
        if not is_array(values):
            values = to_device(np.asarray(values), device_of(x))
        common_device("setitem", (x, values))
        ctx.key, ctx.rank, y = key, values.ndim, x.copy("K")
        indexing.put(y, key, values)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Array) -> tuple[Array, Array]:
        dx, dvalues = dy.copy(), indexing.take(dy, ctx.key)
        indexing.put(dx, ctx.key, namespace(dy).zeros((), dy.dtype))
        return dx, dvalues.reshape((1,) * (ctx.rank - dvalues.ndim) + dvalues.shape)


class Concatenate(Builtin):
    name = "concatenate"

    @staticmethod
    def forward(ctx: Any, *parts: Array, axis: int) -> Array:
        if not parts:
            raise ShapeError("concatenate and stack need at least one tensor, but got none.")
        axis = normalize_axis_index(axis, parts[0].ndim)
        if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
            shapes = ", ".join(str(part.shape) for part in parts)
            raise ShapeError(f"Cannot join shapes {shapes} along axis {axis}: their other axes must agree.")
        bounds = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
        ctx.keys = [_along(axis, slice(*span)) for span in itertools.pairwise(bounds)]
        shape = (*parts[0].shape[:axis], bounds[-1], *parts[0].shape[axis + 1 :])
        y = namespace(parts[0]).empty(shape, reduce(promote, (part.dtype for part in parts)))
        for key, part in zip(ctx.keys, parts, strict=True):
            y[key] = cast(part, y.dtype)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Array) -> list[Array]:
        return [dy[key] for key in ctx.keys]


class Pad(Builtin):
    name = "pad"

    @staticmethod
    def forward(ctx: Any, x: Array, widths: list[list[int]], value: float) -> Array:
        spans = list(zip(x.shape, widths, strict=True))
        ctx.key = (..., *(slice(before, before + size) for size, (before, _) in spans))
        y = namespace(x).empty([size + sum(width) for size, width in spans], x.dtype)
        y[...] = to_device(cast(np.asarray(value), x.dtype), device_of(x))
        y[ctx.key] = x
        return y

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Array:
        return dy[ctx.key]


def reshape(x: Any, *shape: Any) -> Tensor:
    """Return `x` with a new `shape`, given as separate sizes or as one tuple. One size may be -1.

    Example:
        >>> gl.reshape(gl.zeros(6), 2, -1).shape
        (2, 3)
    """
    return Reshape.apply(x, as_shape(shape))


def flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the axes of `x` from `start_dim` to `end_dim`, including both, into one.

    Example:
        >>> gl.zeros(2, 3, 4).flatten(1).shape
        (2, 12)
    """
    shape = x.shape or (1,)
    if not all(-len(shape) <= axis < len(shape) for axis in (start_dim, end_dim)) or (
        (start := start_dim % len(shape)) > (end := end_dim % len(shape))
    ):
        raise ShapeError(f"Cannot flatten axes {start_dim} to {end_dim} of shape {x.shape}.")
    return reshape(x, *shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


def squeeze(x: Any, axis: int | tuple[int, ...] | None = None) -> Tensor:
    """Remove the given `axis` or axes of size 1 from `x`. By default, all of them.

    Example:
        >>> gl.squeeze(gl.zeros(1, 3, 1)).shape
        (3,)
    """
    return reshape(x, np.broadcast_to(0, x.shape).squeeze(axis).shape)


def expand_dims(x: Any, axis: int | tuple[int, ...]) -> Tensor:
    """Insert an axis of size 1 into `x` at position `axis`.

    Example:
        >>> gl.expand_dims(gl.zeros(3), 0).shape
        (1, 3)
    """
    return reshape(x, np.expand_dims(np.broadcast_to(0, x.shape), axis).shape)


def transpose(x: Any, *axes: Any) -> Tensor:
    """Reorder the axes of `x` as listed in `axes`. By default, they are reversed.

    As in NumPy, every axis must be listed. To exchange two axes, use `swapaxes`.

    Example:
        >>> gl.transpose(gl.zeros(2, 3, 4), 2, 0, 1).shape
        (4, 2, 3)
    """
    return Transpose.apply(x, as_shape(axes) or tuple(reversed(range(x.ndim))))


def swapaxes(x: Any, first: int, second: int) -> Tensor:
    """Exchange the axes `first` and `second` of `x`.

    Example:
        >>> gl.swapaxes(gl.zeros(2, 3, 4), 0, 1).shape
        (3, 2, 4)
    """
    axes = list(range(x.ndim))
    first, second = normalize_axis_index(first, x.ndim), normalize_axis_index(second, x.ndim)
    axes[first], axes[second] = second, first
    return transpose(x, axes)


def broadcast_to(x: Any, *shape: Any) -> Tensor:
    """Return a copy of `x` that is broadcast to `shape`.

    Example:
        >>> gl.broadcast_to(gl.zeros(3), 2, 3).shape
        (2, 3)
    """
    return BroadcastTo.apply(x, as_shape(shape))


def take(x: Any, indices: Any, axis: int) -> Tensor:
    """Select the elements of `x` at `indices` along `axis`.

    Example:
        >>> gl.take(gl.tensor([10, 20, 30]), [2, 0], axis=0)
        tensor([30, 10], dtype=int64)
    """
    return GetItem.apply(x, *as_key(_along(normalize_axis_index(axis, x.ndim), indices)))


def take_along_axis(x: Any, indices: Any, axis: int) -> Tensor:
    """Select elements of `x` along `axis`, with separate `indices` for each position on the other axes.

    Example:
        >>> gl.take_along_axis(gl.tensor([[1, 2], [3, 4]]), gl.tensor([[1], [0]]), axis=1).tolist()
        [[2], [3]]
    """
    key: list[Any] = list(np.indices(x.shape, sparse=True))
    key[axis] = indices
    return GetItem.apply(x, *key)


def flip(x: Any, axis: int | tuple[int, ...] | None = None) -> Tensor:
    """Reverse `x` along the given `axis` or axes. By default, along all of them.

    Example:
        >>> gl.flip(gl.arange(3))
        tensor([2, 1, 0], dtype=int64)
    """
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return GetItem.apply(x, *(slice(None, None, -1 if axis in axes else 1) for axis in range(x.ndim)))


def repeat(x: Any, repeats: int | Sequence[int], axis: int) -> Tensor:
    """Repeat each element of `x` along `axis`, as in NumPy. `repeats` is one count, or one per element.

    Example:
        >>> gl.repeat(gl.arange(2), 2, axis=0)
        tensor([0, 0, 1, 1], dtype=int64)
    """
    return take(x, np.repeat(np.arange(x.shape[axis]), repeats), axis)


def split(x: Any, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Split `x` along `axis`, and return a list of tensors.

    Args:
        sections: As in NumPy: the number of equal parts, or the indices at which to cut.

    Example:
        >>> [part.tolist() for part in gl.split(gl.arange(4), 2)]
        [[0, 1], [2, 3]]
    """
    size = x.shape[axis]
    if isinstance(sections, int):
        if sections < 1 or size % sections:
            raise ShapeError(f"Cannot split axis {axis} of shape {x.shape} into {sections} equal parts.")
        sections = [size // sections * i for i in range(1, sections)]
    return [take(x, slice(*span), axis) for span in itertools.pairwise([0, *sections, size])]


def concatenate(parts: Sequence[Any], axis: int = 0) -> Tensor:
    """Join the tensors in `parts` along an existing `axis`.

    Example:
        >>> gl.concatenate([gl.zeros(2), gl.ones(1)])
        tensor([0., 0., 1.], dtype=float32)
    """
    return Concatenate.apply(*map(operand, parts), axis=axis)


def stack(parts: Sequence[Any], axis: int = 0) -> Tensor:
    """Join the tensors in `parts`, which have the same shape, along a new `axis`.

    Example:
        >>> gl.stack([gl.zeros(3), gl.ones(3)]).shape
        (2, 3)
    """
    return concatenate([expand_dims(part, axis) for part in parts], axis)


def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Tensor:
    """Return `x` with padding, as in NumPy.

    Args:
        pad_width: One number, one (before, after) pair, or a pair for each axis.
        mode: "constant", "reflect", "symmetric", "edge" or "wrap".
        constant_values: The value of constant padding.

    Example:
        >>> gl.pad(gl.ones(2), (1, 0))
        tensor([0., 1., 1.], dtype=float32)
    """
    widths = np.asarray(pad_width)
    if widths.shape not in {(), (1,), (2,), (1, 2), (x.ndim, 1), (x.ndim, 2)} or (widths < 0).any():
        raise ShapeError(
            f"Cannot pad shape {x.shape} by {pad_width}. Give a (before, after) pair for each axis, "
            "with no negative width."
        )
    pairs = np.broadcast_to(widths, (x.ndim, 2)).tolist()
    if mode == "constant":
        return Pad.apply(x, pairs, constant_values)
    if mode not in ("reflect", "symmetric", "edge", "wrap"):
        raise ValueError(f"Unknown mode {mode!r}. Use 'constant', 'reflect', 'symmetric', 'edge' or 'wrap'.")
    for axis, pair in enumerate(pairs):
        if any(pair):
            x = take(x, np.pad(np.arange(x.shape[axis]), pair, mode), axis)  # type: ignore[call-overload]
    return x


def _triangle(x: Any, k: int) -> Array:
    return to_device(np.tri(x.shape[-2], x.shape[-1], k, dtype=bool), device_of(unwrap(x)))


def tril(x: Any, k: int = 0) -> Tensor:
    """Return `x` with zeros above diagonal `k` of its last two axes. The main diagonal is 0.

    Example:
        >>> gl.tril(gl.ones(2, 2)).tolist()
        [[1.0, 0.0], [1.0, 1.0]]
    """
    return where(_triangle(x, k), x, False)


def triu(x: Any, k: int = 0) -> Tensor:
    """Return `x` with zeros below diagonal `k` of its last two axes. The main diagonal is 0.

    Example:
        >>> gl.triu(gl.ones(2, 2)).tolist()
        [[1.0, 1.0], [0.0, 1.0]]
    """
    return where(_triangle(x, k - 1), False, x)
