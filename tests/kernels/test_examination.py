from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradlab.backend.dtypes import FLOATS, float32, float64
from gradlab.stats.array_stats import examine
from gradlab.stats.error_map import grid_of
from gradlab.stats.sketch import BUCKETS, estimate
from tests.kernels.reference import draw, send

SIZE = 1 << 20
DIFFERENCES = {
    "noise": lambda: draw((SIZE,), float64, 2),
    "a constant": lambda: np.ones(SIZE),
    "one element": lambda: np.arange(SIZE) == 77_777,
    "one row": lambda: np.arange(SIZE) // 1024 == 5,
    "one column": lambda: np.arange(SIZE) % 1024 == 5,
}


def estimated(device, a, b):
    return estimate(*(examine(array).sketch for array in send(device, a, b)))


@pytest.mark.parametrize("name", DIFFERENCES)
def test_sketches_give_the_distance_wherever_the_difference_lies(name, device):
    b, difference = draw((SIZE,), float64, 1), 1e-7 * DIFFERENCES[name]()
    found = estimated(device, b + difference, b)
    assert found.rms == pytest.approx(np.sqrt(np.mean(b**2)))
    assert found.error_rms == pytest.approx(np.sqrt(np.mean(difference**2)), rel=0.05)


@given(st.integers(1, BUCKETS), st.integers(0, 99))
def test_a_small_tensors_distance_is_exact(size, seed):
    a, b = draw((size,), float64, seed), draw((size,), float64, seed + 1)
    assert estimated("cpu", a, b).error_rms == float(f"{np.sqrt(np.mean((a - b) ** 2)):.3g}")


def test_masks_are_left_out_and_a_stray_nan_allows_no_estimate(device):
    b = np.array([1.0, -np.inf, -1e300, 3.0])
    assert estimated(device, np.array([1, -65504, -np.inf, 3], np.float16), b).error_rms == 0
    assert estimated(device, np.array([np.nan, -np.inf, -np.inf, 3], float32), b) is None


@pytest.mark.parametrize(
    "shape", [(), (5,), (1000,), (33, 7, 19), (3, 1, 70, 65), (2,) * 11, (300, 1001)], ids=str
)
def test_the_worst_element_of_each_cell(shape, device):
    a, b = draw(shape, float32, 1), draw(shape, float64, 2)
    a.flat[a.size // 2] = np.nan
    worst = examine(*send(device, a, b)).worst
    a, b = np.atleast_1d(a, b)
    errors, (grid, cell) = np.nan_to_num(abs(a - b), nan=np.inf), grid_of(a.shape)
    for index, place in zip(np.ndindex(grid), worst.places, strict=True):
        assert tuple(np.array(np.unravel_index(place, a.shape)) // cell) == index
        box = tuple(slice(i * span, (i + 1) * span) for i, span in zip(index, cell, strict=True))
        assert errors.flat[place] == pytest.approx(errors[box].max(), rel=1e-4)
    np.testing.assert_array_equal([worst.left, worst.right], [a.flat[worst.places], b.flat[worst.places]])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(3,), (70, 1001), (64, 64, 3, 3), (9, 256, 1024)], ids=str)
def test_the_kernel_gives_the_cpus_figures(shape, dtype):
    a, b = draw(shape, dtype, 1), draw(shape, float64, 2)
    a.flat[::97], a.flat[5::1013], a.flat[7::5003], b.flat[7::5003] = 0, np.nan, -np.inf, -1e300
    mine, theirs = examine(*send("cuda", a, b)), examine(a, b)
    assert astuple(mine.pair) == pytest.approx(astuple(theirs.pair), rel=1e-10)
    assert astuple(mine.values)[:4] == pytest.approx(astuple(theirs.values)[:4], rel=1e-10)
    np.testing.assert_array_equal(mine.values.exponents, theirs.values.exponents)
    alone = examine(*send("cuda", a)).sketch
    for one, other in (
        (alone, theirs.sketch),
        (mine.sketch, theirs.sketch),
        (mine.other_sketch, theirs.other_sketch),
    ):
        assert one.count == other.count
        np.testing.assert_allclose(one.sums, other.sums, atol=1e-9)
