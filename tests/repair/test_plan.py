import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import gradlab as gl
from gradlab import nn
from gradlab.examples.faulty_layers import HandRMSNorm
from tests.compare import cases
from tests.compare.cases import ENGINES, EXPECTED

BY_PRECISION = [
    name
    for name, (_, _, cause) in EXPECTED.items()
    if cause in ("overflow", "underflow", "cancellation", "accumulation")
]


def plan_for(example, **options):
    return gl.plan_precision(
        example.model, example.inputs, **cases.arguments(example) | options, progress=False
    )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", [*BY_PRECISION, "sigmoid_then_bce"])
def test_a_plan_fixes_the_fault_and_needs_every_layer(name, engine, device):
    example = cases.load(engine, name, device=device)
    plan = plan_for(example)
    assert plan.ok and plan.runs <= 8, plan
    assert plan.layers or plan.loss_scale != 1
    if "loss" not in plan.layers:
        applied = replace(example, model=plan.apply(example.model))
        assert cases.compare(applied, on=replace(example.on, loss_scale=plan.loss_scale)).ok
    for layer in plan.layers:
        rest = {other: dtype for other, dtype in plan.layers.items() if other != layer}
        fewer = replace(plan.config, layers=rest, keep_wide=tuple(set(plan.config.keep_wide) - {layer}))
        assert not cases.compare(example, on=fewer).ok


@pytest.mark.parametrize("engine", ENGINES)
def test_a_large_value_stays_wide_until_it_is_in_range(engine):
    example = cases.load(engine, "linear_overflow")
    example.model.insert(1, ENGINES[engine][0].ReLU())
    plan = plan_for(example)
    assert (plan.layers, plan.config.keep_wide) == ({"0": "float32", "2": "float32"}, ("0",))
    assert plan.extra_bytes >= 2 * 2 * 64 * 4

    scope = {"gl": gl, "model": example.model}
    exec(repr(plan), scope)
    planned, x = copy.deepcopy(scope["model"]), (gl if engine == "gradlab" else torch).tensor(example.inputs)
    output = planned(x)
    output.sum().backward()
    assert str(output.dtype).endswith("float16") and np.isfinite(output.tolist()).all()
    assert planned[0].weight.grad is not None and list(planned.state_dict()) == list(
        example.model.state_dict()
    )
    assert str(example.model[2].weight.dtype).endswith("float32") and example.model[0].weight.grad is None


def test_precision_cannot_mend_a_wrong_rule():
    plan = plan_for(cases.load("gradlab", "atan2_backward"))
    assert not plan.ok and not plan.layers and plan.runs == 1
    assert "A wider dtype does not fix this" in repr(plan) and "wrong_backward" in repr(plan)


class HalfNorm(torch.nn.Module):
    """It overflows in float16, and raises in any other dtype."""

    def __init__(self, last=lambda y: y @ torch.eye(8, dtype=torch.float16)):
        super().__init__()
        self.last = last

    def forward(self, x):
        return self.last(x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6))


def what_float32_raises(model, x):
    with pytest.raises(Exception) as raised:
        model(x)
    return f"{raised.type.__name__}: {raised.value}"


@pytest.mark.parametrize("after_another_fault", [False, True])
def test_a_wider_dtype_that_raises_is_not_said_to_have_been_tried(after_another_fault):
    torch.manual_seed(0)
    first = HalfNorm(lambda y: 400 * y) if after_another_fault else torch.nn.Identity()
    model, x = torch.nn.Sequential(first, HalfNorm()), 400 * torch.randn(4, 8)
    plan, raised = gl.plan_precision(model, x, "cpu/float16"), what_float32_raises(model, x)
    assert list(plan.not_run) == ["1"] and raised in plan.not_run["1"] and plan.not_run["1"] in repr(plan)
    assert "not help" not in repr(plan) and "not fix" not in repr(plan) and not plan.ok
    assert plan.layers == ({"0": "float32"} if after_another_fault else {})
    plan.apply(model)(x)

    finding = plan.report.culprit
    assert f"float32 could not be tried, because it raised {raised}" in finding.fix
    assert [remedy.crash for remedy in finding.remedies if remedy.kind == "dtype"] == [raised]


def test_a_wider_dtype_that_raises_in_the_whole_model_says_so():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head = HalfNorm(lambda y: y), torch.nn.Linear(8, 8)
            self.norm.unused = torch.nn.Linear(8, 8)

        def forward(self, x):  # the parent uses a weight of the child, which a plan casts
            return self.head(self.norm(x)) @ self.norm.unused.weight

    torch.manual_seed(0)
    model, x = Model(), 400 * torch.randn(4, 8)
    assert "the whole model could not be run" in gl.compare(model, x, "cpu/float16").culprit.fix
    plan = gl.plan_precision(model, x, "cpu/float16")
    assert "same dtype" in plan.not_run["norm"] and not plan.layers, plan


def test_a_tolerance_that_needs_a_dtype_that_raises_says_so():
    def kernel(y):
        assert y.dtype != torch.float32, "no kernel for float32"
        return y

    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), HalfNorm(kernel)), torch.randn(4, 8)
    plan = gl.plan_precision(model, x, "cpu/float16", tolerance=1e-6)
    assert not plan.ok and "AssertionError: no kernel for float32" in plan.not_run[""], plan
    assert "could not be run in a wider dtype" in repr(plan) and "cannot be met" not in repr(plan)


def test_every_batch_counts():
    model, x = nn.Chain(HandRMSNorm(), nn.Tanh()), np.random.default_rng(0).standard_normal((4, 8))
    assert gl.plan_precision(model, [x], "cpu/float16").layers == {}
    assert gl.plan_precision(model, [x, x * 300], "cpu/float16").layers == {"0": "float32"}
    with pytest.raises(ValueError, match="as many targets"):
        gl.plan_precision(model, [x, x], "cpu/float16", loss=nn.mse_loss, target=[x])


@pytest.mark.pretrained
def test_flan_t5_in_float16_is_fixed():
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name = "google/flan-t5-small"
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).eval()
    text = "translate English to German: The house is wonderful."
    batch = AutoTokenizer.from_pretrained(name)(
        text, text_target="Das Haus ist wunderbar.", return_tensors="pt"
    )
    plan = gl.plan_precision(model, batch, "cpu/float16", progress=False)
    assert plan.ok and 0 < len(plan.layers) <= 3, plan
    single, planned, half = (
        it(**batch).loss.item() for it in (model, plan.apply(model), gl.with_precision(model, "cpu/fp16"))
    )
    assert abs(planned - single) < abs(half - single) / 2, (single, planned, half)


def test_a_model_that_fails_in_float16_trains_with_its_plan():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images = (images * 64).astype(np.float32)  # as from a ten-bit sensor, and never normalised
    gl.manual_seed(0)
    model = nn.Chain(nn.Linear(64, 64), HandRMSNorm(), nn.ReLU(), nn.Linear(64, 10))

    def accuracy(net):
        optimizer = gl.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
        for start in np.tile(np.arange(0, 1400, 50), 15):
            optimizer.zero_grad()
            nn.cross_entropy(
                net(gl.tensor(images[start : start + 50])), labels[start : start + 50]
            ).backward()
            optimizer.step()
        return np.mean(net(gl.tensor(images[1400:])).numpy().argmax(axis=1) == labels[1400:])

    plan = gl.plan_precision(model, images[:50], "cpu/float16", loss=nn.cross_entropy, target=labels[:50])
    single, half = (accuracy(gl.with_precision(model, f"cpu/{dtype}")) for dtype in ("float32", "float16"))
    assert plan.layers == {"1": "float32"}
    assert half < 0.3 and single > 0.85 and accuracy(plan.apply(model)) >= single - 0.01
