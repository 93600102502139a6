"""A heavy sharded model is put together on disk, and compared with one layer's weights at a time."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn

import gradlab as gl
from gradlab.frameworks import modules
from gradlab.frameworks.torch import Torch, offload
from gradlab.replay import engine
from tests.compare import cases
from tests.compare.architectures import MODELS
from tests.compare.models import compare, randn
from tests.compare.torch_faults import Fn, Residual


@pytest.fixture(autouse=True)
def all_are_heavy(monkeypatch):
    for module, name in ((engine, "LARGE"), (modules, "HEAVY"), (modules, "LARGE_WEIGHT")):
        monkeypatch.setattr(module, name, 0)


def own_errors(report):
    return {(it.layer, it.call, it.phase, t.name): t.own for it in report.steps for t in it.tensors}


@pytest.mark.parametrize("name", MODELS)
def test_the_report_is_that_of_the_model_in_memory(name, device):
    model, inputs = MODELS[name]()
    if not isinstance(model, nn.Module):
        pytest.skip("only a module is sharded")
    on = gl.Config(device, "bfloat16")
    mine, theirs = (
        compare(it, inputs, on, against=f"{device}/float64") for it in (Torch().gathered(model), model)
    )
    assert cases.errors(mine) == cases.errors(theirs) and len(mine.unjudged) == len(theirs.unjudged)
    assert own_errors(mine) == pytest.approx(own_errors(theirs), rel=0.5 * (device != "cpu"), nan_ok=True)


@pytest.mark.parametrize("name", cases.EXPECTED)
def test_a_buried_fault_is_found(name, device):
    example, offset = cases.bury("torch", cases.load("torch", name, device=device))
    layer, phase, cause = cases.EXPECTED[name]
    report = cases.compare(replace(example, model=Torch().gathered(example.model)))
    assert cases.errors(report) == [(cases.shifted(layer, offset), phase, cause)]


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
def test_only_one_blocks_weights_are_in_memory(device, autocast, monkeypatch):
    held, most, fetch = weakref.WeakSet(), [0], offload._fetch

    def counted(stand_in):
        held.add((weight := fetch(stand_in)).untyped_storage())
        most[0] = max(most[0], len(held))
        return weight

    monkeypatch.setattr(offload, "_fetch", counted)
    blocks = [
        Residual(nn.Linear(64, 64, bias=False), nn.Tanh(), nn.Linear(64, 64, bias=False)) for _ in range(12)
    ]
    model = Torch().gathered(Residual(*blocks, Fn(lambda x: (x - x).sqrt())))
    assert all(offload.ON_DISK in vars(it) for it in model.parameters())
    report = compare(model, randn(4, 64), gl.Config(device, autocast=autocast), against=f"{device}/float64")
    assert report.culprit.layer == "12" and 0 < most[0] <= 4


def test_a_full_disk_leaves_the_weights_in_memory(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    model = nn.Linear(8, 8)
    assert torch.equal(Torch().gathered(model).weight, model.weight)
