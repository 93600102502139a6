"""Each figure of a plan for a tolerance is recomputed with plain PyTorch, from `plan.apply`."""

import copy
import itertools
import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import gradlab as gl
from gradlab.examples.faulty_layers import HandRMSNorm


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.Linear(2 * width, width),
        )

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def network(blocks=3, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(32) for _ in range(blocks)), nn.Linear(32, 16))
    return model.to(device), torch.randn(4, 8, 32).to(device)


def plan_for(model, x, on="cpu/bfloat16", **options):
    return gl.plan_precision(model, x, on, progress=False, **options)


def relative(a, b):
    return ((a.double() - b).norm() / b.norm()).item()


def exact(model, x):
    return copy.deepcopy(model).double()(x.double())


def memory(model, x):
    sizes = [weight.nbytes for weight in model.parameters()]
    for layer in model.modules():
        if not [*layer.children()]:
            layer.register_forward_hook(lambda layer, args, output: sizes.append(output.nbytes))
    model(x)
    return sum(sizes)


@pytest.mark.parametrize("share", [0.9, 0.6, 0.01])
def test_every_figure_is_that_of_the_applied_plan(share, device):
    model, x = network(device=device)
    on = f"{device}/bfloat16"
    plain = gl.with_precision(model, on)
    tolerance = share * relative(plain(x), exact(model, x))
    plan, before = plan_for(model, x, on, tolerance=tolerance), memory(plain, x)
    assert plan.ok and plan.layers and plan.error <= tolerance, plan
    assert {layer for point in plan.tradeoff for layer in point.added} == set(plan.layers)
    for count, point in enumerate(plan.tradeoff, 1):
        applied = replace(plan, config=point.config, tradeoff=plan.tradeoff[:count]).apply(model)
        assert point.error == pytest.approx(relative(applied(x), exact(model, x)), rel=1e-4)
        assert point.extra_bytes == memory(applied, x) - before
    assert (plan.config, plan.extra_bytes) == (point.config, point.extra_bytes)
    assert ("" in plan.layers) == (share == 0.01)


def test_a_model_within_the_tolerance_needs_nothing():
    plan = plan_for(*network(), tolerance=0.5)
    assert plan.ok and not plan.layers and len(plan.tradeoff) == 1 and plan.other_half is None


def test_a_tolerance_that_cannot_be_met_gives_the_best_plan():
    model, x = network()
    plan = plan_for(model, x, tolerance=1e-12)
    assert not plan.ok and "cannot be met" in repr(plan) and plan.other_half is None
    assert plan.error == pytest.approx(relative(plan.apply(model)(x), exact(model, x))) and plan.error < 1e-6


def test_the_other_half_type_is_offered():
    model, x = network()
    plan = plan_for(model, x, tolerance=2e-3)
    error = relative(copy.deepcopy(model).half()(x.half()), exact(model, x))
    assert plan.other_half == ("float16", pytest.approx(error)) and "Or use float16" in repr(plan)


def test_the_gradients_count_when_there_is_a_loss():
    (model, x), y = network(), torch.randn(4, 8, 16)
    plan = plan_for(model, x, loss=nn.functional.mse_loss, target=y, tolerance=4e-3)
    assert plan.ok, plan
    for point in plan.tradeoff:
        pair, ends = (gl.with_precision(model, point.config), copy.deepcopy(model).double()), []
        for net, inputs in zip(pair, (x, x.double()), strict=True):
            output = net(inputs)
            nn.functional.mse_loss(output, y.to(output.dtype)).backward()
            ends.append((output, torch.cat([weight.grad.double().flatten() for weight in net.parameters()])))
        assert point.error == pytest.approx(max(map(relative, *ends)), rel=1e-4)


class Tied(nn.Module):
    """Its logits share a large offset, so rounding them spoils the log-probabilities."""

    def __init__(self):
        super().__init__()
        self.embed, self.block, self.head = nn.Embedding(200, 32), Block(32), nn.Linear(32, 200)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)
        nn.init.constant_(self.head.bias, -100)

    def forward(self, ids, attention_mask):
        return {"logits": self.head(self.block(self.embed(ids))) / attention_mask[..., None].clamp(min=1e-3)}


@pytest.mark.parametrize("finish", [lambda value: value, lambda value: value.numpy().item()])
def test_a_metric_receives_the_outputs_in_their_structure(finish):
    def metric(output, reference):
        return finish(
            (output["logits"].double().log_softmax(-1) - reference["logits"].log_softmax(-1)).abs().mean()
        )

    torch.manual_seed(0)
    model, batch = Tied(), {"ids": torch.randint(200, (2, 8)), "attention_mask": torch.ones(2, 8).long()}
    plan = plan_for(model, batch, tolerance=0.02, metric=metric)
    assert plan.ok and plan.layers == {"head": "float32"} and plan.config.keep_wide == ("head",), plan
    with torch.no_grad():
        assert plan.error == pytest.approx(float(metric(plan.apply(model)(**batch), model.double()(**batch))))


def test_padding_does_not_count():
    mask = torch.tensor([[1] * 8, [1] * 3 + [0] * 5])
    model, batch = Tied(), {"ids": torch.randint(200, (2, 8)), "attention_mask": mask}
    plan = plan_for(model, batch, tolerance=0.5)
    mine, theirs = (net(**batch)["logits"][mask == 1] for net in (plan.apply(model), model.double()))
    assert plan.error == pytest.approx(relative(mine, theirs))


def test_the_worst_batch_counts_under_autocast():
    model, x = network()
    plan = plan_for(model, [x, x / 100], gl.Config("cpu", autocast="bfloat16"), tolerance=2e-3)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [plan.apply(model)(batch) for batch in (x, x / 100)]
    assert plan.ok and plan.layers
    assert plan.error == pytest.approx(max(map(relative, outputs, (exact(model, x), exact(model, x / 100)))))


def test_faults_are_still_removed_in_gradlabs_own_layers():
    gl.manual_seed(0)
    model = gl.nn.Chain(HandRMSNorm(), gl.nn.Linear(8, 8), gl.nn.Tanh(), gl.nn.Linear(8, 8))
    x = np.random.default_rng(0).standard_normal((16, 8)) * 300
    loose = plan_for(model, x, "cpu/float16", tolerance=10)
    assert loose.ok and loose.layers == {"0": "float32"} and loose.tradeoff[0].added == ("0",)
    tight = plan_for(model, x, "cpu/float16", tolerance=0.8 * loose.error)
    assert tight.ok and tight.error < loose.error and tight.extra_bytes > loose.extra_bytes > 0


@pytest.mark.parametrize("share", [0.9, 0.5])
def test_thirty_blocks_take_at_most_forty_passes(share, monkeypatch):
    (model, x), calls = network(30), Counter()
    tolerance = share * relative(gl.with_precision(model, "cpu/bfloat16")(x), exact(model, x))
    for kind in (nn.Linear, Block):
        monkeypatch.setattr(
            kind, "forward", lambda self, x, f=kind.forward: calls.update([type(self)]) or f(self, x)
        )
    plan = plan_for(model, x, tolerance=tolerance)
    assert plan.ok and "" not in plan.layers
    assert 10 < calls[nn.Linear] / 61 <= 40 and calls[Block] / 30 <= 40


def test_the_model_and_the_random_state_are_left_alone():
    model, x = network()
    model.insert(1, nn.Dropout(0.5))
    model(x).sum().backward()

    def state():
        tensors = [
            *model.parameters(),
            *(weight.grad for weight in model.parameters()),
            torch.get_rng_state(),
        ]
        return [tensor.tolist() for tensor in tensors], np.random.get_state()[1].tolist(), random.getstate()

    before = state()
    plan = plan_for(model, x, tolerance=4e-3)
    assert plan.ok and plan.tradeoff[0].error < 0.02  # so both sides had the same dropout masks
    assert state() == before and all("_call_impl" not in vars(layer) for layer in model.modules())


def quantise(model, library):
    if library == "torch.ao":
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    model = copy.deepcopy(model)
    if library == "torchao":
        quantization = pytest.importorskip("torchao.quantization")
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        return model
    bnb = pytest.importorskip("bitsandbytes")
    for index in range(0, len(model), 2):
        layer = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False)
        layer.load_state_dict(model[index].state_dict())
        model[index] = layer.to("cpu")
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["torch.ao", "torchao", "bitsandbytes"])
def test_the_layer_that_quantises_badly_is_left_in_float(library):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)
    ).eval()
    with torch.no_grad():  # large weights on a dead input take up the format's range
        model[0].bias[0], model[2].weight[:, 0] = -100, 20
    small, x = quantise(model, library), torch.randn(16, 64)
    plan = plan_for(small, x, "cpu/float32", reference_model=model, tolerance=0.04)
    assert plan.ok and plan.float_layers == ("2",) and 0.7 < plan.extra_bytes / (3 * 64 * 64) < 1.1, plan
    assert plan.error == pytest.approx(relative(plan.apply(small)(x), exact(model, x)), rel=1e-4)
    assert plan.tradeoff[0].error == pytest.approx(relative(small(x), exact(model, x)), rel=1e-4)
    assert plan.apply(small)[2].weight is not model[2].weight
    scope = {"gl": gl, "model": small, "reference_model": model}
    exec(repr(plan), scope)
    assert plan.error == pytest.approx(relative(scope["model"](x), exact(model, x)), rel=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("share", [0.9, 0.7, 0.5, 0.3])
def test_the_plan_is_the_cheapest_of_all_subsets(share):
    torch.manual_seed(0)
    sizes = itertools.pairwise([16, 64, 32, 128, 8, 24])
    model, x = nn.Sequential(*(nn.Linear(*pair) for pair in sizes)), torch.randn(64, 16)
    small, reference, costs = quantise(model, "torch.ao"), exact(model, x), []
    tolerance = share * relative(small(x), reference)
    for floats in itertools.product([False, True], repeat=len(model)):
        mixed = nn.Sequential(*((model if kept else small)[n] for n, kept in enumerate(floats)))
        if relative(mixed(x), reference) <= tolerance:
            costs.append(sum(layer.weight.numel() for layer in itertools.compress(model, floats)))
    plan = plan_for(small, x, "cpu/float32", reference_model=model, tolerance=tolerance)
    assert sum(model.get_submodule(name).weight.numel() for name in plan.float_layers) == min(costs)


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"tolerance": -1}, ValueError, "0 or more"),
        ({"tolerance": math.nan}, ValueError, "0 or more"),
        ({"tolerance": "1%"}, TypeError, "such as 0.01"),
        ({"metric": relative}, ValueError, "without a tolerance"),
        ({"tolerance": 1, "metric": "kl"}, TypeError, "must be a function"),
        ({"tolerance": 1, "metric": lambda a, b: a - b}, TypeError, r"shape \(4, 8, 16\)"),
        ({"tolerance": 1, "metric": lambda a, b: None}, TypeError, "returned None"),
        ({"tolerance": 1, "metric": lambda a, b: math.nan}, ValueError, "returned NaN"),
    ],
)
def test_bad_input_is_explained(options, error, words):
    with pytest.raises(error, match=words):
        plan_for(*network(1), **options)


@pytest.mark.pretrained
def test_distilgpt2_needs_only_its_head():
    from benchmarks.plan import distilgpt2

    model, batch, options = distilgpt2()
    plan = plan_for(model, batch, **options)
    assert plan.ok and plan.layers == {"lm_head": "float32"} and plan.other_half[0] == "float16", plan
    error = options["metric"](plan.apply(model)(**batch), model.double()(**batch)).item()
    assert plan.error == pytest.approx(error, rel=1e-3)


@pytest.mark.pretrained
def test_minilm_starts_with_the_layer_that_quantises_worst():
    from benchmarks.plan import minilm

    model, batch, options = minilm()
    plan = plan_for(model, batch, **options)
    assert plan.ok and plan.float_layers[0] == "encoder.layer.0.output.dense", plan


@pytest.mark.filterwarnings("ignore")
def test_a_float_layer_is_tied_again():
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20, bias=False))
    model[1].weight = model[0].weight
    quantised, tokens = (
        torch.ao.quantization.quantize_dynamic(model, {nn.Linear}),
        torch.arange(12).view(3, 4),
    )
    plan = plan_for(quantised, tokens, "cpu", reference_model=model, tolerance=1e-5)
    applied = plan.apply(quantised)
    assert plan.ok and applied[1].weight is applied[0].weight and model[1].weight is model[0].weight
    with pytest.raises(ValueError, match="float original"):
        plan_for(quantised, tokens, "cpu", tolerance=0.1)


def test_layers_that_autocast_leaves_in_float32_are_not_planned():
    model, x = nn.Sequential(nn.Embedding(50, 32), *network(8)[0]), torch.randint(50, (4, 8))
    on = gl.Config("cpu", "float32", autocast="bfloat16")
    plan = plan_for(model, x, on, tolerance=plan_for(model, x, on, tolerance=1).error / 3)
    assert plan.ok and plan.layers and not [layer for layer in plan.layers if layer == "0" or "norm" in layer]
