"""Record small models."""

import copy

import torch
import torch._inductor.config
import torch.nn.functional as F
import transformers
from torch import nn

import gradlab as gl


def gpt2(**options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=100, n_embd=128, n_head=4, n_layer=2, initializer_range=0.1, **options
    )
    return transformers.GPT2LMHeadModel(config).eval()


def run(model, *args, backward=False, path=None, **kwargs):
    with gl.record(model, path) as recording:
        result = model(*args, **kwargs)
        if backward:
            logits = getattr(result, "logits", result).flatten(0, -2).float()
            F.cross_entropy(
                logits, torch.arange(len(logits), device=logits.device) % logits.shape[1]
            ).backward()
    return recording


def assert_clean(report):
    assert not report.findings and len(report.unjudged) < len(report.steps), report.diagnosis


class Block(nn.Module):
    """GPT-2's, with other names, split q, k and v, and transposed weights."""

    def __init__(self, original):
        super().__init__()

        def linear(weight, bias):
            layer = nn.Linear(*weight.shape)
            layer.load_state_dict({"weight": weight.T, "bias": bias})
            return layer

        attention, mlp = original.attn, original.mlp
        self.first, self.second = copy.deepcopy(original.ln_1), copy.deepcopy(original.ln_2)
        self.q, self.k, self.v = map(
            linear, attention.c_attn.weight.chunk(3, 1), attention.c_attn.bias.chunk(3)
        )
        self.mix, self.up, self.down = (
            linear(it.weight, it.bias) for it in (attention.c_proj, mlp.c_fc, mlp.c_proj)
        )
        self.gelu = nn.GELU("tanh")

    def forward(self, x):
        h = self.first(x)
        q, k, v = (it(h).unflatten(-1, (4, -1)).transpose(1, 2) for it in (self.q, self.k, self.v))
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(self.gelu(self.up(self.second(x))))


class Port(nn.Module):
    def __init__(self, original):
        super().__init__()
        trunk = copy.deepcopy(original.transformer)
        self.words, self.places, self.last = trunk.wte, trunk.wpe, trunk.ln_f
        self.blocks = nn.Sequential(*map(Block, trunk.h))

    def forward(self, words):
        x = self.words(words) + self.places(torch.arange(words.shape[1])[None])
        return self.last(self.blocks(x)) @ self.words.weight.T
