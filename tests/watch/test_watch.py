import copy
import gc
import pickle
import sys
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlab as gl
from gradlab.examples.faulty_layers import Length
from gradlab.frameworks.torch import guard
from tests.compare.torch_faults import Fn
from tests.ranks import leaves_its_group
from tests.watch.loops import at_step, batches, naive_softplus, network, train, weights


def test_a_late_fault_is_caught_at_its_step_and_layer(tmp_path, device):
    model = network(device, naive_softplus())
    twin = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(1)
    with (
        pytest.raises(gl.TrainingFault, match="step 317 had a NaN or Inf in forward") as caught,
        gl.watch(model, optimizer, folder=tmp_path),
    ):
        train(model, optimizer, batches(400, device, at_step(317, 100.0)))
    culprit = caught.value.report.culprit
    assert caught.value.path.exists()
    assert (caught.value.step, culprit.layer, culprit.cause) == (317, "0", "overflow")
    assert [finding.layer for finding in caught.value.report.findings] == ["0"]
    torch.manual_seed(1)
    train(twin, torch.optim.Adam(twin.parameters()), batches(317, device))
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def test_the_diagnosis_has_that_steps_dropout_masks(tmp_path, device):
    # The square root fails only in a step where dropout removes a whole row.
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 12), nn.Dropout(0.5), Fn(lambda x: (x * x).sum(1, keepdim=True).sqrt())
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pytest.raises(gl.TrainingFault) as caught, gl.watch(model, optimizer, folder=tmp_path):
        train(model, optimizer, batches(3000, device), lambda output, _: output.mean())
    culprit = caught.value.report.culprit
    assert caught.value.step > 5 and (culprit.layer, culprit.phase, culprit.cause) == (
        "2",
        "backward",
        "singularity",
    )


def test_a_wrapped_loss_is_diagnosed_too(tmp_path):
    model = network().eval()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pytest.raises(gl.TrainingFault) as caught, gl.watch(model, optimizer, folder=tmp_path) as watch:
        loss = watch.loss(lambda output, target: F.nll_loss(output.softmax(1).log(), target))
        train(model, optimizer, batches(50, spoil=at_step(30, 5000.0)), loss)
    assert (caught.value.step, caught.value.report.culprit.layer) == (30, "loss")


def test_a_spike_is_reported_and_earlier_files_stay(tmp_path):
    (tmp_path / "gradlab-step60.gradlab").write_text("mine")
    model = nn.Linear(8, 3)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with (
        pytest.warns(RuntimeWarning, match="step 60 had a gradient spike"),
        gl.watch(model, optimizer, folder=tmp_path) as watch,
    ):
        train(model, optimizer, batches(70, spoil=at_step(60, 1e4)))
    [finding] = gl.load(tmp_path / "gradlab-step60-1.gradlab").findings
    assert (
        watch.findings == [finding] and finding.cause == "spike" and (watch.fault, watch.step) == (None, 69)
    )
    assert (tmp_path / "gradlab-step60.gradlab").read_text() == "mine"


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_skipped_steps_are_no_alarm(fused, tmp_path, device):
    model, scaler = network(device), torch.amp.GradScaler(device, init_scale=2.0**24, growth_interval=5)
    optimizer, scales = torch.optim.Adam(model.parameters(), fused=fused), []
    with gl.watch(model, optimizer, folder=tmp_path, every=3) as watch:
        for x, y in batches(60, device):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
    assert sum(np.diff(scales) < 0) > 5 and watch.fault is None


def test_a_fault_in_an_accumulated_batch_is_not_lost(tmp_path):
    model = nn.Sequential(nn.Linear(8, 4, bias=False), Fn(lambda x: x.square().sum(1).sqrt()))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pytest.raises(gl.TrainingFault) as caught, gl.watch(model, optimizer, folder=tmp_path):
        for step, (x, _) in enumerate(batches(12, spoil=lambda step, x: x * (step != 5))):
            model(x).mean().backward()
            if step % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
    assert (caught.value.step, caught.value.report.culprit.cause) == (5, "singularity")


def test_watching_changes_no_bit_and_leaves_nothing_behind(tmp_path, device):
    results = []
    for watched in (False, True):
        model = network(device)
        optimizer, attributes = (
            torch.optim.Adam(model.parameters()),
            [set(vars(it)) for it in model.modules()],
        )
        with gl.watch(model, optimizer, folder=tmp_path, every=2) if watched else nullcontext():
            train(model, optimizer, batches(30, device))
            saved = pickle.loads(pickle.dumps(model)).eval()
        assert [set(vars(it)) for it in model.modules()] == attributes
        results.append(
            (weights(model), saved(torch.ones(2, 8, device=device)).tolist(), torch.rand(1).item())
        )
    assert results[0] == results[1]


def test_figures_are_right_and_memory_is_flat(tmp_path):
    def tensors():
        gc.collect()
        return sum(type(it) is torch.Tensor for it in gc.get_objects())

    model = network(middle=Fn(lambda x: x * 1e-4)).half()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with gl.watch(model, optimizer, folder=tmp_path, every=1, keep=5) as watch:
        train(model, optimizer, batches(10, spoil=lambda _, x: x.half()))
        early = tensors()
        train(model, optimizer, data := list(batches(60, spoil=lambda _, x: x.half())))
        scaled = np.array((data[-1][0] * 1e-4).tolist())
        del data
        assert tensors() <= early and len(watch.history) == 5
    size, nonzero = watch.history[-1].activations["0"], abs(scaled[scaled != 0])
    assert size.rms == pytest.approx(np.sqrt(np.mean(scaled**2)))
    assert size.headroom == pytest.approx(65504 / nonzero.max())
    assert size.underflow == pytest.approx(np.mean(nonzero < 2**-14))
    assert set(watch.history[-1].gradients) == set("12345")


@pytest.mark.parametrize("side_stream", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_figures_are_of_each_layers_own_values(dtype, side_stream, tmp_path, device):
    # Each result is overwritten, or freed, before the figures are read.
    layers = nn.Conv2d(3, 64, 1), nn.ReLU(inplace=True), Fn(lambda x: (3 * x).transpose(1, 3)), Fn(torch.sin)
    model = nn.Sequential(*layers).to(device, dtype, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    x = torch.randn(8, 3, 32, 32).to(device, dtype, memory_format=torch.channels_last)
    outputs = [model[0](x)]
    for layer in (torch.relu, *layers[2:]):
        outputs.append(layer(outputs[-1]))
    gradients = torch.autograd.grad(outputs[-1].sum(), outputs)
    stream = torch.cuda.Stream() if side_stream and device != "cpu" else None
    if stream:
        torch.cuda.synchronize()
    with torch.cuda.stream(stream), gl.watch(model, optimizer, folder=tmp_path, every=1) as watch:
        train(model, optimizer, [(x, None)] * 3, lambda output, _: output.sum())
    assert [sample.step for sample in watch.history] == [0, 1, 2]
    for sample in watch.history:
        for sizes, tensors in ((sample.activations, outputs), (sample.gradients, gradients)):
            for name, tensor in zip("0123", tensors, strict=True):
                exact = tensor.detach().double()
                assert sizes[name].rms == pytest.approx(exact.square().mean().sqrt().item())
                assert sizes[name].headroom == pytest.approx(
                    torch.finfo(dtype).max / exact.abs().max().item()
                )


@pytest.mark.parametrize("infinity", [-np.inf, np.inf])
def test_an_inner_infinity_that_reaches_no_weight_only_shows_in_the_figures(infinity, tmp_path, device):
    fill = Fn(lambda x: x.index_fill(1, torch.tensor([0], device=x.device), infinity))
    model = nn.Sequential(nn.Linear(8, 3), fill, nn.Sigmoid()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with gl.watch(model, optimizer, folder=tmp_path) as watch:
        train(model, optimizer, batches(2, device))
    assert (watch.history[0].activations["1"].headroom > 0) == (infinity < 0)


class Growing(nn.Module):
    """Its buffer is one longer at each step. It overflows once that is 12."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, x):
        y = x * (self.seen.sum() == 12).to(x.dtype).mul(100).exp()
        self.seen = F.pad(self.seen, (0, 1), value=1)
        return y


def test_the_diagnosis_has_that_steps_buffers_though_they_change_shape(tmp_path, device):
    model = network(device, Growing())
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pytest.raises(gl.TrainingFault) as caught, gl.watch(model, optimizer, folder=tmp_path):
        train(model, optimizer, batches(20, device))
    assert (caught.value.step, caught.value.report.culprit.layer) == (12, "0")


@pytest.mark.gpu
def test_an_ordinary_step_waits_for_its_own_figures_only(tmp_path, monkeypatch):
    events, wait = [], torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: events.append(wait(event)))
    monkeypatch.setattr(guard, "is_busy", lambda weight: False)
    model, data = network("cuda"), list(batches(9, "cuda"))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with gl.watch(model, optimizer, folder=tmp_path), warnings.catch_warnings(record=True) as waits:
        train(model, optimizer, data[:3])  # these are inspected
        events.clear()
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            train(model, optimizer, data[3:])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 0
    assert len(events) == 2 * 6  # for the gradients, and later for the weights


def test_a_gradlab_model_is_watched_alike(tmp_path, device):
    model = gl.nn.Chain(gl.nn.Linear(8, 4, bias=False), Length()).to(device)
    optimizer = gl.optim.SGD(model.parameters(), lr=1e-3)
    with pytest.raises(gl.TrainingFault) as caught, gl.watch(model, optimizer, folder=tmp_path):
        for x, _ in batches(300, spoil=lambda step, x: x * (step != 211)):
            optimizer.zero_grad()
            model(gl.tensor(x.numpy(), device=device)).mean().backward()
            optimizer.step()
    assert (caught.value.step, caught.value.report.culprit.layer) == (211, "1")
    assert np.isfinite(model[0].weight.numpy()).all() and "step" not in vars(optimizer)


@leaves_its_group
def run_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(network(middle=naive_softplus()))
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    try:
        with gl.watch(model, optimizer, folder=folder):
            train(model, optimizer, batches(60, spoil=at_step(41, 100.0) if rank else None, seed=rank))
    except gl.TrainingFault as fault:
        (folder / f"{rank}.txt").write_text(f"{fault.step} {fault.rank} {fault.report is not None}")


def test_the_report_names_the_rank_where_the_fault_began(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    assert [(tmp_path / f"{rank}.txt").read_text() for rank in (0, 1)] == ["41 1 False", "41 1 True"]
    [path] = tmp_path.glob("*.gradlab")
    report = gl.load(path)
    assert (report.environment["rank"], report.culprit.layer) == ("1", "0") and "rank 1 of 2" in report.notes[
        0
    ]
