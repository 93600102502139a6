"""Models as people write them are judged, and come back unchanged."""

import collections
import copy
import functools
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import gradlab as gl
from gradlab.capture.policy import CapturePolicy
from gradlab.frameworks import modules
from gradlab.replay import engine
from tests.compare.cases import errors
from tests.compare.models import assert_judged_and_clean
from tests.compare.torch_faults import Fn


def compare(model, inputs, on, **options):
    return gl.compare(model, inputs, on, progress=False, **options)


@pytest.fixture(params=["light", "heavy"])
def weight_class(request, monkeypatch):
    """A heavy model's weights are shared with its copies."""
    if request.param == "heavy":
        monkeypatch.setattr(engine, "LARGE", 0)
        monkeypatch.setattr(modules, "HEAVY", 0)
        monkeypatch.setattr(modules, "LARGE_WEIGHT", 0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.bn, self.head = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)
        self.block = None

    def forward(self, x):
        return self.head(self.block(x) if self.block else self.bn(self.a(x)))

    def encode(self, x):
        return self.bn(self.a(x))


def patched_forward():
    model = Net()
    old = model.bn.forward
    model.bn.forward = lambda x: old(x)
    return model, model


def lambda_block():
    model = Net()
    model.block = lambda x: model.bn(model.a(x))
    return model, model


def default_argument():
    model = Net()
    model.block = lambda x, parts=(model.a, model.bn): parts[1](parts[0](x))
    return model, model


def method_with_a_closure():
    inner = Net()

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return inner(x)

    return inner, Outer()


def through_a_global():
    scope = {"model": Net(), "__name__": "__main__"}
    exec("def helper(x): return model(x)\ndef run(x): return helper(x)", scope)
    return scope["model"], scope["run"]


def through_an_object():
    pipe = types.SimpleNamespace(parts={"net": Net()})
    return pipe.parts["net"], lambda x: pipe.parts["net"](x)


class Features(Net):
    def __init__(self):
        super().__init__()
        self.feats, self.trunk = {}, nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        self.trunk[0].register_forward_hook(lambda m, i, out: self.feats.__setitem__("early", out))
        self.a.register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        self.feats["mean"] = output.mean(0)

    def forward(self, x):
        return self.head(self.bn(self.a(self.trunk(x))) + self.feats["early"] * self.feats["mean"])


class Logger:
    def __init__(self):
        self.lock, self.file, self.seen = (
            threading.Lock(),
            sys.stderr,
            [torch.ones(2, requires_grad=True) * 2],
        )

    def hook(self, module, inputs, output):
        with self.lock:
            self.seen.append(output)


def awkward_hooks():
    model = Net()
    model.logger = Logger()
    model.a.register_forward_hook(model.logger.hook)
    model.bn.register_forward_hook(functools.partial(Logger.hook, model.logger))
    return model, model


class Keeper(Net):
    def __init__(self):
        super().__init__()
        self.recent = collections.deque([torch.ones(2, requires_grad=True) * 2], maxlen=1)
        self.notes = {"lock": threading.Lock(), "calls": []}

    def forward(self, x):
        self.recent.append(x * 2)
        self.notes["calls"].append(1)
        return super().forward(x)


class Clamping(Net):
    def forward(self, x):
        self.a.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def scripted_child(script):
    model = Net()
    model.bn = script(nn.Sequential(nn.BatchNorm1d(8), nn.GELU()))
    return model, model


def twice(model, wrap=lambda model: model):
    return model, wrap(model)


def trace(module):
    return torch.jit.trace(module, torch.randn(16, 8), check_trace=False)


REACHED = {
    "patched forward": patched_forward,
    "lambda block": lambda_block,
    "default argument": default_argument,
    "method with a closure": method_with_a_closure,
    "closure": lambda: twice(Net(), lambda model: lambda x: model(x)),
    "forward": lambda: twice(Net(), lambda model: model.forward),
    "method": lambda: twice(Net(), lambda model: model.encode),
    "partial": lambda: twice(Net(), lambda model: functools.partial(Net.encode, model)),
    "global": through_a_global,
    "object": through_an_object,
    "hooks that store": lambda: twice(Features()),
    "hooks with a lock": awkward_hooks,
    "containers": lambda: twice(Keeper()),
}
TORCHSCRIPT = {
    "scripted": lambda: twice(torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))),
    "traced": lambda: twice(trace(Net())),
    "scripted child": lambda: scripted_child(torch.jit.script),
    "traced child": lambda: scripted_child(trace),
}
REACHED |= TORCHSCRIPT if hasattr(torch.jit, "script") else {}  # PyTorch 2.16 has removed it


def snapshot(model):
    held = [vars(model).get(name) for name in ("feats", "recent")]
    held += [getattr(model, "notes", {}).get("calls"), getattr(getattr(model, "logger", None), "seen", None)]
    values = {name: it.clone() for name, it in model.state_dict().items()}
    return values, [it.grad for it in model.parameters()], [list(map(id, it or ())) for it in held]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", REACHED)
def test_a_model_is_judged_and_unchanged_however_it_is_reached(name, dtype, device, weight_class):
    model, subject = REACHED[name]()
    before, state = snapshot(model), torch.get_rng_state()
    report = compare(subject, torch.ones(16, 8).cumsum(0).sin() + torch.eye(16, 8), f"{device}/{dtype}")
    # The gradient of a hook's own result does not come through the layer's output.
    unjudged = [(step.layer, step.phase) for step in report.unjudged]
    assert report.ok and unjudged == [("a", "backward")] * (name == "hooks that store"), report.diagnosis
    assert {step.dtype for step in report.steps} == {dtype}
    after = snapshot(model)
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1:] == before[1:] and torch.equal(state, torch.get_rng_state())


def test_a_layer_that_writes_its_weights_does_not_reach_the_users(device, weight_class):
    model = Clamping().to(device)
    before, address = copy.deepcopy(model.state_dict()), model.a.weight.data_ptr()
    compare(model, torch.randn(16, 8), device)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.a.weight.data_ptr() == address


@pytest.mark.parametrize("library", [nn, gl.nn], ids=["torch", "gradlab"])
@pytest.mark.parametrize("wrap", [lambda m: lambda x: m(x), lambda m: m.forward], ids=["closure", "forward"])
def test_a_function_gets_the_verdict_of_its_module(library, wrap):
    model, x = (
        library.Sequential(library.Linear(8, 8), library.Linear(8, 8)),
        np.full((4, 8), 100, np.float32),
    )
    model[1].weight.data[...] = 3e4 * (model[0].weight.data.sum(1) > 0)
    assert errors(compare(wrap(model), x, "cpu/float16")) == [("1", "forward", "overflow")]
    assert_judged_and_clean(compare(wrap(model), x, "cpu/float32"))


def test_a_function_of_two_modules_and_a_weight_names_them():
    encoder, decoder, scale = nn.Linear(8, 4), nn.Linear(4, 8), nn.Parameter(torch.ones(8))
    report = compare(lambda x: decoder(encoder(x)) * scale, torch.randn(3, 8), "cpu/bfloat16")
    assert_judged_and_clean(report)
    assert {step.layer for step in report.steps} == {"", "encoder", "decoder"}
    assert any("scale" in step.param_grads for step in report.steps)


@pytest.mark.parametrize("library", [nn, gl.nn], ids=["torch", "gradlab"])
def test_a_module_that_cannot_be_found_is_refused_before_it_runs(library, monkeypatch):
    norm = library.BatchNorm1d(8)
    monkeypatch.setattr(sys, "hidden_norm", norm, raising=False)
    x = torch.randn(4, 8) if library is nn else gl.randn(4, 8)
    with pytest.raises(ValueError, match=r"BatchNorm.* that gradlab cannot find"):
        compare(lambda x: sys.hidden_norm(x), x, "cpu/float32")
    assert float(abs(norm.running_mean).sum()) == 0
    assert compare(lambda x: library.LayerNorm(8)(x), x, "cpu/float32").ok


def test_a_loss_that_closes_over_the_weights_leaves_their_gradients(device):
    class Checkpointed(Net):
        def forward(self, x):
            return self.head(checkpoint(self.a, x, use_reentrant=True))

    model = Checkpointed()

    def loss(y):
        return y.square().mean() + 0.1 * sum(weight.square().sum() for weight in model.parameters())

    assert_judged_and_clean(compare(model, torch.randn(16, 8), device, loss=loss))
    assert all(weight.grad is None for weight in model.parameters())


class Flex(nn.Linear):
    def forward(self, x):
        q = super().forward(x).view(1, 1, 16, 16)
        return flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: score + (i - j) / 16)


class Branching(Net):
    def forward(self, x):
        return self.head(torch.cond(x.sum() > 0, lambda x: self.a(x).sin(), lambda x: x.cos(), (x,)))


class Mapped(Net):
    def forward(self, x):
        return self.head(torch.vmap(lambda row: self.a(row).tanh())(x))


class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("edges", torch.eye(16).roll(1, 0).to_sparse())

    def forward(self, x):
        return self.head(self.edges.to_dense() @ self.a(x))


class Noisy(Net):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        noise = torch.randn(x.shape, generator=self.generator, dtype=x.dtype)
        return self.head(self.a(x) + noise.to(x.device))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("make", [Branching, Mapped, Sparse, Noisy])
def test_unusual_ops_are_judged(make, dtype, device):
    model = make()
    state = getattr(model, "generator", torch.Generator()).get_state()
    report = compare(model, torch.randn(16, 8), f"{device}/{dtype}")
    assert_judged_and_clean(report)
    assert report.steps[1].output.total < 0.01
    assert torch.equal(state, getattr(model, "generator", torch.Generator()).get_state())


def test_flex_attention_raises_no_alarm(device):
    model = Flex(8, 16).requires_grad_(device != "cpu")
    with warnings.catch_warnings(action="ignore"):
        report = compare(model, torch.randn(16, 8), f"{device}/float16")
    assert report.ok and report.steps, report.diagnosis


def test_a_packed_sequence_and_a_list_of_records_are_one_argument(device):
    packed = pack_padded_sequence(torch.randn(5, 3, 8), [5, 3, 2])
    assert_judged_and_clean(compare(nn.GRU(8, 8), packed, f"{device}/float32"))
    model = nn.Sequential(Fn(lambda records: torch.stack([it["x"] for it in records])), nn.Linear(8, 2))
    assert_judged_and_clean(compare(model, [{"x": torch.randn(8)}, {"x": torch.randn(8)}], device))


def test_a_mixture_of_experts_is_judged(device):
    config = transformers.MixtralConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4
    )
    config.num_key_value_heads, config.num_local_experts = 2, 4
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")
    words = torch.randint(64, (2, 16))
    assert_judged_and_clean(compare(model, {"input_ids": words, "labels": words}, f"{device}/float32"))


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="it came in PyTorch 2.10")
def test_a_grouped_product_is_replayed_with_its_backward(device):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(2, 16, 16))

        def forward(self, x):
            ends = torch.tensor([8, 24], dtype=torch.int32, device=x.device)
            return torch.nn.functional.grouped_mm(x, self.weight.mT, offs=ends)

    model = nn.Sequential(nn.Linear(16, 16), Experts())
    report = compare(model, torch.randn(24, 16), f"{device}/float32", against=f"{device}/float64")
    assert_judged_and_clean(report)
    assert not report.notes


def test_a_recurrent_layer_with_dropout_is_judged(device):
    assert_judged_and_clean(compare(nn.LSTM(8, 8, 2, dropout=0.1), torch.randn(5, 3, 8), device))


@pytest.mark.parametrize(
    ("model", "x", "words"),
    [
        (nn.Sequential(nn.LazyLinear(4)), torch.ones(2, 8), "`0` has no values yet: it is a lazy module"),
        (nn.Linear(8, 4, device="meta"), torch.ones(2, 8), "on the meta device"),
        (nn.Linear(8, 4), torch.ones(2, 8, device="meta"), "on the meta device"),
        (nn.Linear(8, 4), torch.ones(2, 8).to_sparse(), "a sparse tensor"),
    ],
    ids=["lazy", "meta model", "meta input", "sparse input"],
)
def test_what_has_no_values_is_named(model, x, words):
    with pytest.raises((TypeError, ValueError), match=words):
        compare(model, x, "cpu")


@pytest.mark.parametrize("on", [torch.float16, np.float16, np.dtype("float16")], ids=repr)
def test_a_dtype_object_is_a_configuration(on):
    assert compare(nn.Linear(8, 4), torch.ones(2, 8), on).on.dtype == "float16"


@pytest.mark.parametrize("method", ["value", "gradient"])
def test_a_failure_of_gradlabs_own_is_no_crash_of_the_model(method, monkeypatch):
    monkeypatch.setattr(CapturePolicy, method, lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match=r"gradlab itself failed.*ZeroDivisionError"):
        compare(Net(), torch.randn(16, 8), "cpu")
