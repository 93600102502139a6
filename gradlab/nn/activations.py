"""Activations as layers and as functions. `inplace` is accepted as in PyTorch, but has no effect."""

from typing import Any

from gradlab.autograd import Tensor, where
from gradlab.autograd.ops import fused
from gradlab.autograd.ops.fused import activate, relu, sigmoid, tanh
from gradlab.kernels.activations import IDENTITY, Activation
from gradlab.nn.arguments import one_of
from gradlab.nn.module import Module

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """Return `x` where it is positive, and `negative_slope` times `x` elsewhere.

    Example:
        >>> nn.leaky_relu(gl.tensor([-1.0, 2.0]), 0.5)
        tensor([-0.5,  2. ], dtype=float32)
    """
    return activate(x, "leaky_relu", negative_slope)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """Return `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    Args:
        alpha: The output tends to `-alpha` for large negative inputs.

    Example:
        >>> nn.elu(gl.tensor([-1.0, 2.0]))
        tensor([-0.6321,  2.    ], dtype=float32)
    """
    return activate(x, "elu", alpha)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """Return `x` times the standard normal distribution function of `x`.

    Args:
        approximate: "none" for the exact formula with erf, or "tanh" for the approximation.

    Example:
        >>> nn.gelu(gl.tensor([-1.0, 2.0]))
        tensor([-0.1587,  1.9545], dtype=float32)
    """
    return activate(x, _GELUS[one_of("approximate", approximate, _GELUS)])


def silu(x: Tensor) -> Tensor:
    """Return `x` times `sigmoid(x)`. Also available as `swish`.

    Example:
        >>> nn.silu(gl.tensor([-1.0, 2.0]))
        tensor([-0.2689,  1.7616], dtype=float32)
    """
    return activate(x, "silu")


def mish(x: Tensor) -> Tensor:
    """Return `x` times `tanh(softplus(x))`.

    Example:
        >>> nn.mish(gl.tensor([-1.0, 2.0]))
        tensor([-0.3034,  1.944 ], dtype=float32)
    """
    return activate(x, "mish")


def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Return `log(1 + exp(beta * x)) / beta` for each element of `x`, without overflow.

    Args:
        beta: Larger values make the function closer to a ReLU.
        threshold: Where `beta * x` is above this, the output is `x` itself.

    Example:
        >>> nn.softplus(gl.tensor([0.0, 100.0])).tolist()[1]
        100.0
    """
    y = activate(x, "softplus", beta)
    # The kernel cannot overflow, and above 20 it is within 1e-10 of x. So only a lower threshold matters.
    return y if threshold >= 20 else where(x * beta > threshold, x, y)


def softmax(x: Tensor, dim: int = -1, *, axis: int | None = None) -> Tensor:
    """Return the softmax of `x`: positive values that sum to 1 along an axis.

    Args:
        dim: The axis to normalize over.
        axis: NumPy's name for `dim`.

    Example:
        >>> nn.softmax(gl.zeros(2))
        tensor([0.5, 0.5], dtype=float32)
    """
    return fused.softmax(x, dim if axis is None else axis)


def log_softmax(x: Tensor, dim: int = -1, *, axis: int | None = None) -> Tensor:
    """Return the logarithm of the softmax of `x`, computed in a numerically stable way.

    Args:
        dim: The axis to normalize over.
        axis: NumPy's name for `dim`.

    Example:
        >>> nn.log_softmax(gl.zeros(2))
        tensor([-0.6931, -0.6931], dtype=float32)
    """
    return fused.log_softmax(x, dim if axis is None else axis)


class Pointwise(Module):
    """A layer that is one of the kernels' activations, and so can be fused into a norm."""

    def formula(self) -> Activation:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return fused.Activate.apply(x, self.formula())


class _InPlace(Pointwise):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class ReLU(_InPlace):
    """Applies `max(x, 0)` to each element.

    Args:
        inplace: Ignored. It is accepted for compatibility with PyTorch.

    Example:
        >>> nn.ReLU()(gl.tensor([-1.0, 2.0]))
        tensor([0., 2.], dtype=float32)
    """

    def formula(self) -> Activation:
        return Activation("relu")


class SiLU(_InPlace):
    """Applies `x * sigmoid(x)` to each element. Also available as `Swish`.

    Args:
        inplace: Ignored. It is accepted for compatibility with PyTorch.

    Example:
        >>> nn.SiLU()(gl.tensor([-1.0, 2.0]))
        tensor([-0.2689,  1.7616], dtype=float32)
    """

    def formula(self) -> Activation:
        return Activation("silu")


class Mish(_InPlace):
    """Applies `x * tanh(softplus(x))` to each element.

    Args:
        inplace: Ignored. It is accepted for compatibility with PyTorch.

    Example:
        >>> nn.Mish()(gl.tensor([-1.0, 2.0]))
        tensor([-0.3034,  1.944 ], dtype=float32)
    """

    def formula(self) -> Activation:
        return Activation("mish")


class Sigmoid(Pointwise):
    """Applies `1 / (1 + exp(-x))` to each element.

    Example:
        >>> nn.Sigmoid()(gl.zeros(2))
        tensor([0.5, 0.5], dtype=float32)
    """

    def formula(self) -> Activation:
        return Activation("sigmoid")


class Tanh(Pointwise):
    """Applies the hyperbolic tangent to each element.

    Example:
        >>> nn.Tanh()(gl.tensor([0.0, 1.0]))
        tensor([0.    , 0.7616], dtype=float32)
    """

    def formula(self) -> Activation:
        return Activation("tanh")


class LeakyReLU(_InPlace):
    """Keeps positive elements, and scales negative ones.

    Args:
        negative_slope: The slope for negative inputs.
        inplace: Ignored. It is accepted for compatibility with PyTorch.

    Example:
        >>> nn.LeakyReLU(0.5)(gl.tensor([-1.0, 2.0]))
        tensor([-0.5,  2. ], dtype=float32)
    """

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = float(negative_slope)

    def formula(self) -> Activation:
        return Activation("leaky_relu", self.negative_slope)


class ELU(_InPlace):
    """Keeps positive elements, and applies `alpha * (exp(x) - 1)` to negative ones.

    Args:
        alpha: The output tends to `-alpha` for large negative inputs.
        inplace: Ignored. It is accepted for compatibility with PyTorch.

    Example:
        >>> nn.ELU()(gl.tensor([-1.0, 2.0]))
        tensor([-0.6321,  2.    ], dtype=float32)
    """

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = float(alpha)

    def formula(self) -> Activation:
        return Activation("elu", self.alpha)


class GELU(Pointwise):
    """Multiplies each element by its standard normal distribution function.

    Args:
        approximate: "none" for the exact formula with erf, or "tanh" for the approximation.

    Example:
        >>> nn.GELU()(gl.tensor([-1.0, 2.0]))
        tensor([-0.1587,  1.9545], dtype=float32)
    """

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = one_of("approximate", approximate, _GELUS)

    def formula(self) -> Activation:
        return Activation(_GELUS[self.approximate])


class Softplus(Pointwise):
    """Applies `log(1 + exp(beta * x)) / beta` to each element, without overflow.

    Args:
        beta: Larger values make the function closer to a ReLU.
        threshold: Where `beta * x` is above this, the output is `x` itself.

    Example:
        >>> nn.Softplus()(gl.zeros(2))
        tensor([0.6931, 0.6931], dtype=float32)
    """

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = Activation("softplus", beta).parameter, threshold

    def formula(self) -> Activation:
        if self.threshold < 20:
            raise ValueError(
                "A Softplus with a threshold below 20 cannot be fused. Make it a layer of its own."
            )
        return Activation("softplus", self.beta)

    def forward(self, x: Tensor) -> Tensor:
        return softplus(x, self.beta, self.threshold)


class Softmax(Module):
    """Turns the values along the axis `dim` into probabilities that sum to 1.

    Example:
        >>> nn.Softmax()(gl.zeros(2))
        tensor([0.5, 0.5], dtype=float32)
    """

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return softmax(x, self.dim)


class LogSoftmax(Softmax):
    """Applies the logarithm of the softmax along the axis `dim`, in a numerically stable way.

    Example:
        >>> nn.LogSoftmax()(gl.zeros(2))
        tensor([-0.6931, -0.6931], dtype=float32)
    """

    def forward(self, x: Tensor) -> Tensor:
        return log_softmax(x, self.dim)


Swish, swish = SiLU, silu


def as_activation(spec: Any) -> Activation:
    """A norm's `activation=`: None, a name, a layer such as `nn.LeakyReLU(0.2)`, or a function."""
    if spec is None:
        return IDENTITY
    if isinstance(spec, Pointwise):
        return spec.formula()
    if spec in (relu, leaky_relu, elu, gelu, silu, mish, softplus, sigmoid, tanh):
        spec = spec.__name__
    if not isinstance(spec, str):
        raise TypeError(
            f"Cannot fuse {spec!r} into a norm. Give a name such as 'relu', or add it as a layer."
        )
    name = spec.strip().lower()
    return Activation({"swish": "silu", "leakyrelu": "leaky_relu"}.get(name, name))
