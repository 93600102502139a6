import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from gradlab.backend.dtypes import float32
from gradlab.kernels.softmax import softmax, softmax_backward
from tests.kernels.reference import check_softmax, draw, host, send

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
both_forms = pytest.mark.parametrize("log", [False, True], ids=["softmax", "log"])


@both_forms
@pytest.mark.parametrize(
    "shape", [(3, 1), (70, 17), (5, 1027), (9, 4096), (3, 40_000), (2, 100_003), (11, 50_257)], ids=str
)
def test_matches_pytorch(any_card, dtype, shape, log):
    check_softmax(*send(any_card, draw(shape, dtype, 0, 50, 3), draw(shape, dtype, 1)), -1, log)


@given(shape=array_shapes(max_dims=4, max_side=6), axis=st.integers(-4, 3), log=st.booleans())
def test_any_shape_and_axis(shape, axis, log):
    check_softmax(draw(shape, float32), draw(shape, float32, 1), axis % len(shape), log)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_any_axis_of_a_view(device, axis):
    x, dy = send(device, draw((5, 34, 7), float32), draw((7, 17, 4), float32, 1))
    check_softmax(x[1:, ::2], dy.T, axis, False)


def test_a_long_first_axis_stays_accurate(device):
    check_softmax(*send(device, draw((200_000, 2), float32), draw((200_000, 2), float32, 1)), 0, False)


@both_forms
def test_masked_entries(device, dtype, log):
    x = np.full((4, 1027), -np.inf)
    x[0, -2:], x[2, 5], x[3, 5] = -6e4, np.inf, np.nan
    y = host(softmax(*send(device, x.astype(dtype)), -1, log))
    y = np.exp(y) if log else y
    assert (y[0, :-2] == 0).all() and y[0, -2:] == pytest.approx(0.5, rel=0.01)
    assert np.isnan(y[1:]).all()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), ()])
def test_empty_and_scalar(device, shape):
    (x,) = send(device, np.ones(shape, float32))
    assert np.array_equal(host(softmax(x, -1)), np.ones(shape))
    assert np.array_equal(host(softmax_backward(x, x, -1)), np.zeros(shape))
