"""Small models with a mistake that a switch turns on."""

import torch
import torch.nn.functional as F
from torch import nn

WORDS = torch.randint(1, 50, (3, 10), generator=torch.Generator().manual_seed(0))
KEEP = torch.arange(10) < torch.tensor([[10], [7], [4]])


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


class Attention(nn.Module):
    def __init__(self, diagonal=None, masks=True, fused=False):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.diagonal, self.masks, self.fused = diagonal, masks, fused

    def forward(self, x, keep=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        allowed = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device)
        allowed = allowed if self.diagonal is None else allowed.tril(self.diagonal)
        if keep is not None and self.masks:
            allowed = allowed & keep[:, None, None]
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, allowed)
        else:
            mixed = (q @ k.mT).masked_fill(~allowed, -torch.inf).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(16), Attention(**options)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 16))

    def forward(self, x, keep=None):
        x = x + self.attention(self.norm(x), keep)
        return x + self.mlp(x)


class Language(nn.Module):
    """`second` has the options of the second block only."""

    def __init__(self, pools=False, second=None, **options):
        super().__init__()
        self.words, self.head, self.pools = nn.Embedding(50, 16), nn.Linear(16, 50), pools
        self.blocks = nn.ModuleList([Block(**options), Block(**options | (second or {})), Block(**options)])

    def forward(self, words, keep=None):
        x = self.words(words)
        for block in self.blocks:
            x = block(x, keep)
        if self.pools:
            x = (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True)
        return self.head(x)


class Wired(nn.Module):
    """Two layers, and a function that says how they are called."""

    def __init__(self, wiring, **more):
        super().__init__()
        self.first, self.second, self.wiring = nn.Linear(8, 8), nn.Linear(8, 4), wiring
        for name, value in more.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.wiring(self, x)


def found(report, severity="error"):
    return [(finding.layer, finding.cause) for finding in report.findings if finding.severity == severity]
