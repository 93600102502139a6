import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradlab.backend.dtypes import bfloat16, float16, float32
from gradlab.kernels.half import convert

halves = pytest.mark.parametrize("half", [float16, bfloat16], ids=str)


def assert_as_astype(x, dtype):
    with np.errstate(all="ignore"):
        got, want = convert(x, dtype), x.astype(dtype)
    assert (got.dtype, got.strides) == (want.dtype, want.strides)
    assert got.tobytes() == want.tobytes()


@halves
def test_every_value_widens_and_comes_back(half):
    x = np.arange(2**16, dtype=np.uint16).view(half)
    assert_as_astype(x, float32)
    with np.errstate(all="ignore"):
        singles = x.astype(float32)
    assert_as_astype(singles, half)
    assert_as_astype(np.tile(singles[np.isfinite(singles)], 2), half)


@halves
@given(seed=st.integers(0, 2**32 - 1), top=st.sampled_from([0x00FFFFFF, 0x38800000, 0x477FEFFF, 0x7F800000]))
def test_any_bits_round_as_astype_rounds_them(half, seed, top):
    generator = np.random.default_rng(seed)
    bits = generator.integers(0, top, 140_001, np.uint32, endpoint=True)
    bits[::3] &= 0xFFFFF000  # ties
    bits[::2] |= 0x80000000
    assert_as_astype(bits.view(float32), half)


@halves
@pytest.mark.parametrize("payload", [0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF])
def test_no_nan_is_rounded_away(half, payload):
    x = np.ones(2**18, float32)
    x.view(np.uint32)[-1] = payload
    assert_as_astype(x, half)


@halves
@pytest.mark.parametrize("view", [np.transpose, np.flip, lambda x: x[:, ::2], lambda x: x[:, 3:]])
def test_strided_arrays(half, view):
    x = np.random.default_rng(0).normal(size=(300, 500)).astype(float32)
    assert_as_astype(view(x), half)
    assert_as_astype(view(x.astype(half)), float32)
