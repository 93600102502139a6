"""Mistakes that are wrong in every precision, for `gl.check`.

`sound=True` gives the correct version of each.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradlab import nn
from gradlab.autograd import Tensor, where
from gradlab.autograd.random import generator
from gradlab.backend import Config
from gradlab.backend.devices import to_device
from gradlab.examples.data import digits
from gradlab.examples.example import Example

_WORDS, _WIDTH = 20, 16


class CausalAttention(nn.Module):
    """One head. The mask is causal only if `diagonal` is 0."""

    def __init__(self, width: int, diagonal: int) -> None:
        super().__init__()
        self.diagonal = diagonal
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        scores = self.query(x) @ self.key(x).mT * x.shape[-1] ** -0.5
        visible = to_device(np.tri(x.shape[1], k=self.diagonal, dtype=bool), x.device)
        return where(visible, scores, -np.inf).softmax() @ self.value(x)


class Tagger(nn.Module):
    """Two attention layers over padded sequences. The second gets the mask only if `masks_both`."""

    def __init__(self, masks_both: bool) -> None:
        super().__init__()
        self.masks_both = masks_both
        self.embedding = nn.Embedding(_WORDS, _WIDTH)
        self.first, self.second = (nn.SelfAttention(_WIDTH, 2, bias=False) for _ in range(2))
        self.head = nn.Linear(_WIDTH, _WORDS)

    def forward(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        padding = attention_mask == 0
        x = self.embedding(tokens)
        x = x + self.first(x, key_padding_mask=padding)
        x = x + self.second(x, key_padding_mask=padding if self.masks_both else None)
        return self.head(x)


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1))


def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    return ((prediction - target) ** 2).mean()


def _example(
    description: str, model: nn.Module, inputs: Any, target: Any, loss: Any, **check: Any
) -> Example:
    on = Config("cpu", "float32")
    return Example(model, inputs, target, loss, description=description, on=on, check=check)


def _flat_digits() -> tuple[np.ndarray, np.ndarray]:
    images, labels = digits(batch=8)
    return images.reshape(8, 64), labels


def mask_off_by_one(sound: bool = False) -> Example:
    description = "A language model whose causal mask is off by one, so each position sees its own label."
    tokens = generator().integers(_WORDS, size=(4, 13))
    model = nn.Chain(
        nn.Embedding(_WORDS, _WIDTH),
        nn.Residual(CausalAttention(_WIDTH, diagonal=0)),
        nn.Residual(CausalAttention(_WIDTH, diagonal=0 if sound else 1)),
        nn.LayerNorm(_WIDTH),
        nn.Linear(_WIDTH, _WORDS),
    )
    return _example(description, model, tokens[:, :-1], tokens[:, 1:], token_loss, causal=True)


def softmax_over_batch(sound: bool = False) -> Example:
    description = "A softmax over axis 0, so each sample's result depends on the rest of its batch."
    model = nn.Chain(nn.Linear(64, 16, bias=False), nn.Softmax(-1 if sound else 0), nn.Linear(16, 10))
    return _example(description, model, *_flat_digits(), nn.cross_entropy)


def unmasked_padding(sound: bool = False) -> Example:
    description = "A tagger that gives its padding mask to the first attention layer, but not to the second."
    real = np.arange(12) < np.array([[8], [12], [10], [5]])
    tokens, labels = generator().integers(1, _WORDS, size=(2, *real.shape))
    inputs = {"tokens": tokens * real, "attention_mask": real.astype(np.int64)}
    return _example(description, Tagger(masks_both=sound), inputs, np.where(real, labels, -100), token_loss)


def double_softmax(sound: bool = False) -> Example:
    description = "A classifier that ends in a softmax, with a loss that applies another one."
    last = nn.Identity() if sound else nn.Softmax(-1)
    model = nn.Chain(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 10), last)
    return _example(description, model, *_flat_digits(), nn.cross_entropy)


def broadcast_loss(sound: bool = False) -> Example:
    description = (
        "Predictions of shape (N, 1) and targets of shape (N,), so the loss compares all N × N pairs."
    )
    x = generator().standard_normal((8, 4)).astype(np.float32)
    model = nn.Chain(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    return _example(description, model, x, x.sum(1, keepdims=sound), squared_error)


BUILDERS: dict[str, Callable[..., Example]] = {
    build.__name__: build
    for build in (mask_off_by_one, softmax_over_batch, unmasked_padding, double_softmax, broadcast_loss)
}
