"""Never "No fault" for a wrong or unexamined result, and no alarm on a sound one."""

import copy
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gradlab as gl
from tests.compare import cases
from tests.compare.cases import errors
from tests.compare.models import assert_clean, compare, randn
from tests.compare.torch_faults import Fn, custom


def found(report):
    return [(it.layer, it.phase, it.cause, it.severity) for it in report.findings]


def assert_no_finding(report):
    assert not report.findings and not report.unjudged, report.diagnosis


# A ceiling, and an owner for stored values


class Rotary(nn.Module):
    def __init__(self, guarded):
        super().__init__()
        self.guarded = guarded
        self.register_buffer("rates", 1e4 ** -torch.linspace(0, 1, 16))

    def forward(self, positions):
        with torch.autocast(positions.device.type, enabled=False) if self.guarded else torch.enable_grad():
            return (positions[:, None].float() @ self.rates[None]).cos()


def test_a_layer_too_sensitive_for_its_dtype_does_not_excuse_itself(device):
    on, positions = gl.Config(device, autocast="bfloat16"), torch.arange(4001, 4013)
    report = compare(nn.Sequential(Rotary(False)), positions, on)
    assert errors(report) == [("0", "forward", "precision_loss")]
    assert [it.value for it in report.culprit.remedies if it.worked] == ["float32"]
    assert_no_finding(compare(nn.Sequential(Rotary(True)), positions, on))
    assert_no_finding(compare(nn.Sequential(Rotary(False)), torch.arange(4), on))


def schedule(library):
    class Schedule(library.Module):
        def __init__(self):
            super().__init__()
            betas = np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2
            tensor = torch.tensor if library is nn else gl.tensor
            self.register_buffer("alphas", tensor(np.cumprod(1 - betas).astype(np.float32)))
            self.step = 0

        def forward(self, x):
            a = self.alphas[self.step]
            return x / ((1 - a) / a).sqrt()

    return library.Sequential(Schedule())


@pytest.mark.parametrize("library", [nn, gl.nn], ids=["torch", "gradlab"])
def test_rounding_a_buffer_is_its_layers_doing(library, device):
    model, x = schedule(library), randn(4, 8).numpy()
    report = compare(model, x, f"{device}/float16")
    assert errors(report) == [("0", "forward", "precision_loss")]
    assert "Keep `alphas` in float32" in report.culprit.fix and report.culprit.remedies[0].worked
    model[0].step = 500
    assert_no_finding(compare(model, x, f"{device}/float16"))


def llama(**options):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes | options)).eval()


@pytest.mark.parametrize(("cast_before", "severity"), [(False, "error"), (True, "warning")])
def test_rotary_rates_in_bfloat16_are_found_at_far_positions(cast_before, severity, device):
    model = llama().bfloat16() if cast_before else llama()
    batch = {"input_ids": torch.randint(64, (1, 16))}
    report = compare(model, batch | {"position_ids": torch.arange(1, 17)[None] * 240}, f"{device}/bfloat16")
    assert found(report) == [("model.rotary_emb", "forward", "precision_loss", severity)]
    assert_no_finding(
        compare(model, batch | {"position_ids": torch.arange(16)[None] * 32}, f"{device}/bfloat16")
    )


# False alarms


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "dtype"), [(2048, "bfloat16"), (3072, "float16"), (4096, "bfloat16")])
def test_a_stock_llama_at_its_real_width_has_no_finding(width, dtype):
    with torch.device("cuda"):
        model = llama(hidden_size=width, num_attention_heads=32, num_key_value_heads=8, num_hidden_layers=2)
    words = torch.randint(64, (1, 512))
    assert_no_finding(compare(model, {"input_ids": words, "labels": words}, f"cuda/{dtype}", against="cuda"))


def test_fused_attention_with_padding_agrees_with_its_eager_twin(device):
    model, twin = llama(attn_implementation="sdpa"), llama(attn_implementation="eager")
    twin.load_state_dict(model.state_dict())
    keep = torch.arange(8) < torch.tensor([[8], [5]])
    batch = {"input_ids": torch.randint(64, (2, 8)), "attention_mask": keep.long()}
    assert not compare(model, batch, f"{device}/float32", reference_model=twin).findings


@pytest.mark.parametrize("library", [nn, gl.nn], ids=["torch", "gradlab"])
@pytest.mark.parametrize("name", "1234")
def test_one_layer_may_be_set_to_a_narrower_type(name, library, device):
    layers = library.ReLU(), library.MaxPool2d(2), library.Mish(), library.Flatten()
    model = library.Sequential(library.Conv2d(2, 4, 3), *layers, library.Linear(36, 4))
    report = compare(model, randn(4, 2, 8, 8).numpy(), gl.Config(device, layers={name: "float16"}))
    assert_no_finding(report)


def test_a_compiled_model_draws_its_dropout_as_the_replay_does(device):
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.3), nn.GELU(), nn.Linear(16, 4), nn.Dropout(0.1))
    backend = "aot_eager" if device == "cpu" else "inductor"
    report = compare(torch.compile(model, backend=backend), randn(32, 16), f"{device}/float32")
    assert_no_finding(report)
    assert report.whole.output < 1e-5


@pytest.mark.parametrize("inside", [False, True], ids=["alone", "inside a model"])
def test_a_compiled_function_with_dropout_that_has_run_before(device, inside):
    if device == "cpu" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    function, x = torch.compile(lambda x: torch.dropout(x.sin(), 0.3, True).cos()), randn(32, 16)
    function(x.to(device).requires_grad_() * 1)  # its graph draws in Inductor's own way
    report = compare(nn.Sequential(nn.Linear(16, 16), Fn(function)) if inside else function, x, device)
    assert_no_finding(report)
    assert report.whole.output < 1e-5 and not report.unjudged


def weighted_without_gradient(x):
    with torch.no_grad():
        weight = x.sigmoid()
    return x * weight


CUTS = {
    "detach": (lambda x: x * x.detach().sigmoid(), "warning"),
    "no_grad": (weighted_without_gradient, "warning"),
    "data": (lambda x: x * x.data.sigmoid(), "error"),
    "numpy": (lambda x: x * torch.tensor(np.tanh(x.detach().cpu().numpy())).to(x.device), "error"),
    "all of it": (lambda x: x.detach().sin(), "error"),
}


@pytest.mark.parametrize("name", CUTS)
def test_a_cut_that_is_meant_is_a_warning_that_names_its_line(name):
    function, severity = CUTS[name]
    report = compare(
        nn.Sequential(nn.Linear(8, 8), Fn(function), nn.Linear(8, 2)), randn(4, 8), "cpu/float32"
    )
    assert found(report) == [("1", "backward", "wrong_backward", severity)]
    [finding] = report.findings
    assert finding.source.startswith("test_verdicts.py:")
    assert ("converted to NumPy" in finding.evidence) == (name == "numpy")


def test_a_detach_behind_frozen_weights_is_a_warning_on_both_engines():
    for library, wrap in ((nn, Fn), (gl.nn, gl.nn.Lambda)):
        layers = (
            library.Linear(8, 8).requires_grad_(False),
            wrap(lambda x: x.detach() * 2),
            library.Linear(8, 2),
        )
        report = compare(library.Sequential(*layers), randn(4, 8).numpy(), "cpu/float32")
        assert found(report) == [("1", "backward", "wrong_backward", "warning")]


@pytest.mark.parametrize("library", [nn, gl.nn], ids=["torch", "gradlab"])
@pytest.mark.parametrize("scale", [1e6, 1e12, 1e18, 1e24])
def test_huge_values_do_not_put_the_librarys_rules_in_doubt(library, scale):
    class Block(library.Module):
        def __init__(self):
            super().__init__()
            self.a = library.Linear(8, 8)

        def forward(self, x):
            h = self.a(x).relu()
            return (h @ h.T).softmax(-1) @ h + x.tanh()

    report = compare(library.Sequential(Block()), scale * randn(6, 8).numpy(), "cpu/float32")
    assert "wrong_backward" not in {it.cause for it in report.findings}, report.diagnosis


# More number formats


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("split", [False, True])
def test_float8_may_round_but_not_leave_its_range(dtype, split, device):
    layers = [lambda x: x.to(dtype), lambda x: x.float()] if split else [lambda x: x.to(dtype).float()]
    model, x = nn.Sequential(*map(Fn, layers), nn.Linear(8, 8)), randn(16, 8)

    def run(scale):
        return compare(model, x * scale, f"{device}/float32", loss=lambda y: y.sum())

    assert_no_finding(sound := run(1))
    assert 0.005 < sound.whole.output < 0.1
    assert errors(run(1e-4 if dtype == torch.float8_e4m3fn else 1e-7)) == [("0", "forward", "underflow")]
    assert errors(run(1e5))[0] == ("0", "forward", "overflow")


@pytest.mark.gpu
@pytest.mark.parametrize("sound", [True, False])
def test_a_scaled_float8_product_is_judged(sound):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no float8")

    class Float8Linear(nn.Linear):
        @torch.no_grad()
        def forward(self, x):
            scales = [(it.abs().amax().float() / 448) ** sound for it in (x, self.weight)]
            a, b = ((it / s).to(torch.float8_e4m3fn) for it, s in zip((x, self.weight), scales, strict=True))
            return torch._scaled_mm(a, b.T, *scales, out_dtype=x.dtype)

    model = nn.Sequential(Float8Linear(64, 64, bias=False).requires_grad_(False))
    report = compare(model, 1e-4 * randn(32, 64), "cuda/bfloat16")
    assert not report.unjudged or not sound
    assert [it for it in errors(report) if it[1] == "forward"] == [("0", "forward", "underflow")] * (
        not sound
    )


@pytest.mark.parametrize("sound", [True, False])
@pytest.mark.parametrize("complex_input", [True, False])
def test_a_rule_on_complex_tensors_needs_the_conjugate(sound, complex_input, device):
    square = custom(lambda z: z * z, lambda z, grad: grad * 2 * (z.conj() if sound else z))
    model = nn.Sequential(Fn(torch.fft.fft), square, Fn(torch.abs))
    x = torch.complex(randn(4, 8), randn(8, 4).T) if complex_input else randn(4, 8)
    report = compare(model, x, f"{device}/float32")
    assert errors(report) == [("1", "backward", "wrong_backward")] * (not sound)
    assert not report.unjudged and all(step.tensors for step in report.steps)


@pytest.mark.parametrize("sound", [True, False])
def test_a_wrong_term_is_found_though_a_later_norm_leaves_it_nothing_to_do(sound, device):
    def rule(x, grad):
        return grad - grad.mean(-1, keepdim=True) if sound or x.dtype == torch.float64 else grad

    model = nn.Sequential(custom(lambda x: x - x.mean(-1, keepdim=True), rule), nn.LayerNorm(8))
    report = compare(model, randn(64, 8), f"{device}/float32")
    assert errors(report) == [("0", "backward", "wrong_backward")] * (not sound)
    assert sound or "this batch hides the fault" in report.culprit.evidence


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("sound", [True, False])
def test_complex_tensors_in_half_precision_are_judged(sound, device):
    def square(z):
        return z * z if sound or z.dtype == torch.complex128 else z * z + z

    model = nn.Sequential(Fn(torch.view_as_complex), Fn(square), Fn(torch.view_as_real))
    report = compare(model, randn(4, 8, 2), f"{device}/float16")
    assert errors(report) == [("1", "forward", "mismatch")] * (not sound)
    assert not (sound and report.unjudged), report.diagnosis


@pytest.mark.parametrize("sound", [True, False])
def test_a_second_derivative_is_judged_when_the_loss_takes_a_gradient(sound, device):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(ctx, grad):
            y = ctx.saved_tensors[0].tanh()
            return grad * (1 - y * (y if sound else y.detach()))

    class Critic(nn.Sequential):
        def forward(self, x):
            score = super().forward(x).sum()
            [slope] = torch.autograd.grad(score, x, create_graph=True)
            return score + (slope.norm(dim=1) - 1).square().mean()

    layers = nn.Linear(8, 8), Fn(Tanh.apply), nn.Linear(8, 1)
    report = compare(Critic(*layers), randn(4, 8), f"{device}/float32")
    assert errors(report) == [("1", "backward", "wrong_backward")] * (not sound)
    assert compare(nn.Sequential(*layers), randn(4, 8), f"{device}/float32").ok


class Int8Weight(torch.Tensor):
    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return cls(args[0].codes, args[0].scale)
        return func(*(it.codes * it.scale if isinstance(it, cls) else it for it in args), **kwargs or {})


@pytest.mark.parametrize("factor", [1, 1.1])
def test_quantised_weights_are_judged_by_their_formats_step(factor):
    reference = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    model, weight = copy.deepcopy(reference), reference[0].weight.detach()
    scale = weight.abs().amax(1, keepdim=True) / 127
    packed = Int8Weight((weight / scale).round().to(torch.int8), scale * factor)
    model[0].weight = nn.Parameter(packed, requires_grad=False)
    report = compare(model, randn(4, 8), "cpu/float32", reference_model=reference)
    assert errors(report) == [("0", "forward", "mismatch")] * (factor != 1)
    assert f"by up to {float((packed.codes * packed.scale - weight).abs().max()):.4g}" in report.diagnosis
    if factor == 1:
        assert report.steps[0].allowances == ("a weight is quantised",) and not report.unjudged
        assert_no_finding(compare(model, randn(4, 8), "cpu/float32"))


# A tick means examined


def test_a_sparse_result_is_not_called_clean():
    model = nn.Sequential(nn.Linear(8, 8), Fn(lambda x: x.to_sparse()), Fn(lambda x: x.to_dense()))
    report = compare(model, randn(4, 8), "cpu/float32")
    assert {(step.layer, step.phase) for step in report.unjudged} >= {("1", "forward"), ("2", "backward")}
    assert report.ok and f"{len(report.unjudged)} of {len(report.steps)} layer passes" in report.verdict


def test_a_step_that_inherits_nan_does_not_look_healthy():
    model = nn.Sequential(Fn(lambda x: (x * 300).square() - (x * 300).square()), nn.Linear(8, 8), nn.Tanh())
    report = compare(model, randn(4, 8), "cpu/float16")
    assert [report.status(step) for step in report.steps[:3]] == ["error", "unjudged", "unjudged"]


def test_nothing_is_close_if_everything_is_left_out():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    with pytest.raises(AssertionError, match="No layer could be judged"):
        gl.assert_close(model, randn(4, 8), "cpu", exclude="*")
    assert "excludes 1 layer" in compare(model, randn(4, 8), "cpu", exclude="1").verdict


# The whole


def plain_step(model, x, target, dtype):
    model = copy.deepcopy(model).to(dtype)
    y = model(x.to(dtype))
    F.cross_entropy(y, target).backward()
    return y.double(), torch.cat([it.grad.double().flatten() for it in model.parameters()])


@pytest.mark.parametrize("depth", [1, 12])
def test_the_verdict_says_how_far_the_whole_is_off(depth, tmp_path):
    blocks = [it for _ in range(depth) for it in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU())]
    model, x, target = nn.Sequential(*blocks, nn.Linear(64, 4)), randn(32, 64), torch.arange(32) % 4
    report = compare(model, x, "cpu/bfloat16", loss=F.cross_entropy, target=target)
    pairs = zip(*(plain_step(model, x, target, it) for it in (torch.bfloat16, torch.float64)), strict=True)
    output, gradients = (float((a - b).detach().norm() / b.detach().norm()) for a, b in pairs)
    assert (report.whole.output, report.whole.gradients) == pytest.approx((output, gradients), rel=0.02)
    assert report.ok and (gradients > 0.2) == (depth > 1) == (not report.verdict.startswith("No fault"))
    assert ("flips ReLUs" in report.verdict) == (depth > 1)
    assert gl.load(report.save(tmp_path / "run.gradlab")).verdict == report.verdict


def test_the_verdict_names_the_layer_that_adds_most():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    report = compare(model, randn(16, 8), gl.Config("cpu", layers={"1": "bfloat16"}))
    assert report.whole.layers["1"] > 0.5 and "Most of the difference comes from layer `1`" in report.verdict


# Evidence and fixes


@pytest.mark.parametrize("name", cases.EXPECTED)
@pytest.mark.parametrize("engine", cases.ENGINES)
def test_a_fix_that_worked_mends_the_model_and_the_evidence_fits_the_ops(engine, name):
    example = cases.load(engine, name)
    report = cases.compare(example)
    finding = report.culprit
    assert "budget" not in repr(report) and finding.fix.count("Verified by") == finding.fix.count(
        " Alternatively, "
    ) + ("Verified by" in finding.fix.partition(" Alternatively, ")[0])
    for remedy in finding.remedies:
        if remedy.worked and remedy.kind == "dtype":
            assert cases.compare(example, on=replace(example.on, layers={finding.layer: remedy.value})).ok

    def quoted(pattern):
        match = re.search(pattern.replace("#", r"(-?[\d.,]*\d(?:e[-+]?\d+)?)"), finding.evidence)
        return match and [float(it.replace(",", "")) for it in match.groups()]

    ops = [op for step in report.steps if finding in report.findings_at(step) for op in step.ops]
    if numbers := quoted("reached #, above the \\w+ maximum of #"):
        [guilty] = [op for op in ops if op.guilty]
        assert numbers[0] == pytest.approx(guilty.exact_largest, rel=1e-3) and numbers[0] > numbers[1]
        assert not any(op.nonfinite for op in ops[: ops.index(guilty)])
    if numbers := quoted("nearly equal numbers of about #: in \\w+ the difference is # instead of #"):
        assert numbers[0] > 16 * abs(numbers[2])
    if numbers := quoted("relative error is #%, while rounding allows #%"):
        assert numbers[0] > numbers[1]


def test_a_gradient_that_is_off_by_a_constant_factor_says_so():
    model = nn.Sequential(custom(torch.sin, lambda x, grad: grad * x.cos() / 2))
    assert "is 0.5 times" in compare(model, randn(4, 8), "cpu/float32").culprit.evidence


def test_a_plan_made_under_autocast_holds_under_autocast():
    model, on = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), gl.Config("cpu", autocast="float16")
    model[0].weight.data *= 1e3
    x = 1e3 * randn(4, 8)
    plan = gl.plan_precision(model, x, on, progress=False)
    assert plan.ok and plan.layers and not compare(model, x, on).ok
    assert compare(plan.apply(model), x, on).ok


def test_a_report_opens_the_model_as_it_was():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), randn(4, 8)
    report = compare(model, x, "cpu/float16")
    model[1], model[0].weight.data[:], x[:] = nn.Hardtanh(0, 99), 7, 1
    assert [op.name for op in report.ops(report.steps[1])] == ["relu"]
    assert_clean(report)


def test_a_square_that_overflows_inside_a_loss_is_no_singularity():
    torch = pytest.importorskip("torch")
    x, loss = torch.ones(16, 1).index_fill(0, torch.tensor(5), 800), torch.nn.functional.mse_loss
    report = gl.compare(torch.nn.Identity(), x, "cpu/float16", loss=loss, target=torch.zeros(16, 1))
    assert (report.culprit.layer, report.culprit.cause) == ("loss", "overflow")


@pytest.mark.parametrize("weight", [1e-8, 1e-11])
def test_a_loss_whose_whole_gradient_underflows_is_an_error(weight):
    def loss(output):
        return weight * output.float().square().mean()

    report = gl.compare(torch.nn.Linear(8, 8), torch.randn(16, 8), "cpu/float16", loss=loss)
    assert (report.culprit.layer, report.culprit.cause) == ("loss", "underflow"), report.diagnosis


@pytest.mark.parametrize("weight", [1e-3, 1e-9, 1e-12])
def test_a_gradient_that_wholly_underflows_inside_a_layer_is_an_error(weight):
    def loss(output):
        return output.float().square().sum()

    torch.manual_seed(0)
    damped = Fn(lambda x: (weight * x.float() + 1).to(x.dtype))
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), damped, torch.nn.Linear(8, 4)), torch.randn(16, 8)
    report = gl.compare(model, x, "cpu/float16", loss=loss)
    loss(model.half()(x.half())).backward()
    is_lost = not model[0].weight.grad.any()
    assert is_lost == (weight < 1e-3)
    assert errors(report) == [("1", "backward", "underflow")] * is_lost, report.diagnosis


def test_an_underflow_is_not_excused_by_a_float32_replay_that_raises():
    def damped(x):
        assert x.dtype != torch.float32, "no kernel for float32"
        return (1e-12 * x.double() + 1).to(x.dtype)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), Fn(damped), torch.nn.Linear(8, 4))
    report = gl.compare(model, torch.randn(16, 8), "cpu/float16", loss=lambda y: y.float().square().sum())
    assert errors(report) == [("1", "backward", "underflow")], report.diagnosis


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("scale", [1, 3000])
def test_a_gradient_that_is_zero_in_exact_arithmetic_has_not_underflowed(seed, scale):
    """A norm removes the bias before it, whose gradient in float64 is then only noise."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
    x, weights = torch.randn(2, 16, 8)
    report = gl.compare(model, x, "cpu/float16", loss=lambda output: scale * (output.float() * weights).sum())
    assert "underflow" not in {finding.cause for finding in report.findings}, report.diagnosis
