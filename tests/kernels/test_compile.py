"""Every CUDA source compiles for the oldest and for a recent card. This needs NVRTC, but no GPU."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gradlab
from gradlab.backend import cuda
from gradlab.backend.dtypes import FLOATS, bfloat16, float32, widened
from gradlab.kernels.activations import FORMULAS
from gradlab.kernels.gpu import C_TYPES, ELEMENTWISE, SOURCES
from gradlab.kernels.planning import plan
from gradlab.kernels.tiling import Job, Sets
from gradlab.stats import summary_queue
from gradlab.stats.statistics_gpu import EXAMINE, SHAPE

pytest.importorskip("cuda.core")
pytestmark = pytest.mark.nvrtc

CARDS = [cuda.Card(75, 4, 65536), cuda.Card(90, 132, 233472)]
SETS = [
    Sets("ROWS", 99, 7),
    Sets("ROWS", 2, 1 << 17),
    Sets("GROUPS", 8, 4096, 10, groups=4),
    Sets("PLANES", 99, 3136, 200, interleaved=True, groups=99),
    Sets("COLUMNS", 1, 1024, 65536),
    Sets("ROWS", 99, 50_257),
    Sets("GROUPS", 8, 1089, 30, groups=4),
    Sets("PLANES", 1500, 49, 500, interleaved=True, groups=1500),
    Sets("COLUMNS", 1, 1027, 39_001),
]
TYPES = [C_TYPES[dtype] for dtype in FLOATS]


def norms(card, inputs):
    """Each layout, dtype and switch at least once, but not every combination."""
    for index, (sets, dtype) in enumerate(zip(SETS * 2, itertools.cycle(FLOATS))):
        flags = {name: index % period != 1 for name, period in {"WEIGHT": 4, "BIAS": 3, "CENTRED": 5}.items()}
        flags |= {
            "RESIDUAL": index % 2,
            "FIXED": index in (3, 9),
            "PARAMETER": C_TYPES[widened(dtype) if index % 3 else dtype],
        }
        job = Job(sets, dtype, card, inputs, inputs == 2 and sets.layout == "ROWS")
        yield plan(job).settings | flags | {"ACTIVATION": list(FORMULAS)[index % len(FORMULAS)]}


def instantiations(card):
    return {
        "norm_forward": norms(card, 1),
        "norm_backward": norms(card, 2),
        "softmax": (
            plan(Job(SETS[(0, 1, 0, 5)[index]], dtype, card, 1 + backward)).settings
            | {"LOG": index < 2, "BACKWARD": backward}
            for index, dtype in enumerate(FLOATS)
            for backward in (False, True)
        ),
        "activate": (
            ELEMENTWISE | {"T": kind, "VEC": 2, "ACTIVATION": name, "BACKWARD": backward}
            for (name, backward), kind in zip(itertools.product(FORMULAS, (0, 1)), itertools.cycle(TYPES[1:]))
        ),
        "cast": (
            ELEMENTWISE | {"FROM": source, "TO": target, "VEC": 2}
            for source, target in zip(C_TYPES.values(), [*C_TYPES.values()][::-1], strict=True)
        ),
        "sum_partials": [{"PARTIAL": "float", "PARAMETER": C_TYPES[bfloat16], "THREADS": 128}],
        "update_running": [{"RUNNING": C_TYPES[bfloat16], "MEASURED": C_TYPES[float32]}],
        "pair_statistics": (SHAPE | {"LEFT": kind, "RIGHT": "float", "PACKS": 2, "VEC": 2} for kind in TYPES),
        "summarise": (
            summary_queue.SETTINGS | {"STORED": kind, "ALIGNED": index % 2}
            for index, kind in enumerate(TYPES)
        ),
        "copy_unless": [{"THREADS": 256, "SPAN": 1 << 16}],
        "sum_squares": [{"THREADS": 256, "SPAN": 1 << 16}],
        "differ": [{"THREADS": 512}],
        "examine": (
            EXAMINE
            | {
                "LEFT": kind,
                "RIGHT": "double",
                "BOTH": index % 2,
                "PLACE": "unsigned" + " long" * (index // 2),
            }
            for index, kind in enumerate(TYPES)
        ),
    }


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADLAB_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm_{card.arch}")
@pytest.mark.parametrize(
    "path", sorted(Path(gradlab.__file__).parent.rglob("*.cu")), ids=lambda path: path.stem
)
def test_compiles(path, card):
    # A file with no row in the table must compile with no settings.
    for settings in instantiations(card).get(path.stem, [{}]):
        binary = cuda.compile_kernel(cuda.kernel(path, **settings), card.arch).read_bytes()
        assert binary.startswith(b"\x7fELF") and f".text.{path.stem}".encode() in binary


def test_no_kernel_calls_the_driver_on_sm_120():
    methods = {it["METHOD"]: it for it in norms(CARDS[1], 1) if "STAGES" in it}
    assert set(methods) == {"CLUSTER", "RELAY", "BANDS"}
    for settings in methods.values():
        binary = cuda.compile_kernel(cuda.kernel(SOURCES / "norm_forward.cu", **settings), 120).read_bytes()
        assert b"__cuda_syscall" not in binary


def test_the_cache_is_reused_until_a_header_changes(tmp_path):
    folder = shutil.copytree(SOURCES, tmp_path / "a folder")
    kernel = cuda.kernel(folder / "update_running.cu", RUNNING="float", MEASURED="float")
    first = cuda.compile_kernel(kernel, 75)
    inode = first.stat().st_ino
    assert cuda.compile_kernel(kernel, 75).stat().st_ino == inode
    assert cuda.compile_kernel(kernel, 80) != first

    with (folder / "numbers.cuh").open("a") as header:
        header.write("\n")
    cuda._toolchain.cache_clear()  # as in a new process
    assert cuda.compile_kernel(kernel, 75) != first


def test_an_unwritable_cache_is_explained(tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    with pytest.raises(OSError, match="Set GRADLAB_CACHE_DIR"):
        cuda.compile_kernel(cuda.kernel(SOURCES / "update_running.cu", RUNNING="float", MEASURED="float"), 75)


def test_a_fresh_process_compiles_on_two_threads_at_once(tmp_path):
    program = """
from gradlab.backend import cuda
from gradlab.kernels.gpu import kernel_named

thread = cuda.compile_ahead([kernel_named("differ", THREADS=count) for count in (64, 128)], 75)
cuda.compile_kernel(kernel_named("differ", THREADS=256), 75)
thread.join()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert len(list((tmp_path / "cache").rglob("*.cubin"))) == 3
