"""Sound layers that are far from their exact result, each beside a fault that must not pass for one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.compare.models import compare, one_pass_variance, randn
from tests.compare.torch_faults import Fn

DTYPES = ["float32", "float16", "bfloat16"]
ZERO_ALWAYS = {
    "centred sum": lambda x: (x - x.mean(-1, keepdim=True)).sum(-1),
    "mean of a norm": lambda x: F.layer_norm(x, x.shape[-1:]).mean(-1),
    "divergence from itself": lambda x: (x.softmax(-1) * (x.log_softmax(-1) - x.softmax(-1).log())).sum(-1),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [60, 1000])
@pytest.mark.parametrize("name", ZERO_ALWAYS)
def test_a_result_that_is_zero_may_be_rounding_noise(name, width, dtype):
    report = compare(Fn(ZERO_ALWAYS[name]), randn(16, width), f"cpu/{dtype}")
    assert report.ok, report.diagnosis
    assert "the exact result is zero, so only rounding noise remains" in report.steps[0].allowances


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_verdict_says_why_an_output_of_noise_is_far_off(dtype):
    zero, x = Fn(ZERO_ALWAYS["centred sum"]), randn(16, 60)
    assert "rounding noise alone" in compare(nn.Sequential(nn.Tanh(), zero), x, f"cpu/{dtype}").diagnosis
    magnified = nn.Sequential(zero, Fn(lambda it: 1e-3 + 1e6 * it))
    assert "rounding noise alone" not in compare(magnified, x, f"cpu/{dtype}").diagnosis


def test_noise_far_above_the_inputs_rounding_is_a_fault_though_the_result_is_zero():
    constant_rows = (1e5 + 1e3 * randn(16, 1)).expand(16, 60).clone()
    assert compare(Fn(one_pass_variance), constant_rows, "cpu/float32").culprit.cause == "cancellation"


def test_a_small_result_does_not_pass_for_zero():
    report = compare(Fn(one_pass_variance), 1 + 1e-4 * randn(16, 60), "cpu/float32")
    assert report.culprit.cause == "cancellation"


def test_a_stock_norm_may_round_its_long_sum():
    report = compare(nn.BatchNorm1d(16), 0.25 + 5e-4 * randn(4096, 16), "cpu/float32")
    assert report.ok and not report.unjudged, report.diagnosis


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_may_tip_an_order(dtype):
    def by_score(x):
        return x[:, x.sum(0).mul(0.01).sigmoid().argsort()]

    report = compare(Fn(by_score), randn(16, 256).to(getattr(torch, dtype)), f"cpu/{dtype}")
    assert report.ok and "rounding moved an input across a discontinuity" in report.steps[0].allowances, (
        report.diagnosis
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_one_sum_may_come_near_zero_by_chance(dtype):
    x = randn(256).to(getattr(torch, dtype)).float()
    x[-1] = -x[:-1].sum()
    report = compare(Fn(lambda x: (x * 1.1).sum()), x, f"cpu/{dtype}")
    assert report.ok and "the exact result happens to be near zero" in report.steps[0].allowances, (
        report.diagnosis
    )


@pytest.mark.parametrize(("dtype", "severity"), [("float32", "error"), ("bfloat16", "warning")])
def test_another_formula_is_only_a_warning_where_the_type_cannot_show_it(dtype, severity):
    model, twin = nn.LayerNorm(64, eps=1e-5), nn.LayerNorm(64, eps=1e-6)
    (finding,) = compare(model, randn(16, 64), f"cpu/{dtype}", reference_model=twin).findings
    assert (finding.cause, finding.severity) == ("mismatch", severity)


def test_a_step_that_is_allowed_more_than_its_limit_says_so():
    report = compare(nn.Sequential(nn.LayerNorm(2)), 30 * randn(64, 2), "cpu/float32")
    assert (
        report.ok
        and "Tolerance raised for layer `0`. Reason: library ops round their intermediate values."
        in report.diagnosis
    )
    assert "Allowed" not in compare(nn.Sequential(nn.LayerNorm(64)), randn(2, 64), "cpu/float32").diagnosis


def test_a_library_may_clamp_its_gradient_at_a_pole():
    def loss(x):
        return F.binary_cross_entropy(x.clamp(0, 1), torch.ones_like(x))

    assert not compare(Fn(loss), torch.tensor([0.0, 0.3, 0.6, 0.9]), "cpu/float32").findings


def test_a_layer_is_not_blamed_for_a_gradient_that_was_stopped_before_it():
    report = compare(
        nn.Sequential(nn.Linear(8, 8), Fn(lambda x: x + 13), nn.Tanh()), randn(5, 8), "cpu/float16"
    )
    assert not report.findings and "the gradients are off by 100%" in report.verdict


@pytest.mark.parametrize(("size", "severity"), [(1e-5, "warning"), (10, "error")])
def test_rounding_in_one_gradient_counts_by_its_share_of_all(size, severity):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            for _ in range(330):  # its gradient is summed term by term, and stalls
                x = x + self.gate * size
            return x

    model = nn.Sequential(nn.Linear(4, 1), Gated())
    report = compare(model, randn(1, 4), "cpu/bfloat16")
    assert [(it.layer, it.severity) for it in report.findings] == [("1", severity)], report.diagnosis


def test_a_tensor_that_is_mostly_lost_is_not_called_a_multiple():
    def mostly_lost(x):
        return x * 1 if x.dtype == torch.float64 else x * (torch.arange(x.shape[1]) == 0)

    assert "Every value is" not in compare(Fn(mostly_lost), randn(8, 100), "cpu/float32").culprit.evidence


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("momentum", [0.997, 0.9997])
def test_a_stock_norm_may_round_a_momentum_near_one(momentum, dtype):
    x = 0.02 * randn(8, 16, 9, 9)
    assert not compare(nn.BatchNorm2d(16, momentum=momentum), x, f"cpu/{dtype}").findings

    class Forgetful(nn.BatchNorm2d):
        def forward(self, x):
            self.running_var *= 1 if x.dtype == torch.float64 else 0
            return super().forward(x)

    assert not compare(Forgetful(16, momentum=momentum), x, f"cpu/{dtype}").ok


def test_a_statistic_that_overflows_on_its_way_to_backward_is_named():
    x = randn(8, 256)
    x[0] = 0  # as a class token is at first
    culprit = compare(nn.LayerNorm(256, eps=1e-12), x, "cpu/float16").culprit
    assert (culprit.phase, culprit.cause) == ("backward", "overflow")
    assert "statistic of 1,000,000" in culprit.evidence
    assert compare(nn.LayerNorm(256, eps=1e-5), x, "cpu/float16").ok
