"""Each kind of NaN is reported with its own cause and fix."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlab as gl
from tests.compare.torch_faults import Fn

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
FIRST_ROW = torch.tensor([[True], [False], [False]])


@pytest.mark.parametrize(
    ("function", "evidence", "fix"),
    [
        (lambda x: x.sqrt(), "is negative", "why the input is negative"),
        (lambda x: x.log(), "is negative", "why the input is negative"),
        (lambda x: (x * 0).sqrt(), "its input is 0", "epsilon"),
        (lambda x: (x * 9).acos(), "is NaN", "inside [-1, 1]"),
        (lambda x: x.masked_fill(FIRST_ROW, -torch.inf).softmax(-1), "completely masked", "unmasked"),
    ],
)
def test_a_singularity_has_the_fix_that_suits_it(function, evidence, fix):
    culprit = gl.compare(Fn(function), X, on="cpu/float32").culprit
    assert culprit.cause == "singularity" and evidence in culprit.evidence and fix in culprit.fix
    assert ("epsilon" in culprit.fix) == (fix == "epsilon")


def test_a_loss_with_every_target_ignored():
    ignored = torch.full((3,), -100)
    culprit = gl.compare(nn.Linear(4, 4), X, target=ignored, loss=F.cross_entropy, on="cpu/float32").culprit
    assert "every target is ignored" in culprit.evidence and "the loss is NaN" in culprit.evidence


@pytest.mark.parametrize("place", ["data", "weights"])
def test_a_nan_that_was_there_before_the_run_is_invalid_data(place):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), X.clone()
    (x if place == "data" else model[1].weight.data)[0, 0] = torch.nan
    culprit = gl.compare(model, x, on="cpu/float32").culprit
    assert (culprit.layer, culprit.cause) == (str(int(place == "weights")), "invalid_data")
    assert place in culprit.fix
