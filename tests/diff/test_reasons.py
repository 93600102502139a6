"""A diff says why a layer differs, and allows for what rounding does in it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlab as gl
from tests.compare.cases import errors
from tests.compare.torch_faults import Fn
from tests.diff.runs import Port, assert_clean, gpt2, run

WORDS = torch.randint(1, 100, (2, 12), generator=torch.Generator().manual_seed(0))


class Rotary(nn.Module):
    def forward(self, x, start=0):
        return x * torch.arange(start, start + x.shape[1])[:, None].cos()


class Decoder(nn.Module):
    def __init__(self, stuck=False):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.rotary, self.head, self.stuck = (
            nn.Embedding(100, 32),
            Rotary(),
            nn.Linear(32, 32),
            stuck,
        )

    def forward(self, words, start=0):
        return self.head(self.rotary(self.words(words), 0 if self.stuck else start))


def decoded(model):
    with gl.record(model) as recording:
        for start, end in [(0, 8), *((n, n + 1) for n in range(8, 12))]:
            model(WORDS[:, start:end], start)
    return recording


def test_an_argument_is_named_with_both_values():
    report = gl.diff(decoded(Decoder(stuck=True)), decoded(Decoder()))
    assert errors(report) == [("rotary", "forward", "mismatch")]
    assert "`start` is 0 here and 8 in the reference" in report.culprit.evidence
    assert "`start=0` in all 5 passes" in gl.diff(decoded(Decoder(stuck=True)), run(Decoder(), WORDS)).verdict
    assert_clean(gl.diff(decoded(Decoder()), run(Decoder(), WORDS)))


def test_a_setting_is_named_with_both_values():
    model = gpt2()
    model.transformer.h[1].ln_1.eps = 0.01
    report = gl.diff(run(model, WORDS), run(gpt2(), WORDS))
    assert "`self.eps` is 0.01 here and 1e-05 in the reference" in report.culprit.evidence


class Wiring(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.order = order

    def forward(self, x):
        return x[:, self.order]


def test_an_index_tensor_in_a_plain_attribute_is_named():
    x, order = torch.randn(6, 16), torch.arange(16)
    report = gl.diff(*(run(nn.Sequential(nn.Tanh(), Wiring(one)), x) for one in (order.flip(0), order)))
    assert (
        report.culprit.layer == "1" and "`1.order`" in report.verdict and "15 instead of 0" in report.verdict
    )


def test_a_port_whose_embedding_is_scaled():
    port = Port(gpt2())
    port.words.weight.data = port.words.weight.data * 32**0.5
    report = gl.diff(run(port, WORDS), run(gpt2(), WORDS))
    assert report.culprit.layer == "words" and "5.6569 times" in report.culprit.evidence, report.diagnosis


@pytest.mark.parametrize("width", [16, 128])
def test_a_port_with_a_transposed_weight(width):
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()),
        torch.randn(9, width),
    )
    port = nn.Sequential()
    for name, layer in zip("abcd", copy.deepcopy(model), strict=True):
        port.add_module(name, layer)
    assert_clean(gl.diff(run(port, x), run(model, x)))
    port.c.weight.data = port.c.weight.data.T.contiguous()
    report = gl.diff(run(port, x), run(model, x))
    assert errors(report) == [("c", "forward", "mismatch")] and "transposed" in report.culprit.evidence


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: F.pad(y, (1, -1, 1, -1)), "shifted by 1 along axis 2 and 1 along axis 3"),
        (lambda y: y * torch.linspace(1, 2, 8)[:, None, None], "Each channel along axis 1 is scaled"),
    ],
)
def test_a_shift_or_a_scale_in_an_image(change, words):
    x = torch.randn(2, 8, 12, 12)
    report = gl.diff(*(run(nn.Sequential(Fn(one), nn.Tanh()), x) for one in (change, torch.clone)))
    assert words in report.culprit.evidence


class Smoothing(nn.Module):
    def __init__(self, masks):
        super().__init__()
        self.masks = masks

    def forward(self, x, attention_mask=None, position_ids=None):
        keep = attention_mask if position_ids is None else position_ids > 0
        before = F.pad(x, (0, 0, 1, -1))
        keep = F.pad(keep, (1, -1)) if position_ids is None else keep
        return x + before * (keep[..., None] if self.masks else 1)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"attention_mask": (torch.arange(12) >= torch.tensor([[0], [5]])).long()}, "next to padding"),
        ({"position_ids": torch.arange(12).repeat(2, 1) % 7}, "after a document boundary"),
    ],
)
def test_a_difference_that_lies_at_a_boundary(given, words):
    x = torch.randn(2, 12, 16)
    assert words in gl.diff(*(run(Smoothing(masks), x, **given) for masks in (False, True))).verdict


def test_the_layers_that_add_most_rounding_are_named():
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Linear(64, 64), Fn(lambda x: (x + 2) - 2), nn.Linear(64, 64)),
        torch.randn(32, 64) / 2,
    )
    report = gl.diff(run(copy.deepcopy(model).bfloat16(), x.bfloat16()), run(model, x))
    assert report.ok and next(iter(report.whole.layers)) == "1"


@pytest.mark.parametrize("seed", range(6))
def test_kinks_are_known_by_what_they_do(seed):
    torch.manual_seed(seed)
    layers = [layer for _ in range(4) for layer in (nn.Linear(64, 64), Fn(lambda x: x.clamp_min(0)))]
    model, x = nn.Sequential(*layers, nn.Linear(64, 10)), torch.randn(64, 64)
    assert_clean(
        gl.diff(run(copy.deepcopy(model).half(), x.half(), backward=True), run(model, x, backward=True))
    )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k = nn.Linear(64, 64), nn.Linear(64, 64)
        nn.init.constant_(self.q.bias, 43.0), nn.init.constant_(self.k.bias, -43.0)
        self.q.weight.data /= 30
        self.k.weight.data /= 30

    def forward(self, x):
        scores = self.q(x) @ self.k(x).mT / 8
        return scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).softmax(-1) @ x


def test_the_rounding_of_huge_attention_scores():
    x = torch.randn(1, 64, 64, generator=torch.Generator().manual_seed(0))
    reference = run(Attention().double(), x.double())
    assert_clean(report := gl.diff(run(Attention(), x[:, :9]), reference))
    assert report.ok and report.whole.output > 2e-5


def test_packed_documents_are_not_taken_for_experts():
    places = torch.arange(12).repeat(2, 1) % 6
    model = gpt2()
    packed = run(copy.deepcopy(model).bfloat16(), WORDS, position_ids=places, use_cache=False)
    for reference in (run(model, WORDS, position_ids=places, use_cache=False), run(model, WORDS.view(4, 6))):
        report = gl.diff(packed, reference)
        assert report.ok and "experts" not in report.diagnosis, report.diagnosis
