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
    return products.Linear.apply(x, weight, bias)


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    if within("p", p, 0, 1) == 0 or not training:
        return x
    keep = np.asarray(generator().random(x.shape, np.float32) >= p)
    return elementwise.Dropout.of(x, to_device(keep, device_of(unwrap(x))), 1 / (1 - p) if p < 1 else 0.0)


class Linear(Module):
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
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p, self.inplace = within("p", p, 0, 1), inplace

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        return shapes.flatten(x, self.start_dim, self.end_dim)


class Reshape(Module):
    """Gives each sample this shape. The batch axis stays."""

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
