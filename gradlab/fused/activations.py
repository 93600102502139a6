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


class ReLU(_Elementwise, nn.ReLU):
    """`torch.nn.ReLU` on gradlab's kernel.

    Args:
        inplace: Whether to write the result into the input. This saves no memory.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.ReLU()(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """


class LeakyReLU(_Elementwise, nn.LeakyReLU):
    """`torch.nn.LeakyReLU` on gradlab's kernel.

    Args:
        negative_slope: The slope for negative inputs.
        inplace: Whether to write the result into the input. This saves no memory.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.LeakyReLU()(torch.tensor([-1.0, 2.0]))
        tensor([-0.0100,  2.0000])
    """


class ELU(_Elementwise, nn.ELU):
    """`torch.nn.ELU` on gradlab's kernel.

    Args:
        alpha: The output tends to `-alpha` for large negative inputs.
        inplace: Whether to write the result into the input. This saves no memory.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.ELU()(torch.tensor([-1.0, 2.0]))
        tensor([-0.6321,  2.0000])
    """


class GELU(_Elementwise, nn.GELU):
    """`torch.nn.GELU` on gradlab's kernel.

    Args:
        approximate: "none" for the exact formula with erf, or "tanh" for the approximation.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.GELU()(torch.tensor([-1.0, 2.0]))
        tensor([-0.1587,  1.9545])
    """


class SiLU(_Elementwise, nn.SiLU):
    """`torch.nn.SiLU` on gradlab's kernel.

    Args:
        inplace: Whether to write the result into the input. This saves no memory.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.SiLU()(torch.tensor([-1.0, 2.0]))
        tensor([-0.2689,  1.7616])
    """


class Mish(_Elementwise, nn.Mish):
    """`torch.nn.Mish` on gradlab's kernel.

    Args:
        inplace: Whether to write the result into the input. This saves no memory.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.Mish()(torch.tensor([-1.0, 2.0]))
        tensor([-0.3034,  1.9440])
    """


class Softplus(_Elementwise, nn.Softplus):
    """`torch.nn.Softplus` on gradlab's kernel.

    Args:
        beta: Larger values make the function closer to a ReLU.
        threshold: Must be at least 20. The kernel cannot overflow, so it needs none.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.Softplus()(torch.tensor([-1.0, 2.0]))
        tensor([0.3133, 2.1269])
    """


class Sigmoid(_Elementwise, nn.Sigmoid):
    """`torch.nn.Sigmoid` on gradlab's kernel.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.Sigmoid()(torch.tensor([-1.0, 2.0]))
        tensor([0.2689, 0.8808])
    """


class Tanh(_Elementwise, nn.Tanh):
    """`torch.nn.Tanh` on gradlab's kernel.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.Tanh()(torch.tensor([-1.0, 2.0]))
        tensor([-0.7616,  0.9640])
    """


class _AlongAxis(nn.Module):
    dim: Any

    def forward(self, input: Tensor) -> Tensor:
        implicit = 0 if input.ndim in (0, 1, 3) else 1  # PyTorch's rule for dim=None
        axis = implicit if self.dim is None else self.dim
        return functions.softmax(input, axis, isinstance(self, nn.LogSoftmax))


class Softmax(_AlongAxis, nn.Softmax):
    """`torch.nn.Softmax` on gradlab's kernel.

    Args:
        dim: The axis to normalize over.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.Softmax(dim=0)(torch.tensor([-1.0, 2.0]))
        tensor([0.0474, 0.9526])
    """


class LogSoftmax(_AlongAxis, nn.LogSoftmax):
    """`torch.nn.LogSoftmax` on gradlab's kernel.

    Args:
        dim: The axis to normalize over.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.LogSoftmax(dim=0)(torch.tensor([-1.0, 2.0]))
        tensor([-3.0486, -0.0486])
    """
