"""PyTorch models with many kinds of construct, and the helpers that compare them."""

import threading
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlab as gl
from tests.compare.torch_faults import Residual, custom


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def compare(model, inputs, on, **options):
    return gl.compare(model, inputs, on=on, progress=False, **options)


def assert_clean(report):
    assert report.ok and not report.unjudged and not report.notes, report.diagnosis


def wrong_tanh():
    return custom(torch.tanh, lambda x, grad: grad * (1 - torch.tanh(x)))


class Attention(nn.Module):
    def __init__(self, fused=False, dropout=0.0):
        super().__init__()
        self.qkv, self.out, self.fused, self.dropout = nn.Linear(16, 48), nn.Linear(16, 16), fused, dropout

    def forward(self, x, mask=None):
        q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, self.dropout * self.training)
        else:
            scores = q @ k.mT
            mixed = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


@dataclass
class Result:
    logits: torch.Tensor
    extras: dict


class Language(nn.Module):
    """Keyword and integer inputs, a mask, tied and frozen weights, a layer called twice, a nested result."""

    def __init__(self, fused):
        super().__init__()
        self.embed, self.attention, self.norm = nn.Embedding(20, 16), Attention(fused, 0.2), nn.LayerNorm(16)
        self.norm.weight.requires_grad_(False)

    def forward(self, tokens, *, mask):
        h = self.embed(tokens)
        for _ in range(2):
            h = h + self.attention(self.norm(h), mask=mask)
        return Result(F.linear(h, self.embed.weight), {"hidden": (h, None), "best": h.detach().argmax(-1)})


class Checkpointed(nn.Module):
    def __init__(self, reentrant, activation):
        super().__init__()
        self.block = Residual(nn.Linear(8, 8), activation, nn.Dropout(0.3))
        self.reentrant = reentrant

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(lambda h: self.block(h.sin()) * 2, x, use_reentrant=self.reentrant)
        return x


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(8, 8, 2, batch_first=True), nn.GRU(8, 4, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 4)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0])[0]


class Untidy(nn.Module):
    """A lock, a module and plain tensors as attributes, a hard-coded cast, and a cache."""

    def __init__(self):
        super().__init__()
        self.lock, self.xp, self.linear = threading.Lock(), np, nn.Linear(8, 8)
        self.scale, self.table = torch.tensor(0.5), None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8, device=x.device) / 3
        self.last = self.linear(x) * self.scale
        return (self.last.float() + self.table.sin()).to(x.dtype)


def padded_attention(x, keep):
    """A row that is padding throughout is masked wholly, with the lowest finite number."""
    return (x + (1 - keep.to(x.dtype)) * torch.finfo(x.dtype).min).softmax(-1)


class PostNorm(nn.Module):
    """Under autocast its own code adds a half-precision branch to a float32 stream."""

    def __init__(self):
        super().__init__()
        self.first, self.linear, self.last = nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        x = self.first(x.to(self.first.weight.dtype))
        return self.last(x + self.linear(x))


def convnet():
    block = Residual(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True), block, nn.Dropout2d(0.2), nn.MaxPool2d(2))


BATCH = {"tokens": torch.arange(12).reshape(2, 6), "mask": torch.ones(6, 6, dtype=torch.bool).tril()}


HEALTHY = {
    "packed sequences": lambda: (Packed(), (randn(6, 3, 8), torch.tensor([2, 6, 4]))),
    "spectral norm as a hook": lambda: (nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 8))), randn(4, 8)),
    "language": lambda: (Language(fused=False), BATCH),
    "fused attention with dropout": lambda: (Language(fused=True), BATCH),
    "in place, in training mode": lambda: (convnet(), randn(4, 3, 9, 9)),
    "channels last": lambda: (
        convnet().to(memory_format=torch.channels_last),
        randn(4, 9, 9, 3).permute(0, 3, 1, 2),
    ),
    "in place on a view": lambda: (
        nn.Sequential(nn.Linear(8, 8), nn.SiLU(inplace=True), nn.Linear(8, 2)),
        randn(2, 3, 8),
    ),
    "checkpoint": lambda: (Checkpointed(False, nn.Tanh()), randn(4, 8)),
    "reentrant checkpoint": lambda: (Checkpointed(True, nn.Tanh()), randn(4, 8)),
    "transformer": lambda: (
        nn.Transformer(16, 2, 1, 1, 32, batch_first=True),
        (randn(2, 5, 16), randn(2, 4, 16)),
    ),
    "recurrent": lambda: (Recurrent(), randn(2, 5, 8)),
    "weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)), randn(3, 8)),
    "spectral norm": lambda: (nn.utils.parametrizations.spectral_norm(nn.Linear(8, 4)), randn(3, 8)),
    "default epsilon": lambda: (nn.RMSNorm(8), randn(3, 8) / 100),
    "untidy": lambda: (nn.Sequential(Untidy(), nn.Linear(8, 2)), randn(3, 8)),
    "already half": lambda: (convnet().half(), randn(4, 3, 9, 9).half()),
    "padding": lambda: (padded_attention, (randn(6, 6), BATCH["mask"].tril(-1))),
    "post-norm": lambda: (nn.Sequential(nn.Linear(8, 8), PostNorm()), randn(64, 8)),
    "resampling": lambda: (nn.Upsample(scale_factor=1.7, mode="bilinear"), randn(1, 2, 40, 40)),
    "a norm of one element": lambda: (
        nn.Sequential(nn.Linear(4, 1), Residual(nn.LayerNorm(1))),
        randn(32, 4),
    ),
    "a function": lambda: (lambda a, b: torch.maximum(a, b).abs(), (randn(9).round(), randn(9).round())),
}


SMALL = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 1}


def one_pass_variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


def assert_judged_and_clean(report):
    assert report.ok and report.steps and not report.unjudged, report.diagnosis
