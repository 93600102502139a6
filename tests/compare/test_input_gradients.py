"""gradlab asks for the inputs' gradients of its own accord, so it must not blame a model for having none."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.compare.cases import errors
from tests.compare.models import compare, randn, wrong_tanh
from tests.compare.torch_faults import Fn

FRONT_ENDS = {
    "numpy": lambda x: torch.from_numpy(x.cpu().numpy() * 2).to(x.device),
    "unique": lambda x: torch.unique(x, dim=0),
    "floor division": lambda x: x // 0.5,
}


@pytest.mark.parametrize("twin", [False, True])
@pytest.mark.parametrize("name", FRONT_ENDS)
def test_a_model_that_refuses_them_is_compared_without_and_the_report_says_so(name, twin, device):
    model = nn.Sequential(Fn(FRONT_ENDS[name]), nn.Linear(8, 2))
    options = {"reference_model": copy.deepcopy(model)} if twin else {}
    report = compare(model, randn(4, 8), f"{device}/float32", **options)
    assert report.ok and set(report.steps[-1].param_grads) == {"weight", "bias"}, report.diagnosis
    assert "backward is not examined before its first trainable weight" in report.diagnosis


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_a_fault_behind_such_a_layer_is_still_found(name):
    model = nn.Sequential(Fn(FRONT_ENDS[name]), nn.Linear(8, 8), wrong_tanh())
    assert errors(compare(model, randn(4, 8), "cpu/float32")) == [("2", "backward", "wrong_backward")]


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_it_is_a_crash_where_a_plain_step_crashes(name):
    layer, x = Fn(FRONT_ENDS[name]), randn(4, 8)
    for model, given in [(nn.Sequential(nn.Linear(8, 8), layer), x), (layer, x.clone().requires_grad_())]:
        with pytest.raises(RuntimeError):
            model(given).sum().backward()
        report = compare(model, given, "cpu/float32")
        assert report.culprit.cause == "crash" and not report.notes


@pytest.mark.parametrize("loss", [nn.KLDivLoss(reduction="batchmean"), nn.PoissonNLLLoss(full=True)])
def test_the_target_of_a_stock_loss_gets_one_only_if_it_asks(loss):
    x, target = F.log_softmax(randn(4, 4), -1), torch.eye(4)  # its logarithm has a pole at zero
    assert not compare(loss, (x, target), "cpu/float32").findings
    assert compare(loss, (x, target.requires_grad_()), "cpu/float32").culprit.cause == "singularity"
