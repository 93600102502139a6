import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import gradlab as gl
from tests.autograd.oracle import assert_near, check, every_dtype, exact, normal, place

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X, Y, ROW, SCALAR = normal(3, 5, 7), normal(3, 1, 7), normal(7), normal()
POSITIVE, UNIT = np.abs(X) + 0.1, np.tanh(X) * 0.9
TIES = np.round(X)
MASK, INDEX = X > 0.2, np.array([[2, 0], [2, -1]])


def same(function, *arrays):
    """A case that is spelled alike in gradlab and PyTorch."""
    return function, function, arrays


def method(name, *arrays):
    return same(lambda x, *rest: getattr(x, name)(*rest), *arrays)


def assigned(x, values):
    x = x.clone()
    x[1, ::2] = values
    x[x > 1.5] = 0.5
    return x


def updated(x, y):
    x = x.clone()
    x += y
    x *= 2
    return x


SMOOTH = ["abs", "square", "exp", "expm1", "sin", "cos", "sinh", "cosh", "arctan", "erf", "tanh", "sigmoid"]
CASES = {
    **{name: method(name, X) for name in [*SMOOTH, "relu", "sign", "floor", "ceil", "round", "isfinite"]},
    **{
        name: method(name, POSITIVE)
        for name in ["sqrt", "rsqrt", "reciprocal", "log", "log2", "log10", "log1p"]
    },
    **{name: method(name, UNIT) for name in ["tan", "arcsin", "arccos"]},
    "neg": same(lambda x: -x, X),
    "add": same(lambda a, b: a + b, X, Y),
    "sub": same(lambda a, b: a - b, ROW, X),
    "mul": same(lambda a, b: a * b, Y, X),
    "mul 0-d": same(lambda a, b: a * b, X, SCALAR),
    "both 0-d": same(lambda a, b: a / b, SCALAR, SCALAR + 2),
    "mul empty": same(lambda a, b: a * b, normal(0, 7), ROW),
    "div": same(lambda a, b: a / b, Y, POSITIVE),
    "mod": same(lambda a, b: a % b, X, np.abs(ROW) + 1),
    "scalar left": same(lambda x: 0.3 / x, POSITIVE),
    "scalar right": same(lambda x: x - 0.3, X),
    "pow": same(lambda a, b: a**b, POSITIVE, Y),
    "pow 3": same(lambda x: x**3, X),
    "pow 0": same(lambda x: x**0, TIES),
    "pow of zero": same(lambda a, b: a**b, np.zeros(3), np.array([0.0, 1.0, 2.0])),
    "pow base": same(lambda x: 2.5**x, X),
    "maximum": method("maximum", TIES, np.round(Y)),
    "minimum": method("minimum", TIES, np.round(Y)),
    "atan2": method("atan2", X, Y),
    "compare": same(lambda a, b: ((a > b) & (a != 1)) | ~(a >= 0) ^ (b <= a) ^ (a == b) ^ (a < 1), TIES, Y),
    "where": (gl.where, torch.where, (MASK, X, ROW)),
    "masked_fill": same(lambda x, mask: x.masked_fill(mask, -np.inf), X, MASK),
    "clamp": same(lambda x: x.clamp(-0.5, 0.75), X),
    "clamp one side": same(lambda x: x.clamp(max=0.25), X),
    "clamp by tensors": same(lambda x, low: x.clamp(low, low + 4), X, Y),
    "softmax": same(lambda x: x.softmax(1), X),
    "log_softmax": same(lambda x: x.log_softmax(-1), X),
    "sum": method("sum", X),
    "sum 0-d": method("sum", SCALAR),
    "sum axes": same(lambda x: x.sum(axis=(0, -1)), X),
    "sum mask": method("sum", MASK),
    "mean": same(lambda x: x.mean(axis=1, keepdims=True), X),
    "var": (lambda x: x.var(-1), lambda x: x.var(-1, correction=0), (X + 10,)),
    "std": (lambda x: x.std((0, 2), ddof=1, keepdims=True), lambda x: x.std((0, 2), keepdim=True), (X,)),
    "std of a constant": (lambda x: x.std(), lambda x: x.std(correction=0), (np.ones(4),)),
    "max": (lambda x: x.max(1), lambda x: x.amax(1), (TIES,)),
    "min": (lambda x: x.min(), lambda x: x.amin(), (TIES,)),
    "argmax": same(lambda x: x.argmax(2), X),
    "any": same(lambda x: x.any(1), MASK),
    "logsumexp": same(lambda x: x.logsumexp(1), 50 * X),
    "cumsum": same(lambda x: x.cumsum(1), X),
    "matmul": same(lambda a, b: a @ b, X[0], normal(7, 3)),
    "matmul stack by matrix": same(lambda a, b: a @ b, X, normal(7, 3)),
    "matmul stacks": same(lambda a, b: a @ b, X, normal(2, 1, 7, 3)),
    "matmul stack of one": same(lambda a, b: a @ b, X[0], normal(1, 1, 7, 3)),
    "matmul vector right": same(lambda a, b: a @ b, X, ROW),
    "matmul vector left": same(lambda a, b: a @ b, ROW, normal(2, 7, 3)),
    "matmul vectors": same(lambda a, b: a @ b, ROW, ROW + 1),
    "reshape": same(lambda x: x.reshape(7, -1), X),
    "flatten": same(lambda x: x.flatten(1), X),
    "squeeze": same(lambda x: x.squeeze(1).unsqueeze(-1), Y),
    "T": same(lambda x: x.T, X[0]),
    "transpose": (lambda x: x.transpose(2, 0, 1), lambda x: x.permute(2, 0, 1), (X,)),
    "swapaxes": same(lambda x: x.swapaxes(0, -1).contiguous(), X),
    "broadcast_to": same(lambda x: x.broadcast_to((2, 3, 5, 7)), Y),
    "flip": same(lambda x: x.flip((0, 2)), X),
    "repeat": (lambda x: x.repeat(3, 1), lambda x: x.repeat_interleave(3, 1), (X,)),
    "tril": same(lambda x: x.tril(1), X),
    "triu": same(lambda x: x.triu(1), X),
    "slice": same(lambda x: x[1:, None, ..., ::3], X),
    "element": same(lambda x: x[1, -2, 3], X),
    "repeated indices": same(lambda x, index: x[:, index], X, INDEX),
    "index lists": same(lambda x: x[[0, 2, 0], :, [1, 1, 1]], X),
    "mask": same(lambda x, mask: x[mask], X, MASK),
    "take_along_axis": (
        lambda x, index: gl.take_along_axis(x, index, 1),
        lambda x, index: x.gather(1, index),
        (X[0], np.arange(15).reshape(5, 3) % 2),
    ),
    "setitem": same(assigned, X, ROW),
    "split": (lambda x: gl.split(x, [2, 6], -1)[1], lambda x: x[..., 2:6], (X,)),
    "concatenate": (lambda *x: gl.concatenate(x, -2), lambda *x: torch.cat(x, -2), (X, Y, X + 1)),
    "stack": (lambda *x: gl.stack(x, -1), lambda *x: torch.stack(x, -1), (X, POSITIVE)),
    "pad": (
        lambda x: gl.pad(x, [(0, 0), (1, 0), (2, 3)], constant_values=1.5),
        lambda x: F.pad(x, (2, 3, 1, 0), value=1.5),
        (X,),
    ),
    "pad reflect": (
        lambda x: gl.pad(x, [(0, 0), (0, 0), (2, 3)], "reflect"),
        lambda x: F.pad(x, (2, 3), "reflect"),
        (X,),
    ),
    "in place": same(updated, X, Y),
}
# Softmax's backward starts from its rounded result, and the last is several ops.
ROUNDINGS = {"softmax": 3, "log_softmax": 6, "clamp by tensors": 3}


@every_dtype
@pytest.mark.parametrize("name", CASES)
def test_op_matches_pytorch(name, dtype, device):
    check(*CASES[name], device, dtype, ROUNDINGS.get(name, 1))


@given(hnp.mutually_broadcastable_shapes(num_shapes=3, max_dims=4, min_side=0, max_side=3))
def test_broadcasting_is_undone_for_any_shapes(shapes):
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes.input_shapes)]
    check(*same(lambda a, b, c: a * b - c / (2 + a * a), *arrays), scale=1)


@given(hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, min_side=0, max_side=3))
def test_matmul_of_any_shapes(shapes):
    check(*same(lambda a, b: a @ b, *(normal(*shape) for shape in shapes.input_shapes)))


@given(hnp.basic_indices(X.shape, allow_newaxis=True) | hnp.integer_array_indices(X.shape))
def test_indexing_sends_each_gradient_to_its_source(key):
    x = gl.tensor(X, requires_grad=True)
    y, expected = x[key], np.zeros_like(X)
    np.testing.assert_array_equal(y.numpy(), X[key])
    y.backward(cotangent := normal(*y.shape))
    np.add.at(expected, key, cotangent)
    np.testing.assert_allclose(x.grad.numpy(), expected)


@given(st.sampled_from(["sum", "mean", "var", "max"]), hnp.valid_tuple_axes(3), st.booleans())
def test_reductions_take_numpys_arguments(name, axis, keepdims):
    got = getattr(gl.tensor(X), name)(axis=axis, keepdims=keepdims)
    assert_near(got, np.asarray(getattr(X, name)(axis=axis, keepdims=keepdims)), "float64")


@every_dtype
@pytest.mark.parametrize("scalar", [3, 0.1, True, np.float64(2), np.int64(2)])
def test_a_scalar_never_changes_the_dtype(scalar, dtype, device):
    x = gl.tensor(POSITIVE, device=device, dtype=dtype)
    results = [x + scalar, scalar - x, scalar * x, x / scalar, x**scalar, gl.maximum(x, scalar)]
    results += [gl.where(x > 1, x, scalar), x.clamp(scalar), x * gl.tensor(scalar, device=device)]
    assert {result.dtype.name for result in results} == {dtype}


@pytest.mark.parametrize("left", ["float16", "bfloat16", "float64", "int32", "bool"])
@pytest.mark.parametrize("right", ["float16", "float32", "int64"])
def test_promotion_is_pytorchs(left, right, device):
    a, b = (gl.ones(2, dtype=dtype, device=device) for dtype in (left, right))
    p, q = (torch.ones(2, dtype=getattr(torch, dtype)) for dtype in (left, right))
    for ours, theirs in [(a * b, p * q), (a / b, p / q), (a * 0.5, p * 0.5), (a + b[0], p + q[0])]:
        assert f"torch.{ours.dtype}" == str(theirs.dtype)


@every_dtype
@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_stay_accurate(axis, dtype, device):
    values = place(np.full((50_000, 3) if axis == 0 else (3, 50_000), 0.1), device, dtype)
    x, bias = gl.Tensor(values), gl.zeros(3, 1, device=device, dtype=dtype, requires_grad=True)
    expected = exact(values).sum(axis)
    (x + (bias if axis else bias.T)).backward(values)
    for got in (x.sum(axis), x.cumsum(axis).take(-1, axis), bias.grad[:, 0]):
        assert_near(got, expected, dtype, scale=expected[0] * (1000 if dtype == "float64" else 0))
    assert_near(x.mean(axis), exact(values)[:3, 0], dtype, scale=100 if dtype == "float64" else 0)


@every_dtype
def test_overflow_and_nan_pass_silently(dtype, device):
    x = gl.tensor([0.0, -1.0, 1e4, np.nan, np.inf], requires_grad=True, device=device, dtype=dtype)
    y = (x.exp() + x.log() + 1 / x + x.sqrt() + x**-0.5).astype("float16") + x.var() + x[:0].mean()
    y.sum().backward()
    assert y.isnan().all()
    assert np.isnan(x.max().item())


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (lambda x: (x * x).sum().sqrt(), [0, 0, 0], [np.nan] * 3),
        (lambda x: gl.where(x > 2, x.log2(), 2 * x), [0, 2, 3], [np.nan, 2, 0.481]),
        (lambda x: x * (1 + x.exp()).log().tanh(), [20, 50, 100], [1, 1, np.nan]),
    ],
)
def test_singularities_are_not_papered_over(function, point, expected, device):
    x = gl.tensor(point, requires_grad=True, device=device, dtype="float32")
    function(x).sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), expected, atol=1e-3)


def test_casts_and_moves_carry_gradients(device):
    x = gl.tensor([1.0, 2.0], requires_grad=True)
    y = x.to(device, "bfloat16") * 3
    assert (y.device, y.dtype) == (device, gl.bfloat16)
    y.double().cpu().sum().backward()
    assert (x.grad.tolist(), x.grad.device, x.grad.dtype) == ([3, 3], "cpu", gl.float32)
    assert not x.astype("int64").requires_grad


def test_scattered_gradients_have_the_same_bits_on_every_run(device):
    index = np.random.default_rng(0).integers(3, size=50_000)
    x, cotangent, gradients = gl.ones(3, device=device, requires_grad=True), gl.randn(50_000), set()
    for _ in range(3):
        x.grad = None
        x[index].backward(cotangent)
        gradients.add(x.grad.numpy().tobytes())
    assert len(gradients) == 1


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: x + x.T, ValueError, r"`add` cannot broadcast shapes \(2, 3\) and \(3, 2\)"),
        (lambda x: x @ x, ValueError, "inner sizes"),
        (lambda x: x @ x.T.double(), TypeError, "float32 on its left and float64 on its right"),
        (lambda x: x.reshape(4), ValueError, "6 elements"),
        (lambda x: x[None].transpose(0, 1), ValueError, "swapaxes"),
        (lambda x: x[..., [0, 3]], IndexError, "index 3 is out of bounds for axis 1"),
        (lambda x: gl.concatenate([x, x.T]), ValueError, "other axes must agree"),
        (lambda x: gl.pad(x, -1), ValueError, "negative"),
        (lambda x: x.sum(2), ValueError, "axis 2"),
        (lambda x: x * torch.ones(3), TypeError, r"torch.Tensor. Convert it with gl.tensor"),
        (lambda x: bool(x), ValueError, "not one number"),
    ],
)
def test_bad_input_is_explained(action, error, message, device):
    with pytest.raises(error, match=message):
        action(gl.ones(2, 3, device=device))
