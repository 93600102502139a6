"""One rounding that later ops magnify: found and named at its op, beside twins that must stay clean."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.compare.cases import errors
from tests.compare.models import compare, one_pass_variance, randn
from tests.compare.torch_faults import Fn


def kl_by_hand(student, teacher):
    return (teacher.softmax(-1) * (teacher.log_softmax(-1) - student.log_softmax(-1))).sum(-1)


DIVERGENCES = {
    "kl_div": lambda s, t: F.kl_div(s.log_softmax(-1), t.softmax(-1), reduction="batchmean"),
    "log target": lambda s, t: F.kl_div(
        s.log_softmax(-1), t.log_softmax(-1), reduction="sum", log_target=True
    ),
    "by hand": lambda s, t: kl_by_hand(s, t).mean(),
    "per token": kl_by_hand,
    "cross-entropy minus entropy": lambda s, t: (
        F.cross_entropy(s, t.softmax(-1)) - F.cross_entropy(t, t.softmax(-1))
    ),
}


def distil(loss, gap, scale=1.0):
    torch.manual_seed(0)
    student, x = nn.Linear(64, 2000), scale * torch.randn(32, 64)
    teacher = student(x).detach() + gap * torch.randn(32, 2000)
    return compare(student, x, "cpu/bfloat16", loss=loss, target=teacher)


@pytest.mark.parametrize("scale", [1.0, 5.0])
@pytest.mark.parametrize("name", DIVERGENCES)
def test_a_divergence_from_a_close_teacher_needs_float32(name, scale):
    loss = DIVERGENCES[name]
    report = distil(loss, 0.02, scale)
    assert [(finding.layer, finding.phase) for finding in report.findings] == [("loss", "forward")]
    assert report.findings[0].cause in ("cancellation", "precision_loss")
    assert not distil(lambda s, t: loss(s.float(), t.float()), 0.04 * scale, scale).findings
    assert not distil(loss, 2.0, scale).findings


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("margin", [8, 14, 25])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_of_a_confident_classifier_is_no_fault(reduction, margin, dtype):
    labels = torch.arange(32) % 10
    logits = randn(32, 10) + margin * F.one_hot(labels)
    report = compare(nn.CrossEntropyLoss(reduction=reduction), (logits, labels), f"cpu/{dtype}")
    assert not report.findings, report.diagnosis


def sinusoid(time, dtype=torch.float64):
    angles = torch.outer(time.to(dtype), 1e4 ** -torch.linspace(0, 1, 32, dtype=dtype))
    return torch.cat([angles.cos(), angles.sin()], 1)


class Timed(nn.Module):
    def __init__(self, embed, narrows):
        super().__init__()
        self.embed, self.narrows = embed, narrows

    def forward(self, x):
        time = torch.tensor([998.39])
        if self.narrows:
            time = time.to(x.dtype)
        return x + self.embed(time).to(x.dtype)


EMBEDDINGS = {
    "float64": lambda: sinusoid,
    "float32": lambda: lambda time: sinusoid(time, torch.float32),
    "after a view": lambda: lambda time: sinusoid(time[None].expand(32, 1)[:, 0]),
    "in a child": lambda: Fn(lambda time: sinusoid(time).float()),
}


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_a_timestep_that_a_cast_rounds_is_blamed_on_the_cast(name):
    (finding,) = compare(Timed(EMBEDDINGS[name](), True), randn(32, 64), "cpu/bfloat16").findings
    assert (finding.layer, finding.cause, finding.op) == ("", "precision_loss", "cast")
    assert "`time.to(x.dtype)` rounds 998.39" in finding.evidence
    assert not compare(Timed(EMBEDDINGS[name](), False), randn(32, 64), "cpu/bfloat16").findings


def resized(x):
    return F.interpolate(x[None, None], (173, 173), mode="bilinear")[0, 0]


def test_the_rounding_inside_a_library_op_does_not_excuse_the_code_beside_it():
    x = randn(200, 200)
    report = compare(Fn(resized), x, "cpu/float32")
    assert not report.findings and "library ops round their intermediate values" in report.steps[0].allowances
    one_pass = Fn(lambda x: one_pass_variance(resized(x) + 300))
    assert errors(compare(one_pass, x, "cpu/float32")) == [("", "forward", "cancellation")]
    in_half = Fn(lambda x: resized(x).half().to(x.dtype) + 1e-3)
    assert errors(compare(in_half, x, "cpu/float32")) == [("", "forward", "precision_loss")]


@pytest.mark.parametrize("rows", [16, 4096])
def test_steps_that_rounding_crosses_are_no_fault_however_many(rows):
    report = compare(Fn(lambda x: (16.123456 * x).floor() % 2), 3 * randn(rows, 64), "cpu/bfloat16")
    assert report.steps[0].output.own > 0.2 and report.ok, report.diagnosis


@pytest.mark.parametrize(("dtype", "causes"), [(torch.float32, []), (torch.bfloat16, ["precision_loss"])])
def test_angles_at_far_positions_may_be_rounded_to_float32_only(dtype, causes):
    def rotate(x):
        angles = torch.arange(4096.0)[:, None] * 1e4 ** -torch.linspace(0, 1, 8)
        return x * angles.to(dtype).cos().to(x.dtype)

    findings = compare(Fn(rotate), randn(4096, 8), "cpu/float32").findings
    assert [finding.cause for finding in findings] == causes
