"""A large model's reference run keeps only statistics.

Its report must be the one that a recorded run gives.
"""

import json

import pytest
import torch
from torch import nn

import gradlab as gl
from gradlab.capture import policy
from gradlab.compare.comparer import Comparer
from gradlab.compare.request import Request
from gradlab.frameworks import modules
from gradlab.replay import engine, reference
from gradlab.stats import readback
from tests.compare import cases
from tests.compare.architectures import ARCHITECTURES, MODELS
from tests.compare.models import compare, randn
from tests.compare.torch_faults import Residual


@pytest.fixture(params=["large", "heavy"])
def recorded(request, monkeypatch):
    """Makes every model count as large. Lists the reference runs that kept whole tensors all the same."""
    runs = []
    record = engine.Engine._record

    def counted(self, config, make_policy, **options):
        if options.get("like") is not None and type(make_policy()) is not policy.StatsOnly:
            runs.append(config)
        return record(self, config, make_policy, **options)

    monkeypatch.setattr(engine.Engine, "_record", counted)
    monkeypatch.setattr(engine, "LARGE", 0)
    if request.param == "heavy":
        monkeypatch.setattr(modules, "HEAVY", 0)
        monkeypatch.setattr(modules, "LARGE_WEIGHT", 0)
        monkeypatch.setattr(reference, "SMALLEST_WINDOW", 0)
        monkeypatch.setattr(policy, "WEIGHT_GRADIENT_BYTES", 0)
        monkeypatch.setattr(policy, "_SMALL", 0)
    return runs


@pytest.mark.parametrize("name", MODELS)
def test_the_figures_are_those_of_a_recorded_run(name, device, recorded, monkeypatch):
    model, inputs = MODELS[name]()
    on = gl.Config(device, "bfloat16", loss_scale=4)
    sketched = compare(model, inputs, on, against=f"{device}/float64")
    monkeypatch.setattr(engine, "LARGE", 2**62)
    whole = compare(model, inputs, on, against=f"{device}/float64")

    assert cases.errors(sketched) == cases.errors(whole)
    for mine, theirs in zip(sketched.steps, whole.steps, strict=True):
        for a, b in zip(mine.tensors, theirs.tensors, strict=True):
            where = mine.layer, mine.phase, a.name
            if b.reference and b.reference.rms > 1e-12:  # otherwise zero, but for float64's rounding
                assert (a.total, a.inherited) == pytest.approx((b.total, b.inherited), 0.06, 1e-9), where
                assert a.reference.largest == pytest.approx(b.reference.largest), where
                assert a.reference.nans == b.reference.nans, where


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_healthy_model_needs_no_recorded_reference(name, device, recorded):
    report = compare(*ARCHITECTURES[name](), f"{device}/float32")
    assert report.ok and not recorded
    assert all(tensor.total is not None for step in report.steps for tensor in step.tensors)


@pytest.mark.parametrize("name", cases.EXPECTED)
def test_a_buried_fault_is_still_blamed_alone(name, device, recorded):
    example, offset = cases.bury("torch", cases.load("torch", name, device=device))
    layer, phase, cause = cases.EXPECTED[name]
    assert cases.errors(cases.compare(example)) == [(cases.shifted(layer, offset), phase, cause)]


def test_a_toggle_keeps_the_reference_and_a_step_can_be_opened(recorded):
    model, x = nn.Linear(8, 4), randn(3, 8)
    comparer = Comparer(Request(model, x))
    first, second = (comparer.sides(gl.Config("cpu", it), gl.Config("cpu", "f64")) for it in ("f16", "bf16"))
    assert first.reference is second.reference and first.tested is not second.tested and not recorded
    report = comparer.report("cpu/bf16")
    opened = report.inspector.tensors(report.steps[0])["output"]
    torch.testing.assert_close(torch.as_tensor(opened.reference), model.double()(x.double()))


def test_a_value_that_a_child_only_passes_on_gets_its_gradient_once():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch, self.shortcut = Residual(nn.Linear(8, 8), nn.Dropout(0.0)), nn.Identity()

        def forward(self, x):
            return self.branch(x) + self.shortcut(x)

    model, x = Block(), randn(3, 8).requires_grad_()
    report = compare(model, x, "cpu/float32", loss=lambda y: y.square().sum())
    [step] = [it for it in report.steps if (it.layer, it.phase) == ("", "backward")]
    [true] = torch.autograd.grad(model(x).square().sum(), x)
    torch.testing.assert_close(torch.as_tensor(report.inspector.tensors(step)["input"].tested).float(), true)


@pytest.mark.gpu
@pytest.mark.parametrize("large", [0, 2**62])
def test_no_tensor_crosses_to_the_host(large, monkeypatch, tmp_path):
    """By the driver's own record of every copy, whichever library made it."""
    monkeypatch.setattr(engine, "LARGE", large)
    monkeypatch.setattr(readback, "_SHARED_SIZE", 0)  # or one copy holds the figures of many tensors
    block = Residual(nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.GELU(), nn.Dropout(0.1))
    model, x = nn.Sequential(nn.Linear(1024, 1024), block).cuda(), randn(1024, 1024).cuda()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        assert compare(model, x, "cuda/float16", against="cuda/float64").ok
    profile.export_chrome_trace(str(trace := tmp_path / "trace.json"))
    copies = [it for it in json.loads(trace.read_text())["traceEvents"] if "DtoH" in it["name"]]
    assert 0 < max(it["args"]["bytes"] for it in copies) < x.nbytes / 32


def test_a_result_that_another_is_made_from_gets_its_gradient_once():
    class Both(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y, y.tanh()

    def loss(results):
        return (results[0] * results[1]).sum()

    model, x = Both(8, 8), randn(3, 8)
    report = compare(model, x, "cpu/float32", loss=loss)
    [true] = torch.autograd.grad(loss(model(x)), model.weight)
    found = report.inspector.tensors(report.steps[-1])["weight"]
    torch.testing.assert_close(torch.as_tensor(found.tested).float(), true)
