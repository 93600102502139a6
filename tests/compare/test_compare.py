"""`compare` on gradlab's own models."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradlab as gl
from gradlab import nn
from gradlab.backend.devices import DeviceError, why_no_gpu
from gradlab.compare.comparer import Comparer
from gradlab.compare.request import Request
from gradlab.examples import faulty_layers
from tests.compare import cases
from tests.compare.cases import errors

FIVE = ["conv1d_norm", "unet", "mlp_batchnorm", "mish_mlp", "groupnorm_cnn"]


def randn(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def mlp(*middle):
    return nn.Chain(nn.Linear(8, 8), *middle, nn.Linear(8, 3))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", FIVE)
def test_the_five_models_are_clean(name, training, dtype, device):
    example = gl.examples.load(name)
    example.model.train(training)
    report = cases.compare(example, on=f"{device}/{dtype}")
    assert not report.findings and not report.unjudged, report.diagnosis


def test_steps_run_forward_through_the_loss_and_back():
    report = gl.compare(
        mlp(nn.BatchNorm(8)), randn(4, 8), "cpu/fp16", loss=nn.cross_entropy, target=[0, 1, 2, 0]
    )
    layers = ["0", "1", "2", "loss"]
    expected = [(layer, "forward") for layer in layers] + [(layer, "backward") for layer in layers[::-1]]
    assert [(step.layer, step.phase) for step in report.steps] == expected
    assert set(report.steps[1].buffers) == {"running_mean", "running_var"}
    assert set(report.steps[-1].param_grads) == {"weight", "bias"} and report.steps[-1].input_grad.shape == (
        4,
        8,
    )
    assert "running_var" in str(report) and "inherited" in str(report)


def test_errors_are_split_as_the_formula_says():
    model, x = mlp(nn.Tanh()), randn(64, 8)
    report = gl.compare(model, x, "cpu/float16")
    step = report.steps[1]
    handed = report.tensors(report.steps[0])["output"].tested
    weight, bias = (parameter.numpy().astype(float) for parameter in model[0].parameters())
    exact, reference = np.tanh(handed), np.tanh(x @ weight.T + bias)
    tested, size = exact.astype(np.float16), np.linalg.norm(reference)
    assert step.output.own == pytest.approx(np.linalg.norm(tested - exact) / size, rel=1e-2)
    assert step.output.inherited == pytest.approx(np.linalg.norm(exact - reference) / size, rel=1e-2)
    assert step.output.total == pytest.approx(np.linalg.norm(tested - reference) / size, rel=1e-2)
    assert step.output.worst[0].index == np.unravel_index(abs(tested - exact).argmax(), exact.shape)
    assert max(step.output.error_map.values) == pytest.approx(abs(tested - exact).max(), rel=1e-2)
    assert sum(step.output.tested.histogram) + step.output.tested.zeros == exact.size


def test_both_sides_draw_the_same_masks(device):
    report = gl.compare(mlp(nn.Dropout(0.5), nn.Residual(nn.Dropout(0.2))), randn(16, 8), f"{device}/float32")
    assert report.ok and max(tensor.total for step in report.steps for tensor in step.tensors) < 1e-5


def test_the_model_and_the_random_state_are_untouched():
    model, x = mlp(nn.BatchNorm(8), nn.Dropout()), randn(4, 8)
    before = {name: np.array(value) for name, value in model.state_dict().items()}
    gl.manual_seed(5)
    gl.compare(model, x, "cpu/bfloat16")
    drawn = gl.rand(3).tolist()
    gl.manual_seed(5)
    assert drawn == gl.rand(3).tolist()
    np.testing.assert_equal({name: np.array(value) for name, value in model.state_dict().items()}, before)
    assert model.training and all(parameter.grad is None for parameter in model.parameters())


def test_a_crash_on_one_side_keeps_the_steps_before_it(device):
    def picky(x):
        if x.dtype == gl.float16:
            raise NotImplementedError("no half-precision kernel")
        return x

    report = gl.compare(mlp(nn.ReLU(), picky), randn(4, 8), f"{device}/float16")
    assert errors(report) == [("2", "forward", "crash")]
    assert [step.layer for step in report.steps] == ["0", "1", "2"] and report.steps[0].output.total < 1e-2
    assert 'File "test_compare.py"' in report.culprit.traceback and 'File "/' not in report.culprit.traceback
    assert "no half-precision kernel" in report.culprit.traceback and "only" in report.culprit.evidence
    assert report.culprit.source.startswith("test_compare.py:")


def test_a_crash_in_backward_is_at_its_layer(device):
    class Picky(gl.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

        @staticmethod
        def backward(ctx, grad):
            assert grad.dtype != gl.float16
            return grad * 2

    assert errors(gl.compare(mlp(Picky.apply), randn(4, 8), f"{device}/float16")) == [
        ("1", "backward", "crash")
    ]


def test_a_wrong_shape_is_a_crash_on_both_sides():
    report = gl.compare(mlp(nn.Linear(9, 8)), randn(4, 8), "cpu")
    assert errors(report) == [("1", "forward", "crash")] and "both runs" in report.culprit.evidence


class Shift(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.offset = gl.ones(8, dtype=dtype)

    def forward(self, x):
        return x + self.offset


@pytest.mark.gpu
def test_state_left_on_the_cpu_is_named():
    report = gl.compare(mlp(Shift("float32")), randn(4, 8), "cuda/float32")
    assert (
        errors(report) == [("1", "forward", "crash")] and "`self.offset` is on cpu" in report.culprit.evidence
    )


@pytest.mark.parametrize(("leaked", "dtype"), [("float64", "float32"), ("float32", "float16")])
def test_a_leak_is_blamed_and_not_the_layer_that_chokes_on_it(leaked, dtype):
    report = gl.compare(mlp(Shift(leaked), nn.ReLU()), randn(4, 8), f"cpu/{dtype}")
    assert errors(report) == [("1", "forward", "dtype_leak")] and "x + self.offset" in report.culprit.evidence


def test_a_gradient_cut_by_a_trip_through_the_host(device):
    report = gl.compare(
        mlp(lambda x: gl.tensor(np.tanh(x.numpy()), device=x.device)), randn(4, 8), f"{device}/float32"
    )
    assert (
        errors(report) == [("1", "backward", "wrong_backward")]
        and "converted to NumPy" in report.culprit.evidence
    )


class ElementByElement(gl.Function):
    forward = staticmethod(lambda ctx, x: x * 2)

    @staticmethod
    def backward(ctx, grad):
        result = grad.copy()
        for index in np.ndindex(grad.shape):
            result[index] = 2 * float(grad[index].mean())
        return result


@pytest.mark.gpu
def test_a_backward_that_reads_the_gpu_element_by_element():
    assert errors(gl.compare(mlp(ElementByElement.apply), randn(4, 8), "cuda")) == [
        ("1", "backward", "host_transfer")
    ]


def test_reads_one_by_one_are_an_error_only_on_the_gpu(device):
    def count(x):
        return x * sum(abs(value.item()) >= 0 for value in x.reshape(-1))

    [finding] = gl.compare(mlp(count), randn(4, 8), device).findings
    assert (finding.cause, finding.severity) == ("host_transfer", "warning" if device == "cpu" else "error")


SOFTPLUS = """extern "C" __global__ void softplus(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = log1pf(expf(x[i]));
}"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("blocks", "scale", "cause"), [(9, 1, None), (8, 1, "mismatch"), (9, 100, "overflow")]
)
def test_a_users_kernel_is_judged_against_its_cpu_branch(blocks, scale, cause):
    import cupy

    kernel = cupy.RawKernel(SOFTPLUS, "softplus")

    class Softplus(gl.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            if isinstance(x, np.ndarray):
                return np.logaddexp(x, 0)
            y = cupy.zeros(x.shape, "float32")
            kernel((blocks,), (128,), (x.astype("float32"), y, np.int32(x.size)))
            return y.astype(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            return grad * (1 + np.tanh(ctx.saved_tensors[0] / 2)) / 2

    report = gl.compare(Softplus.apply, randn(1027) * scale, "cuda/float32")
    assert errors(report) == ([("", "forward", cause)] if cause else []), report.diagnosis


@pytest.mark.parametrize(
    ("formula", "x", "dtype", "cause"),
    [
        (lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True)), randn(4, 64) * 300, "float16", "overflow"),
        (lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, randn(16, 64) + 1000, "float32", "cancellation"),
    ],
)
def test_a_fault_inside_one_op_is_named_by_experiment(formula, x, dtype, cause):
    class Kernel(gl.Function):
        forward = staticmethod(lambda ctx, x: formula(x))

    with gl.no_grad():
        report = gl.compare(lambda x: Kernel.apply(x.detach()), x, f"cpu/{dtype}")
    assert errors(report)[0] == ("", "forward", cause)


@pytest.mark.parametrize(
    ("layer", "x", "dtype", "cause"),
    [
        (lambda x: x.astype("float16").astype(x.dtype) * 3, randn(8, 8), "float32", "precision_loss"),
        (faulty_layers.HandRMSNorm(eps=1e-12), randn(8, 64) * 1e-4, "float16", "underflow"),
        (lambda x: (x + 4096) - 4096, randn(8, 8), "float16", "cancellation"),
        (lambda x: x.exp() / x.exp().sum(axis=-1, keepdims=True), randn(8, 8) * 9, "float16", "overflow"),
        (lambda x: -(1 - x.sigmoid() + 1e-30).log(), randn(8, 8) + 18, "float32", "saturation"),
        (lambda x: x.clamp(-1, 1) if x.dtype == gl.float16 else x, randn(8, 8), "float16", "mismatch"),
        (lambda x: 1 / x.round(), randn(8, 8), "float32", "singularity"),
        (nn.LayerNorm(64), randn(8, 64) + 1000, "bfloat16", "precision_loss"),
    ],
)
def test_other_faults_of_each_kind(layer, x, dtype, cause, device):
    report = gl.compare(nn.Chain(nn.Identity(), layer, nn.Tanh()), x, f"{device}/{dtype}")
    assert errors(report)[0] == ("1", "forward", cause), report.diagnosis
    assert {layer for layer, _, _ in errors(report)} == {"1"}


def test_values_lost_in_forward_are_an_error_only_if_the_result_shows_it():
    def tiny(x):
        return x * 1e-9

    x = randn(8, 8)
    assert gl.compare(nn.Residual(tiny), x, "cpu/float16").ok
    report = gl.compare(nn.Chain(tiny, nn.RMSNorm(8, eps=1e-20)), x, "cpu/float16")
    assert errors(report) == [("0", "forward", "underflow")]


@pytest.mark.parametrize(("gate", "severity"), [(nn.ReLU(), "warning"), (nn.LeakyReLU(), "error")])
def test_a_gradient_that_overflows_is_an_error_if_it_reaches_a_parameter(gate, severity):
    model = nn.Chain(
        nn.Linear(8, 8), lambda x: x - 10, gate, lambda x: x * 400, lambda x: (x - x.detach()) * 400
    )
    findings = gl.compare(model, randn(4, 8), "cpu/float16", exclude="4").findings
    assert [(it.layer, it.cause, it.severity) for it in findings] == [("3", "overflow", severity)]


def test_the_cotangent_is_not_the_input_that_everyone_draws():
    x = np.random.default_rng(0).standard_normal((200, 33), dtype=np.float32)
    assert gl.compare(nn.LayerNorm(33), x, "cpu").steps[-1].input_grad.tested.rms > 0.1


def test_one_wrong_element_is_found_and_located(device):
    def kernel(x):
        keep = np.ones(x.shape, bool)
        keep[-1, -1] = x.dtype != gl.bfloat16
        return x * gl.tensor(keep, device=x.device)

    report = gl.compare(nn.Chain(kernel), abs(randn(256, 256)) + 1, f"{device}/bfloat16")
    assert report.steps[0].output.score < 8
    assert not report.ok and "[255, 255]" in report.culprit.evidence


def test_a_factor_below_one_rounding_is_found(device):
    def norm(x):
        return faulty_layers.HandLayerNorm(unbiased=x.dtype == gl.bfloat16)(x.float()).astype(x.dtype)

    report = gl.compare(nn.Chain(norm), randn(64, 768), f"{device}/bfloat16")
    assert errors(report) == [("0", "forward", "mismatch")] and "0.999" in report.culprit.evidence


def test_the_sum_of_both_sides_of_a_kink_is_wrong():
    def leaky(at_zero):
        class Leaky(gl.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.slope = np.where(x > 0, 1, np.where(x < 0, 0.25, at_zero))
                return np.where(x > 0, x, x / 4)

            backward = staticmethod(lambda ctx, grad: grad * ctx.slope)

        return Leaky.apply

    x = randn(4, 8).round()
    assert all(gl.compare(leaky(slope), x, "cpu").ok for slope in (0.25, 0.6, 1))
    assert errors(gl.compare(leaky(1.25), x, "cpu")) == [("", "backward", "wrong_backward")]


def test_running_statistics_that_move_in_eval_mode():
    class Forgetful(faulty_layers.HandBatchNorm):
        training = property(lambda self: False)

        def forward(self, x):
            self.running_var = 0.9 * self.running_var + 0.1 * x.detach().var(axis=0)
            return x

    assert errors(gl.compare(mlp(Forgetful(8)), randn(4, 8), "cpu")) == [("1", "forward", "mutation")]


def test_a_layer_near_its_limit_gets_one_warning():
    report = gl.compare(
        nn.Chain(lambda x: x * 10_000, nn.ReLU(), nn.Identity()), np.array([1.0, 5.0]), "cpu/float16"
    )
    assert report.ok and [(it.layer, it.cause, it.severity) for it in report.findings] == [
        ("0", "overflow", "warning")
    ]


@given(st.sampled_from([np.nan, np.inf, 1e6]), st.integers(0, 31), st.booleans())
def test_bad_data_or_weights_never_pass(value, index, in_weights):
    model, x = mlp(nn.GELU()), randn(4, 8)
    (model[0].weight.data if in_weights else x).flat[index] = value
    assert [layer for layer, _, _ in errors(gl.compare(model, x, "cpu/float16"))] == ["0"]


@given(
    st.sampled_from([0.5, 0.99, 1.001, 2.0, -1.0, 0.0]), st.integers(0, 3), st.sampled_from(["fp32", "bf16"])
)
def test_a_scaled_gradient_is_found_wherever_it_is(factor, position, dtype):
    class Scaled(gl.Function):
        forward = staticmethod(lambda ctx, x: x.copy())
        backward = staticmethod(lambda ctx, grad: grad * factor)

    model = mlp(nn.ReLU())
    model.insert(position, Scaled.apply)
    assert errors(gl.compare(model, randn(4, 8), f"cpu/{dtype}")) == [
        (str(position), "backward", "wrong_backward")
    ]


@pytest.mark.parametrize(
    "accept", [{"1": "wrong_backward"}, "wrong_backward", ["1"], [("*", "wrong_backward")]]
)
def test_assert_close_says_why_and_takes_known_findings(accept):
    model = mlp(lambda x: x + gl.tensor((x.round() - x).data))
    with pytest.raises(AssertionError, match=r"Layer 1, backward: wrong_backward(.|\n)*silence this finding"):
        gl.assert_close(model, randn(4, 8), on="cpu/float32")
    [finding] = gl.assert_close(model, randn(4, 8), on="cpu/float32", accept=accept).findings
    assert finding.accepted and finding.severity == "warning"


def test_other_weights_than_the_reference_models_are_a_mismatch():
    model, reference = mlp(), mlp()
    model[0].load_state_dict(reference[0].state_dict())
    assert errors(gl.compare(model, randn(4, 8), "cpu", reference_model=reference)) == [
        ("1", "forward", "mismatch")
    ]


def test_a_toggle_reuses_the_other_side():
    comparer = Comparer(Request(mlp(), randn(4, 8)))
    first, second = (
        comparer.sides(gl.Config("cpu", dtype), gl.Config("cpu", "f64")) for dtype in ("f16", "bf16")
    )
    assert first.reference is second.reference and first.tested is not second.tested


def test_drift_trains_both_sides():
    comparer = Comparer(Request(mlp(nn.Tanh()), randn(16, 8), loss=nn.mse_loss, target=randn(16, 3, seed=2)))
    first, *_, last = comparer.drift("cpu/bfloat16", "cpu/float64", 20, "SGD", 0.1)
    assert last.reference_loss < first.reference_loss and 0 < first.weights < last.weights < 0.2


def test_tensors_are_refused_once_a_heavy_model_has_changed(monkeypatch):
    monkeypatch.setattr("gradlab.frameworks.modules.HEAVY", 0)
    model = mlp()
    report = gl.compare(model, randn(4, 8), "cpu")
    model[0].weight.data *= 2
    with pytest.raises(ValueError, match="changed since the report"):
        report.tensors(report.steps[0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"on": "cpu/float8"}, ValueError, "Unknown dtype 'float8'"),
        ({"on": "tpu/float32"}, ValueError, "Unknown device 'tpu'"),
        ({"on": "cuda:99/float32"}, DeviceError, "no such GPU"),
        ({"on": gl.Config(autocast="bf16")}, ValueError, "Autocast is PyTorch's"),
        ({"on": gl.Config(layers={"7": "f64"})}, ValueError, "No layer matches '7'"),
        ({"target": np.zeros(4)}, ValueError, "without a loss"),
        ({"loss": nn.MSELoss}, TypeError, "loss object"),
        ({"model": nn.ReLU}, TypeError, "the class ReLU"),
        ({"inputs": np.array(["a"])}, TypeError, "real numbers"),
        ({"accept": {"0": "slow"}}, ValueError, "Cannot accept the cause 'slow'"),
        ({"seed": -1}, ValueError, "seed"),
    ],
)
def test_bad_arguments_are_explained(options, error, message):
    with pytest.raises(error, match=message):
        gl.compare(**{"model": mlp(), "inputs": randn(4, 8), **options})


def test_the_default_is_the_best_device_in_the_models_dtype():
    report = gl.compare(mlp().to(dtype="bfloat16"), randn(4, 8).tolist())
    assert report.on == gl.Config("cpu" if why_no_gpu() else "cuda", "bfloat16")


@pytest.mark.parametrize("text", ["gpu/fp16", " CUDA:0 / Half ", "cuda/torch.float16"])
def test_configs_are_read_as_people_type_them(text):
    assert gl.Config.parse(text) == gl.Config("cuda", np.float16)
