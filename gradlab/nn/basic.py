"""Linear, embedding, dropout and reshaping layers."""

import math
from typing import Any

import numpy as np

from gradlab.autograd import Tensor, randn
from gradlab.autograd.checks import ShapeError
from gradlab.autograd.function import unwrap
from gradlab.autograd.ops import elementwise, products, shapes
from gradlab.autograd.random import generator
from gradlab.backend.devices import device_of, to_device
from gradlab.nn.arguments import uniform, whole, within
from gradlab.nn.module import Module, Parameter


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`.

    Args:
        x: The input, of shape (..., in_features).
        weight: Of shape (out_features, in_features).
        bias: Of shape (out_features,), or None.

    Example:
        >>> nn.linear(gl.ones(3), gl.ones(2, 3))
        tensor([3., 3.], dtype=float32)
    """
    return products.Linear.apply(x, weight, bias)


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element of `x` with probability `p`, and scale the others by `1 / (1 - p)`.

    Args:
        training: If False, `x` is returned unchanged.

    Example:
        >>> set(nn.dropout(gl.ones(100), p=0.5).tolist())
        {0.0, 2.0}
    """
    if within("p", p, 0, 1) == 0 or not training:
        return x
    keep = np.asarray(generator().random(x.shape, np.float32) >= p)
    return elementwise.Dropout.of(x, to_device(keep, device_of(unwrap(x))), 1 / (1 - p) if p < 1 else 0.0)


class Linear(Module):
    """Applies `x @ weight.T + bias` to the last axis.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        bias: Whether to add a learned bias.
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.

    Example:
        >>> nn.Linear(8, 3)(gl.randn(4, 8)).shape
        (4, 3)
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.in_features = whole("in_features", in_features)
        self.out_features = whole("out_features", out_features)
        bound = 1 / math.sqrt(in_features)
        self.weight = uniform((out_features, in_features), bound)
        self.register_parameter("bias", uniform((out_features,), bound) if bias else None)
        self.to(device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """Looks up a learned vector for each integer index.

    Args:
        num_embeddings: The number of vectors.
        embedding_dim: The size of each vector.
        padding_idx: An index whose vector starts at zero and gets no gradient.
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.

    Example:
        >>> nn.Embedding(10, 4)(gl.tensor([[1, 2, 3]])).shape
        (1, 3, 4)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.num_embeddings = whole("num_embeddings", num_embeddings)
        self.embedding_dim = whole("embedding_dim", embedding_dim)
        self.weight = Parameter(randn(num_embeddings, embedding_dim))
        if padding_idx is not None:
            within("padding_idx", padding_idx, -num_embeddings, num_embeddings - 1)
            padding_idx %= num_embeddings
            self.weight.data[padding_idx] = 0
        self.padding_idx = padding_idx
        self.to(device=device, dtype=dtype)

    def forward(self, indices: Tensor) -> Tensor:
        return products.Embedding.apply(elementwise.operand(indices), self.weight, self.padding_idx)


class Dropout(Module):
    """In training mode, zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`.

    Args:
        inplace: Ignored. It is accepted for compatibility with PyTorch.

    Example:
        >>> nn.Dropout(0.5).eval()(gl.ones(2))
        tensor([1., 1.], dtype=float32)
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p, self.inplace = within("p", p, 0, 1), inplace

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`, including both, into one.

    Example:
        >>> nn.Flatten()(gl.zeros(4, 2, 3)).shape
        (4, 6)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        return shapes.flatten(x, self.start_dim, self.end_dim)


class Reshape(Module):
    """Reshapes each sample, and keeps the batch axis.

    Args:
        *shape: The new shape of one sample. One size may be -1.

    Example:
        >>> nn.Reshape(2, 3)(gl.zeros(4, 6)).shape
        (4, 2, 3)
    """

    def __init__(self, *shape: Any) -> None:
        super().__init__()
        self.shape = shapes.as_shape(shape)

    def forward(self, x: Tensor) -> Tensor:
        try:
            return shapes.reshape(x, len(x), *self.shape)
        except ShapeError:
            raise ShapeError(
                f"Cannot give samples of shape {x.shape[1:]} the shape {self.shape}. "
                "Reshape keeps the batch axis, so leave it out."
            ) from None

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.shape))
