"""Fused attention on keys and values that have a large part in common, as trained models' do."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradlab as gl
from gradlab.judge.measure.sides import Sides
from gradlab.trace.ops import OpNote, OpSummary
from tests.compare.cases import errors
from tests.compare.models import compare
from tests.compare.torch_faults import Fn

FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Attention(nn.Module):
    """`wide` are the back ends for float64, which on a GPU has only MATH."""

    def __init__(self, wide=FUSED, keys=lambda k: k):
        super().__init__()
        self.wide, self.keys = wide, keys

    def forward(self, q, k, v):
        with sdpa_kernel(self.wide if q.dtype == torch.float64 else FUSED):
            return F.scaled_dot_product_attention(q, self.keys(k), v)


def inputs(queries, sharpness, value_offset):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 2, length, 32) for length in (queries, 128, 128))
    return sharpness * q, k + 8 * torch.randn(32), v + value_offset * torch.randn(32)


@pytest.mark.parametrize("wide", [FUSED, [SDPBackend.MATH]], ids=["fused", "spelt out"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("case", [(1, 1, 8), (128, 6, 0), (128, 0.05, 8)], ids=str)
def test_its_rounding_is_no_fault(wide, dtype, case, device):
    report = compare(Attention(wide), inputs(*case), f"{device}/{dtype}", against=device)
    assert report.ok and not report.unjudged, report.diagnosis


def test_a_gradient_that_drowns_in_it_is_a_warning_whose_fix_works(device):
    def query_error(model, dtype):
        def gradient(dtype):
            q, k, v = (it.to(torch.bfloat16).to(device, dtype).requires_grad_() for it in batch)
            return torch.autograd.grad(model(q, k, v), q, torch.ones_like(q))[0].double()

        return float((gradient(dtype) - gradient(torch.float64)).norm() / gradient(torch.float64).norm())

    batch, centred = inputs(128, 0.05, 8), Attention(keys=lambda k: k - k.mean(-2, keepdim=True))
    assert query_error(Attention(), torch.bfloat16) > 0.5 > 0.1 > query_error(centred, torch.bfloat16)
    report = compare(Attention(), batch, f"{device}/bfloat16", against=device)
    assert [(it.cause, it.severity) for it in report.findings] == [("cancellation", "warning")]
    assert not compare(centred, batch, f"{device}/bfloat16", against=device).findings


@pytest.mark.parametrize("wide", [FUSED, [SDPBackend.MATH]], ids=["fused", "spelt out"])
def test_a_small_fault_beside_it_is_still_found(wide, device):
    def rounded_gradient(k):
        k = k.clone()
        k.register_hook(lambda grad: grad.half().to(grad.dtype))
        return k

    report = compare(Attention(wide, rounded_gradient), inputs(128, 1, 0), device, against=device)
    assert errors(report) == [("", "backward", "precision_loss")], report.diagnosis


@pytest.mark.gpu
@pytest.mark.parametrize("against", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("padding", [0, 4, 100])
def test_left_padding_is_a_warning_where_cudnn_ignores_its_mask(padding, dtype, against):
    class Padded(nn.Module):
        def forward(self, q, k, v, keep):
            with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
                return F.scaled_dot_product_attention(q, k, v, keep)

    keep = torch.ones(128, 128, dtype=torch.bool).tril() & (torch.arange(128) >= padding)
    batch = (*torch.randn(3, 2, 2, 128, 32, generator=torch.Generator().manual_seed(0)), keep)
    plain = Padded()(*(it.to("cuda", getattr(torch, dtype)) for it in batch[:3]), keep.cuda())
    ignores = bool(plain[:, :, :padding].any())
    report = compare(Padded(), batch, f"cuda/{dtype}", against=against)
    assert [(it.cause, it.severity) for it in report.findings] == [("mismatch", "warning")] * ignores
    assert not report.unjudged


def test_rows_masked_with_float16s_lowest_number_are_a_warning(device):
    class Padded(nn.Module):
        def forward(self, q, k, v, keep):
            mask = q.new_zeros(keep.shape).masked_fill(~keep, torch.finfo(q.dtype).min)
            return F.scaled_dot_product_attention(q, k, v, mask)

    keep = torch.ones(128, 128, dtype=torch.bool).tril()
    assert not compare(Padded(), (*inputs(128, 1, 0), keep), f"{device}/float16").findings
    report = compare(Padded(), (*inputs(128, 1, 0), keep & (torch.arange(128) > 8)), f"{device}/float16")
    assert [(it.cause, it.severity) for it in report.findings] == [("mismatch", "warning")]


@pytest.mark.parametrize("level", [-1e4, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("fault", [False, True])
def test_rows_that_are_masked_throughout_hide_no_fault_elsewhere(level, fault, device):
    class Padded(nn.Module):
        def forward(self, q, k, v, keep):
            y = F.scaled_dot_product_attention(q, k, v, q.new_zeros(keep.shape).masked_fill(~keep, level))
            return y.bfloat16().to(y.dtype) if fault else y

    keep = torch.ones(128, 128, dtype=torch.bool).tril() & (torch.arange(128) > 8)
    report = compare(Padded(), (*inputs(128, 1, 0), keep), device, against=device)
    assert [layer for layer, _, _ in errors(report)] == [""] * fault, report.diagnosis


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_two_masks_may_add_up_to_minus_infinity(dtype, device):
    class TwoMasks(nn.Module):
        def __init__(self):
            super().__init__()
            self.softmax = nn.Softmax(-1)

        def forward(self, x):
            places, lowest = torch.arange(8, device=x.device), torch.finfo(x.dtype).min
            later, padding = (
                x.new_zeros(8, 8).masked_fill(it, lowest) for it in (places > places[:, None], places > 5)
            )
            return self.softmax(x + (later + padding))

    report = compare(TwoMasks(), inputs(8, 1, 0)[0][..., :8], f"{device}/{dtype}")
    assert report.ok, report.diagnosis


def test_a_mask_may_become_minus_infinity_in_a_cast(device):
    class CastMask(nn.Module):
        def __init__(self):
            super().__init__()
            self.softmax = nn.Softmax(-1)

        def forward(self, x):
            mask = (torch.arange(8, device=x.device) > 5).float() * -1e9
            return self.softmax(x + mask.to(x.dtype))

    report = compare(CastMask(), inputs(8, 1, 0)[0][..., :8], f"{device}/float16")
    assert report.ok, report.diagnosis


def test_a_score_that_overflows_downwards_is_no_mask(device):
    model = nn.Sequential(Fn(lambda x: x.abs() * -1e5), nn.Softmax(-1))
    x = torch.tensor([[0.01, 0.2, 2.0, 5.0]])
    assert errors(compare(model, x, f"{device}/float16"))[0] == ("0", "forward", "overflow")


@pytest.mark.parametrize(
    ("against", "dropout", "differ"),
    [
        ("cuda/float32", True, True),
        ("cuda/float32", False, False),
        ("cuda/float64", True, False),
        ("cpu/float32", True, False),
    ],
)
def test_a_fused_reference_draws_its_own_dropout_masks(against, dropout, differ):
    names = ["dropout_mask", *["native_dropout"] * (not dropout), "scaled_dot_product_flash_attention"]
    summary = OpSummary(ops=[OpNote(name, "forward", (), 0, True, None) for name in names])
    tested = SimpleNamespace(calls=[SimpleNamespace(summary=summary)])
    device, dtype = against.split("/")
    reference = SimpleNamespace(config=SimpleNamespace(device=device, dtype=dtype))
    assert Sides(tested, reference, False, 0, lambda shape: None).draws_differ == differ


def test_the_whole_error_is_left_out_when_the_runs_draw_different_masks(monkeypatch):
    monkeypatch.setattr(Sides, "draws_differ", True)
    report = gl.compare(torch.nn.Linear(4, 4), torch.randn(3, 4), on="cpu/float32")
    assert report.ok and report.whole.output is None and report.whole.gradients is None
    assert "different random numbers" in report.verdict
