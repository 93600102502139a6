"""A model that Accelerate has dispatched or offloaded is judged like the plain one."""

import pytest
import torch
from torch import nn

from gradlab.frameworks import modules
from tests.compare.models import assert_judged_and_clean, compare, randn, wrong_tanh

accelerate = pytest.importorskip("accelerate")


def mapped(model, device, folder):
    places = {"0": 0 if device == "cuda" else "cpu", "1": "cpu", "2": "disk", "3": "disk"}
    return accelerate.dispatch_model(model, places, offload_dir=folder, offload_buffers=True)


LOADERS = {
    "device_map": mapped,
    "hooks alone": lambda model, device, _: accelerate.dispatch_model(model, {"": device}, force_hooks=True),
    "cpu_offload": lambda model, device, _: accelerate.cpu_offload(model, torch.device(device)),
    "whole blocks": lambda model, device, _: accelerate.cpu_offload(
        model, torch.device(device), preload_module_classes=["Sequential"]
    ),
    "disk_offload": lambda model, device, folder: accelerate.disk_offload(
        model, folder, torch.device(device)
    ),
}


def network(activation):
    return nn.Sequential(nn.Linear(8, 8), activation, nn.BatchNorm1d(8), nn.Linear(8, 2))


def own_errors(report):
    return {(step.layer, step.phase, t.name): t.own for step in report.steps for t in step.tensors}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("heavy", [False, True])
def test_the_report_is_that_of_the_plain_model(name, heavy, device, tmp_path, monkeypatch):
    for limit in ("HEAVY", "LARGE_WEIGHT") if heavy else ():
        monkeypatch.setattr(modules, limit, 0)
    model, x = network(nn.Tanh()).eval(), randn(16, 8).to(device)
    plain = compare(model, x, f"{device}/bfloat16")
    model = LOADERS[name](model, device, tmp_path)
    expected, places = model(x), [weight.device for weight in model.parameters()]
    report = compare(model, x, f"{device}/bfloat16")
    assert_judged_and_clean(report)
    assert own_errors(report) == pytest.approx(own_errors(plain))
    assert [weight.device for weight in model.parameters()] == places and torch.equal(model(x), expected)


@pytest.mark.parametrize("name", LOADERS)
def test_a_fault_is_found(name, device, tmp_path):
    report = compare(
        LOADERS[name](network(wrong_tanh()), device, tmp_path), randn(16, 8), f"{device}/float32"
    )
    assert (report.culprit.layer, report.culprit.cause) == ("1", "wrong_backward")


def test_a_transformer_with_tied_weights_on_disk(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    load, tokens = transformers.GPT2LMHeadModel.from_pretrained, torch.arange(8)[None]
    places = {f"transformer.{name}": "disk" for name in ("wte", "drop", "h", "ln_f")}
    places |= {"transformer.wpe": "cpu", "lm_head": "disk"}
    offloaded = load(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    report, plain = (compare(model, tokens, "cpu/bfloat16") for model in (offloaded, load(tmp_path)))
    assert_judged_and_clean(report)
    assert report.whole.output == pytest.approx(plain.whole.output)
    assert report.whole.gradients == pytest.approx(plain.whole.gradients)


def test_weights_that_were_never_loaded_are_refused():
    with accelerate.init_empty_weights():
        model = network(nn.Tanh())
    with pytest.raises(ValueError, match="Load its weights first"):
        compare(model, randn(16, 8), "cpu/float32")
