import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlab.backend.cuda import Card
from gradlab.backend.dtypes import FLOATS, float32
from gradlab.kernels.planning import plan
from gradlab.kernels.tiling import WARP, Job, Sets

TURING, HOPPER = Card(75, 40, 65536), Card(90, 132, 233472)


@st.composite
def jobs(draw):
    layout = draw(st.sampled_from(["ROWS", "GROUPS", "PLANES", "COLUMNS"]))
    count, length, segments = (draw(st.integers(1, 40)) << draw(st.integers(0, most)) for most in (8, 15, 8))
    sets = Sets(layout, 1 if layout == "COLUMNS" else count, length, 1 if layout == "ROWS" else segments)
    card = draw(st.sampled_from([TURING, HOPPER, Card(120, 36, 102400)]))
    backward = draw(st.booleans())
    accumulates = backward and layout == "ROWS" and draw(st.booleans())
    return Job(sets, draw(st.sampled_from(FLOATS)), card, 1 + backward, accumulates)


@given(jobs())
@settings(max_examples=400)
def test_every_plan_covers_its_sets_and_fits_its_card(job):
    chosen = plan(job)
    shape, (blocks, tiling) = chosen.settings, chosen.launches[-1]
    assert shape["THREADS"] + WARP * shape["COURIERS"] <= 1024
    assert 1 <= shape["THREADS"] * shape["BLOCKS_PER_PROCESSOR"] <= 1024
    assert chosen.shared < job.card.shared_memory
    if shape["METHOD"] == "RELAY":  # its blocks wait for each other, so a surplus would hang
        assert blocks <= job.card.processors and shape["STAGES"] > shape["COURIERS"] >= 2
        assert tiling["lanes"][0] <= shape["THREADS"]
    if shape["METHOD"] == "BANDS":  # likewise, and each block must have the tiles to fill its queue
        assert blocks <= job.card.processors and blocks % tiling["blocks"][0] == 0
        assert blocks // tiling["blocks"][0] <= tiling["sets"][0]
        assert 1 <= shape["STAGES"] <= tiling["tiles"][0] // tiling["blocks"][0]
    if shape["METHOD"] == "CLUSTER":
        assert 2 <= shape["CLUSTER_BLOCKS"] <= 8 and blocks == job.sets.count * shape["CLUSTER_BLOCKS"]
        assert 2 * chosen.shared < job.card.shared_memory
    lanes = tiling["lanes"][0] or shape["LANES"] * shape.get("CLUSTER_BLOCKS", 1)
    teams = tiling["sets"][0]
    held = teams * max(1, tiling["blocks"][0], tiling["tiles"][0]) * lanes * shape["PACKS"] * shape["VEC"]
    elements = job.sets.count * job.sets.segments * job.sets.length
    assert held >= elements
    if shape["WHOLE"] and shape["METHOD"] != "RELAY":  # such a kernel checks no bounds
        assert held == elements


@pytest.mark.parametrize(
    ("length", "card", "method"),
    [
        (4096, TURING, "IN_REGISTERS"),
        (1 << 19, HOPPER, "RELAY"),
        (1 << 19, TURING, "TWO_PASSES"),
        (1 << 24, HOPPER, "TWO_PASSES"),
    ],
)
def test_a_set_is_read_once_if_the_card_can_hold_it(length, card, method):
    assert plan(Job(Sets("ROWS", 64, length), float32, card, 1)).settings["METHOD"] == method


@pytest.mark.parametrize(
    ("rows", "columns", "card", "method"),
    [
        (30_001, 640, HOPPER, "BANDS"),
        (30_001, 640, TURING, "TWO_PASSES"),
        (30_001, 644, HOPPER, "TWO_PASSES"),
        (10**7, 640, HOPPER, "TWO_PASSES"),
        (32, 640, HOPPER, "TWO_PASSES"),
    ],
)
def test_columns_go_in_bands_of_whole_cache_lines_that_the_card_can_hold(rows, columns, card, method):
    assert plan(Job(Sets("COLUMNS", 1, columns, rows), float32, card, 2)).settings["METHOD"] == method


@pytest.mark.parametrize(
    ("sets", "settings"),
    [
        (Sets("ROWS", 800, 50_257), {"METHOD": "RELAY", "RAGGED": True}),
        (Sets("PLANES", 1500, 49, 500, True, 1500), {"FOLDED": True, "RAGGED": False}),
        (Sets("COLUMNS", 1, 1027, 39_001), {"FOLDED": True, "RAGGED": True}),
    ],
)
def test_odd_lengths_are_read_in_whole_packs(sets, settings):
    assert plan(Job(sets, float32, HOPPER, 1)).settings.items() >= (settings | {"VEC": 4}).items()


@given(
    st.integers(1, 3000),
    st.integers(20_000, 300_000),
    st.sampled_from([TURING, HOPPER]),
    st.sampled_from(FLOATS),
)
def test_a_team_that_sums_columns_finds_all_its_rows_skewed_alike(rows, length, card, dtype):
    chosen = plan(Job(Sets("ROWS", rows, length), dtype, card, 2, accumulates=True))
    assert chosen.partial_rows == rows or chosen.partial_rows * length % chosen.settings["VEC"] == 0


def test_too_many_planes_are_refused():
    with pytest.raises(ValueError, match="Split the batch"):
        plan(Job(Sets("PLANES", 2**32, 2), float32, HOPPER, 1))
