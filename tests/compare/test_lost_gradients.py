"""Gradients that underflow are an error on the model's trunk, and a warning in a side branch."""

import pytest
import torch
from torch import nn

from tests.compare.models import compare


class Branched(nn.Module):
    def __init__(self, trunk, branch):
        super().__init__()
        self.trunk, self.branch = trunk, branch
        self.words, self.side = nn.Embedding(32, 16), nn.Linear(16, 16)
        self.blocks = nn.Sequential(*(nn.LayerNorm(16) for _ in range(8)))

    def forward(self, ids):
        x = self.words(ids)
        return self.blocks(self.trunk * x + self.branch * self.side(x) + torch.arange(16).to(x))


@pytest.mark.parametrize(("trunk", "severity"), [(1.0, "warning"), (1e-4, "error")])
def test_lost_gradients_are_an_error_only_if_the_first_layer_goes_without(trunk, severity):
    torch.manual_seed(0)
    model, ids, weights = Branched(trunk, 1e-4), torch.arange(64) % 32, 2e-4 * torch.randn(64, 16)
    report = compare(model, ids, "cpu/float16", loss=lambda y, w: (y * w).sum(), target=weights)
    assert {(it.cause, it.severity) for it in report.findings} == {("underflow", severity)}, report.diagnosis

    model.half()(ids).mul(weights).sum().backward()
    assert (model.side.weight.grad == 0).float().mean() > 0.5
    assert ((model.words.weight.grad == 0).float().mean() > 0.5) == (severity == "error")
