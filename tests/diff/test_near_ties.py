"""Rounding decides near ties: in a router, for the next token, at a kink. That hides no fault."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gradlab as gl
from tests.compare.cases import errors
from tests.diff.runs import assert_clean, gpt2, run

WORDS = torch.randint(1, 100, (2, 48), generator=torch.Generator().manual_seed(0))


def reasons(report):
    return " ".join(step.unjudged for step in report.unjudged)


def mixtral(experts="grouped_mm"):
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=100,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        experts_implementation=experts,
    )
    return transformers.MixtralForCausalLM(config).eval()


class Mixture(nn.Module):
    """Its picks never leave its own code."""

    def __init__(self, dense):
        super().__init__()
        self.dense, self.gate = dense, nn.Linear(64, 8)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)) for _ in range(8)
        )

    def forward(self, x):
        weights, picks = self.gate(x).softmax(-1).topk(2)
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(picks == number)
            made = expert(x)[rows] if self.dense else expert(x[rows])
            result = result.index_add(0, rows, made * weights[rows, slots, None])
        return result


def mixture(dense):
    """With scores so close that a half type reorders some of them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), Mixture(dense), nn.Linear(64, 10))
    nn.init.constant_(model[1].gate.bias, 4.0)
    return model, torch.randn(400, 64)


def in_half(model, reference, inputs, dtype=torch.bfloat16, **options):
    cast = inputs.to(dtype) if inputs.is_floating_point() else inputs
    return gl.diff(run(copy.deepcopy(model).to(dtype), cast, **options), run(reference, inputs, **options))


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_a_stock_mixture_of_experts_is_clean(experts):
    report = in_half(model := mixtral(experts), model, WORDS, backward=True)
    assert_clean(report)
    assert "to different experts" in reasons(report)


def test_a_stock_router_that_sorts_its_weights_by_expert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "kv_channels": 32, "num_key_value_heads": 2}
    config = transformers.JetMoeConfig(vocab_size=100, num_hidden_layers=2, **sizes)
    model = transformers.JetMoeForCausalLM(config).eval()
    assert_clean(report := in_half(model, model, WORDS, backward=True))
    assert "to different experts" in reasons(report)

    faulty, layer = copy.deepcopy(model), "model.layers.0.self_attention.experts.router"
    faulty.get_submodule(layer).register_forward_hook(lambda _, __, it: (*it[:2], 1.5 * it[2], *it[3:]))
    assert in_half(faulty, model, WORDS).culprit.layer == layer


class RankedRouter(nn.Linear):
    def __init__(self, weigh):
        super().__init__(64, 8)
        self.weigh = weigh

    def forward(self, x):
        scores = super().forward(x)
        best, picks = scores.topk(2)
        return scores, self.weigh(best), picks


class RankedMixture(nn.Module):
    def __init__(self, weigh):
        super().__init__()
        self.router, self.experts = RankedRouter(weigh), nn.Parameter(torch.randn(8, 64))

    def forward(self, x):
        _, weights, picks = self.router(x)
        return x * (self.experts[picks] * weights[..., None]).sum(1)


class Diluted(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x) / 256


WEIGHTS = {
    "by rank": lambda best: best.new_tensor([1.0, 0.25]).expand_as(best) + best / 100,
    "by threshold": lambda best: torch.where(best > 4.75, 1.0, 0.25).to(best),
}


@pytest.mark.parametrize("weigh", WEIGHTS)
def test_weights_that_leap_though_the_experts_are_the_same(weigh):
    torch.manual_seed(0)
    model, x = Diluted(RankedMixture(WEIGHTS[weigh])), torch.randn(1000, 64)
    nn.init.constant_(model[0].router.bias, 4.0)
    assert_clean(report := in_half(model, model, x, torch.float16))
    assert "near ties in `0`" in reasons(report)

    faulty = copy.deepcopy(model)
    faulty[0].router.weigh = lambda best: WEIGHTS[weigh](best) * best.new_tensor([1.0, 1.5])
    assert not in_half(faulty, model, x, torch.float16).ok


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_picks_that_stay_inside_a_layer(dense, dtype):
    model, x = mixture(dense)
    report = in_half(model, model, x, dtype, backward=True)
    assert_clean(report)
    assert "near ties in `1`" in reasons(report)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("layer", ["0", "1.gate", "1.experts.5.1", "2"])
def test_near_ties_hide_no_fault(dense, layer):
    reference, x = mixture(dense)
    model = copy.deepcopy(reference)
    model.get_submodule(layer).register_forward_hook(lambda _, __, result: 2 * result)
    assert in_half(model, reference, x, torch.float16).culprit.layer == layer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_router_that_picks_wrongly_is_no_near_tie(dtype):
    model, reference = mixtral(), mixtral()
    gate = model.model.layers[0].mlp.gate
    gate.register_forward_hook(lambda _, __, result: (*result[:2], (result[2] + 1) % 8))
    assert in_half(model, reference, WORDS, dtype).culprit.layer.startswith("model.layers.0.mlp")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_cached_decoding_of_a_mixture_against_one_pass(dtype):
    model = mixtral("eager").to(dtype)
    with gl.record(model) as decoded, torch.no_grad():
        cache = model(WORDS[:, :8]).past_key_values
        for place in range(8, 48):
            model(WORDS[:, place : place + 1], past_key_values=cache)
    assert_clean(gl.diff(decoded, run(mixtral("eager"), WORDS)))


def generated(model, **options):
    with gl.record(model) as recording:
        words = model.generate(WORDS[:, :6], max_new_tokens=12, pad_token_id=0, **options)
    return recording, words


@pytest.mark.parametrize("beams", [1, 3])
def test_generations_are_compared_until_a_near_tie_parts_them(beams):
    model = gpt2(tie_word_embeddings=False)
    rows = model.lm_head.weight.data
    rows[50:] = rows[:50] * (1 + 1e-4)  # each word has a twin, which only float32 tells from it
    (half, words), (full, others) = (
        generated(it, num_beams=beams) for it in (copy.deepcopy(model).bfloat16(), model)
    )
    assert not words.equal(others)
    assert_clean(report := gl.diff(half, full))
    assert ("nearly tie" if beams == 1 else "different tokens") in reasons(report)


def test_a_fault_that_changes_the_tokens_is_found_where_it_lies():
    model = gpt2()
    model.transformer.h[1].mlp.act = nn.Tanh()
    (faulty, words), (sound, others) = generated(model), generated(gpt2())
    assert not words.equal(others)
    assert errors(gl.diff(faulty, sound))[0][0] == "transformer.h.1.mlp.act"


def test_tokens_that_the_scores_do_not_explain_are_a_finding():
    report = gl.diff(generated(gpt2(), do_sample=True)[0], generated(gpt2())[0])
    assert "outside the model" in report.culprit.evidence


class Kinked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.last(F.relu(self.first(x)))


def test_one_relu_that_flips_in_float32():
    torch.manual_seed(0)
    model, x = Kinked().double(), torch.randn(8, 16).double()
    model.first.weight.data[0], model.first.bias.data[0] = torch.eye(16)[0], -1.0
    x[3, 0] = 1 + 1e-9
    assert_clean(in_half(model, model, x, torch.float32, backward=True))


class Widened(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.side = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        x = self.first(x)
        return x + self.side.float()(x.float())


@pytest.mark.parametrize("swapped", [False, True])
def test_a_cast_that_copies_on_one_side_only(swapped):
    torch.manual_seed(0)
    model, x = Widened(), torch.randn(8, 16)
    runs = [run(copy.deepcopy(model).to(it), x.to(it), backward=True) for it in (torch.half, torch.float)]
    assert_clean(gl.diff(*runs[:: -1 if swapped else 1]))


def test_a_subnormal_gradient_is_underflow_and_no_wrong_rule():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)), torch.randn(8, 16)
    model[2].weight.data *= 1e-6
    model.half().float()
    report = in_half(model, model, x, torch.float16, backward=True)
    assert report.ok and {it.cause for it in report.findings} == {"underflow"}


class Lone(nn.Module):
    """With one expert, the weights are one, whatever the scores."""

    def __init__(self):
        super().__init__()
        self.gate, self.expert = nn.Linear(16, 4), nn.Linear(16, 16)

    def forward(self, x):
        weights = self.gate(x).softmax(-1)[:, :1]
        return self.expert(x) * (weights / weights.sum(-1, keepdim=True))


def test_a_gradient_that_is_only_rounding():
    torch.manual_seed(0)
    model = Lone().double()
    assert_clean(report := in_half(model, model, torch.randn(32, 16).double(), torch.float32, backward=True))
    assert "zero up to rounding" in reasons(report)


def test_a_bias_whose_gradient_cancels_over_balanced_labels():
    torch.manual_seed(0)
    model, x = nn.Linear(16, 2), torch.randn(4, 16) / 1000
    nn.init.zeros_(model.bias)
    assert_clean(in_half(model, model, x, backward=True))
