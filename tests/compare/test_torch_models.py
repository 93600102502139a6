"""PyTorch models as they come: each construct must be clean, and a fault inside it must be found."""

import itertools
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlab as gl
from tests.compare.cases import errors
from tests.compare.models import (
    HEALTHY,
    SMALL,
    Attention,
    Checkpointed,
    assert_clean,
    compare,
    convnet,
    randn,
    wrong_tanh,
)
from tests.compare.torch_faults import Fn, Residual, custom, rms_norm


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_constructs_are_clean(name, dtype, device):
    report = compare(*HEALTHY[name](), f"{device}/{dtype}")
    assert_clean(report)
    forward = [step for step in report.steps if step.phase == "forward"]
    assert len(report.steps) == 2 * len(forward)
    if name == "default epsilon" and torch.__version__ < "2.7":
        pytest.skip("there, a half type's default epsilon is its own, so the sides rightly differ")
    # The two sides drew the same dropout masks.
    assert forward[-1].output.total < 0.1


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "name",
    ["language", "fused attention with dropout", "in place, in training mode", "transformer", "post-norm"],
)
def test_autocast_budgets_each_layer_by_its_own_type(name, half, device):
    report = compare(*HEALTHY[name](), gl.Config(device, "float32", autocast=half, loss_scale=8))
    assert_clean(report)
    assert {step.dtype for step in report.steps if step.kind in ("Linear", "Conv2d")} == {half}
    assert {step.dtype for step in report.steps if step.kind == "Embedding"} <= {"float32"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_fault_is_found_inside_a_checkpoint(reentrant, device):
    report = compare(Checkpointed(reentrant, wrong_tanh()), randn(4, 8), f"{device}/float32")
    assert errors(report) == [("block.1", "backward", "wrong_backward")] * 2


def test_code_between_children_is_blamed_on_its_holder(device):
    model = nn.Sequential(nn.Identity(), Residual(Attention()))
    report = compare(model, randn(2, 6, 16) * 300, f"{device}/float16")
    assert errors(report) == [("1.0", "forward", "overflow")]
    reasons = {(step.layer, step.phase): step.unjudged for step in report.unjudged}
    assert (
        reasons.pop(("1.0", "backward"))
        == "the forward pass is already wrong, so the backward pass was not judged"
    )
    assert set(reasons.values()) == {"the inputs already contain NaN or Inf"}
    assert "`q @ k.mT`" in report.culprit.evidence
    assert report.culprit.source.startswith("models.py:")


def test_a_parent_is_not_blamed_for_its_child(device):
    model = nn.Sequential(Residual(Residual(rms_norm(widen=False))))
    assert errors(compare(model, randn(2, 8) * 300, f"{device}/float16")) == [
        ("0.0.0", "forward", "overflow")
    ]


def test_the_loss_is_judged(device):
    def loss(output, target):
        return ((output - target) ** 2).sum() / output.numel()

    report = compare(
        nn.Linear(8, 512), randn(64, 8) * 4, f"{device}/float16", loss=loss, target=randn(64, 512)
    )
    assert errors(report) == [("loss", "forward", "overflow")]


def test_a_confident_classifier_is_no_fault(device):
    logits = torch.eye(10) * 14 + randn(10, 10)
    for dtype in ("float32", "bfloat16"):
        assert_clean(
            compare(nn.Identity(), logits, f"{device}/{dtype}", loss=F.cross_entropy, target=torch.arange(10))
        )


def test_layer_gradients_are_the_true_ones():
    model, x = convnet().eval(), randn(4, 3, 9, 9)
    report = compare(model, x, "cpu/float32", loss=lambda output: output.square().sum())
    model(x).square().sum().backward()
    for step in report.steps:
        for name in step.param_grads:
            expected = model.get_parameter(f"{step.layer}.{name}").grad.numpy()
            np.testing.assert_array_equal(report.tensors(step)[name].tested, expected)


def test_the_run_under_test_has_the_bits_of_a_plain_run(device):
    seen = []

    def spy(x):
        seen.append(x.detach().clone())
        x.register_hook(lambda grad: seen.append(grad.clone()))
        return x

    def loss(output, target):
        seen.append(output.detach().clone())
        return output.square().mean()

    model = nn.Sequential(Fn(spy), Residual(rms_norm(True), Attention(), nn.Dropout())).to(
        device, torch.bfloat16
    )
    x = randn(2, 6, 16).to(device, torch.bfloat16).requires_grad_()
    torch.manual_seed(3)
    loss(model(x), None).backward()
    plain = seen.copy()
    seen.clear()
    compare(model, x, None if device == "cuda" else "cpu", loss=loss, seed=3)
    assert all(torch.equal(a, b) for a, b in zip(plain, seen[:3], strict=True))


@pytest.mark.parametrize("interruption", [None, KeyboardInterrupt])
def test_the_model_and_the_random_state_are_untouched(interruption, device):
    def noisy(x):
        np.random.rand(), random.random()
        if interruption and x.dtype == torch.float64:
            raise interruption
        return x

    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        tensors = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
        attributes = [(sorted(vars(it)), it.training, dict(it._forward_hooks)) for it in model.modules()]
        return generators, tensors, attributes, [it.grad for it in model.parameters()], x.tolist(), x.grad

    model, x = convnet().append(Fn(noisy)).to(device), randn(4, 3, 9, 9).requires_grad_()
    before = state()
    try:
        with torch.no_grad():
            assert compare(model, x, f"{device}/float16").steps[-1].param_grads
    except KeyboardInterrupt:
        assert interruption
    assert state() == before


def narrow_only(forward, backward):
    def kernel(x):
        if x.dtype == torch.float64:
            raise TypeError("this kernel has no float64")
        return forward(x)

    return custom(kernel, backward)


def test_a_kernel_without_float64_is_judged_at_its_widest_type(device):
    model = nn.Sequential(nn.Linear(8, 8), narrow_only(lambda x: x * x / x, lambda x, grad: grad), nn.Tanh())
    report = compare(model, randn(4, 8) * 1000, f"{device}/float16")
    assert errors(report) == [("1", "forward", "overflow")]
    assert "this kernel has no float64" in report.notes[0]


def test_an_unjudged_layer_does_not_look_clean(device):
    model = nn.Sequential(
        nn.Linear(8, 8), narrow_only(torch.tanh, lambda x, grad: grad * (1 - x.tanh() ** 2))
    )
    report = compare(model, randn(4, 8), f"{device}/float32")
    assert report.ok
    assert [report.status(step) for step in report.steps] == ["clean", "unjudged", "unjudged", "clean"]
    assert "could not be judged" in report.verdict and "no float64" in report.diagnosis


@pytest.mark.parametrize(("factor", "expected"), [(1.0, []), (1.001, [("0", "forward", "mismatch")])])
def test_a_kernel_without_float64_is_judged_against_the_reference(factor, expected, device):
    model = nn.Sequential(
        narrow_only(lambda x: x.tanh() * factor, lambda x, grad: grad * (1 - x.tanh() ** 2))
    )
    report = compare(model, randn(4, 8), f"{device}/float32", reference_model=nn.Sequential(nn.Tanh()))
    assert errors(report) == expected and not report.steps[0].unjudged


@pytest.mark.parametrize("count", [80, 128])
def test_a_rule_is_checked_through_a_kernel_that_rounds_to_float32(count):
    def single(tensor):
        return tensor.detach().float().numpy().astype(np.float32)  # out of a lifted replay's reach

    def scale(x):
        return 1 / np.sqrt(np.mean(single(x) ** 2, axis=-1, keepdims=True))

    def backward(x, grad):
        y, dy = single(x) * scale(x), single(grad)
        return torch.as_tensor((dy - y * np.sum(dy * y, axis=-1, keepdims=True) / count) * scale(x)).to(
            x.dtype
        )

    layer = custom(lambda x: torch.as_tensor(single(x) * scale(x)).to(x.dtype), backward)
    for seed in range(24):
        found = errors(compare(layer, randn(16, 80), "cpu/float16", seed=seed))
        assert found == [("", "backward", "wrong_backward")] * (count != 80), seed


def test_a_port_is_checked_against_the_other_framework():
    original = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8, eps=1e-2), nn.GELU())
    port = gl.nn.Chain(gl.nn.Linear(8, 8), gl.nn.LayerNorm(8), gl.nn.GELU())
    port.load_state_dict({name: tensor.numpy() for name, tensor in original.state_dict().items()})
    assert errors(compare(port, randn(4, 8), "cpu/float32", reference_model=original)) == [
        ("1", "forward", "mismatch")
    ]


@pytest.mark.parametrize("broken", [False, True])
def test_a_compiled_model_is_checked_against_its_eager_self(broken, device):
    def backend(graph, example_inputs):
        return (lambda *args: [it * 1.01 for it in graph(*args)]) if broken else graph

    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="inductor" if device == "cuda" and not broken else backend)
    for reference in (None, model):
        report = compare(compiled, randn(4, 8), f"{device}/float32", reference_model=reference)
        # This back end spoils whatever it compiles, so the first layer alone shows it.
        assert errors(report) == [("0", "forward", "mismatch")] * broken and not report.steps[0].unjudged
        assert set(report.steps[-1].param_grads) == {name for name, _ in model.named_parameters()}


@pytest.mark.parametrize("broken", [False, True])
def test_a_module_that_was_compiled_in_place_runs_compiled(broken, device):
    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    def backend(graph, example_inputs):
        return (lambda *args: [it * 1.01 for it in graph(*args)]) if broken else graph

    model = nn.Sequential(nn.Linear(8, 8), Block(8, 8), nn.Linear(8, 2))
    torch.compiler.reset()
    model[1].compile(backend=backend)
    report = compare(model, randn(4, 8), f"{device}/float32")
    assert errors(report) == [("1", "forward", "mismatch")] * broken and not report.steps[1].unjudged
    assert report.steps[1].kind == "compiled Block"


def test_noise_from_an_unseeded_generator_is_found():
    model = Fn(lambda x: x + x.new_tensor(np.random.default_rng().normal(0, 0.01, x.shape)))
    assert errors(compare(model, randn(4, 8), "cpu/float32")) == [("", "forward", "nondeterminism")]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {"num_attention_heads": 4, "intermediate_size": 48, "attn_implementation": "eager"}),
        ("Bloom", {"n_head": 4}),
        ("Mamba", {"state_size": 4}),
    ],
)
def test_language_models_with_caches_and_padding_are_clean(family, options):
    import transformers

    model = getattr(transformers, f"{family}ForCausalLM")(
        getattr(transformers, f"{family}Config")(**SMALL, **options)
    )
    words, keep = torch.randint(100, (2, 6)), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    assert_clean(
        compare(model.eval(), {"input_ids": words, "attention_mask": keep, "labels": words}, "cpu/bfloat16")
    )


def test_a_librarys_long_half_precision_sum_is_no_error():
    report = compare(nn.LayerNorm(8), randn(4000, 8), "cpu/bfloat16")
    assert report.ok and {finding.cause for finding in report.findings} <= {"accumulation"}, report.diagnosis


def test_an_overflow_in_one_of_an_ops_gradients_is_named():
    report = compare(
        nn.Conv1d(1, 1, 1, bias=False),
        randn(8, 1, 64).abs() * 300,
        "cpu/float16",
        loss=lambda y: y.float().sum(),
    )
    assert (
        errors(report) == [("", "backward", "overflow")]
        and "above the float16 maximum of" in report.culprit.evidence
    )


def test_paths_that_part_are_named():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.a, self.b, self.last = (nn.Linear(8, 8) for _ in range(4))

        def forward(self, x):
            x = self.first(x)
            return self.last(self.a(x) if x.dtype == torch.float16 else self.b(x))

    report = compare(Branching(), randn(4, 8), "cpu/float16")
    assert "calls `a`, and the reference calls `b`" in report.notes[0]
    assert report.culprit.cause == "mismatch" and "Rounding cannot explain that" in report.culprit.evidence
    totals = {step.layer: step.output.total for step in report.steps if step.phase == "forward"}
    assert totals["first"] < 0.01 and totals["a"] is None and totals["last"] > 0.1


def test_layers_are_chosen_by_pattern():
    model = nn.Sequential(nn.Linear(8, 8), Residual(wrong_tanh(), nn.Tanh()))
    assert compare(model, randn(4, 8), "cpu", exclude="1.0").ok
    assert {step.layer for step in compare(model, randn(4, 8), "cpu", include=["1.*"]).steps} == {
        "1.0",
        "1.1",
    }
    with pytest.raises(ValueError, match="No layer matches 'encoder'"):
        compare(model, randn(4, 8), "cpu", include="encoder")


def test_a_change_in_place_that_the_parent_sees_is_a_mutation():
    model = Residual(Fn(lambda x: x.mul_(2) + 1))
    assert errors(compare(model, randn(4, 8), "cpu")) == [("0", "forward", "mutation")]


@pytest.mark.parametrize("garbage", [0.0, 1e-39, 3e38, torch.nan])
def test_memory_that_is_never_written_is_found(garbage, device):
    calls = itertools.count()

    def kernel(x):
        # What the run under test happens to find in its fresh memory must not matter.
        y = torch.empty_like(x) if next(calls) else torch.full_like(x, garbage)
        y[:-1] = x[:-1] * 2
        return y

    report = compare(
        nn.Sequential(custom(kernel, lambda x, grad: 2 * grad), nn.Tanh()), randn(64, 8), f"{device}/bfloat16"
    )
    assert errors(report) == [("0", "forward", "nondeterminism")]
    assert "8 of 512 elements" in report.culprit.evidence


@pytest.mark.parametrize(
    ("dtype", "expected"), [("float32", []), ("bfloat16", [("", "forward", "precision_loss")])]
)
def test_positions_need_more_bits_than_bfloat16_has(dtype, expected, device):
    def rotate(x):
        return x * torch.arange(len(x), device=x.device, dtype=x.dtype).mul(0.7).cos()

    assert errors(compare(Fn(rotate), randn(1000), f"{device}/{dtype}")) == expected


@pytest.mark.gpu
def test_a_kernel_that_ruins_the_gpu_is_explained():
    program = """
import torch, gradlab as gl
gl.compare(torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Tanh()), torch.tensor([9]), "cuda")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "DeviceError: A kernel failed (device-side assert)" in done.stderr, done.stderr


def test_on_the_cpu_an_index_out_of_range_is_blamed_on_its_layer():
    report = compare(nn.Sequential(nn.Embedding(4, 4), nn.Tanh()), torch.tensor([9]), "cpu")
    assert errors(report) == [("0", "forward", "crash")]


@pytest.mark.parametrize("activation", [nn.GELU(), Fn(lambda x: F.gelu(x).flip(0))], ids=["stock", "within"])
def test_a_large_gradient_in_an_activations_tail_is_no_underflow(activation, device):
    x, weights = 6 * randn(512, 512) - 6, randn(512, 512).flip(1)
    x[[0, -1], :8], weights[[0, -1], :8] = -torch.linspace(4, 5.5, 8), 300
    assert_clean(compare(activation, x, device, loss=lambda y, w: (y * w).sum(), target=weights))


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_a_default_epsilon_stays_as_it_was_in_the_exact_replay(dtype, device):
    assert_clean(compare(nn.RMSNorm(64), 1e-3 * randn(8, 64), f"{device}/{dtype}", against=device))


def test_equal_keys_may_be_sorted_in_any_order(device):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.expert = nn.Tanh()

        def forward(self, x, experts):
            order = experts.sort().indices
            return self.expert(2 * x[order])[order.argsort()]

    for count in (12, 400):
        assert_clean(compare(Routed(), (randn(count, 8), torch.arange(count) * 7 % 3), device))


def test_a_momentum_near_one_is_only_rounded(device):
    assert_clean(compare(nn.BatchNorm1d(8, momentum=0.9997), 0.01 * randn(32, 8), device))


def test_tiny_input_gradients_are_not_blamed_for_a_weights_long_sum():
    weights = 1e-3 * (2 + randn(4096, 64).flip(0)) * (torch.arange(4096) % 2 + 1e-4)[:, None]
    x = 30 * randn(4096, 64) + 30 * torch.arange(64).cos()
    report = compare(nn.LayerNorm(64), x, "cpu/float16", loss=lambda y, w: (y * w).sum(), target=weights)
    assert report.ok and "underflow" not in [it.cause for it in report.findings], report.diagnosis
