"""The outputs and the final gradients are always compared, and the verdict says only what was examined."""

import copy
import inspect

import pytest
import torch
from torch import nn

import gradlab as gl
from gradlab.compare import progress
from gradlab.compare.comparer import Comparer
from gradlab.compare.request import Request
from tests.compare.cases import errors
from tests.compare.models import SMALL, assert_clean, compare, randn, wrong_tanh
from tests.compare.torch_faults import Fn


def shifted(wide, narrow):
    return Fn(lambda x: x + (wide if x.dtype == torch.float64 else narrow))


def test_huge_negative_numbers_that_differ_are_an_error(device):
    model = nn.Sequential(nn.Linear(8, 8), shifted(-1.5e9, -4.5e9))
    report = compare(model, randn(4, 8), f"{device}/float32")
    assert [error[:2] for error in errors(report)] == [("1", "forward")]
    assert report.whole.output == pytest.approx(2)
    model[1] = shifted(-1.5e9, -1.5e9)
    assert compare(model, randn(4, 8), f"{device}/float32").ok


def masking(wide, narrow, fault=1.0):
    def mask(x):
        is_wide = x.dtype == torch.float64
        return (x * (1 if is_wide else fault)).masked_fill(
            torch.arange(8, device=x.device) > 5, wide if is_wide else narrow
        )

    return Fn(mask)


def test_they_are_masks_if_a_softmax_makes_the_same_of_them(device):
    assert_clean(
        compare(nn.Sequential(masking(-1e30, -1e9), nn.Softmax(-1)), randn(4, 8), f"{device}/float32")
    )


def test_a_mask_hides_no_error_in_the_values_beside_it(device):
    report = compare(
        nn.Sequential(masking(-1e9, -1e9, 1.01), nn.Softmax(-1)), randn(4, 8), f"{device}/float32"
    )
    assert errors(report) == [("0", "forward", "mismatch")]


class Shuffle(nn.Module):
    def __init__(self, as_buffer):
        super().__init__()
        order, self.seen = torch.randperm(8), torch.rand(3)
        self.register_buffer("order", order) if as_buffer else setattr(self, "order", order)

    def forward(self, x):
        return x[:, self.order]


@pytest.mark.parametrize("as_buffer", [False, True])
def test_an_index_tensor_that_differs_from_the_reference_models_is_named(as_buffer, device):
    linear = nn.Linear(8, 8)
    model, twin = (nn.Sequential(linear, Shuffle(as_buffer)) for _ in range(2))
    report = compare(model, randn(4, 8), f"{device}/float32", reference_model=twin)
    assert errors(report) == [("1", "forward", "mismatch")] and "order` differs" in report.culprit.evidence
    twin[1].order = model[1].order.clone()
    assert_clean(compare(model, randn(4, 8), f"{device}/float32", reference_model=twin))


class Ordered(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.a, self.b, self.order = nn.Linear(8, 8), nn.Tanh(), order

    def forward(self, x):
        for name in self.order:
            x = getattr(self, name)(x)
        return x


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_difference_that_no_layer_explains_is_an_error(dtype, device):
    model = Ordered("ab")
    twin = copy.deepcopy(model)
    assert_clean(compare(model, 2 * randn(4, 8), f"{device}/{dtype}", reference_model=twin))
    twin.order = "ba"
    report = compare(model, 2 * randn(4, 8), f"{device}/{dtype}", reference_model=twin)
    assert "Rounding cannot explain that" in report.culprit.evidence


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_integer_outputs_must_agree_except_at_near_ties(dtype, device):
    linear, x = nn.Linear(8, 50), randn(400, 8)
    model, twin = (
        nn.Sequential(linear, Fn(lambda x, pick=pick: pick(x, -1))) for pick in (torch.argmin, torch.argmax)
    )
    assert errors(compare(model, x, f"{device}/{dtype}", reference_model=twin)) == [
        ("1", "forward", "mismatch")
    ]
    assert compare(twin, x, f"{device}/{dtype}", reference_model=copy.deepcopy(twin)).ok


@pytest.mark.parametrize(("dtype", "sound"), [("bfloat16", False), ("float32", True)])
def test_positions_that_pass_through_a_narrow_float_are_wrong(dtype, sound, device):
    model = Fn(lambda x: (x + 1, torch.arange(len(x), dtype=x.dtype, device=x.device).long()))
    assert compare(model, randn(1000), f"{device}/{dtype}").ok == sound


def test_a_reference_that_overflows_is_called_the_broken_side(device):
    model, x = nn.Sequential(nn.Linear(8, 8), Fn(lambda x: x * x), nn.Linear(8, 8)), 1000 * randn(4, 8)
    report = compare(model, x, f"{device}/float32", against=f"{device}/float16")
    assert not (report.ok or report.findings or report.unjudged) and report.whole.output is None
    assert "is itself broken" in report.verdict and "not finite" not in report.diagnosis
    with pytest.raises(AssertionError, match="itself broken"):
        gl.assert_close(model, x, f"{device}/float32", f"{device}/float16")


def test_an_output_that_is_no_tensor_is_not_ok():
    model = nn.Sequential(nn.Linear(8, 8), Fn(lambda x: x.tolist()))
    report = compare(model, randn(4, 8), "cpu")
    assert not report.ok and "returned no tensor" in report.verdict


def test_a_clean_verdict_says_what_it_covers():
    assert "only on this batch" in compare(nn.Linear(8, 8), randn(4, 8), "cpu").verdict


def test_a_rule_that_is_wrong_on_both_sides_gets_no_figure_for_the_gradients():
    report = compare(nn.Sequential(nn.Linear(8, 8), wrong_tanh()), randn(4, 8), "cpu/float32")
    assert report.whole.gradients is None and "gradients are 0" not in report.diagnosis


def test_the_figure_for_the_output_leaves_out_padding(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**SMALL, num_attention_heads=4, intermediate_size=48)
    model, real = (
        transformers.LlamaForCausalLM(config).eval().to(device),
        torch.ones(2, 12, dtype=torch.bool, device=device),
    )
    real[1, :7] = False
    batch = {"input_ids": torch.randint(100, (2, 12), device=device), "attention_mask": real.long()}
    report = compare(model, batch, f"{device}/bfloat16")
    narrow, wide = (
        copy.deepcopy(model).to(it)(**batch).logits[real].double() for it in (torch.bfloat16, torch.float64)
    )
    assert report.whole.output == pytest.approx(
        float(((narrow - wide).norm() / wide.norm()).detach()), rel=0.05
    )
    assert "not counting padding" in report.verdict


@pytest.mark.parametrize("seed", range(6))
def test_layers_are_named_only_if_widening_them_helps(seed):
    torch.manual_seed(seed)
    noisy = [Fn(lambda x: (x + 4) - 4)] * (seed % 2)
    model, x = (
        nn.Sequential(nn.Linear(32, 32), nn.ReLU(), *noisy, nn.Linear(32, 32), nn.LayerNorm(32)),
        randn(64, 32),
    )
    before = compare(model, x, "cpu/bfloat16").whole
    if before.layers:
        after = compare(
            model, x, gl.Config("cpu", "bfloat16", layers=dict.fromkeys(before.layers, "float32"))
        ).whole
        assert max(after.output, after.gradients) < 0.75 * max(before.output, before.gradients)


def test_the_layer_that_makes_the_error_is_named():
    model = nn.Sequential(nn.Tanh(), Fn(lambda x: (x + 4) - 4), nn.Tanh())
    report = compare(model, randn(64, 32), "cpu/bfloat16")
    assert (
        next(iter(report.whole.layers)) == "1"
        and "Most of the difference comes from layer `1`" in report.verdict
    )


def test_the_verdict_comes_before_the_fixes_are_tried(capsys, monkeypatch):
    example, early = gl.examples.load("rmsnorm_overflow"), []
    report = Comparer(Request(example.model, example.inputs)).report("cpu/float16", on_verdict=early.append)
    assert [first.verdict for first in early] == [report.verdict]
    assert not early[0].culprit.remedies and report.culprit.remedies
    monkeypatch.setattr(progress, "_DELAY", 0)
    gl.compare(example.model, example.inputs, "cpu/float16")
    assert f"{report.verdict}\nTrying fixes" in capsys.readouterr().err


@pytest.mark.parametrize("tool", [gl.assert_close, gl.plan_precision, gl.shrink])
def test_the_other_tools_take_the_arguments_of_compare(tool):
    mine, theirs = (inspect.getfullargspec(function) for function in (tool, gl.compare))
    assert (mine.args, mine.defaults, mine.varargs, mine.varkw) == (theirs.args, theirs.defaults, None, None)
    assert set(theirs.kwonlyargs) <= set(mine.kwonlyargs)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_output_that_is_zero_in_the_reference(dtype):
    report = compare(nn.LayerNorm(1), randn(64, 1), f"cpu/{dtype}")
    assert report.ok and "not finite" not in report.verdict
