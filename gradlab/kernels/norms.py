"""The five norms, as one computation over different sets of elements, with a fused activation."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import widened
from gradlab.kernels.activations import IDENTITY, Activation, activate, activate_backward
from gradlab.kernels.cast import cast, widen
from gradlab.kernels.sums import long_sum


class Layout(NamedTuple):
    """The input of any norm as four axes. Weights span the middle two; statistics, the last two."""

    samples: int
    groups: int
    channels: int  # in one group
    positions: int


@dataclass(frozen=True)
class Norm:
    """`size` is the number of groups (group), or of trailing axes that are normalised (layer, rms)."""

    kind: Literal["batch", "instance", "group", "layer", "rms"]
    eps: float
    size: int = 1
    activation: Activation = IDENTITY

    def layout(self, shape: tuple[int, ...]) -> Layout:
        if self.kind in ("layer", "rms"):
            split = len(shape) - self.size
            if split < 0:
                raise ValueError(f"Cannot normalise the last {self.size} axes of shape {shape}.")
            return Layout(math.prod(shape[:split]), 1, math.prod(shape[split:]), 1)
        if len(shape) < 2:
            raise ValueError(f"A {self.kind} norm needs an input of shape (N, C, ...), not {shape}.")
        if self.kind != "group":
            return Layout(shape[0], shape[1], 1, math.prod(shape[2:]))
        if self.size < 1 or shape[1] % self.size:
            raise ValueError(f"Cannot split {shape[1]} channels into {self.size} equal groups.")
        return Layout(shape[0], self.size, shape[1] // self.size, math.prod(shape[2:]))


@dataclass(frozen=True)
class Stats:
    """In the widened dtype, of shape (groups,) for a batch norm or if fixed, and else (samples, groups)."""

    mean: Array  # zero for rms
    var: Array  # biased
    count: int  # the elements behind each mean
    fixed: bool = False  # given, not measured, so no gradient flows through them


@np.errstate(all="ignore")
def normalize(
    x: Array, weight: Array | None, bias: Array | None, norm: Norm, fixed: tuple[Array, Array] | None = None
) -> tuple[Array, Stats]:
    """`fixed` is the running mean and variance of a batch or instance norm in eval mode."""
    layout = norm.layout(x.shape)
    wide = widen(x).reshape(layout)
    axes = _axes(norm)
    count = math.prod(layout[axis] for axis in axes)
    shape = layout[1:2] if norm.kind == "batch" else layout[:2]
    if fixed is not None:
        # Copies: training may update the running statistics before this call's backward.
        mean, var = (moment.astype(wide.dtype) for moment in fixed)
        y = wide - _spread(mean)
    else:
        if norm.kind == "rms":
            mean = np.zeros(shape, wide.dtype)
        else:
            mean = (long_sum(wide, axes) / count).astype(wide.dtype).reshape(shape)
        y = wide - _spread(mean)
        var = (long_sum(np.square(y), axes) / count).astype(wide.dtype).reshape(shape)
    y *= _spread(1 / np.sqrt(var + norm.eps))
    y = _affine(y, weight, bias, out=y)
    if norm.activation != IDENTITY:
        y = activate(y, norm.activation)
    return cast(y, x.dtype).reshape(x.shape), Stats(mean, var, count, fixed is not None)


@np.errstate(all="ignore")
def normalize_backward(
    x: Array, dy: Array, weight: Array | None, bias: Array | None, norm: Norm, stats: Stats
) -> tuple[Array, Array | None, Array | None]:
    """The gradients of `x`, `weight` and `bias`."""
    layout = norm.layout(x.shape)
    scale = _spread(1 / np.sqrt(stats.var + norm.eps))
    unit = widen(x).reshape(layout) - _spread(stats.mean)
    unit *= scale
    dz = widen(dy).reshape(layout)
    if norm.activation != IDENTITY:
        dz = activate_backward(_affine(unit, weight, bias), dz, norm.activation)

    # Every sum below starts from these two, so the full tensors are summed over positions only once.
    plain, moment = (t if layout.positions == 1 else long_sum(t, (3,)) for t in (dz, dz * unit))
    dweight, dbias = (
        None if like is None else cast(long_sum(part, (0,)), like.dtype).reshape(like.shape)
        for like, part in ((weight, moment), (bias, plain))
    )
    dx = _affine(dz, weight, None)
    if not stats.fixed:
        unit *= (long_sum(_affine(moment, weight, None), _axes(norm)) / stats.count).astype(unit.dtype)
        if norm.kind != "rms":
            unit += (long_sum(_affine(plain, weight, None), _axes(norm)) / stats.count).astype(unit.dtype)
        dx = np.subtract(dx, unit, out=unit)
    return cast(np.multiply(dx, scale, out=unit), x.dtype).reshape(x.shape), dweight, dbias


@np.errstate(all="ignore")
def update_running(running_mean: Array, running_var: Array, stats: Stats, momentum: float) -> None:
    """Move the running statistics, in place, towards this batch's mean and unbiased variance."""
    if stats.fixed or stats.count == 0 or stats.mean.size == 0:
        return
    unbias = stats.count / (stats.count - 1) if stats.count > 1 else math.nan
    for running, moments, factor in ((running_mean, stats.mean, 1.0), (running_var, stats.var, unbias)):
        batch = np.atleast_2d(moments).mean(0, dtype=np.float64).astype(widened(running.dtype))
        running[...] = cast((1 - momentum) * widen(running) + momentum * factor * batch, running.dtype)


def _axes(norm: Norm) -> tuple[int, ...]:
    return (0, 2, 3) if norm.kind == "batch" else (2, 3)


def _spread(moment: Array) -> Array:
    return moment[..., None, None]


def _affine(x: Array, weight: Array | None, bias: Array | None, out: Array | None = None) -> Array:
    for parameter, apply in ((weight, np.multiply), (bias, np.add)):
        if parameter is not None:
            x = out = apply(x, widen(parameter).reshape(*x.shape[1:3], 1), out=out)
    return x
