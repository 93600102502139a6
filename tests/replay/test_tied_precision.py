"""A layer can run in another dtype than the layer that it shares a weight with."""

import pytest
import torch
from torch import nn

import gradlab as gl
from tests.compare.models import assert_judged_and_clean, compare, wrong_tanh

TOKENS = torch.arange(12).reshape(2, 6)


class Tied(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.embed, self.mix, self.activation = nn.Embedding(20, 16), nn.Linear(16, 16), activation
        self.lm_head = nn.Linear(16, 20, bias=False)
        self.lm_head.weight = self.embed.weight

    def forward(self, tokens):
        return self.lm_head(self.activation(self.mix(self.embed(tokens))))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("dtype", "layers"),
    [
        ("bfloat16", {"lm_head": "float32"}),
        ("bfloat16", {"embed": "float32"}),
        ("float32", {"lm_head": "bfloat16"}),
    ],
)
def test_a_comparison_judges_both_layers(stored, dtype, layers, device):
    config = gl.Config(device, dtype, layers=layers)
    assert_judged_and_clean(compare(Tied(nn.Tanh()).to(stored), TOKENS, config))
    faulty = compare(Tied(wrong_tanh()).to(stored), TOKENS, config)
    assert (faulty.culprit.layer, faulty.culprit.cause) == ("activation", "wrong_backward")


def test_with_precision_keeps_one_weight_with_one_gradient(device):
    model, tokens = Tied(nn.Tanh()).to(device), TOKENS.to(device)
    copy = gl.with_precision(model, gl.Config(device, "bfloat16", layers={"lm_head": "float32"}))
    seen = []
    copy.mix.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    for each in (model, copy):
        each(tokens).float().square().sum().backward()
    assert copy.embed.weight is copy.lm_head.weight and copy.embed.weight.dtype == torch.float32
    assert seen == [torch.bfloat16] and len(list(copy.parameters())) == 3
    exact = model.embed.weight.grad
    assert (copy.embed.weight.grad - exact).norm() < 0.02 * exact.norm()
    assert_judged_and_clean(compare(copy, tokens, f"{device}/bfloat16"))
