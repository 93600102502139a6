"""Seeded random healthy chains, in gradlab's layers or in PyTorch's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import gradlab as gl

ACTIVATIONS = ["ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Mish", "Softplus", "Sigmoid", "Tanh"]
DTYPES = ["float32", "float16", "bfloat16"]
FUSED = [None, None, "relu", "silu", "mish", "gelu"]


class TorchFn(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class TorchResidual(torch.nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class TorchSkipConcat(torch.nn.Sequential):
    def forward(self, x):
        return torch.cat([super().forward(x), x], 1)


class TorchSelfAttention(torch.nn.MultiheadAttention):
    def __init__(self, width, heads, dropout):
        super().__init__(width, heads, dropout, batch_first=True)

    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


def by_hand(ops, name):
    """Sound layers as users write them, from small ops."""

    def layer_norm(x):
        h = x.float()
        centred = h - h.mean(axis=-1, keepdims=True)
        return (centred / ((centred * centred).mean(axis=-1, keepdims=True) + 1e-5).sqrt()).to(x.dtype)

    def rms_norm(x):
        h = x.float()
        return (h * ops.rsqrt((h * h).mean(axis=-1, keepdims=True) + 1e-6)).to(x.dtype)

    return {
        "layer_norm": layer_norm,
        "rms_norm": rms_norm,
        "swish": lambda x: x * ops.sigmoid(1.702 * x),
        "hard_swish": lambda x: x * ops.clamp(x + 3, 0, 6) / 6,
        "squared_relu": lambda x: ops.clamp(ops.relu(x), 0, 8) ** 2,
        "snake": lambda x: x + ops.sin(x) ** 2,
        "scale": lambda x: x * 0.9 + 0.1,
    }[name]


@dataclass
class Case:
    model: Any
    inputs: np.ndarray
    loss: Any
    target: Any
    dtype: str
    shapes: list[tuple[int, ...]]  # of each layer's input, and of the output


class Builder:
    def __init__(self, engine: str, seed: int):
        self.native, self.rng = engine == "gradlab", np.random.default_rng(seed)
        self.ops, self.nn = (gl, gl.nn) if self.native else (torch, torch.nn)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def function(self, function):
        return gl.nn.Lambda(function) if self.native else TorchFn(function)

    def activation(self):
        name = self.pick(ACTIVATIONS)
        return getattr(self.nn, name)(*(["tanh"] if name == "GELU" and self.pick([0, 1]) else []))

    def norm(self, shape):
        nn, channels, rank = self.nn, shape[1], max(len(shape) - 2, 1)
        fused = {"activation": self.pick(FUSED)} if self.native else {}
        spatial = int(np.prod(shape[2:]))
        groups = self.pick([g for g in (1, 2, 3, 4) if channels % g == 0])
        options = [lambda: nn.LayerNorm(shape[-1], **fused), lambda: nn.RMSNorm(shape[-1], **fused)]
        if shape[0] * spatial > 1:
            options += [lambda: getattr(nn, f"BatchNorm{rank}d")(channels, **fused)]
        if channels // groups * spatial > 1:
            options += [lambda: nn.GroupNorm(groups, channels, **fused)]
        if spatial > 1:
            options += [lambda: getattr(nn, f"InstanceNorm{rank}d")(channels, affine=True, **fused)]
        return self.pick(options)()

    def convolution(self, shape, transposed=False, same=False):
        channels, rank = shape[1], len(shape) - 2
        groups = self.pick([g for g in (1, 1, 2, 3) if channels % g == 0])
        size, dilation = self.pick([1, 3, 3, 5][: 5 - rank]), self.pick([1, 1, 2])
        layer = getattr(self.nn, f"Conv{'Transpose' * transposed}{rank}d")
        out = channels if same else groups * self.pick([1, 3, 4, 7])
        stride = 1 if same else self.pick([1, 1, 2])
        return layer(channels, out, size, stride, dilation * (size // 2), dilation=dilation, groups=groups)

    def layer(self, shape):
        nn, rank, size = self.nn, len(shape) - 2, int(np.prod(shape))
        rows = size // shape[-1]
        widths = [w for w in (3, 7, 16, 33, 130, 1027, 4096) if rows * w < 40_000 and w * shape[-1] < 300_000]
        residual, skip = (nn.Residual, nn.SkipConcat) if self.native else (TorchResidual, TorchSkipConcat)
        hand = ["layer_norm", "rms_norm", "swish", "hard_swish", "squared_relu", "snake", "scale"]
        options = [self.activation] * 3 + [lambda: self.norm(shape)] * 3
        options += [lambda: nn.Linear(shape[-1], self.pick(widths or [3]))] * (1 if rank > 1 else 4)
        options += [
            lambda: nn.Dropout(self.pick([0.1, 0.5])),
            lambda: self.function(by_hand(self.ops, self.pick(hand))),
            lambda: self.function(by_hand(self.ops, self.pick(hand))),
            lambda: residual(self.norm(shape), self.activation()),
            lambda: nn.LogSoftmax(self.pick([1, -1])),
        ]
        if shape[-1] < 200:
            options += [lambda: nn.Softmax(-1)]
        if rank and shape[1] < 64:
            options += [lambda: self.convolution(shape)] * 3 + [nn.Flatten]
            options += [lambda: residual(self.convolution(shape, same=True), self.activation())]
            if size < 8000:
                options += [
                    lambda: skip(self.convolution(shape, same=True)),
                    lambda: nn.Upsample(scale_factor=2),
                ]
                options += [lambda: self.convolution(shape, transposed=True)]
        if rank and min(shape[2:]) >= 4 and (self.native or rank < 3):  # PyTorch's CPU has no 3-D half pool
            options += [
                lambda: getattr(nn, f"{self.pick(['Max', 'Avg'])}Pool{rank}d")(self.pick([2, 3]), 2)
            ] * 2
        if rank == 1 and shape[1] < 64 and shape[2] <= 130:
            heads, dropout = self.pick([h for h in (1, 2, 3, 4) if shape[2] % h == 0]), self.pick([0.0, 0.1])
            attention = nn.SelfAttention if self.native else TorchSelfAttention
            options += [lambda: attention(shape[2], heads, dropout=dropout)]
        if not rank and shape[1] % 2 == 0 and shape[1] > 8:
            options += [lambda: nn.Reshape(2, -1) if self.native else nn.Unflatten(1, (2, -1))]
        return self.pick(options)()

    def case(self) -> Case:
        batch, odd = self.pick([2, 3, 5, 8, 17]), [5, 8, 9, 13, 16]
        shape = self.pick(
            [
                (batch, self.pick([7, 64, 300, 1027, 4096])),
                (batch, self.pick([2, 3, 6]), self.pick([12, 33, 64])),
                (batch, self.pick([1, 3, 4]), self.pick(odd), self.pick(odd)),
                (min(batch, 3), 2, 5, 6, 7),
            ]
        )
        inputs = self.rng.normal(self.pick([0, 0, 0.5]), self.pick([0.3, 1, 3]), shape).astype(np.float32)
        layers = []
        if self.rng.random() < 0.1:
            inputs, layers = self.rng.integers(50, size=(batch, 9)), [self.nn.Embedding(50, 24)]
        x, shapes = self.ops.tensor(inputs), [inputs.shape]
        with self.ops.no_grad():
            for index in range(self.rng.integers(4, 11)):
                if index == len(layers):
                    layers.append(self.layer(shapes[-1]))
                x = layers[index](x)
                shapes.append(tuple(x.shape))
        losses = gl.nn if self.native else torch.nn.functional
        loss, target = self.pick(
            [
                (None, None),
                (None, None),
                (losses.mse_loss, self.rng.normal(size=shapes[-1]).astype(np.float32)),
                (
                    losses.binary_cross_entropy_with_logits,
                    (self.rng.random(shapes[-1]) < 0.5).astype(np.float32),
                ),
                (
                    losses.cross_entropy,
                    self.rng.integers(shapes[-1][1], size=(shapes[-1][0], *shapes[-1][2:])),
                ),
            ]
        )
        model = self.nn.Sequential(*layers).train(self.pick([True, False]))
        return Case(model, inputs, loss, target, self.pick(DTYPES), shapes)


def healthy_chain(engine: str, seed: int) -> Case:
    gl.manual_seed(seed)
    torch.manual_seed(seed)
    return Builder(engine, seed).case()
