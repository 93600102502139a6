"""A watch stops every NaN before the weights, is never blind in silence, and leaves the run as it was."""

import copy
import gc
import math
import random
import tempfile
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradlab as gl
from gradlab.watch import rerun
from tests.compare.torch_faults import Fn
from tests.watch.loops import at_step, batches, naive_softplus, network, train, weights


def caught(model, optimizer, loop, folder, **options):
    with pytest.raises(gl.TrainingFault) as raised, gl.watch(model, optimizer, folder=folder, **options):
        loop()
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert not raised.value.report.ok
    return raised.value


def with_sgd(model):
    return model, torch.optim.SGD(model.parameters(), 1e-2)


def test_children_are_still_watched_after_a_call_of_the_model(tmp_path, device):
    model, optimizer = with_sgd(network(device, nn.Sequential(nn.Linear(8, 8), naive_softplus())))

    def children(x):
        for layer in model:
            x = layer(x)
        return x

    def loop():
        with torch.no_grad():
            model(torch.ones(2, 8, device=device))
        train(children, optimizer, batches(9, device, at_step(6, 1e4)))

    fault = caught(model, optimizer, loop, tmp_path)
    assert (fault.step, fault.report.culprit.layer, fault.report.culprit.cause) == (6, "0.1", "overflow")


@pytest.mark.parametrize("way", ["normalised", "second backward", "outside"])
def test_a_nan_from_outside_the_models_backward_is_stopped(way, tmp_path, device):
    model, scale = network(device), nn.Parameter(torch.zeros((), device=device))
    optimizer = torch.optim.SGD([*model.parameters(), scale], 1e-2)

    def loop():
        for step, (x, y) in enumerate(batches(9, device)):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            (loss + scale.sqrt() if (way, step) == ("outside", 5) else loss).backward()
            if (way, step) == ("normalised", 5):
                model[5].bias.grad.zero_().div_(model[5].bias.grad.norm())
            if (way, step) == ("second backward", 5):
                (model[5].bias * 0).abs().sqrt().sum().backward()
            optimizer.step()

    fault = caught(model, optimizer, loop, tmp_path)
    words = "scale.sqrt()" if way == "outside" else "`5.bias`"
    assert fault.optimizer_step == 5 and words in fault.report.culprit.evidence and scale.isfinite()


def test_a_step_that_spoils_the_weights_says_that_it_was_applied(tmp_path):
    model, optimizer = with_sgd(network())
    with (
        pytest.raises(gl.TrainingFault, match="update was applied"),
        gl.watch(model, optimizer, folder=tmp_path),
    ):
        train(model, optimizer, batches(5))
        optimizer.param_groups[0]["lr"] = math.inf
        train(model, optimizer, batches(1))


def test_the_users_own_hook_may_clean_the_gradients(tmp_path):
    model, optimizer = with_sgd(nn.Linear(8, 3))
    optimizer.register_step_pre_hook(lambda *_: [w.grad.nan_to_num_() for w in model.parameters()] and None)
    with gl.watch(model, optimizer, folder=tmp_path) as watch:
        train(model, optimizer, batches(5, spoil=at_step(2, math.nan)))
    assert watch.fault is None and len(optimizer._optimizer_step_pre_hooks) == 1


def test_it_goes_on_watching_after_a_fault(tmp_path):
    model, optimizer = with_sgd(network())
    watch, steps = gl.watch(model, optimizer, folder=tmp_path), []
    for _ in range(2):
        with watch:
            for batch in batches(6, spoil=lambda step, x: x / (step % 3 != 1)):
                try:
                    train(model, optimizer, [batch])
                except gl.TrainingFault as fault:
                    steps.append(fault.step)
    assert steps == [1, 4, 7, 10] and all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_without_stopping_each_new_fault_is_one_warning(tmp_path):
    model, optimizer = with_sgd(network())
    start = copy.deepcopy(model.state_dict())
    with (
        warnings.catch_warnings(record=True) as told,
        gl.watch(model, optimizer, folder=tmp_path, stop=False),
    ):
        for _ in range(2):
            train(model, optimizer, batches(5, spoil=at_step(2, math.nan)))
            model.load_state_dict(start)
    assert [str(warning.message).split()[2] for warning in told] == ["2", "7"]


def test_an_unwrapped_loss_is_diagnosed_down_to_its_line(tmp_path, device):
    model, optimizer = with_sgd(network(device))
    shifts = iter([9, 9, 9, 0])

    def loss(output, y):
        return -torch.log(output + next(shifts)).mean()

    with (
        pytest.warns(RuntimeWarning, match="gradients are finite"),
        gl.watch(model, folder=tmp_path) as watch,
    ):
        train(model, optimizer, batches(4, device), loss)
    [culprit], line = watch.findings, loss.__code__.co_firstlineno + 1
    assert (culprit.layer, culprit.op, culprit.source) == ("loss", "log", f"test_safety.py:{line}")


@pytest.mark.parametrize("where", ["target", "`input`"])
def test_a_nan_in_the_data_is_named(where, tmp_path):
    model, optimizer = with_sgd(network())
    data = [(x, x[:, :3].clone()) for x, _ in batches(4)]
    data[3][where == "target"][2, 1] = math.nan
    culprit = caught(
        model, optimizer, lambda: train(model, optimizer, data, F.mse_loss), tmp_path
    ).report.culprit
    assert culprit.cause == "invalid_data" and f"{where} already holds 1 NaN" in culprit.evidence


def test_a_fix_is_tried_on_the_model_with_its_real_loss(tmp_path, device):
    torch.manual_seed(0)
    gate = Fn(lambda x: x * x / (1 + x * x))
    model, optimizer = with_sgd(nn.Sequential(nn.Linear(8, 8), gate, nn.Linear(8, 3)).to(device).half())
    data = [((x * (2000 if step == 3 else 1)).half(), y) for step, (x, y) in enumerate(batches(4, device))]
    with warnings.catch_warnings(action="ignore"):
        fault = caught(model, optimizer, lambda: train(model, optimizer, data), tmp_path)
    plain = gl.compare(model, data[3][0], f"{device}/float16", loss=F.cross_entropy, target=data[3][1])
    assert fault.report.culprit.remedies == plain.culprit.remedies and plain.culprit.remedies[0].worked


class Langevin(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1e-2})

    @torch.no_grad()
    def step(self, batch_size=None):
        for weight in self.param_groups[0]["params"]:
            weight -= 1e-2 * (weight.grad + torch.randn_like(weight) * np.random.rand() * random.random())


OPTIMIZERS = {"sgd": lambda p: torch.optim.SGD(p, 0.05, 0.9), "adam": torch.optim.Adam, "langevin": Langevin}
LAYERS = {
    "linear": lambda: nn.Linear(8, 8),
    "dropout": lambda: nn.Dropout(0.3),
    "norm": nn.LazyBatchNorm1d,
    "relu": lambda: nn.ReLU(inplace=True),
    "noise": lambda: Fn(lambda x: x + float(np.random.rand())),
}
HABITS = ["clip", "validate", "children", "accumulate", "autocast", "half", "device block", "spike", "copy"]


def run_random_loop(layers, kind, habits, watching):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    dtype = torch.bfloat16 if "half" in habits else torch.float32
    model = nn.Sequential(nn.Linear(8, 8), *(LAYERS[name]() for name in layers), nn.Linear(8, 3)).to(dtype)
    optimizer, outputs = OPTIMIZERS[kind](model.parameters()), []
    with warnings.catch_warnings(action="ignore"), watching(model, optimizer):
        for step, (x, y) in enumerate(batches(23 if "spike" in habits else 4)):
            optimizer.zero_grad()
            for part in torch.arange(16).chunk(1 + ("accumulate" in habits)):
                with (
                    torch.autocast("cpu", enabled="autocast" in habits),
                    torch.device("cpu") if "device block" in habits else nullcontext(),
                ):
                    output = x[part].to(dtype)
                    for layer in model if "children" in habits else [model]:
                        output = layer(output)
                (F.cross_entropy(F.dropout(output, 0.1), y[part]) * (1e5 if step == 22 else 1)).backward()
            if "clip" in habits:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(*[32] * (kind == "langevin"))
            if "validate" in habits:
                with torch.no_grad():
                    outputs.append(
                        (copy.deepcopy(model) if "copy" in habits else model)(x.to(dtype)).tolist()
                    )
    objects = [
        {key: type(value) for key, value in vars(part).items()} for part in (*model.modules(), optimizer)
    ]
    hooks = [len(weight._backward_hooks or ()) for weight in model.parameters()]
    draws = torch.rand(1).item(), np.random.rand(), random.random()
    return weights(model), outputs, objects, hooks, draws, torch._C._len_torch_function_stack()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(list(LAYERS)), max_size=4),
    st.sampled_from(list(OPTIMIZERS)),
    st.sets(st.sampled_from(HABITS)),
    st.booleans(),
)
def test_a_watched_loop_has_the_same_bits_random_state_and_objects(layers, kind, habits, is_given):
    entries = nn.Module.__call__, torch.Tensor.backward, torch.autograd.backward, torch.amp.GradScaler.step
    with tempfile.TemporaryDirectory() as folder:

        def watching(*pair):
            return gl.watch(*pair * is_given, folder=folder, every=2)

        watched = run_random_loop(layers, kind, habits, watching)
    assert watched == run_random_loop(layers, kind, habits, lambda *_: nullcontext())
    assert entries == (
        nn.Module.__call__,
        torch.Tensor.backward,
        torch.autograd.backward,
        torch.amp.GradScaler.step,
    )


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 3, dtype=torch.cfloat))

    def forward(self, x, file=None, target=None):
        return (x.cfloat() @ self.weight).abs()


def test_complex_weights_tracing_and_awkward_argument_names(tmp_path):
    model, optimizer = with_sgd(Awkward())

    def loop():
        assert torch.jit.trace(model, torch.ones(2, 8))(torch.ones(1, 8)).shape == (1, 3)
        assert "forward" not in vars(copy.deepcopy(model))
        train(lambda x: model(x, file=x, target=x), optimizer, batches(6, spoil=at_step(4, math.nan)))

    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        fault = caught(model, optimizer, loop, tmp_path)
    assert fault.optimizer_step == 4 and fault.path.with_suffix(".npz").exists()


def test_passes_that_backward_never_reaches_leave_nothing(tmp_path):
    def tensors():
        gc.collect()
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    model, optimizer = with_sgd(network())
    with gl.watch(model, optimizer, folder=tmp_path):
        counts, total = [], 0
        for steps in (5, 50):
            for x, y in batches(steps):
                F.cross_entropy(model(x), y).item()
            for x, y in batches(steps):  # nor does a loss that is kept with its graph
                optimizer.zero_grad()
                (loss := F.cross_entropy(model(x), y)).backward()
                optimizer.step()
                total += loss
            counts.append(tensors())
    assert counts[1] <= counts[0] + 8


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), torch.OutOfMemoryError("CUDA out of memory.")], ids=repr
)
def test_a_diagnosis_that_is_cut_short_leaves_nothing_behind(error, tmp_path, monkeypatch):
    def fail(self):
        raise error

    monkeypatch.setattr(rerun.Rerun, "compare", fail)
    (model, optimizer), call = with_sgd(network()), nn.Module.__call__
    expected = KeyboardInterrupt if isinstance(error, KeyboardInterrupt) else gl.TrainingFault
    with pytest.raises(expected) as raised, gl.watch(model, optimizer, folder=tmp_path):
        train(model, optimizer, batches(4, spoil=at_step(2, math.nan)))
    assert model[2].running_mean.isfinite().all() and nn.Module.__call__ is call
    assert "out of memory" not in str(raised.value)


def test_an_optimizer_whose_steps_cannot_be_seen_is_refused():
    class Handmade:
        def step(self): ...

    with pytest.raises(TypeError, match="cannot see the steps of a Handmade"):
        gl.watch(network(), Handmade())


def test_updates_by_hand_and_an_empty_block_are_told_of(tmp_path):
    model = network()
    with (
        pytest.warns(RuntimeWarning, match="no watched optimizer took a step"),
        gl.watch(model, folder=tmp_path),
    ):
        for x, y in batches(4):
            F.cross_entropy(model(x), y).backward()
            model[1].weight.data -= model[1].weight.grad
    with pytest.warns(RuntimeWarning, match="saw no call"), gl.watch(model, folder=tmp_path):
        pass


def test_a_scaler_that_skips_a_nan_loss_gives_a_diagnosis_and_goes_on(tmp_path):
    (model, optimizer), scaler = with_sgd(network(middle=naive_softplus())), torch.amp.GradScaler("cpu")
    with (
        pytest.warns(
            RuntimeWarning, match="scaler skipped the update. The model's running statistics are now"
        ),
        gl.watch(model, optimizer, folder=tmp_path) as watch,
    ):
        for x, y in batches(6, spoil=at_step(3, 100.0)):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert [(finding.layer, finding.cause) for finding in watch.findings] == [("0", "overflow")]


def test_compiled_code_is_not_compiled_again_while_it_is_watched(tmp_path):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model, optimizer = with_sgd(network())
    compiled, loss = torch.compile(model, backend=backend), torch.compile(F.cross_entropy, backend=backend)
    with warnings.catch_warnings(action="error", category=RuntimeWarning), gl.watch(folder=tmp_path, every=2):
        train(compiled, optimizer, batches(7), loss)
    assert len(graphs) == 2


def test_a_loss_that_uses_the_models_weights_is_followed(tmp_path):
    model, optimizer = with_sgd(network())
    with pytest.raises(gl.TrainingFault) as raised, gl.watch(model, optimizer, folder=tmp_path):
        for x, y in batches(2):
            penalty = F.cross_entropy(model(x), y)
            for weight in model.parameters():  # the norm's bias starts at zero
                penalty += weight.square().sum().sqrt()
            penalty.backward()
            optimizer.step()
    culprit = raised.value.report.culprit
    assert (culprit.layer, culprit.cause) == ("loss", "singularity") and "`2.bias`" in culprit.evidence


def test_a_nan_loss_in_an_early_micro_batch_is_told_of(tmp_path):
    model, optimizer = with_sgd(network())
    with pytest.warns(RuntimeWarning, match="step 1 had a NaN"), gl.watch(model, optimizer, folder=tmp_path):
        for step, (x, y) in enumerate(batches(3)):
            F.cross_entropy(model(x), y.fill_(-100) if step == 1 else y).backward()
        optimizer.step()
