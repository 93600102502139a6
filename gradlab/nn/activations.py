"""Activations as layers and as functions. `inplace` is accepted for PyTorch's sake, and has no effect."""

from typing import Any

from gradlab.autograd import Tensor, where
from gradlab.autograd.ops import fused
from gradlab.autograd.ops.fused import activate, relu, sigmoid, tanh
from gradlab.kernels.activations import IDENTITY, Activation
from gradlab.nn.arguments import one_of
from gradlab.nn.module import Module

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return activate(x, "leaky_relu", negative_slope)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return activate(x, "elu", alpha)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return activate(x, _GELUS[one_of("approximate", approximate, _GELUS)])


def silu(x: Tensor) -> Tensor:
    return activate(x, "silu")


def mish(x: Tensor) -> Tensor:
    return activate(x, "mish")


def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    y = activate(x, "softplus", beta)
    # The kernel cannot overflow, and from 20 on it is within 1e-10 of x: only a lower threshold shows.
    return y if threshold >= 20 else where(x * beta > threshold, x, y)


def softmax(x: Tensor, dim: int = -1, *, axis: int | None = None) -> Tensor:
    return fused.softmax(x, dim if axis is None else axis)


def log_softmax(x: Tensor, dim: int = -1, *, axis: int | None = None) -> Tensor:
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
    def formula(self) -> Activation:
        return Activation("relu")


class SiLU(_InPlace):
    def formula(self) -> Activation:
        return Activation("silu")


class Mish(_InPlace):
    def formula(self) -> Activation:
        return Activation("mish")


class Sigmoid(Pointwise):
    def formula(self) -> Activation:
        return Activation("sigmoid")


class Tanh(Pointwise):
    def formula(self) -> Activation:
        return Activation("tanh")


class LeakyReLU(_InPlace):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = float(negative_slope)

    def formula(self) -> Activation:
        return Activation("leaky_relu", self.negative_slope)


class ELU(_InPlace):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = float(alpha)

    def formula(self) -> Activation:
        return Activation("elu", self.alpha)


class GELU(Pointwise):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = one_of("approximate", approximate, _GELUS)

    def formula(self) -> Activation:
        return Activation(_GELUS[self.approximate])


class Softplus(Pointwise):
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
    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return softmax(x, self.dim)


class LogSoftmax(Softmax):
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
