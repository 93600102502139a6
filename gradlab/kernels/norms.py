"""The five norms, as one computation over different sets of elements, with a fused activation."""

import math

import numpy as np

from gradlab.backend.devices import Array, device_of, namespace, on_device
from gradlab.backend.dtypes import float64, widened
from gradlab.kernels import norms_gpu
from gradlab.kernels.activations import FORMULAS
from gradlab.kernels.cast import cast, widen
from gradlab.kernels.gpu import on_gpu
from gradlab.kernels.norm_spec import Norm, Stats
from gradlab.kernels.operands import check_operands
from gradlab.kernels.sums import long_sum


def normalize(
    x: Array, weight: Array | None, bias: Array | None, norm: Norm, fixed: tuple[Array, Array] | None = None
) -> tuple[Array, Stats]:
    """`fixed` is the running mean and variance of a batch or instance norm in eval mode.

    The weight and bias share one dtype: that of `x`, or float32 for a 16-bit `x`.
    """
    _check(x, weight, bias, norm, fixed=fixed)
    layout, wide, xp = norm.layout(x.shape), widened(x.dtype), namespace(x)
    count = layout.channels * layout.positions * (layout.samples if norm.kind == "batch" else 1)
    shape = layout[1:2] if norm.kind == "batch" else layout[:2]
    with on_device(device_of(x)):
        if fixed is not None:
            # Copies: training may update the running statistics before this call's backward.
            mean, var = (cast(moment, wide).copy() for moment in fixed)
        else:
            mean, var = (xp.empty(shape, wide) if x.size else xp.zeros(shape, wide) for _ in range(2))
        stats = Stats(mean, var, count, fixed is not None)
        if x.size == 0:
            return xp.empty(x.shape, x.dtype), stats
        return (norms_gpu.forward if on_gpu(x) else _forward)(x, weight, bias, norm, stats), stats


def normalize_backward(
    x: Array, dy: Array, weight: Array | None, bias: Array | None, norm: Norm, stats: Stats
) -> tuple[Array, Array | None, Array | None]:
    """The gradients of `x`, `weight` and `bias`."""
    _check(x, weight, bias, norm, dy=dy)
    with on_device(device_of(x)):
        if x.size == 0:
            dx, dweight, dbias = (
                None if like is None else namespace(x).zeros(like.shape, like.dtype)
                for like in (x, weight, bias)
            )
            return dx, dweight, dbias
        return (norms_gpu.backward if on_gpu(x) else _backward)(
            x, cast(dy, x.dtype), weight, bias, norm, stats
        )


@np.errstate(all="ignore")
def update_running(running_mean: Array, running_var: Array, stats: Stats, momentum: float) -> None:
    """Move the running statistics, in place, towards this batch's mean and unbiased variance."""
    channels = stats.mean.shape[-1:]
    check_operands(
        "norm", stats.mean, running_mean=(running_mean, channels), running_var=(running_var, channels)
    )
    if running_mean.dtype != running_var.dtype:
        raise TypeError(
            f"running_mean is {running_mean.dtype} and running_var {running_var.dtype}. Cast one."
        )
    if stats.fixed or stats.count == 0 or stats.mean.size == 0:
        return
    unbias = stats.count / (stats.count - 1) if stats.count > 1 else math.nan
    if on_gpu(running_mean):
        with on_device(device_of(running_mean)):
            norms_gpu.update_running(running_mean, running_var, stats, momentum, unbias)
        return
    for running, moments, factor in ((running_mean, stats.mean, 1.0), (running_var, stats.var, unbias)):
        batch = moments.astype(float64) if moments.ndim == 1 else moments.mean(0, dtype=float64)
        moved = (1 - momentum) * widen(running).astype(float64) + momentum * factor * batch
        running[...] = cast(moved, running.dtype) if running.itemsize == 2 else moved


def _check(
    x: Array,
    weight: Array,
    bias: Array,
    norm: Norm,
    dy: Array = None,
    fixed: tuple[Array, Array] | None = None,
) -> None:
    op = f"{norm.kind} norm"
    if fixed is not None and norm.kind not in ("batch", "instance"):
        raise ValueError(f"A {op} has no running statistics.")
    norm.layout(x.shape)
    shape = x.shape[x.ndim - norm.size :] if norm.kind in ("layer", "rms") else x.shape[1:2]
    check_operands(op, x, gradient=(dy, x.shape), weight=(weight, shape), bias=(bias, shape))
    if fixed is not None:
        check_operands(op, x, running_mean=(fixed[0], shape), running_var=(fixed[1], shape))
    dtypes = {array.dtype for array in (weight, bias) if array is not None}
    if len(dtypes) > 1 or not dtypes <= {x.dtype, widened(x.dtype)}:
        names = " and ".join(sorted(map(str, dtypes)))
        raise TypeError(
            f"The {op}'s input is {x.dtype} and its parameters are {names}. Cast them to one dtype."
        )


@np.errstate(all="ignore")
def _forward(x: Array, weight: Array, bias: Array, norm: Norm, stats: Stats) -> Array:
    """The NumPy twin of norm_forward.cu. It fills in `stats`, unless they are fixed."""
    wide = widen(x).reshape(norm.layout(x.shape))
    mean, var = _spread(stats.mean), _spread(stats.var)
    if not stats.fixed:
        mean[...] = 0 if norm.kind == "rms" else long_sum(wide, _axes(norm)) / stats.count
    y = wide - mean
    if not stats.fixed:
        var[...] = long_sum(np.square(y), _axes(norm)) / stats.count
    y *= 1 / np.sqrt(var + norm.eps)
    y = _affine(y, weight, bias, out=y)
    if norm.activation.name != "identity":
        y = FORMULAS[norm.activation.name].forward(y, norm.activation.parameter)
    return cast(y, x.dtype).reshape(x.shape)


@np.errstate(all="ignore")
def _backward(
    x: Array, dy: Array, weight: Array, bias: Array, norm: Norm, stats: Stats
) -> tuple[Array, Array, Array]:
    """The NumPy twin of norm_backward.cu."""
    layout = norm.layout(x.shape)
    scale = _spread(1 / np.sqrt(stats.var + norm.eps))
    unit = widen(x).reshape(layout) - _spread(stats.mean)
    unit *= scale
    dz = widen(dy).reshape(layout)
    if norm.activation.name != "identity":
        dz = FORMULAS[norm.activation.name].backward(
            _affine(unit, weight, bias), dz, norm.activation.parameter
        )

    # Every sum below starts from these two, so the full tensors are summed over positions only once.
    plain, moment = dz, dz * unit
    if norm.kind == "batch":  # its sets span the samples, as its parameters do
        plain, moment = long_sum(plain, (0, 3)), long_sum(moment, (0, 3))
    elif layout.positions > 1:
        plain, moment = long_sum(plain, (3,)), long_sum(moment, (3,))
    dweight, dbias = _parameter_gradient(moment, weight), _parameter_gradient(plain, bias)
    if layout.channels == 1:  # one weight serves a whole set, so it can join the scale
        scale, dx = _affine(scale.reshape(-1, layout.groups, 1, 1), weight, None), dz
    else:
        plain, moment = (long_sum(_affine(terms, weight, None), (2,)) for terms in (plain, moment))
        dx = _affine(dz, weight, None)
    if not stats.fixed:
        unit *= (moment / stats.count).astype(unit.dtype)
        if norm.kind != "rms":
            unit += (plain / stats.count).astype(unit.dtype)
        dx = np.subtract(dx, unit, out=unit)
    return cast(np.multiply(dx, scale, out=unit), x.dtype).reshape(x.shape), dweight, dbias


def _parameter_gradient(by_sample: Array, parameter: Array | None) -> Array | None:
    if parameter is None:
        return None
    return cast(long_sum(by_sample, (0,)), parameter.dtype).reshape(parameter.shape)


def _axes(norm: Norm) -> tuple[int, ...]:
    return (0, 2, 3) if norm.kind == "batch" else (2, 3)


def _spread(moment: Array) -> Array:
    return moment[..., None, None]


def _affine(x: Array, weight: Array | None, bias: Array | None, out: Array | None = None) -> Array:
    shape = (*x.shape[1:3], 1)
    if weight is not None:
        x = out = np.multiply(x, widen(weight).reshape(shape), out=out)
    return x if bias is None else np.add(x, widen(bias).reshape(shape), out=out)
