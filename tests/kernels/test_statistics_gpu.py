from dataclasses import astuple

import numpy as np
import pytest

from gradlab.backend.dtypes import FLOATS, float64, limits
from gradlab.kernels.differ import bits_differ
from gradlab.stats.array_stats import examine
from gradlab.stats.statistics import pair_statistics, value_statistics
from tests.kernels.reference import draw, send

pytestmark = pytest.mark.gpu
sizes = pytest.mark.parametrize("shape", [(), (0, 3), (17,), (1027, 301), (3001, 2001)], ids=str)


def awkward(shape, dtype, seed):
    x = draw(shape, dtype, seed)
    specials = np.array([np.nan, np.inf, -np.inf, 0, limits(dtype).smallest_subnormal, 6e4], dtype)
    spoilt = slice(1, 100_000, 3)
    x.flat[spoilt] = np.random.default_rng(seed).choice(specials, x.flat[spoilt].size)
    return x


@sizes
@pytest.mark.parametrize("other", FLOATS, ids=str)
def test_pair_statistics_match_the_twin(dtype, other, shape):
    a, b = awkward(shape, dtype, 1), awkward(shape[::-1], other, 2).T
    assert astuple(pair_statistics(*send("cuda", a, b))) == pytest.approx(
        astuple(pair_statistics(a, b)), rel=1e-10, abs=0
    )


@sizes
def test_value_statistics_match_the_twin(dtype, shape):
    a = awkward(shape, dtype, 1).T
    *got, got_counts = astuple(value_statistics(*send("cuda", a)))
    *want, counts = astuple(value_statistics(a))
    assert got == pytest.approx(want, rel=1e-10, abs=0) and np.array_equal(got_counts, counts)


@sizes
def test_an_examination_matches_the_twin(dtype, shape):
    a, b = awkward(shape, dtype, 1), awkward(shape[::-1], float64, 2).T
    got, want = examine(*send("cuda", a, b)), examine(a, b)
    assert astuple(got.pair) == pytest.approx(astuple(want.pair), rel=1e-10, abs=0)
    assert np.array_equal(got.values.exponents, want.values.exponents)
    assert got.sketch.squares == pytest.approx(want.sketch.squares)
    for mine, theirs in ((got.sketch, want.sketch), (got.other_sketch, want.other_sketch)):
        assert mine.count == theirs.count
        np.testing.assert_allclose(mine.sums, theirs.sums, atol=1e-8)


@pytest.mark.parametrize("size", [1, 7, 8, 4099, 3_000_001])
def test_one_changed_element_is_seen_anywhere(dtype, size):
    a = awkward((size,), dtype, 1)
    pairs = [send("cuda", a, a.copy())]
    for place in (0, size // 2, size - 1):
        b = a.copy()
        b[place] = 12_345
        pairs += [send("cuda", a, b), send("cuda", a[:3], a[:3].copy())]
    assert bits_differ(pairs) == [False, True] * 3 + [False]
    assert [bits_differ([pair]) for pair in pairs[:2]] == [[False], [True]]


def test_the_worst_element_is_found_among_more_than_four_billion():
    import cupy

    if cupy.cuda.runtime.memGetInfo()[0] < 40e9:
        pytest.skip("it takes 18 GB")
    a, b = cupy.zeros((2, 65_540, 65_536), np.float16)
    a[-1, -3] = 2
    found = examine(a, b)
    assert found.worst.places[-1] == a.size - 3 and found.pair.count == a.size
    assert (found.pair.error_squares, found.values.exponents[0]) == (4, a.size - 1)
