import numpy as np
import pytest
import torch.nn.functional as F

from gradlab.backend.dtypes import float32, float64, limits
from gradlab.kernels.activations import FORMULAS, Activation, activate, activate_backward
from tests.kernels.reference import ACTIVATIONS, assert_rounded, draw, exact, host, send

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: f"{a.name}-{a.parameter}")


def whole_range(dtype):
    """Every 16-bit value; for wider types, every size from the least subnormal up, and a fine middle."""
    if dtype.itemsize == 2:
        x = np.arange(1 << 16).astype(np.uint16).view(dtype)
        return x[np.abs(x.astype(float32)) <= limits(dtype).largest / 4]
    sizes = np.geomspace(limits(dtype).smallest_subnormal, limits(dtype).largest / 4, 2001)
    return np.concatenate([sizes, -sizes, np.linspace(-120, 120, 9601), draw(5000, dtype)]).astype(dtype)


def test_the_table_has_every_activation():
    assert {activation.name for activation in ACTIVATIONS} == set(FORMULAS)


@every_activation
@np.errstate(invalid="ignore")
def test_accurate_over_the_whole_range(any_card, dtype, activation):
    x = whole_range(dtype)
    dy = np.ones_like(x)
    value, slope = exact(ACTIVATIONS[activation], dy, x)
    # What rounding an intermediate result costs: the change in the answer when x moves by as much.
    nudged = exact(ACTIVATIONS[activation], dy, host(x) * (1 + 1e-6))
    x, dy = send(any_card, x, dy)
    results = activate(x, activation), activate_backward(x, dy, activation)
    for got, want, near in zip(results, (value, slope), nudged, strict=True):
        # A factor of a result can be subnormal, and so have few digits, while the result is still normal.
        floor = 1e-290 if dtype == float64 else 128 * limits(float32).smallest_normal
        assert_rounded(got, want, dtype, scale=np.abs(want) + 1e6 * np.abs(near - want) + floor)


@pytest.mark.parametrize(("name", "approximate"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_both_forms_of_gelu_are_pytorchs(name, approximate):
    x = draw(100, float64)
    want, _ = exact(lambda x: F.gelu(x, approximate=approximate), x, x)
    assert_rounded(activate(x, Activation(name)), want, float64)


@every_activation
def test_nan_passes_through(device, activation):
    (x,) = send(device, np.array([np.nan, 1.0], float32))
    assert np.isnan(host(activate(x, activation))).tolist() == [True, False]
    assert np.isnan(host(activate_backward(x[::-1], x, activation)))[0]


def test_relu_stops_an_infinite_gradient(device):
    x, dy = send(device, np.array([-1.0, 0.0, 1.0]), np.full(3, np.inf))
    assert host(activate_backward(x, dy, Activation("relu"))).tolist() == [0, 0, np.inf]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (17,), (1027,), (2048,), (5, 4099)])
def test_any_size(device, dtype, shape):
    x, dy = send(device, draw(shape, dtype), draw(shape, dtype, 1))
    y, dx = activate(x, Activation("relu")), activate_backward(x, dy, Activation("relu"))
    assert (y.dtype, dx.dtype, y.shape, dx.shape) == (dtype, dtype, shape, shape)
    assert np.array_equal(host(y), np.maximum(host(x), 0))
    assert np.array_equal(host(dx), host(dy) * (host(x) > 0))


@pytest.mark.parametrize("view", [lambda a: a[1:], lambda a: a.T, lambda a: a[::-2, 1::3]])
def test_views_give_the_same_bits_as_copies(device, dtype, view):
    x, dy = draw((67, 131), dtype), view(draw((67, 131), dtype, 1)).copy()
    whole, copy, dy = send(device, x, view(x).copy(), dy)
    mish = Activation("mish")
    assert np.array_equal(host(activate(view(whole), mish)), host(activate(copy, mish)))
    assert np.array_equal(
        host(activate_backward(view(whole), dy, mish)), host(activate_backward(copy, dy, mish))
    )
    assert np.array_equal(host(whole), host(x))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"Unknown activation 'rellu'.*relu"):
        Activation("rellu")
    with pytest.raises(ValueError, match="positive beta"):
        Activation("softplus", 0)
    with pytest.raises(TypeError, match="float input, not int64"):
        activate(np.arange(3), Activation("relu"))
    with pytest.raises(ValueError, match=r"gradient of shape \(3,\), not \(2,\)"):
        activate_backward(np.ones(3), np.ones(2), Activation("relu"))
