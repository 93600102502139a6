"""The gradients that are judged are those that the model really got."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import gradlab as gl
from gradlab.capture import policy
from tests.compare.cases import errors
from tests.compare.models import assert_clean, compare, randn, wrong_tanh
from tests.compare.torch_faults import Fn


def tanh_with_workspace(library, shared):
    """It keeps its result in a dict, under one key or under one for each call."""
    workspace, native = {}, library is gl.nn

    class Tanh(gl.Function if native else torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.key = 0 if shared else len(workspace)
            workspace[ctx.key] = y = np.tanh(x) if native else x.tanh()
            return y * 1

        @staticmethod
        def backward(ctx, grad):
            return grad * (1 - workspace[ctx.key] ** 2)

    return lambda: (gl.nn.Lambda if native else Fn)(Tanh.apply)


@pytest.mark.parametrize("library", [nn, gl.nn], ids=["torch", "gradlab"])
@pytest.mark.parametrize("with_reference", [False, True])
@pytest.mark.parametrize("shared", [True, False])
def test_a_shared_workspace_is_an_error_at_the_layer_that_loses_its_values(library, shared, with_reference):
    tanh, first, second = tanh_with_workspace(library, shared), library.Linear(8, 8), library.Linear(8, 8)
    model = library.Sequential(first, tanh(), second, tanh())
    twin = library.Sequential(first, library.Tanh(), second, library.Tanh()) if with_reference else None
    report = compare(model, 2 * randn(16, 8).numpy(), "cpu/float32", reference_model=twin)
    assert errors(report) == [("1", "backward", "wrong_backward")] * shared and not report.unjudged
    if shared:
        assert report.whole.gradients > 0.1 if with_reference else report.whole.gradients is None


class Scale(nn.Module):
    """Its rule for the weight reads the input of the latest call."""

    def __init__(self, shared):
        super().__init__()
        self.weight, self.shared = nn.Parameter(1 + randn(256, 256) / 10), shared

    def forward(self, x):
        layer = self

        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight):
                ctx.save_for_backward(x, weight)
                layer.latest = [x.detach()]
                return x @ weight / 256

            @staticmethod
            def backward(ctx, grad):
                x, weight = ctx.saved_tensors
                return grad @ weight.T / 256, (layer.latest[0] if layer.shared else x).T @ grad / 256

        return Product.apply(x, self.weight)


@pytest.mark.parametrize("room", [policy.WEIGHT_GRADIENT_BYTES, 0], ids=["kept whole", "kept as a sketch"])
@pytest.mark.parametrize("shared", [True, False])
def test_a_weights_gradient_is_the_real_one_however_it_is_kept(shared, room, device, monkeypatch):
    monkeypatch.setattr(policy, "WEIGHT_GRADIENT_BYTES", room)
    layer = Scale(shared)
    report = compare(nn.Sequential(layer, nn.Tanh(), layer), randn(4, 256), f"{device}/float32")
    assert [(f.layer, f.call, f.cause) for f in report.findings] == [("0", 0, "wrong_backward")] * shared


def test_a_layer_that_overwrites_what_another_saved_is_the_culprit(device):
    def doubled(x):
        x.data.mul_(2)
        return x + 0

    report = compare(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), Fn(doubled)), randn(4, 8), device)
    assert errors(report)[0] == ("2", "forward", "mutation") and "1" not in [f.layer for f in report.findings]


HOOKS = {
    "NaN": (lambda g: g * float("nan"), False),
    "normalises a zero row": (lambda g: g / (g * 0).abs().sum(-1, keepdims=True), False),
    "halves": (lambda g: g / 2, True),
    "only looks": (lambda g: None, True),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_parameters_hook_is_a_step_of_its_own(name, device):
    model, (hook, sound) = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), HOOKS[name]
    model[0].weight.register_hook(hook)
    report = compare(model, randn(4, 8), f"{device}/float32")
    assert [(layer, phase) for layer, phase, _ in errors(report)] == [("0.weight", "backward")] * (not sound)
    assert not report.unjudged and model[0].weight.grad is None
    assert compare(model, randn(4, 8), f"{device}/float32", accept="0.weight").ok


@pytest.mark.parametrize(("factor", "expected"), [(float("nan"), ["0.weight"]), (0.5, [])])
def test_so_is_that_of_a_gradlab_parameter(factor, expected):
    model = gl.nn.Sequential(gl.nn.Linear(8, 8), gl.nn.Tanh())
    model[0].weight.register_hook(lambda g: g * factor)
    assert [layer for layer, _, _ in errors(compare(model, randn(4, 8).numpy(), "cpu"))] == expected


def test_a_hooks_step_shows_the_final_gradient():
    model, x = nn.Linear(8, 8), randn(4, 8)
    mask = (randn(8, 8) > 0).float()
    model.weight.register_hook(lambda g: g * mask)
    assert_clean(compare(model, x, "cpu/float16"))
    report = compare(model, x, "cpu/float32", loss=lambda y: y.square().sum())
    model(x).square().sum().backward()
    assert (report.steps[-1].layer, report.steps[-1].kind) == ("weight", "gradient hook")
    np.testing.assert_array_equal(report.tensors(report.steps[-1])["input"].tested, model.weight.grad)


@pytest.mark.parametrize(("dtype", "sound"), [("float16", False), ("float32", True)])
def test_a_hook_after_accumulation_may_overflow(dtype, sound, device):
    model = nn.Sequential(nn.Linear(8, 8))
    model[0].bias.register_post_accumulate_grad_hook(lambda p: p.grad.mul_(1e6).mul_(1e-6).numel() and None)
    report = compare(model, randn(4, 8), f"{device}/{dtype}")
    assert errors(report) == [("0.bias", "backward", "overflow")] * (not sound)


def test_a_hook_that_steps_an_optimizer_changes_no_weight():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizers = {weight: torch.optim.SGD([weight], lr=1.0) for weight in model.parameters()}

    def step(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
        weight.register_post_accumulate_grad_hook(step)
    before = copy.deepcopy(model.state_dict())
    assert_clean(compare(model, randn(4, 8), "cpu/float16"))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(bool((weight.grad == 1).all()) for weight in model.parameters())


@pytest.mark.parametrize(("factor", "sound"), [(-1.0, True), (float("inf"), False)])
def test_a_hook_on_an_output_belongs_to_the_layer_that_made_it(factor, sound, device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    model[1].register_forward_hook(lambda layer, x, y: y.register_hook(lambda g: g * factor) and None)
    report = compare(model, randn(4, 8), f"{device}/float32")
    assert [layer for layer, _, _ in errors(report)] == ["1"] * (not sound), report.diagnosis


class Twice(nn.Module):
    def __init__(self, steps=2):
        super().__init__()
        self.cell, self.steps = nn.Linear(8, 8), steps

    def forward(self, x):
        return sum(self.cell(x * (1 + step / self.steps)).float() for step in range(self.steps))


def test_calls_that_share_autocasts_copy_of_a_weight_each_get_their_gradient(device):
    report = compare(Twice(), randn(4, 8), gl.Config(device, autocast="bfloat16"))
    assert_clean(report)
    assert sum("weight" in step.param_grads for step in report.steps) == 2


@pytest.mark.parametrize(("dtype", "sound"), [("bfloat16", False), ("float32", True)])
def test_the_sum_of_many_calls_gradients_is_judged(dtype, sound):
    report = compare(Twice(400), randn(1, 8), f"cpu/{dtype}", loss=lambda y: y.sum())
    assert [(f.layer, f.cause) for f in report.findings if "adds up 400" in f.evidence] == [
        ("cell", "accumulation")
    ] * (not sound)


class InPlace(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.linear, self.flatten, self.relu, self.body = nn.Linear(8, 8), nn.Flatten(), nn.ReLU(True), body

    def forward(self, x):
        return self.body(self, x)


IN_PLACE = {
    "a layer's view of its input": lambda m, x: m.relu(m.flatten(m.linear(x).sin())) * 2,
    "one chunk": lambda m, x: (lambda h: m.relu(h[..., :4]) * h[..., 4:])(m.linear(x)),
    "a residual": lambda m, x: m.relu(m.linear(x).add_(x)),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_view_may_be_changed_in_place(name, device):
    report = compare(InPlace(IN_PLACE[name]), randn(3, 5, 8), f"{device}/float32")
    assert report.ok and not report.findings and report.whole.gradients < 1e-5, report.diagnosis


class Distance(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps

    def forward(self, x):
        return (
            (x.square().sum(-1, keepdim=True) + self.eps).sqrt() if self.eps else x.norm(dim=-1, keepdim=True)
        )


class ForceField(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.energy = nn.Sequential(
            nn.Linear(3, 8, bias=False), Distance(eps), nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 1)
        )

    def forward(self, positions):
        x = positions.detach().requires_grad_()
        energy = self.energy(x)
        return energy, -torch.autograd.grad(energy.sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("eps", [0.0, 1e-4])
def test_a_nan_in_a_second_derivative_is_blamed_on_its_layer(eps, device):
    x = randn(6, 3)
    x[2] = 0
    model = ForceField(eps)
    sum(part.sum() for part in model(x)).backward()
    assert bool(model.energy[0].weight.grad.isnan().any()) == (not eps)

    report = compare(model, x, f"{device}/float32")
    assert errors(report) == [("energy.1", "backward", "singularity")] * (not eps), report.diagnosis
    if eps:
        assert report.ok and report.whole.gradients < 1e-5
    else:
        assert "x.norm(" in report.culprit.evidence


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_modules_backward_hook_may_change_the_gradient(register):
    def hooked(layer, factor):
        getattr(layer, register)(lambda module, gradients, *_: (gradients[0] * factor,))
        return compare(nn.Sequential(nn.Linear(8, 8), layer), randn(4, 8), "cpu/float32")

    assert_clean(hooked(nn.Tanh(), 0.5))
    assert hooked(wrong_tanh(), 0.5).culprit.cause == "wrong_backward"
    culprit = hooked(nn.Tanh(), float("nan")).culprit
    assert (culprit.layer, culprit.op) == ("1", "mul") and "hook" in culprit.evidence


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda x: x.data, None])
def test_layers_that_backward_never_reaches_are_named(cut):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 4)

        def forward(self, x):
            return self.second((cut or torch.tanh)(self.first(x)))

    report = compare(Model(), randn(4, 8), "cpu/float32")
    assert [(f.layer, f.cause) for f in report.findings] == [("first", "no_gradient")] * bool(cut)
