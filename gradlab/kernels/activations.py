"""Elementwise activations. Each has one formula here and one of the same name in cuda/activations.cuh."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import widened
from gradlab.kernels.cast import cast, widen
from gradlab.kernels.gpu import C_TYPES, elementwise, elementwise_grid, on_gpu
from gradlab.kernels.operands import check_operands
from gradlab.kernels.routines import Launch, Routine


@dataclass(frozen=True)
class Formula:
    forward: Callable[[Array, float], Array]  # of x and the parameter
    backward: Callable[[Array, Array, float], Array]  # of x, dy and the parameter
    default: float = 0.0


def _keep(values: Array, mask: Array) -> Array:
    """`where(mask, values, 0)` on the bits: much faster, and unlike a product it drops infinities."""
    return (values.view(f"i{values.itemsize}") * mask).view(values.dtype)


def _relu(x: Array, _: float) -> Array:
    zeros = np.zeros_like(x)  # np.maximum takes twice as long with a scalar
    return np.maximum(x, zeros, out=zeros)


def _sigmoid(x: Array) -> Array:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


def _sigmoid_slope(x: Array) -> Array:
    decay = np.exp(-np.abs(x))  # s * (1 - s) would cancel in the right tail
    return decay / np.square(1 + decay)


def _normal_cdf(x: Array) -> Array:
    from scipy.special import ndtr

    return ndtr(x)


def _gelu_backward(x: Array, dy: Array, _: float) -> Array:
    return dy * (_normal_cdf(x) + x * np.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5)


# (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the left tail. 2u = x (linear + cubic x²).
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _gelu_tanh_backward(x: Array, dy: Array, _: float) -> Array:
    x = np.clip(x, -30, 30)  # flat beyond, where x³ could overflow
    square = x * x
    inner = x * (_LINEAR + _CUBIC * square)
    return dy * (_sigmoid(inner) + x * (_LINEAR + 3 * _CUBIC * square) * _sigmoid_slope(inner))


def _mish(x: Array, _: float) -> Array:
    e = np.exp(np.minimum(x, 21))
    n = e * (e + 2)  # tanh(softplus(x)) = n / (n + 2)
    return x * (n / (n + 2))


def _mish_backward(x: Array, dy: Array, _: float) -> Array:
    x = np.minimum(x, 21)  # the slope is 1 from here on, in float64 too
    e = np.exp(x)
    n = e * (e + 2)
    return dy * ((n + x * (4 * e * (e + 1) / (n + 2))) / (n + 2))


FORMULAS = {
    "identity": Formula(lambda x, _: x.copy("K"), lambda x, dy, _: dy.copy("K")),
    "relu": Formula(_relu, lambda x, dy, _: _keep(dy, ~(x <= 0))),
    "leaky_relu": Formula(
        lambda x, slope: np.maximum(x, 0) + slope * np.minimum(x, 0),
        lambda x, dy, slope: _keep(dy, x > 0) + _keep(slope * dy, ~(x > 0)),
        default=0.01,
    ),
    "elu": Formula(
        lambda x, alpha: np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0)),
        lambda x, dy, alpha: dy * (_keep(alpha * np.exp(x), ~(x > 0)) + (x > 0)),
        default=1.0,
    ),
    "gelu": Formula(lambda x, _: x * _normal_cdf(x), _gelu_backward),
    "gelu_tanh": Formula(lambda x, _: x * _sigmoid(x * (_LINEAR + _CUBIC * x * x)), _gelu_tanh_backward),
    "silu": Formula(
        lambda x, _: x * _sigmoid(x), lambda x, dy, _: dy * (_sigmoid(x) + x * _sigmoid_slope(x))
    ),
    "mish": Formula(_mish, _mish_backward),
    "softplus": Formula(
        lambda x, beta: np.maximum(x, 0) + np.log1p(np.exp(-beta * np.abs(x))) / beta,
        lambda x, dy, beta: dy * _sigmoid(beta * x),
        default=1.0,
    ),
    "sigmoid": Formula(lambda x, _: _sigmoid(x), lambda x, dy, _: dy * _sigmoid_slope(x)),
    "tanh": Formula(lambda x, _: np.tanh(x), lambda x, dy, _: dy * (4 * _sigmoid_slope(2 * x))),
}


@dataclass(frozen=True, init=False)
class Activation:
    """`parameter` is leaky_relu's slope, elu's alpha or softplus's beta. Its default is PyTorch's."""

    name: str
    parameter: float

    def __init__(self, name: str, parameter: float | None = None) -> None:
        if name not in FORMULAS:
            raise ValueError(f"Unknown activation {name!r}. Use one of {', '.join(FORMULAS)}.")
        parameter = FORMULAS[name].default if parameter is None else float(parameter)
        if name == "softplus" and not parameter > 0:
            raise ValueError(f"softplus needs a positive beta, not {parameter}.")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "parameter", parameter)


IDENTITY = Activation("identity")


def activate(x: Array, activation: Activation) -> Array:
    check_operands(activation.name, x)
    if on_gpu(x):
        return _launch(x, None, activation)
    with np.errstate(all="ignore"):
        y = FORMULAS[activation.name].forward(widen(x), activation.parameter)
    return cast(np.asarray(y), x.dtype)


def activate_backward(x: Array, dy: Array, activation: Activation) -> Array:
    """The gradient at the input `x`."""
    check_operands(activation.name, x, gradient=(dy, x.shape))
    if on_gpu(x):
        return _launch(x, cast(dy, x.dtype), activation)
    with np.errstate(all="ignore"):
        dx = FORMULAS[activation.name].backward(widen(x), widen(dy), activation.parameter)
    return cast(np.asarray(dx), x.dtype)


@lru_cache(maxsize=4096)
def activation_routine(size: int, dtype: np.dtype, activation: Activation, backward: bool) -> Routine:
    """The launch that `elementwise` makes, for callers that bring their own packed memory."""
    grid = elementwise_grid("activate", size, dtype.itemsize, **_settings(dtype, activation, backward))
    arguments = np.int64(size), "out", "x", "dy", widened(dtype).type(activation.parameter)
    return Routine((Launch(*grid, arguments),))


def _launch(x: Array, dy: Array | None, activation: Activation) -> Array:
    parameter = widened(x.dtype).type(activation.parameter)
    return elementwise(
        "activate", [x, dy], x.dtype, parameter, **_settings(x.dtype, activation, dy is not None)
    )


def _settings(dtype: np.dtype, activation: Activation, backward: bool) -> dict[str, Any]:
    return {"T": C_TYPES[dtype], "ACTIVATION": activation.name, "BACKWARD": backward}
