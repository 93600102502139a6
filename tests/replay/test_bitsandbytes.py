"""bitsandbytes' 4-bit and 8-bit layers are judged against their dequantised weights."""

import pytest
import torch
from torch import nn

from gradlab.frameworks import modules
from gradlab.replay import engine
from tests.compare.models import assert_judged_and_clean, compare, randn, wrong_tanh

bnb, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")

LAYERS = {
    "nf4": lambda: bnb.nn.Linear4bit(64, 64, quant_type="nf4"),
    "fp4": lambda: bnb.nn.Linear4bit(64, 64, compress_statistics=False, compute_dtype=torch.bfloat16),
    "int8": lambda: bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False),
    "int8 with outliers": lambda: bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False, threshold=2.0),
}


def quantized(name, device, activation=nn.Tanh):
    return nn.Sequential(nn.Linear(64, 64), activation(), LAYERS[name](), nn.Linear(64, 4)).to(device)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("used", [False, True])
def test_a_quantized_layer_is_judged(name, dtype, used, device):
    model, x = quantized(name, device).train(not used), randn(8, 64).to(device)
    if used:
        model(x)
    report = compare(model, x, f"{device}/{dtype}")
    assert_judged_and_clean(report)
    assert not report.notes and not report.findings


def test_a_frozen_first_layer_in_eval_mode_is_judged(device):
    model = nn.Sequential(nn.Embedding(8, 64).requires_grad_(False), LAYERS["nf4"](), nn.Linear(64, 4))
    assert_judged_and_clean(compare(model.to(device).eval(), torch.arange(8), f"{device}/bfloat16"))


def test_the_gradient_of_an_int8_layer_that_trains_is_reported_as_not_judged():
    report = compare(nn.Sequential(bnb.nn.Linear8bitLt(64, 64)).to("cpu"), randn(8, 64), "cpu/float32")
    assert not report.findings and "Int8Params" in report.diagnosis and len(report.unjudged) == 1


@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_a_fault_before_it_is_found(name, device):
    report = compare(quantized(name, device, wrong_tanh), randn(8, 64), f"{device}/float32")
    assert (report.culprit.layer, report.culprit.cause) == ("1", "wrong_backward")


def test_a_wrong_kernel_is_found(device, monkeypatch):
    matmul = bnb.matmul_4bit
    monkeypatch.setattr(bnb, "matmul_4bit", lambda x, *args, **kwargs: matmul(x.flip(-1), *args, **kwargs))
    report = compare(quantized("nf4", device), randn(8, 64), f"{device}/float32")
    assert (report.culprit.layer, report.culprit.phase) == ("2", "forward")


@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_the_users_layer_is_unchanged(name, device):
    model, x = quantized(name, device), randn(8, 64).to(device)
    layer, expected = model[2], model(x)

    def held():
        holders = layer, layer.weight, layer.quant_state if name == "nf4" else layer.state
        return [{key: id(value) for key, value in vars(holder).items()} for holder in holders]

    before = held()
    compare(model, x, f"{device}/bfloat16", against="cpu/float32")
    assert held() == before and torch.equal(model(x), expected)


@pytest.mark.parametrize(("name", "flag"), [("nf4", "is_loaded_in_4bit"), ("int8", "is_loaded_in_8bit")])
@pytest.mark.parametrize("heavy", [False, True])
def test_qlora_is_judged(name, flag, heavy, device, monkeypatch):
    for module, limit in ((engine, "LARGE"), (modules, "HEAVY"), (modules, "LARGE_WEIGHT")) if heavy else ():
        monkeypatch.setattr(module, limit, 0)
    model = quantized(name, device)
    setattr(model, flag, True)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["2"], init_lora_weights=False))
    report = compare(model, randn(8, 64), f"{device}/bfloat16")
    assert_judged_and_clean(report)
    assert not report.notes
    assert any(step.param_grads for step in report.steps if "lora_A" in step.layer)
