"""A sum or a mean hands back one value for every element. That hides some faults, and mimics others."""

import pytest
import torch
from torch import nn

from tests.compare.cases import errors
from tests.compare.models import compare, randn
from tests.compare.torch_faults import Fn, custom

pytestmark = [
    pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"]),
    pytest.mark.parametrize("loss", [torch.sum, lambda y: 0.37 * y.mean()], ids=["sum", "mean"]),
]


def with_fast_path(forward, exact, fast):
    return custom(forward, lambda x, grad: (exact if x.dtype == torch.float64 else fast)(grad))


def flip(x):
    return x.flip(-1)


WRONG = {
    "no flip": lambda: custom(flip, lambda x, grad: grad),
    "no flip in the fast path": lambda: with_fast_path(flip, flip, lambda grad: 1 * grad),
    "no sign": lambda: custom(torch.clone, lambda x, grad: grad.abs()),
    "NaN below zero": lambda: with_fast_path(torch.clone, torch.clone, lambda grad: grad.sqrt() ** 2),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_rule_that_is_right_only_for_a_uniform_gradient_is_found(name, loss, dtype, device):
    model = nn.Sequential(nn.Linear(8, 8), WRONG[name]())
    report = compare(model, randn(32, 8), f"{device}/{dtype}", loss=loss)
    assert errors(report) == [("1", "backward", "wrong_backward")]


def test_one_rounding_in_every_element_is_no_bias(loss, dtype, device):
    third = with_fast_path(lambda x: x / 3, lambda grad: grad / 3, lambda grad: grad * 0.7 / 2.1)
    report = compare(nn.Sequential(nn.Linear(8, 8), third), randn(32, 8), f"{device}/{dtype}", loss=loss)
    assert not (report.findings or report.unjudged), report.diagnosis


@pytest.mark.parametrize("last", [nn.Softmax(-1), Fn(lambda x: (2 * x).softmax(-1))])
def test_the_gradient_of_a_constant_is_no_fault(last, loss, dtype, device):
    report = compare(nn.Sequential(nn.Linear(8, 8), last), 4 * randn(32, 8), f"{device}/{dtype}", loss=loss)
    assert report.ok, report.diagnosis
    assert report.whole.gradients < 2 or "Does the loss depend on the weights?" in report.verdict
