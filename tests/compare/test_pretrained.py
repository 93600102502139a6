import pytest
import torch

import gradlab as gl
from benchmarks import pretrained
from tests.compare.cases import errors
from tests.compare.torch_faults import custom, layer_norm

# Deep in each model: a module to replace, its faulty stand-in, the dtype, and what must be found.
PLANTED = {
    "resnet-50": (
        "resnet.encoder.stages.2.layers.3.layer.1.activation",
        lambda: custom(torch.relu, lambda x, grad: grad * (x > 0) * 0.98),
        "float32",
        ("backward", "wrong_backward"),
    ),
    "distilgpt2": (
        "transformer.h.4.ln_2",
        lambda: layer_norm(one_pass=True),
        "float16",
        ("forward", "overflow"),
    ),
    "minilm": (
        "encoder.layer.3.intermediate.intermediate_act_fn",
        lambda: custom(torch.nn.functional.gelu, lambda x, grad: grad * torch.sigmoid(1.702 * x)),
        "bfloat16",
        ("backward", "wrong_backward"),
    ),
}


@pytest.mark.pretrained
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_the_only_error(name):
    model, inputs = pretrained.load(name)
    layer, build, dtype, finding = PLANTED[name]
    model.set_submodule(layer, build().eval())
    report = gl.compare(model, inputs, on=f"cpu/{dtype}", progress=False)
    assert errors(report) == [(layer, *finding)], report.diagnosis


@pytest.mark.gpu
@pytest.mark.parametrize("half", [None, "float16", "bfloat16"])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", pretrained.NAMES)
def test_the_architectures_are_clean_on_the_gpu(name, training, half):
    model, inputs = pretrained.from_config(name)
    # A mean loss needs scaling. A random cotangent is large already: scaled, ResNet's really overflows.
    on = gl.Config("cuda", "float32", autocast=half, loss_scale=64 if "labels" in inputs else 1)
    report = gl.compare(model.train(training), inputs, on=on, against="cuda/float64", progress=False)
    assert report.ok and not report.unjudged, report.diagnosis
