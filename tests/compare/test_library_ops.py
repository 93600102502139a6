"""Stock ops and habits that once drew a false alarm, the wrong blame or no verdict."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.compare.models import compare, one_pass_variance, randn
from tests.compare.torch_faults import Fn

COMPLEX = {
    "scaled": lambda x: torch.polar(torch.ones_like(x), x) * 0.5,
    "exponential": lambda x: (torch.complex(-x.abs(), x) / 2).exp().imag,
    "from integers": lambda x: (x * (0.1j * torch.arange(x.shape[-1], device=x.device)).exp()).real,
}


@pytest.mark.parametrize("name", COMPLEX)
def test_the_reference_keeps_an_imaginary_part(name, device):
    report = compare(Fn(COMPLEX[name]), randn(4, 8), f"{device}/float32")
    assert not (report.findings or report.unjudged) and report.whole.output < 1e-6


def test_an_empty_complex_tensor():
    assert compare(Fn(lambda x: torch.polar(x, x).real), randn(2, 0, 3), "cpu/float32").ok


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("frames", [50, 400])
def test_a_ctc_loss_on_log_probabilities(frames, reduction, device):
    labels = torch.randint(1, 20, (16, 15))

    def loss(scores):
        return F.ctc_loss(scores, labels.to(scores.device), [frames] * 16, [15] * 16, reduction=reduction)

    report = compare(Fn(loss), randn(frames, 16, 20).log_softmax(-1), f"{device}/float32")
    # On a GPU, PyTorch's CTC does read its lengths back.
    assert report.ok and {it.cause for it in report.findings} <= {"host_transfer"}, report.diagnosis


def test_the_distances_within_one_set():
    assert not compare(Fn(lambda x: torch.cdist(x, x)), randn(128, 256), "cpu/float32").findings


@pytest.mark.parametrize(("offset", "severity"), [(10, "warning"), (300, "error")])
def test_a_formula_that_keeps_sixteen_bits_is_only_a_warning(offset, severity):
    (finding,) = compare(Fn(one_pass_variance), offset + randn(64, 256), "cpu/float32").findings
    assert (finding.cause, finding.severity) == ("cancellation", severity)


def test_other_signs_of_eigenvectors_are_neither_a_fault_nor_clean():
    """LAPACK's choice is its own, so several matrices are tried."""
    vectors = Fn(lambda x: torch.linalg.eigh(x + x.mT)[1])
    x = torch.randn(64, 40, 40)
    flipped = (vectors(x) - vectors(x.double())).abs().max() > 0.01
    report = compare(vectors, x, "cpu/float32")
    assert report.ok and bool(report.unjudged) == bool(flipped), report.diagnosis


@pytest.mark.parametrize("kind", ["Gamma", "Beta"])
def test_a_gradient_through_a_draw_is_not_called_wrong(kind):
    sampler = Fn(lambda x: getattr(torch.distributions, kind)(x.exp(), x.cosh()).rsample())
    report = compare(sampler, randn(16, 8), "cpu/float32")
    assert not report.findings and [it.phase for it in report.unjudged] == ["backward"]


def test_a_parent_is_not_blamed_for_the_nan_that_a_child_sends_its_weight():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.root = nn.Parameter(torch.zeros(8)), Fn(lambda it: it.square().sqrt())

        def forward(self, x):
            return x + self.root(self.weight)

    assert [it.layer for it in compare(Parent(), randn(4, 8), "cpu/float32").findings] == ["root"]


def test_a_rounding_that_later_ops_magnify_is_not_called_a_wrong_op():
    decay = Fn(lambda x: x.sigmoid().mul(0.02).add(0.98).cumprod(-1))
    culprit = compare(decay, randn(4, 2048), "cpu/bfloat16").culprit
    assert culprit.cause == "precision_loss" and "is wrong" not in culprit.evidence


def test_an_expression_over_several_lines_is_quoted_whole():
    def scaled(x):
        return x.abs() * math.prod(
            [300, 300],
        )

    assert "`x.abs() * math.prod([300, 300])`" in compare(Fn(scaled), randn(4, 8), "cpu/float16").verdict


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ctrl", {"dff": 64}),  # a parent with a buffer, whose children fill a cache
        ("openai-gpt", {}),  # a mask that is made from the children's dtype
    ],
)
def test_what_a_parent_hands_its_children_in_float16(kind, options):
    config = transformers.AutoConfig.for_model(kind, n_embd=32, n_layer=2, n_head=2, vocab_size=99, **options)
    model, words = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(99, (2, 8))
    batch = {"input_ids": words, "labels": words, "attention_mask": (torch.arange(8) < 6).expand(2, 8).long()}
    report = compare(model, batch, "cpu/float16")
    assert not (report.findings or report.unjudged), report.diagnosis


@pytest.mark.parametrize("kind", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_of_decoding_is_judged_whole(kind, dtype):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config, words = transformers.LlamaConfig(vocab_size=99, **sizes), torch.randint(99, (2, 9))
    model = transformers.LlamaForCausalLM(config).eval()
    cache = getattr(transformers, kind)(config=config, **({"max_cache_len": 16} if "Static" in kind else {}))
    with torch.no_grad():
        model(words[:, :8], past_key_values=cache)
    batch = {"input_ids": words[:, 8:], "past_key_values": cache}
    report = compare(model, batch, f"cpu/{dtype}")
    assert not (report.findings or report.unjudged), report.diagnosis
    assert cache.get_seq_length() == 8

    spoilt = model.model.layers[1].self_attn.v_proj
    spoilt.register_forward_hook(lambda _, x, y: y if y.dtype == torch.float64 else y.roll(1, -1))
    assert compare(model, batch, f"cpu/{dtype}").culprit.layer == "model.layers.1.self_attn.v_proj"


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 4)

    def forward(self, x, targets):
        return (self.head(x) - targets.sqrt()).square().mean()


def test_labels_get_a_gradient_only_if_they_ask_for_one():
    x, targets = randn(4, 8), torch.eye(4)  # the root has no gradient at zero
    assert not compare(Regression(), (x, targets), "cpu/float32").findings
    assert not compare(Regression(), {"x": x, "targets": targets}, "cpu/float32").findings
    assert compare(Regression(), (x, targets.requires_grad_()), "cpu/float32").culprit.cause == "singularity"


class Adapted(nn.Module):
    """As in DoRA, a magnitude starts as the norm that it is divided by."""

    class Correction(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("direction", randn(64, 64))
            self.magnitude = nn.Parameter(self.direction.norm(dim=1))

        def forward(self, x):
            return (self.magnitude / self.direction.norm(dim=1) - 1) * x

    def __init__(self, join):
        super().__init__()
        self.correction, self.join = self.Correction(), join

    def forward(self, x):
        return self.join(x, self.correction(x))


@pytest.mark.parametrize(
    ("join", "severity"), [(torch.add, "warning"), (lambda x, correction: x + 1e7 * correction, "error")]
)
def test_an_error_in_a_value_next_to_zero_counts_by_what_is_made_of_it(join, severity):
    (finding,) = compare(Adapted(join), randn(8, 64), "cpu/float32").findings
    assert (finding.layer, finding.severity) == ("correction", severity)


def test_a_selection_that_one_rounding_changes_is_not_called_a_fault():
    def best(x):
        scores, order = x[0].sigmoid().sort(descending=True, stable=True)
        return x[1, order[scores > 0.985]]

    report = compare(Fn(best), torch.stack([4.2 + randn(4000) / 2, torch.randn(4000)]), "cpu/bfloat16")
    assert not report.findings and report.verdict.startswith("No verdict"), report.diagnosis


def test_a_pool_that_places_its_windows_in_half_precision_says_so():
    x, draws = randn(2, 8, 56, 56).bfloat16(), torch.rand(2, 8, 2).bfloat16()

    def pool(x, return_indices=False):
        return F.fractional_max_pool2d(x, 3, 33, None, return_indices, draws.to(x.dtype))

    others = int((pool(x, True)[1] != pool(x.double(), True)[1]).sum())
    culprit = compare(Fn(pool), x, "cpu/bfloat16").culprit
    assert culprit.cause == "precision_loss" and f"at {others:,} of 17,424 positions" in culprit.evidence


@pytest.mark.parametrize(("dtype", "severity"), [("float32", "warning"), ("float16", "error")])
@pytest.mark.parametrize("layer", [nn.Softmax(-1), nn.Tanh(), Fn(lambda x: (2 * x).sigmoid())])
def test_saturation_counts_by_how_far_it_moves_the_gradient(layer, dtype, severity):
    x = torch.tensor([7.0, -7.0]) + randn(32, 2) / 100
    x[0] = torch.tensor([4.5, -4.5])  # most of the gradient, which only float32 keeps
    (finding,) = compare(layer, x, f"cpu/{dtype}").findings
    assert (finding.cause, finding.severity) == ("saturation", severity)


def test_saturation_at_minus_one_is_called_that():
    culprit = compare(nn.Tanh(), torch.full((4,), -5.0), "cpu/float16").culprit
    assert "of -1, and float16 rounds that to -1" in culprit.evidence
