"""What only a GPU can show."""

from dataclasses import replace

import numpy as np
import pytest

from gradlab.backend import cuda
from gradlab.backend.dtypes import bfloat16, float16, float32
from gradlab.backend.tf32 import use_tf32
from gradlab.kernels import tiling
from gradlab.kernels.activations import Activation, activate, activate_backward
from gradlab.kernels.cast import cast
from gradlab.kernels.gpu import SOURCES
from gradlab.kernels.norms import Norm, normalize
from gradlab.kernels.planning import plan
from gradlab.kernels.softmax import softmax, softmax_backward
from gradlab.kernels.tiling import Job, Sets
from tests.kernels.reference import check_norm, draw, host, norm_operands, run_norm, send

pytestmark = pytest.mark.gpu

MISH = Activation("mish")
LARGE = [
    (Norm("layer", 1e-5, 1, MISH), (9001, 520)),
    (Norm("layer", 1e-5, 1, MISH), (2, 3_000_008)),
    (Norm("rms", 1e-5), (400, 40_000)),
    (Norm("instance", 1e-5), (3, 70, 50_008)),
    (Norm("group", 1e-5, 4, MISH), (40, 16, 96, 96)),
    (Norm("batch", 1e-5, 1, MISH), (64, 30, 56, 56)),
    (Norm("batch", 1e-5, 1, MISH), (20_001, 264)),
    (Norm("batch", 1e-5, 1, MISH), (20_001, 320)),
]
ODD = [
    (Norm("layer", 1e-5, 1, MISH), (75, 50_257)),
    (Norm("rms", 1e-5), (3, 5_000_002)),
    (Norm("instance", 1e-5), (3, 7, 50_007)),
    (Norm("group", 1e-5, 2, MISH), (141, 62, 33, 33)),
    (Norm("batch", 1e-5, 1, MISH), (101, 3, 127, 127)),
    (Norm("batch", 1e-5, 1, MISH), (103, 251, 7, 7)),
    (Norm("batch", 1e-5, 1, MISH), (64, 128, 14, 14)),
    (Norm("batch", 1e-5, 1, MISH), (9001, 43, 3)),
    (Norm("batch", 1e-5, 1, MISH), (2001, 1027)),
    (Norm("batch", 1e-5, 1, MISH), (300_001, 7)),
    (Norm("batch", 1e-5, 1, MISH), (7, 150_001)),
]


@pytest.mark.parametrize(("norm", "shape"), LARGE, ids=[f"{norm.kind}{shape}" for norm, shape in LARGE])
@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_a_full_card_is_right_and_gives_the_same_bits(norm, shape, dtype):
    operands = send("cuda", *norm_operands(norm, shape, dtype))
    check_norm(norm, *operands)
    runs = [[result.get().tobytes() for result in run_norm(norm, *operands)] for _ in range(4)]
    assert all(run == runs[0] for run in runs)


@pytest.mark.parametrize(("norm", "shape"), ODD, ids=[f"{norm.kind}{shape}" for norm, shape in ODD])
@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_odd_lengths_in_whole_packs(norm, shape, dtype):
    x, *others = norm_operands(norm, shape, dtype)
    check_norm(norm, *send("cuda", x, *others))

    # Of two sets that share a pack, a NaN at the end of one leaves the other alone.
    sets, axes = norm.layout(shape), (0, 2, 3) if norm.kind == "batch" else (2, 3)
    x.reshape(sets)[0, 0, -1, -1] = others[0].reshape(sets)[0, 0, -1, -1] = np.nan
    spoiled = np.isnan(host(x)).reshape(sets).any(axes, keepdims=True)
    for result in run_norm(norm, *send("cuda", x, *others))[:2]:
        assert (np.isnan(host(result)).reshape(sets) == spoiled).all()


@pytest.mark.parametrize("shape", [(103, 251, 7, 7), (2001, 1027), (101, 3, 127, 127)], ids=str)
def test_odd_lengths_in_eval_mode(shape):
    norm = Norm("batch", 1e-5, 1, MISH)
    fixed = send("cuda", draw(shape[1], bfloat16, 5), draw(shape[1], bfloat16, 6, 3.0, 0.3))
    check_norm(norm, *send("cuda", *norm_operands(norm, shape, bfloat16)), fixed=fixed)


@pytest.fixture
def five_processors(monkeypatch):
    """Small tensors then run as large ones do: in many turns, with cache hints and tiles read twice."""
    card = replace(cuda.current_card(), processors=5)
    if card.arch < 90:
        pytest.skip("needs compute capability 9.0")
    monkeypatch.setattr(cuda, "current_card", lambda: card)
    monkeypatch.setattr(tiling, "_STREAMED_BYTES", 0)
    return card


@pytest.mark.parametrize(
    ("norm", "shape", "sets"),
    [
        (Norm("group", 1e-5, 2, MISH), (35, 6, 9000), Sets("GROUPS", 70, 9000, 3, groups=2)),
        (Norm("group", 1e-5, 1, MISH), (2, 8, 4096), Sets("GROUPS", 2, 4096, 8)),
        (Norm("instance", 1e-5), (3, 50, 20_008), Sets("PLANES", 150, 20_008, groups=50)),
        (Norm("batch", 1e-5, 1, MISH), (11, 70, 56, 56), Sets("PLANES", 70, 3136, 11, True, 70)),
    ],
    ids=["group", "few-groups", "instance", "batch"],
)
def test_a_set_in_a_cluster(norm, shape, sets, dtype):
    card = cuda.current_card()
    if card.arch != 90:
        pytest.skip("these sizes are for compute capability 9.0")
    assert plan(Job(sets, dtype, card, inputs=2)).settings["METHOD"] == "CLUSTER"
    x, *others = norm_operands(norm, shape, dtype)
    operands = send("cuda", x, *others)
    check_norm(norm, *operands)
    runs = [[result.get().tobytes() for result in run_norm(norm, *operands)] for _ in range(4)]
    assert all(run == runs[0] for run in runs)


def test_a_relay_of_many_turns(five_processors):
    norm, shape = Norm("layer", 1e-5, 1, MISH), (23, 40_008)
    job = Job(Sets("ROWS", *shape), bfloat16, five_processors, inputs=1)
    assert plan(job).settings.items() >= {"METHOD": "RELAY", "STREAMED": True}.items()
    check_norm(norm, *send("cuda", *norm_operands(norm, shape, bfloat16)))


@pytest.mark.parametrize("shape", [(2048, 256), (2999, 448), (1100, 64)], ids=str)
def test_bands_of_columns(five_processors, dtype, shape):
    job = Job(Sets("COLUMNS", 1, shape[1], shape[0]), dtype, five_processors, inputs=2)
    assert plan(job).settings["METHOD"] == "BANDS"
    norm = Norm("batch", 1e-5, 1, MISH)
    x, *others = norm_operands(norm, shape, dtype)
    check_norm(norm, *send("cuda", x, *others))

    x.view(f"i{x.itemsize}")[-1, 9] = -1  # the very NaN that marks an empty mailbox
    for result in run_norm(norm, *send("cuda", x, *others))[:2]:
        assert (np.isnan(host(result)) == (np.arange(shape[1]) == 9)).all()


@pytest.mark.parametrize("shape", [(2999, 448), (200_003, 36)], ids=["bands", "two-passes"])
def test_a_column_whose_mean_drifts_far_from_zero(five_processors, shape):
    """Each tile is summed around the mean of the tiles before it."""
    x = (1e4 + np.linspace(0, 30, shape[0])[:, None] + draw(shape, float32)).astype(float32)
    x[0] = 0
    stats = normalize(*send("cuda", x), None, None, Norm("batch", 1e-5))[1]
    assert np.allclose(host(stats.mean), x.mean(0, dtype=float), rtol=3e-7, atol=0)
    assert np.allclose(host(stats.var), x.var(0, dtype=float), rtol=2e-5, atol=0)


def test_bands_in_eval_mode(five_processors):
    norm = Norm("batch", 1e-5, 1, MISH)
    fixed = send("cuda", draw(448, bfloat16, 5), draw(448, bfloat16, 6, 3.0, 0.3))
    check_norm(norm, *send("cuda", *norm_operands(norm, (2999, 448), bfloat16)), fixed=fixed)


def test_more_than_2_to_the_31_elements():
    """Many copies of one batch have its statistics, so the last copy must give that batch's results."""
    import cupy

    if cupy.cuda.Device().mem_info[0] < 24 << 30:
        pytest.skip("needs 24 GB of free GPU memory")
    small = send("cuda", draw((4, 8, 2048), float16), draw((4, 8, 2048), float16, 1))
    x, dy = (cupy.tile(array, (2**15 + 1, 1, 1)) for array in small)
    assert x.size > 2**31

    def norm(kind, size=1, shape=(-1, 8, 2048)):
        def run(x, dy):
            weight = cupy.ones(shape[-1] if kind == "layer" else shape[1], float16)
            return run_norm(Norm(kind, 1e-5, size), x.reshape(shape), dy.reshape(shape), weight, None)[:2]

        return run

    for function in [
        lambda x, dy: (activate(x, MISH), activate_backward(x, dy, MISH)),
        lambda x, dy: (cast(x, bfloat16),),
        lambda x, dy: (y := softmax(x, -1), softmax_backward(y, dy, -1)),
        *(norm("layer"), norm("group", 2), norm("batch"), norm("batch", shape=(-1, 64))),
    ]:
        for got, want in zip(function(x, dy), function(*small), strict=True):
            assert np.allclose(host(got[-len(want) :]), host(want), rtol=2e-3, atol=1e-5)
        del got
        cupy.get_default_memory_pool().free_all_blocks()


def test_kernels_run_on_the_current_stream():
    import cupy

    norm, shape = LARGE[-3]
    operands = send("cuda", *norm_operands(norm, shape, float32))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        want = [result.get() for result in run_norm(norm, *operands)]
        with cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
            run_norm(norm, *operands)  # fills the pool: nothing may be allocated during a capture
            stream.begin_capture()
            results = run_norm(norm, *operands)
            graph = stream.end_capture()
        for result in results:
            result.fill(0)
        graph.launch()
        assert all(np.array_equal(got.get(), answer) for got, answer in zip(results, want, strict=True))


def test_the_launcher_refuses_what_a_kernel_would_misread():
    kernel = cuda.kernel(SOURCES / "cast.cu", FROM="float", TO="float", THREADS=32, PACKS=1, VEC=4)
    (x,) = send("cuda", np.ones(8, float32))
    for view in (x[::2], x[1:]):
        with pytest.raises(ValueError, match="contiguous, aligned"):
            cuda.launch(kernel, 1, 32, np.int64(4), x, view)
    with pytest.raises(TypeError, match="NumPy type"):
        cuda.launch(kernel, 1, 32, 4, x, x)
    with pytest.raises(RuntimeError, match="blocks at once"):
        cuda.launch(kernel, 10**6, 32, np.int64(4), x, x, together=True)


def test_tf32_is_switched_on_and_off():
    x, identity = send("cuda", np.full((256, 256), 1024.75, float32), np.eye(256, dtype=float32))
    with use_tf32(True):
        assert set(host(x @ identity).flat) in ({1024.0}, {1025.0})
        with use_tf32(False):
            assert set(host(x @ identity).flat) == {1024.75}
    assert set(host(x @ identity).flat) == {1024.75}
