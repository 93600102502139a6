"""What people write on purpose, each beside the fault that looks like it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization

import gradlab as gl
from tests.compare.cases import errors
from tests.compare.models import compare, randn, wrong_tanh
from tests.compare.torch_faults import Fn, custom

DTYPES = ["float32", "float16", "bfloat16"]


class Rewriting(nn.Linear):
    def __init__(self, rewrite):
        super().__init__(64, 32)
        self.rewrite = rewrite
        self.weight.data = randn(32, 64)

    def forward(self, x):
        self.rewrite(self.weight)
        return super().forward(x)


CONSTRAINTS = {
    "largest norm": lambda w: w.data.renorm_(2, 0, 0.7),
    "unit norm": lambda w: w.data.copy_(F.normalize(w.data)),
    "largest norm, by assignment": lambda w: setattr(w, "data", torch.renorm(w.data, 2, 0, 0.7)),
    "clipping, by assignment": lambda w: setattr(w, "data", w.data.clamp(-1, 1)),
    "embedding": lambda w: F.embedding(torch.arange(32, device=w.device), w, max_norm=0.7),
    "mask": lambda w: w.data.tril_(),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CONSTRAINTS)
def test_a_constraint_on_a_weight_is_no_mutation(name, dtype, device):
    report = compare(Rewriting(CONSTRAINTS[name]), randn(8, 64), f"{device}/{dtype}")
    assert not (report.findings or report.unjudged), report.diagnosis


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("roundings", [3, 50])
def test_a_weight_that_shrinks_in_every_call_is_a_mutation(roundings, dtype, device):
    factor = 1 - roundings * torch.finfo(getattr(torch, dtype)).eps / 2
    report = compare(Rewriting(lambda w: w.data.mul_(factor)), randn(8, 64), f"{device}/{dtype}")
    assert report.culprit.cause == "mutation"


def test_so_is_a_write_that_only_the_tested_type_makes():
    model = Rewriting(lambda w: w.data.mul_(1 if w.dtype == torch.float64 else 0.5))
    assert compare(model, randn(8, 64), "cpu/float16").culprit.cause == "mutation"


@pytest.mark.parametrize("widen", [lambda x: x.double().cumsum(-1), lambda x: x.softmax(-1, torch.float64)])
def test_a_result_that_the_code_widens_is_a_warning_until_a_layer_fails_on_it(widen, device):
    (finding,) = compare(nn.Sequential(nn.Linear(8, 8), Fn(widen)), randn(4, 8), f"{device}/float32").findings
    assert (finding.cause, finding.severity) == ("dtype_leak", "warning")
    report = compare(nn.Sequential(Fn(widen), nn.Linear(8, 8)), randn(4, 8), f"{device}/float32")
    assert errors(report) == [("0", "forward", "dtype_leak")]


def test_a_promotion_by_a_wide_constant_stays_an_error():
    leaks = [
        (Fn(lambda x: x + torch.from_numpy(np.ones(8))), randn(4, 8)),
        (Fn(lambda x: x + torch.ones(4, 8, dtype=torch.float64)), randn(4, 8)),
        (lambda x: x + gl.ones(8, dtype="float64"), randn(4, 8).numpy()),
    ]
    for model, x in leaks:
        assert errors(compare(model, x, "cpu/float32")) == [("", "forward", "dtype_leak")]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("rebuild", [lambda x: torch.tensor(x), lambda x: x.new_tensor(x)])
def test_a_gradient_that_a_new_tensor_cuts_is_traced_to_that_line(rebuild):
    culprit = compare(nn.Sequential(nn.Linear(8, 8), Fn(rebuild)), randn(4, 8), "cpu/float32").culprit
    assert culprit.cause == "wrong_backward" and "has no autograd history" in culprit.evidence
    assert culprit.source.startswith("test_habits.py")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_new_constant_is_not_blamed_for_a_cut_that_is_meant():
    model = Fn(lambda x: torch.tensor(0.5) * torch.tensor(torch.ones(8)) * x * x.detach())
    (finding,) = compare(model, randn(4, 8), "cpu/float32").findings
    assert finding.severity == "warning" and "`x.detach()` cuts" in finding.evidence


class FunctionalNorm(nn.Module):
    def forward(self, x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)


class HandsOnStatistics(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.norm = FunctionalNorm()
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("variance", torch.ones(8))

    def forward(self, x):
        return self.norm(super().forward(x), self.mean, self.variance)


class StatisticsForEachStep(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.mean, self.variance = (nn.Parameter(torch.ones(3, 8), requires_grad=False) for _ in range(2))

    def forward(self, x):
        return F.batch_norm(super().forward(x), self.mean[1], self.variance[1], training=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("model", [HandsOnStatistics, StatisticsForEachStep])
def test_running_statistics_may_be_inputs_or_parameters(model, dtype, device):
    report = compare(model(), randn(32, 8), f"{device}/{dtype}")
    assert not (report.findings or report.unjudged), report.diagnosis


@pytest.mark.parametrize(
    ("frozen", "training", "severity"),
    [(True, True, "warning"), (True, False, "error"), (False, True, "error")],
)
def test_a_moving_average_may_be_a_frozen_parameter(frozen, training, severity, device):
    model = Rewriting(lambda w: w.data.mul_(0.9)).train(training)
    model.weight.requires_grad = not frozen
    findings = compare(model, randn(8, 64), f"{device}/float32").findings
    assert [(it.cause, it.severity) for it in findings] == [("mutation", severity)]


@pytest.mark.parametrize(
    ("forward", "severity"),
    [
        (lambda x: x.round(), "warning"),
        (lambda x: (x * 7 / x.abs().max()).round() * x.abs().max() / 7, "warning"),
        (lambda x: (x > 0).to(x.dtype), "warning"),
        (lambda x: (9 * x).int().to(x.dtype), "warning"),
        (lambda x: x.flip(-1), "error"),
        (lambda x: 2 * x, "error"),
    ],
)
def test_only_a_quantiser_may_hand_its_gradient_straight_back(forward, severity, device):
    model = nn.Sequential(nn.Linear(8, 8), custom(forward, lambda x, grad: grad))
    (finding,) = compare(model, randn(16, 8), f"{device}/float32").findings
    assert (finding.layer, finding.cause, finding.severity) == ("1", "wrong_backward", severity)
    assert "in a Function whose backward computes nothing" in finding.evidence


def test_a_function_under_no_grad_is_a_cut():
    double = custom(lambda x: 2 * x, lambda x, grad: 2 * grad).function
    model = nn.Sequential(nn.Linear(8, 8), Fn(lambda x: x + torch.no_grad()(double)(x)))
    (finding,) = compare(model, randn(16, 8), "cpu/float32").findings
    assert finding.severity == "warning" and "under `no_grad`" in finding.evidence


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("leak", [0, 0.9])
def test_a_spike_may_have_a_surrogate_gradient(leak, dtype, device):
    spike = custom(lambda x: (x > 0).to(x.dtype), lambda x, grad: grad / (1 + x.abs()) ** 2).function
    model = nn.Sequential(nn.Linear(8, 8), Fn(lambda x: leak * x - spike(x)))
    (finding,) = compare(model, randn(16, 8), f"{device}/{dtype}").findings
    assert (finding.layer, finding.severity) == ("1", "warning") and "straight-through" in finding.fix


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(randn(16, 8), requires_grad=False)

    def forward(self, x):
        nearest = torch.cdist(x.float(), self.codes.float()).argmin(-1)
        codes = self.codes[nearest]
        self.codes.data.mul_(0.99).index_add_(0, nearest, 0.01 * x.detach())
        return x + (codes - x).detach()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_codebook_may_follow_its_inputs(dtype):
    report = compare(nn.Sequential(nn.Linear(8, 8), Codebook()), randn(256, 8), f"cpu/{dtype}")
    assert report.ok, report.diagnosis


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sound", [True, False])
@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_observers_may_grow_their_buffers(version, sound, device):
    last = nn.Tanh() if sound else wrong_tanh()
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 8), last)
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version)
    model = quantization.prepare_qat(model)
    report = compare(model, randn(16, 8), f"{device}/float32")
    assert errors(report) == [("3", "backward", "wrong_backward")] * (not sound), report.diagnosis
    assert model[0].weight_fake_quant.scale.shape == (1,)
    model(randn(16, 8))
    assert model[0].weight_fake_quant.scale.shape == (16,)


class Implicit(nn.Module):
    """Its rule goes through a child that forward called with gradients off."""

    def __init__(self):
        super().__init__()
        self.field = nn.Tanh()

    def forward(self, x):
        return custom(lambda x: x + self.field(x), lambda x, grad: grad * (2 - x.tanh() ** 2)).function(x)


def test_a_rule_that_covers_a_child_is_not_judged(device):
    report = compare(nn.Sequential(nn.Linear(8, 8), Implicit()), randn(16, 8), f"{device}/float32")
    assert not report.findings and [(it.layer, it.phase) for it in report.unjudged] == [("1", "backward")]


class ActNorm(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.scale, self.write = nn.Parameter(torch.ones(8)), write
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            with torch.no_grad():
                self.write(self.scale, 1 / x.std(0))
                self.ready.fill_(True)
        return x * self.scale


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("write", [torch.Tensor.copy_, lambda weight, it: setattr(weight, "data", it)])
def test_a_first_call_may_initialise_weights_from_its_data(write, dtype, device):
    report = compare(nn.Sequential(nn.Linear(8, 8), ActNorm(write)), randn(32, 8), f"{device}/{dtype}")
    assert report.ok, report.diagnosis
