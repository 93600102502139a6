"""Missing gradients, each with its reason, and mistakes in the loss."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlab as gl
from tests.check.models import WORDS, Language, Wired, found, randn

X, LABELS = randn(16, 8), torch.arange(16) % 4


def without_gradients(model, x):
    with torch.no_grad():
        hidden = model.first(x)
    return model.second(hidden)


MISSING = {
    "never called": lambda m, x: m.second(x),
    "cut at `m.first(x).tanh().detach()`": lambda m, x: m.second(m.first(x).tanh().detach()),
    "cut at `m.first(x).data`": lambda m, x: m.second(m.first(x).data),
    "`model.first(x)` (test_flow.py": without_gradients,
    "gradients switched off": lambda m, x: m.second(checkpoint(m.first, x, use_reentrant=True)),
    "multiplies the result by zero": lambda m, x: m.second(x + 0 * m.first(x).tanh()),
    "by zero": lambda m, x: m.second(x + m.first(x) * torch.zeros(8, device=x.device)),
    "step function": lambda m, x: m.second(m.first(x).round()),
    "does not use the result": lambda m, x: (m.first(x).tanh(), m.second(x))[1],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("words", MISSING)
def test_a_layer_without_a_gradient_gets_its_reason(words, device):
    model = Wired(MISSING[words])
    report = gl.check(model, X, F.cross_entropy, LABELS, on=device)
    assert found(report) == [("first", "no_gradient")] and words in report.culprit.evidence, report.diagnosis
    F.cross_entropy(model(X), LABELS).backward()
    assert model.first.weight.grad is None or not model.first.weight.grad.any()


def test_a_healthy_or_frozen_layer_is_clean():
    assert not gl.check(Wired(lambda m, x: m.second(m.first(x).tanh())), X, F.cross_entropy, LABELS).findings
    model = Wired(without_gradients)
    model.first.requires_grad_(False)
    assert gl.check(model, X, F.cross_entropy, LABELS).ok


@pytest.mark.parametrize("holder", [list, nn.ModuleList])
def test_a_layer_in_a_plain_list(holder):
    report = gl.check(Wired(lambda m, x: m.second(m.more[0](m.first(x))), more=holder([nn.Linear(8, 8)])), X)
    assert found(report) == [("", "no_gradient")] * (holder is list)
    assert holder is not list or "`more` holds weights that are not registered" in report.verdict


def test_the_half_of_lora_that_waits_for_the_other():
    model = Wired(lambda m, x: x[:, :4] + m.second(m.first(x)))
    nn.init.zeros_(model.second.weight)
    report = gl.check(model, X, F.cross_entropy, LABELS)
    assert not report.findings and "initialised to zero" in " ".join(report.notes)


@pytest.mark.parametrize("dense", [False, True])
def test_an_idle_expert(dense):
    def route(m, x):
        weights, picks = m.second(m.first(x)).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            if dense or (picks == number).any():
                y = y + expert(x) * (weights * (picks == number))[:, None]
        return y

    model = Wired(route, experts=nn.ModuleList(nn.Linear(8, 8) for _ in range(4)))
    model.second.bias.data[3] = -20
    report = gl.check(model, X)
    assert not report.findings and "not selected" in " ".join(report.notes), report.diagnosis


def test_an_input_that_is_ignored():
    layer = nn.Linear(8, 4)
    report = gl.check(lambda x, context: layer(x + context.detach()), (X, X + 1))
    assert (
        found(report, "warning") == [("", "no_gradient")]
        and "`context.detach()`" in report.findings[0].evidence
    )


def test_dead_units():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 4))
    assert not gl.check(model, X).findings
    model[0].bias.data[:10] = -10
    report = gl.check(model, X)
    assert found(report, "warning") == [("1", "dead_units")] and "10 of its 16" in report.findings[0].evidence


@pytest.mark.parametrize(
    ("gain", "causes"), [(0.2, ["vanishing_gradient"]), (1, []), (5, ["exploding_gradient"])]
)
def test_gradients_that_vanish_or_explode(gain, causes):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(12)))
    for layer in model:
        nn.init.orthogonal_(layer.weight, gain)
    assert found(gl.check(model, X), "warning") == [("8", cause) for cause in causes]  # 5³ is above 100


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "loss", [lambda y, t: ((y - t) ** 2).mean(), F.mse_loss, nn.L1Loss(), F.smooth_l1_loss]
)
def test_a_target_that_broadcasts(loss, device):
    report = gl.check(nn.Linear(8, 1), X, loss, randn(16), on=device)
    assert (
        found(report) == [("loss", "broadcast")] and "(16, 1)" in report.verdict and "(16,)" in report.verdict
    )
    assert not gl.check(nn.Linear(8, 1), X, loss, randn(16, 1), on=device).findings


def test_a_broadcast_has_its_line_and_a_loss_over_pairs_is_none():
    assert gl.check(
        nn.Linear(8, 1), X, lambda y, t: (y - t).abs().mean(), randn(16)
    ).culprit.source.startswith("test_flow.py")
    assert not gl.check(nn.Linear(8, 1), X, lambda y, t: (y - t[None]).abs().mean(), randn(16)).findings


@pytest.mark.parametrize(
    ("last", "loss", "target"),
    [(nn.Softmax(-1), F.cross_entropy, LABELS), (nn.Sigmoid(), nn.BCEWithLogitsLoss(), torch.ones(16, 4))],
)
def test_a_softmax_or_sigmoid_before_a_loss_that_takes_logits(last, loss, target, device):
    report = gl.check(nn.Sequential(nn.Linear(8, 4), last), X, loss, target, on=device)
    assert found(report) == [("loss", "double_softmax")] and "layer `1`" in report.culprit.evidence
    assert not gl.check(nn.Linear(8, 4), X, loss, target, on=device).findings


def test_a_log_softmax_before_cross_entropy_is_harmless():
    assert not gl.check(
        nn.Sequential(nn.Linear(8, 4), nn.LogSoftmax(-1)), X, F.cross_entropy, LABELS
    ).findings


@pytest.mark.parametrize("shift", [0, 1])
def test_labels_that_are_not_shifted(shift):
    def loss(logits, words):
        return F.cross_entropy(logits[:, : 10 - shift].flatten(0, 1), words[:, shift:].flatten())

    report = gl.check(Language(diagonal=0), WORDS, loss, WORDS, causal=True)
    assert found(report) == [("loss", "future_leak")] * (not shift)


def test_gradlabs_own_layers_and_losses(device):
    layers, x = gl.nn, X.numpy()
    doubled = layers.Sequential(layers.Linear(8, 4), layers.Softmax(dim=-1))
    assert found(gl.check(doubled, x, layers.cross_entropy, LABELS.numpy(), on=device)) == [
        ("loss", "double_softmax")
    ]
    report = gl.check(
        layers.Linear(8, 1), x, lambda y, t: ((y - t) ** 2).mean(), randn(16).numpy(), on=device
    )
    assert found(report) == [("loss", "broadcast")]
    cut = layers.Sequential(layers.Linear(8, 8), layers.Lambda(lambda h: h.detach()), layers.Linear(8, 4))
    assert "cut at `h.detach()`" in gl.check(cut, x, on=device).culprit.evidence


def test_a_model_that_raises():
    assert found(gl.check(nn.Sequential(nn.Linear(8, 4), nn.Linear(8, 4)), X)) == [("1", "crash")]


def test_weights_that_can_never_leave_zero():
    model = Wired(lambda m, x: m.second(m.first(x).tanh()))
    for weight in model.parameters():
        nn.init.zeros_(weight)
    assert "start at zero" in gl.check(model, X, F.cross_entropy, LABELS).culprit.evidence


def test_a_loss_that_is_nan_or_cannot_train():
    assert found(gl.check(Wired(lambda m, x: m.second(m.first(x).sqrt())), X)) == [("second", "singularity")]
    assert found(gl.check(nn.Linear(8, 4).requires_grad_(False), X, F.cross_entropy, LABELS), "warning")


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.LogSoftmax(1)], ids=str)
def test_what_nll_loss_is_given(last):
    report = gl.check(nn.Sequential(nn.Linear(8, 4), last), X, nn.NLLLoss(), LABELS)
    assert report.ok == isinstance(last, nn.LogSoftmax)


def test_accepting_a_crash_gives_no_verdict():
    report = gl.check(nn.Sequential(nn.Linear(8, 4), nn.Linear(8, 4)), X, accept="crash")
    assert not report.ok and report.verdict.startswith("No verdict")
