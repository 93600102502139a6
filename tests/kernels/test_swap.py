import copy
import pickle

import pytest
import torch
from torch import nn

import gradlab as gl
from gradlab import fused
from tests.kernels.steps import step


class Residual(nn.Module):
    """As torchvision's, with one ReLU for two places."""

    def __init__(self):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.ReLU(inplace=True)
        self.first, self.second = nn.BatchNorm2d(8), nn.BatchNorm2d(8)

    def forward(self, x):
        y = self.second(self.conv(self.relu(self.first(x))))
        y += x
        return self.relu(y)


class Unsafe(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.norm, self.act, self.way = nn.GroupNorm(2, 8), nn.SiLU(), way
        if way == "hook":
            self.norm.register_forward_hook(lambda module, args, y: y - 1)

    def forward(self, x, skip=None):
        y = self.norm(x)
        also = {
            "read twice": lambda: y,
            "shared": lambda: self.act(x),
            "in eval": lambda: 0 if self.training else y,
            "by default": lambda: y if skip is None else skip,
            "by value": lambda: y if x.sum() > 0 else 0,
        }
        return self.act(y) + also.get(self.way, int)()


def network(device):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), Residual(), nn.LayerNorm(6), nn.GELU("tanh")
    return nn.Sequential(*layers).to(device)


def activations(model):
    return {name: it.activation.name for name, it in model.named_modules() if hasattr(it, "activation")}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_swapped_model_trains_as_the_original(device, compiled):
    theirs, ours = network(device).double(), fused.swap(network(device).double())
    assert activations(ours) == {"1": "silu", "3.first": "relu", "3.second": "identity", "4": "gelu_tanh"}
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours = pickle.loads(pickle.dumps(ours))
    if compiled:
        ours.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    x, dy = (torch.randn(4, *it, dtype=torch.float64, device=device) for it in ((3, 8, 8), (8, 6, 6)))
    for training in (True, False)[: 2 - compiled]:
        torch.testing.assert_close(step(ours.train(training), x, dy), step(theirs.train(training), x, dy))


@pytest.mark.parametrize("way", ["read twice", "shared", "in eval", "by default", "by value", "hook"])
def test_nothing_is_fused_where_that_could_change_the_result(way):
    ours = fused.swap(Unsafe(way))
    assert activations(ours) == {"norm": "identity"} and type(ours.act) is nn.SiLU
    assert activations(fused.swap(Unsafe("safe"))) == {"norm": "silu"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_comparison_finds_it_clean_against_the_original(device, dtype):
    original, x = network("cpu"), torch.randn(4, 3, 8, 8)
    ours = fused.swap(copy.deepcopy(original))
    for reference in (None, original):
        report = gl.compare(ours, x, f"{device}/{dtype}", reference_model=reference)
        assert report.ok and not report.unjudged, report.diagnosis
    ours[3].first.eps = 0.1
    assert gl.compare(ours, x, f"{device}/{dtype}", reference_model=original).culprit.layer == "3"
