"""Drop-in activations and softmax."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from gradlab.fused import functions
from gradlab.kernels.activations import Activation

# Each of PyTorch's modules: the kernel's name, and the attribute that holds its parameter.
_KERNELS: dict[type, tuple[str, str]] = {
    nn.Identity: ("identity", ""),
    nn.ReLU: ("relu", ""),
    nn.LeakyReLU: ("leaky_relu", "negative_slope"),
    nn.ELU: ("elu", "alpha"),
    nn.GELU: ("gelu", ""),
    nn.SiLU: ("silu", ""),
    nn.Mish: ("mish", ""),
    nn.Softplus: ("softplus", "beta"),
    nn.Sigmoid: ("sigmoid", ""),
    nn.Tanh: ("tanh", ""),
}
_made_before = lru_cache(256)(Activation)


def as_activation(spec: str | nn.Module | None) -> Activation:
    """The kernel for a name such as "silu", or for a module such as `nn.LeakyReLU(0.2)`."""
    if spec is None or isinstance(spec, str):
        return Activation(spec or "identity")
    for kind in type(spec).__mro__:
        if kind in _KERNELS:
            name, attribute = _KERNELS[kind]
            options = spec.__dict__  # a module is slow to say that it lacks an attribute
            if options.get("threshold", 20) < 20:
                raise ValueError("The softplus kernel is exact and has no threshold. Leave it at 20.")
            approximate = options.get("approximate", "none")
            suffix = "" if approximate == "none" else f"_{approximate}"
            make = Activation if torch.compiler.is_compiling() else _made_before
            return make(name + suffix, options.get(attribute))
    names = ", ".join(kind.__name__ for kind in _KERNELS)
    raise TypeError(f"Cannot fuse {spec!r}. Give a name such as 'relu', or an instance of {names}.")


class _Elementwise(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        if self.__dict__.get("inplace"):  # backward needs the input, so this saves nothing
            return input.copy_(functions.activate(input.clone(), as_activation(self)))
        return functions.activate(input, as_activation(self))


class ReLU(_Elementwise, nn.ReLU): ...


class LeakyReLU(_Elementwise, nn.LeakyReLU): ...


class ELU(_Elementwise, nn.ELU): ...


class GELU(_Elementwise, nn.GELU): ...


class SiLU(_Elementwise, nn.SiLU): ...


class Mish(_Elementwise, nn.Mish): ...


class Softplus(_Elementwise, nn.Softplus): ...


class Sigmoid(_Elementwise, nn.Sigmoid): ...


class Tanh(_Elementwise, nn.Tanh): ...


class _AlongAxis(nn.Module):
    dim: Any

    def forward(self, input: Tensor) -> Tensor:
        implicit = 0 if input.ndim in (0, 1, 3) else 1  # PyTorch's rule for dim=None
        axis = implicit if self.dim is None else self.dim
        return functions.softmax(input, axis, isinstance(self, nn.LogSoftmax))


class Softmax(_AlongAxis, nn.Softmax): ...


class LogSoftmax(_AlongAxis, nn.LogSoftmax): ...
