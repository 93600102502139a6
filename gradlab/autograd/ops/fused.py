"""Activations, softmax and norms: each pass is one call into `kernels`, with no copy around it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradlab.autograd.checks import ShapeError, require_float, require_same_dtype
from gradlab.autograd.function import Builtin
from gradlab.backend.devices import Array
from gradlab.backend.dtypes import float32, is_float, limits, widened
from gradlab.kernels import activations, norms
from gradlab.kernels import softmax as softmax_kernels
from gradlab.kernels.activations import Activation
from gradlab.kernels.cast import cast

if TYPE_CHECKING:
    from gradlab.autograd.tensors import Tensor


class Activate(Builtin):
    @classmethod
    def label(cls, *args: Any) -> str:
        return args[1].name

    @staticmethod
    def forward(ctx: Any, x: Array, activation: Activation) -> Array:
        x = x if is_float(x.dtype) else cast(x, float32)
        ctx.save_for_backward(x, activation)
        return activations.activate(x, activation)

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Array:
        x, activation = ctx.saved_tensors
        return activations.activate_backward(x, dy, activation)


class Softmax(Builtin):
    @classmethod
    def label(cls, *args: Any) -> str:
        return "log_softmax" if args[2] else "softmax"

    @staticmethod
    def forward(ctx: Any, x: Array, axis: int, log: bool) -> Array:
        require_float("softmax", x)
        if not -max(x.ndim, 1) <= axis < max(x.ndim, 1):
            raise ShapeError(f"`softmax` cannot use axis {axis} of shape {x.shape}. The last axis is -1.")
        y = softmax_kernels.softmax(x, axis, log)
        ctx.save_for_backward(y, axis, log)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Array:
        y, axis, log = ctx.saved_tensors
        return softmax_kernels.softmax_backward(y, dy, axis, log)


class Normalize(Builtin):
    """With running statistics, a `momentum` updates them in place, and None uses them to normalize."""

    @classmethod
    def label(cls, *args: Any) -> str:
        return f"{args[5].kind}_norm"

    @staticmethod
    def forward(
        ctx: Any,
        x: Array,
        weight: Array | None,
        bias: Array | None,
        running_mean: Array | None,
        running_var: Array | None,
        norm: norms.Norm,
        *,
        eps: float | None,
        momentum: float | None = None,
    ) -> Array:
        require_same_dtype(f"{norm.kind}_norm", x, weight, bias, running_mean, running_var)
        # PyTorch's default for RMSNorm: the machine epsilon of the type that it computes in.
        eps = 2 * limits(widened(x.dtype)).roundoff if eps is None else eps
        norm = norms.Norm(norm.kind, eps, norm.size, norm.activation)
        fixed = (running_mean, running_var) if running_mean is not None and momentum is None else None
        y, stats = norms.normalize(x, weight, bias, norm, fixed)
        if running_mean is not None and momentum is not None:
            norms.update_running(running_mean, running_var, stats, momentum)
        ctx.save_for_backward(x, weight, bias, norm, stats)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Array) -> tuple[Array | None, ...]:
        x, *rest = ctx.saved_tensors
        return norms.normalize_backward(x, dy, *rest)


def activate(x: Any, name: str, parameter: float | None = None) -> Tensor:
    return Activate.apply(x, Activation(name, parameter))


def relu(x: Any) -> Tensor:
    """Return `max(x, 0)` for each element of `x`.

    Example:
        >>> gl.relu(gl.tensor([-1.0, 2.0]))
        tensor([0., 2.], dtype=float32)
    """
    return activate(x, "relu")


def sigmoid(x: Any) -> Tensor:
    """Return `1 / (1 + exp(-x))` for each element of `x`.

    Example:
        >>> gl.sigmoid(gl.zeros(2))
        tensor([0.5, 0.5], dtype=float32)
    """
    return activate(x, "sigmoid")


def tanh(x: Any) -> Tensor:
    """Return the hyperbolic tangent of each element of `x`.

    Example:
        >>> gl.tanh(gl.tensor([0.0, 1.0]))
        tensor([0.    , 0.7616], dtype=float32)
    """
    return activate(x, "tanh")


def softmax(x: Any, axis: int = -1) -> Tensor:
    """Return the softmax of `x`: positive values that sum to 1 along `axis`.

    Example:
        >>> gl.softmax(gl.zeros(2))
        tensor([0.5, 0.5], dtype=float32)
    """
    return Softmax.apply(x, axis, False)


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """Return the logarithm of the softmax of `x` along `axis`, computed in a numerically stable way.

    Example:
        >>> gl.log_softmax(gl.zeros(2))
        tensor([-0.6931, -0.6931], dtype=float32)
    """
    return Softmax.apply(x, axis, True)
