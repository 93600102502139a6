"""The watch in the loops and trainers that people use, and its judgement of the update."""

import copy
import io
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlab as gl
from tests.watch.loops import (
    at_step,
    batches,
    is_finite,
    naive_softplus,
    network,
    rooted,
    train,
    weights,
    zero_at,
)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_a_closures_nan_is_stopped_before_the_update(kind, tmp_path):
    model = rooted()
    optimizer = kind(model.parameters(), 1e-3)
    with pytest.raises(gl.TrainingFault) as caught, gl.watch(model, optimizer, folder=tmp_path):
        for x, _ in batches(9, spoil=zero_at(5)):
            optimizer.step(lambda x=x: (optimizer.zero_grad(), (loss := model(x).mean()).backward(), loss)[2])
    assert is_finite(model) and caught.value.report.culprit.layer == "1"
    assert not caught.value.inputs.any() and not np.load(caught.value.path.with_suffix(".npz"))["input"].any()


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.head = rooted(), nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.net(x))

    def loss(self, x):
        return self.head(self.net(x)).mean()


def compiled_in_place(model):
    model.compile(backend="aot_eager")
    return model


WAYS = {
    "forward": lambda model: lambda x: model.forward(x),
    "method": lambda model: model.loss,
    "child": lambda model: lambda x: model.net(x),
    "compiled in place": compiled_in_place,
    "compiled round it": lambda model: torch.compile(model, backend="aot_eager"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_fault_is_caught_however_the_loop_enters_the_model(way, tmp_path):
    torch.compiler.reset()
    model = Wrapper()
    call, optimizer = WAYS[way](model), torch.optim.SGD(model.parameters(), 1e-3)
    attributes = [set(vars(it)) for it in model.modules()]
    with pytest.raises(gl.TrainingFault) as caught, gl.watch(model, optimizer, folder=tmp_path):
        train(call, optimizer, batches(9, spoil=zero_at(5)), lambda output, _: output.mean())
    fault = caught.value
    assert (fault.step, fault.optimizer_step, fault.report.culprit.phase) == (5, 5, "backward")
    assert (fault.report.culprit.layer, fault.report.culprit.cause) == ("net.1", "singularity")
    assert is_finite(model) and [set(vars(it)) for it in model.modules()] == attributes


def test_updates_with_no_forward_pass_are_told_of(tmp_path):
    model = nn.Linear(8, 3)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with (
        pytest.warns(RuntimeWarning, match="no forward pass"),
        pytest.raises(gl.TrainingFault, match="step 3 had"),
        gl.watch(model, optimizer, folder=tmp_path),
    ):
        train(lambda x: x @ model.weight.T, optimizer, batches(9, spoil=at_step(3, np.nan)))


def test_the_buffers_are_as_before_the_step_and_a_lost_folder_loses_nothing(tmp_path):
    model = network(middle=naive_softplus())
    optimizer, data = torch.optim.SGD(model.parameters(), 1e-3), list(batches(4, spoil=at_step(3, 100.0)))
    with (
        pytest.raises(gl.TrainingFault, match="could not be saved") as caught,
        gl.watch(model, optimizer, folder=tmp_path / "gone"),
    ):
        train(model, optimizer, data[:3])
        before = weights(model)
        (tmp_path / "gone").rmdir()
        train(model, optimizer, data[3:])
    assert weights(model) == before and caught.value.report.culprit.layer == "0"


def test_a_wrapped_loss_takes_options_and_a_reshaped_output(tmp_path):
    model = nn.Sequential(nn.Linear(8, 3), nn.Unflatten(0, (4, 4)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pytest.raises(gl.TrainingFault) as caught, gl.watch(model, optimizer, folder=tmp_path) as watch:
        loss = watch.loss(
            lambda output, target, **options: F.nll_loss(output.softmax(1).log(), target, **options)
        )
        data = batches(9, spoil=at_step(4, 5000.0))
        train(model, optimizer, data, lambda output, y: loss(output.view(-1, 3), y, ignore_index=7))
    assert caught.value.report.culprit.layer == "loss" and caught.value.report.culprit.cause != "crash"


def test_a_model_that_is_saved_meanwhile_needs_no_gradlab(tmp_path):
    model = nn.Sequential(nn.Linear(8, 3))
    with gl.watch(model, torch.optim.SGD(model.parameters(), 1e-3), folder=tmp_path):
        torch.save(model, file := io.BytesIO())
    assert b"gradlab" not in file.getvalue()
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False)(torch.ones(8)).shape == (3,)


def test_a_spike_names_its_row_and_its_weights(tmp_path):
    model = nn.Sequential(nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    data = batches(40, spoil=lambda step, x: x * (1 + 1e4 * (step == 30) * (torch.arange(16) == 11))[:, None])
    with (
        pytest.raises(gl.TrainingFault, match=r"`0.weight` accounts for 100%.*not rounding.*row 11 is"),
        gl.watch(model, optimizer, folder=tmp_path, stop_on_spike=True),
    ):
        train(model, optimizer, data, lambda output, _: output.square().mean())


# The update


@pytest.mark.parametrize(("last", "spike"), [(2.0, False), (4.0, True)])
def test_gradients_as_large_as_the_run_has_had_are_no_spike(last, spike, tmp_path):
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with (
        warnings.catch_warnings(action="ignore"),
        gl.watch(model, optimizer, folder=tmp_path) as watch,
    ):
        for norm in [50.0] * 20 + [1.0] * 10 + [1e-3] * 100 + [last]:
            optimizer.zero_grad()
            model(torch.tensor([[norm]])).sum().backward()
            optimizer.step()
    assert [finding.cause for finding in watch.findings] == ["spike"] * spike


def mlp(dtype, device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 3)).to(
        device, dtype
    )


def watched(model, optimizer, folder, steps=3, every=1):
    weight = next(model.parameters())
    with (
        warnings.catch_warnings(record=True) as told,
        gl.watch(model, optimizer, folder=folder, every=every) as watch,
    ):
        warnings.simplefilter("always")
        train(model, optimizer, batches(steps, weight.device, lambda _, x: x.to(weight.dtype)))
    assert len(told) == len(watch.findings) and all(it.phase == "update" for it in watch.findings)
    return watch.findings


def test_an_epsilon_that_is_zero_stops_the_update(tmp_path, device):
    model = mlp(torch.float16, device)
    before = weights(model)
    with pytest.raises(gl.TrainingFault, match=r"Adam's step.*eps of 1e-8 rounds to 0 in float16") as caught:
        watched(model, torch.optim.Adam(model.parameters()), tmp_path)
    report = gl.load(caught.value.path)
    assert (report.culprit.phase, report.culprit.cause) == ("update", "underflow") and weights(
        model
    ) == before
    assert all(it.worked for it in report.culprit.remedies) and "eps" in report.to_html()
    assert gl.load(Path(__file__).parents[1] / "report/version2.gradlab").culprit.phase == "update"


def test_a_second_moment_that_underflows(tmp_path, device):
    model = mlp(torch.float16, device)
    [finding, *_] = watched(model, torch.optim.Adam(model.parameters(), eps=1e-7), tmp_path, steps=1)
    assert finding.cause == "underflow" and "`exp_avg_sq`" in finding.evidence


def test_updates_that_round_away(tmp_path, device):
    model = mlp(torch.bfloat16, device)
    optimizer, before = torch.optim.AdamW(model.parameters(), 2e-5), copy.deepcopy(model)
    [finding] = watched(model, optimizer, tmp_path, steps=1)
    pairs = [(a == b)[a.grad != 0] for a, b in zip(model.parameters(), before.parameters(), strict=True)]
    assert float(finding.evidence.partition("%")[0]) == pytest.approx(
        100 * torch.cat(pairs).float().mean().item(), abs=4
    )
    assert finding.cause == "precision_loss" and finding.remedies[0].worked


def test_gradlabs_own_optimizer_is_judged_too(tmp_path):
    model = gl.nn.Linear(8, 64).to(dtype="bfloat16")
    optimizer = gl.optim.Adam(model.parameters(), lr=1e-5)
    with pytest.warns(RuntimeWarning, match="update is lost"), gl.watch(model, optimizer, folder=tmp_path):
        model(gl.randn(4, 8, dtype="bfloat16")).mean().backward()
        optimizer.step()


@pytest.mark.parametrize("unscaled", [True, False])
def test_gradients_that_are_clipped_while_scaled(unscaled, tmp_path, device):
    model, scaler = mlp(torch.float32, device), torch.amp.GradScaler(device, init_scale=4096.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (
        warnings.catch_warnings(action="ignore"),
        gl.watch(model, optimizer, folder=tmp_path, every=2) as watch,
    ):
        for x, y in batches(5, device):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            if unscaled:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
    assert ["clipped while scaled" in it.evidence for it in watch.findings] == [True] * (not unscaled)


@pytest.mark.parametrize("passes", [8, 1024])
def test_many_gradients_summed_in_bfloat16(passes, tmp_path):
    model = nn.Linear(8, 3).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with (
        warnings.catch_warnings(action="ignore"),
        gl.watch(model, optimizer, folder=tmp_path, spike=None) as watch,
    ):
        for x, y in batches(passes):
            (F.cross_entropy(model(x.bfloat16()), y) / passes).backward()
        optimizer.step()
    assert [it.cause for it in watch.findings] == ["accumulation"] * (passes > 8)


def train_with(name, dtype, rate, folder=None, device="cpu", steps=12):
    """By closures, which every optimizer takes. Returns the weights, and what a watch warned of."""
    torch.manual_seed(0)
    table = nn.Embedding(40, 30, sparse=name == "SparseAdam")
    layers = [] if table.sparse else [nn.Tanh(), nn.Linear(30, 600, bias=False)]
    model = nn.Sequential(table, *layers).to(device, dtype)
    optimizer = OPTIMIZERS[name](model.parameters(), rate)
    words = torch.randint(30, (steps, 16), device=device)

    def closure(batch):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(batch).float(), batch)).backward()
        return loss

    watching = gl.watch(model, optimizer, folder=folder, every=3, spike=None) if folder else nullcontext()
    with warnings.catch_warnings(record=True, action="always") as told, watching:
        for batch in words:
            optimizer.step(partial(closure, batch))
    return weights(model), [str(it.message) for it in told if "gradlab" in it.filename or "update" in str(it)]


class Listed(torch.optim.Optimizer):
    """It keeps its weights and a count in attributes of its own."""

    def __init__(self, params, lr):
        self.weights, self.count = list(params), {"steps": 0}
        super().__init__(self.weights, {"lr": lr})

    def step(self, closure=lambda: None):
        closure()
        self.count["steps"] += 1
        for weight in self.weights:
            weight.data -= self.defaults["lr"] / self.count["steps"] * weight.grad


class Wrapping(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {})
        self.inner = torch.optim.Adam(self.param_groups, lr)

    def step(self, closure=None):
        return self.inner.step(closure)


STOCK = {
    name: it
    for name, it in vars(torch.optim).items()
    if isinstance(it, type) and issubclass(it, torch.optim.Optimizer) and name != "Optimizer"
}
OPTIMIZERS = STOCK | {"Listed": Listed, "Wrapping": Wrapping}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_healthy_training_has_no_finding_and_keeps_its_bits(name, tmp_path, device):
    trained, told = train_with(name, torch.float32, 1e-3, tmp_path, device)
    assert trained == train_with(name, torch.float32, 1e-3, device=device)[0]
    assert not told


def test_an_optimizer_that_cannot_be_replayed_is_told_of(tmp_path):
    [told] = train_with("Wrapping", torch.bfloat16, 1e-2, tmp_path)[1]
    assert "could not judge the updates of Wrapping" in told and "would modify the Adam" in told


@pytest.mark.parametrize("name", [*STOCK, "Listed"])
def test_every_optimizer_is_judged(name, tmp_path):
    _, told = train_with(name, torch.bfloat16, 1e-5, tmp_path, steps=1)
    assert any("update is lost" in it for it in told), told


def test_a_gan_with_two_optimizers(tmp_path):
    nets = nn.ModuleDict({"g": nn.Linear(8, 8, bias=False), "d": rooted()})
    optimizers = [torch.optim.Adam(it.parameters()) for it in nets.values()]
    with pytest.raises(gl.TrainingFault) as caught, gl.watch(nets, optimizers, folder=tmp_path):
        for x, _ in batches(9, spoil=zero_at(5)):
            for sign, optimizer in zip((1, -1), optimizers, strict=True):
                optimizer.zero_grad()
                (sign * nets.d(nets.g(x)).mean()).backward()
                optimizer.step()
    assert (caught.value.optimizer_step, caught.value.report.culprit.layer) == (5, "d.1") and is_finite(nets)
