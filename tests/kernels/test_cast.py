import numpy as np
import pytest

from gradlab.backend.devices import to_numpy
from gradlab.backend.dtypes import FLOATS, bfloat16, float16, float32, float64, limits
from gradlab.kernels.cast import cast
from tests.kernels.reference import draw, host, send

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("source", [float32, float64], ids=str)
@pytest.mark.parametrize("half", [float16, bfloat16], ids=str)
def test_every_tie_and_its_neighbours_round_correctly(any_card, source, half):
    top = np.array(limits(half).largest, half).view(np.uint16)
    values = host(np.arange(top + 1, dtype=np.uint16).view(half))
    low, high = values[:-1], values[1:]
    ties = ((low + high) / 2).astype(source)
    x = np.stack([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    want = np.stack([low, np.where(np.arange(low.size) % 2, high, low), high])
    for sign in (1, -1):
        assert np.array_equal(host(cast(*send(any_card, sign * x), half)), sign * want)


@pytest.mark.parametrize("target", FLOATS, ids=str)
def test_extremes_and_subnormals_survive(any_card, dtype, target):
    edges = [limits(dtype).smallest_subnormal * 3, limits(dtype).largest, -np.inf, np.nan, -0.0]
    x = np.array(edges * 900, dtype)
    with np.errstate(all="ignore"):
        want = host(host(x).astype(target))
    got = host(cast(*send(any_card, x), target))
    assert np.array_equal(got, want, equal_nan=True) and np.signbit(got[4])


@pytest.mark.parametrize("whole", ["bool", "uint8", "int32", "int64"])
def test_integers_and_booleans(device, dtype, whole):
    x = (np.arange(3000) % 100).astype(whole)
    floats = cast(*send(device, x), dtype)
    assert floats.dtype == dtype and np.array_equal(host(floats), x)
    assert np.array_equal(to_numpy(cast(floats, whole)), x)


def test_a_large_integer_rounds_once(device):
    (x,) = send(device, np.array([2**30 + 2**22 + 1]))
    assert host(cast(x, bfloat16)).tolist() == [2**30 + 2**23]


def test_memory_order_is_kept(device):
    (x,) = send(device, draw((2, 5, 7, 3), float32).transpose(0, 3, 1, 2))
    assert cast(x, float32) is x
    assert cast(x, float64).strides == tuple(2 * stride for stride in x.strides)
    assert np.array_equal(host(cast(x, float64)), host(x))
