"""Each leak is found at its layer, beside a twin that is clean."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gradlab as gl
from gradlab.check.checker import Checker
from gradlab.frameworks import modules
from tests.check.models import KEEP, WORDS, Language, Wired, found, randn
from tests.compare.torch_faults import Fn


class Mixer(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embed, self.attention = nn.Linear(8, 16), nn.MultiheadAttention(16, 2, batch_first=batch_first)

    def forward(self, x):
        x = self.embed(x)
        return self.attention(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize("shape", [(4, 6), (2, 2), (8, 8)])
def test_attention_without_batch_first(shape, device):
    report = gl.check(Mixer(False), randn(*shape, 8), on=device)
    assert found(report) == [("attention", "batch_leak")] and "batch_first" in report.culprit.fix
    assert report.culprit.source.startswith("test_leaks.py")
    assert not gl.check(Mixer(True), randn(*shape, 8), on=device).findings
    assert not gl.check(Mixer(False), randn(*shape, 8), batch_axis=1, on=device).findings


@pytest.mark.parametrize("fused", [False, True])
def test_a_causal_mask_that_is_off_by_one(fused, device):
    model = Language(diagonal=0, fused=fused, second={"diagonal": 1})
    report = gl.check(model, WORDS, causal=True, on=device)
    assert found(report) == [("blocks.1.attention", "future_leak")]
    assert "position t reads position t + 1" in report.culprit.evidence and report.culprit.op
    assert report.culprit.source.startswith("models.py")
    assert not gl.check(Language(diagonal=0, fused=fused), WORDS, causal=True, on=device).findings


def test_a_model_that_is_nearly_causal_gets_a_warning():
    assert found(gl.check(Language(diagonal=1), WORDS), "warning") == [("blocks.0.attention", "future_leak")]
    for model in (Language(), Language(diagonal=0)):
        assert not gl.check(model, WORDS).findings
    assert not gl.check(nn.Conv1d(4, 4, 3, padding=1), randn(2, 4, 12)).findings


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_with_its_channels_first(stride):
    def model(padding):
        return nn.Sequential(
            nn.ConstantPad1d(padding, 0), nn.Conv1d(4, 6, 3, stride), nn.ReLU(), nn.Conv1d(6, 6, 1)
        )

    assert not gl.check(model((2, 0)), randn(2, 4, 16), causal=True).findings
    assert found(gl.check(model((0, 2)), randn(2, 4, 16), causal=True))[0][1] == "future_leak"


@pytest.mark.parametrize("pools", [False, True])
def test_a_padding_mask_that_attention_does_not_use(pools, device):
    report = gl.check(Language(pools, second={"masks": False}), (WORDS, KEEP), attention_mask=KEEP, on=device)
    assert found(report) == [("blocks.1.attention", "padding_leak")]
    twin = gl.check(Language(pools), (WORDS, KEEP), attention_mask=KEEP, on=device)
    assert not twin.findings and "leaks from padding" in twin.checked


@pytest.mark.parametrize("masks", [False, True])
def test_a_model_that_finds_its_padding_itself(masks):
    model = Language(True, masks=masks)
    report = gl.check(lambda words: model(words, words != 0), WORDS * KEEP, attention_mask=KEEP)
    assert found(report) == [("blocks.0.attention", "padding_leak")] * (not masks)
    maps = Checker(lambda words: model(words, words != 0), WORDS * KEEP, attention_mask=KEEP).dependence()
    assert (
        maps["blocks.1", 0]["positions"].depends & maps["blocks.1", 0]["positions"].forbidden
    ).any() != masks


def stock(kind, **options):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, use_cache=False, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def test_packed_documents(device):
    inputs = {"input_ids": WORDS, "position_ids": torch.arange(10).repeat(3, 1) % 6, "labels": WORDS}
    assert found(gl.check(stock("mamba"), inputs, on=device))[0][0].startswith("backbone.layers.0.mixer")
    report = gl.check(stock("llama", num_attention_heads=4), inputs, on=device)
    assert not report.findings and {"leaks between documents", "leaks from later positions"} <= set(
        report.checked
    )


def test_a_model_too_large_to_copy(monkeypatch, device):
    monkeypatch.setattr(modules, "HEAVY", 0)
    monkeypatch.setattr(modules, "LARGE_WEIGHT", 64)
    report = gl.check(Language(diagonal=0, second={"diagonal": 1}).to(device), WORDS, causal=True)
    assert [(f.layer, f.cause) for f in report.findings] == [("blocks.1.attention", "future_leak")]


def test_an_encoder_decoder():
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_heads=2, num_layers=1)
    config.decoder_start_token_id = 0
    inputs = {"input_ids": WORDS, "attention_mask": KEEP.long(), "labels": WORDS.flip(0)[:, :7].contiguous()}
    report = gl.check(transformers.T5ForConditionalGeneration(config), inputs)
    assert not report.findings and len(report.checked) == 5, report.diagnosis


@pytest.mark.parametrize("keeps", [False, True])
def test_batch_norm_mixes_on_purpose_and_hides_no_other_leak(keeps):
    layers = [nn.Linear(8, 8), nn.BatchNorm1d(8, track_running_stats=keeps), nn.Tanh()]
    assert not gl.check(nn.Sequential(*layers), randn(6, 8)).findings
    assert found(gl.check(nn.Sequential(*layers, nn.Softmax(0)), randn(6, 8))) == [("3", "batch_leak")]


def test_a_contrastive_loss_and_an_accepted_leak():
    assert gl.check(nn.Linear(8, 4), randn(6, 8), lambda y: F.cross_entropy(y @ y.T, torch.arange(6))).ok
    report = gl.check(nn.Sequential(nn.Linear(8, 4), nn.Softmax(0)), randn(6, 8), accept={"1": "batch_leak"})
    assert report.ok and report.findings[0].accepted


def test_a_leak_in_a_parents_own_code_and_one_without_a_gradient():
    for centre in (lambda h: h.mean(0), lambda h: h.detach().mean(0)):
        report = gl.check(
            Wired(lambda m, x, centre=centre: m.second(x - centre(m.first(x)) + m.first(x))), randn(6, 8)
        )
        assert found(report) == [("", "batch_leak")] and report.culprit.op == "sub"


def test_gradlabs_own_layers(device):
    def model(dim):
        return gl.nn.Sequential(
            gl.nn.Linear(8, 8), gl.nn.BatchNorm1d(8), gl.nn.Softmax(dim=dim), gl.nn.Linear(8, 2)
        )

    x = randn(6, 8).numpy()
    assert found(gl.check(model(0), x, on=device)) == [("2", "batch_leak")]
    assert gl.check(model(1), x, on=device).ok


def test_it_says_what_it_did_not_check():
    report = gl.check(nn.Linear(8, 4), randn(1, 8))
    assert report.checked == ["gradient flow"] and "gradient flow" in report.verdict
    assert all(
        word in " ".join(report.notes)
        for word in ("one sample", "causal=True", "attention_mask", "document_ids")
    )
    graph = gl.check(lambda x, edges: x.index_add(0, edges[0], x[edges[1]]), (randn(6, 8), WORDS[:2] % 6))
    assert not graph.findings and "batch axis is unclear" in graph.notes[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"attention_mask": KEEP[:, :5]}, r"shape \(3, 5\), but the input has \(3, 10\)"),
        ({"attention_mask": KEEP * -1e9}, "only 1 or True"),
        ({"attention_mask": KEEP & False}, "no real element"),
        ({"document_ids": [[0, 1], [0]]}, "differ in length"),
        ({"batch_axis": 2}, "Give one of its axes"),
        ({"causal": "yes"}, "True, False or None"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        gl.check(Language(), WORDS, **options)


def test_the_model_is_unchanged_and_the_report_can_be_saved(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Softmax(0))
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = gl.check(model, randn(6, 8))
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
    assert model.training and state.equal(torch.get_rng_state()) and model[0].weight.grad is None
    assert gl.load(report.save(tmp_path / "a.gradlab")).diagnosis == report.diagnosis and report.to_html()


def test_the_map_of_what_each_layer_reads():
    maps = Checker(Language(diagonal=0, second={"diagonal": 1}), WORDS, causal=True).dependence()
    assert np.array_equal(maps["words", 0]["positions"].depends, np.eye(10))
    assert np.array_equal(maps["blocks.0", 0]["positions"].depends, np.tri(10))
    assert np.array_equal(maps["blocks.1", 0]["positions"].depends, np.tri(10, k=1))
    assert np.array_equal(maps["head", 0]["samples"].depends, np.eye(3))


MIXES = {
    "none": torch.tanh,
    "running sum": lambda x: x.cumsum(1),
    "next position": lambda x: x + F.pad(x, (0, 0, -1, 1)),
    "mean over time": lambda x: x - x.mean(1, keepdim=True),
    "mean over samples": lambda x: x - x.mean(0),
    "earlier samples": lambda x: x.cumsum(0),
    "wrong reshape": lambda x: x.transpose(0, 1).reshape(x.shape),
}


@given(st.sampled_from(list(MIXES)), st.integers(0, 3), st.integers(2, 5), st.integers(3, 9))
def test_the_errors_are_those_that_the_jacobian_shows(mix, place, samples, positions):
    layers = [nn.Linear(6, 6), nn.GELU(), nn.Linear(6, 6)]
    model, x = nn.Sequential(*layers[:place], Fn(MIXES[mix]), *layers[place:]), randn(samples, positions, 6)
    reads = torch.autograd.functional.jacobian(lambda x: model(x).sum(-1), x).abs().sum(-1) > 0
    wanted = {
        "batch_leak": reads.any(3).any(1).fill_diagonal_(False).any(),
        "future_leak": reads.any(2).any(0).triu(1).any(),
    }
    assert found(gl.check(model, x, causal=True)) == [
        (str(place), cause) for cause in wanted if wanted[cause]
    ]


def test_recurrent_states_and_similarities_are_no_leaks():
    lstm, gru = nn.LSTM(6, 10, batch_first=True), nn.GRU(8, 8, 2, batch_first=True)
    assert not gl.check(lstm, randn(4, 10, 6), causal=True).findings
    assert not gl.check(gru, (randn(2, 5, 8), randn(2, 2, 8)), causal=True).findings
    assert gl.check(nn.GRU(6, 4, batch_first=True, bidirectional=True), randn(4, 10, 6), causal=True).culprit
    left, right = nn.Linear(5, 7), nn.Linear(6, 7)
    assert not gl.check(lambda a, b: left(a) @ right(b).T, (randn(4, 5), randn(4, 6))).findings


@pytest.mark.parametrize("length", [5, 8])
@pytest.mark.parametrize("masked", [False, True])
def test_a_decoder_beside_an_encoder(length, masked):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(8) if masked else None
    report = gl.check(
        model, {"src": randn(8, length, 8), "tgt": randn(8, 8, 8), "tgt_mask": mask}, causal=True
    )
    assert found(report) == [("decoder.layers.0.self_attn", "future_leak")] * (not masked)


def test_as_many_channels_as_positions():
    conv = nn.Conv1d(8, 8, 3)
    assert gl.check(lambda x: conv(F.pad(x.mT, (2, 0))).mT, randn(4, 8, 8), causal=True).ok
    assert gl.check(lambda x: conv(F.pad(x, (2, 0))), randn(4, 8, 8), causal=True).ok
    assert not gl.check(lambda x: conv(F.pad(x, (1, 1))), randn(4, 8, 8), causal=True).ok


def test_a_model_that_returns_only_its_loss():
    model = Language(diagonal=1)
    report = gl.check(lambda words: model(words).logsumexp(-1).mean(), WORDS, causal=True)
    assert found(report) == [("blocks.0.attention", "future_leak")]


def test_a_leak_test_that_ran_only_in_part_is_not_listed_as_checked():
    x = randn(4, 8).double()

    def picky(given):
        assert given[0].equal(x[0]), "the first sample changed"
        return given.cumsum(0)  # only a change in the first half would show this leak

    report = gl.check(picky, x)
    assert "leaks between samples" not in report.checked and "does not accept" in report.notes[0]
