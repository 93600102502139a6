"""Layers may resize their storages, and so may the user after gradlab has looked at a tensor."""

import pytest
import torch
from torch import nn

import gradlab as gl
from gradlab.backend.torch_bridge import array_of
from gradlab.frameworks import modules
from gradlab.frameworks.protocols import OpHooks
from gradlab.frameworks.torch import Torch
from tests.compare.models import assert_judged_and_clean, compare, randn
from tests.compare.torch_faults import Fn


def exp_that_frees_its_input(restores):
    class Offloading(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y, ctx.x, ctx.size = x.exp(), x.data, x.untyped_storage().nbytes()
            ctx.save_for_backward(x.to("cpu", copy=True))
            x.untyped_storage().resize_(0)
            return y

        @staticmethod
        def backward(ctx, grad):
            ctx.x.untyped_storage().resize_(ctx.size)
            if restores:
                ctx.x.copy_(ctx.saved_tensors[0])
            return grad * ctx.x.exp()

    return Fn(Offloading.apply)


def freeing_a_temporary(x):
    doubled = x * 2
    result = doubled + 1
    doubled.untyped_storage().resize_(0)
    return result


def freeing_the_input(x):
    result = x * 2
    x.untyped_storage().resize_(0)
    return result


class Workspace(nn.Module):
    """Its workspace has memory only during a call."""

    def __init__(self):
        super().__init__()
        self.scratch = torch.empty(8)
        self.scratch.untyped_storage().resize_(0)

    def forward(self, x):
        self.scratch.untyped_storage().resize_(self.scratch.nbytes)
        result = x + self.scratch.fill_(2).to(x)
        self.scratch.untyped_storage().resize_(0)
        return result


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peaks", torch.zeros(2))

    def forward(self, x):
        self.peaks.resize_(x.shape[1]).copy_(x.detach().amax(0))
        return x * 2


LAYERS = {
    "a temporary": lambda: Fn(freeing_a_temporary),
    "the input": lambda: Fn(freeing_the_input),
    "the input, until backward": lambda: exp_that_frees_its_input(restores=True),
    "a workspace": Workspace,
    "a buffer that grows": Growing,
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_resizes_is_judged(name, device):
    model = nn.Sequential(nn.Linear(8, 8), LAYERS[name](), nn.Linear(8, 2))
    assert_judged_and_clean(compare(model, randn(4096, 8), f"{device}/float32"))


def test_a_backward_that_reads_the_lost_values_is_a_fault(device):
    model = nn.Sequential(nn.Linear(8, 8), exp_that_frees_its_input(restores=False), nn.Linear(8, 2))
    report = compare(model, randn(16, 8), f"{device}/float32")
    assert (report.culprit.layer, report.culprit.phase) == ("1", "backward")


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_resizes_is_recorded(name, device):
    model, x = nn.Sequential(nn.Linear(8, 8), LAYERS[name]()).to(device), randn(4096, 8).to(device)
    runs = []
    for _ in range(2):
        model.zero_grad()
        with gl.record(model) as run:
            model(x).sum().backward()
        runs.append(run)
    assert_judged_and_clean(gl.diff(*runs))


@pytest.mark.parametrize(
    "resize",
    [
        lambda x: x.untyped_storage().resize_(0),
        lambda x: x.untyped_storage().resize_(2 * x.nbytes),
        lambda x: x.resize_(2 * x.numel()),
    ],
)
def test_an_array_stays_valid_when_a_run_resizes_its_tensor(resize, device):
    tensor = torch.ones(1 << 16, device=device)
    array = array_of(tensor)
    with Torch().running(device, None, eager=True), Torch().watching(OpHooks()):
        resize(tensor)
    others = [torch.zeros(1 << 16, device=device) for _ in range(4)]  # they would reuse freed memory
    assert array.sum() == array.size and not any(other.any() for other in others)


def recorded(model, x):
    with gl.record(model):
        model(x).sum().backward()


@pytest.mark.parametrize("look", [recorded, lambda model, x: compare(model, x, "cpu/float32")])
@pytest.mark.parametrize("heavy", [False, True])
def test_the_users_tensors_can_still_be_resized(look, heavy, monkeypatch):
    for limit in ("HEAVY", "LARGE_WEIGHT") if heavy else ():
        monkeypatch.setattr(modules, limit, 0)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), randn(16, 8)
    look(model, x)
    for tensor in (x, *model.parameters(), *model.buffers()):
        assert tensor.untyped_storage().resize_(0).nbytes() == 0
        tensor.untyped_storage().resize_(tensor.nbytes)
        assert tensor.detach().fill_(1).all()


def test_a_weight_or_input_without_memory_is_refused():
    model, x = nn.Linear(8, 8), randn(4, 8)
    x.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="resized to 0"):
        compare(model, x, "cpu/float32")
    model.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="resized to 0"):
        compare(model, randn(4, 8), "cpu/float32")
