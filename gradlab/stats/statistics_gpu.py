"""Launchers of the one-pass statistics kernels, and the layout of their results."""

import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from gradlab.backend import cuda
from gradlab.backend.devices import Array, device_of, namespace, namespace_of, on_device
from gradlab.backend.dtypes import float64, is_float, widened
from gradlab.kernels.cast import cast
from gradlab.kernels.differ import packed_alike
from gradlab.kernels.gpu import C_TYPES, ceil_div, kernel_named, packed
from gradlab.kernels.launcher import Launcher
from gradlab.kernels.routines import Launch, Routine
from gradlab.stats.error_map import CELLS, Worst, grid_of
from gradlab.stats.readback import current_buffer
from gradlab.stats.sketch import BUCKETS, PACK, PERIOD, SCRAMBLE, Sketch, mask_level

EXPONENTS = 2048
THREADS, RESIDENT = 512, 2
SHAPE = {"THREADS": THREADS, "RESIDENT": RESIDENT}
EXAMINE = {"THREADS": 256, "RESIDENT": 2, "AHEAD": 2}
EXAMINE |= {"PACK": PACK, "BUCKETS": BUCKETS, "PERIOD": PERIOD, "SCRAMBLE": SCRAMBLE, "CELLS": CELLS}

# Where the parts of examine.cu's `Figures` start, in words.
_TOTALS = 13
_EXPONENTS = 1 + _TOTALS
_SKETCH = _EXPONENTS + EXPONENTS
_PAIRED = _SKETCH + BUCKETS
_WORST = _PAIRED + BUCKETS
_END = _WORST + 3 * CELLS
_GRID = np.dtype([("axes", np.uint64, (8, 4)), ("run", np.uint64), ("aligned", np.uint64)])


def pair_rows(a: Array, b: Array) -> Array:
    """Only launch the kernel. Each block writes one `Pair` row, which stays on the device."""
    a, b = packed_alike(_floats(a), _floats(b))
    kernel, span = _pair_kernel(a.dtype, b.dtype)
    blocks = min(RESIDENT * cuda.current_card().processors, a.size // span + 1)
    rows = namespace(a).empty((blocks, 7), float64)
    cuda.launch(kernel, blocks, THREADS, np.int64(a.size), rows, a, b)
    return rows


def pair_figures(a: Array, b: Array) -> tuple[int, float, float, float, float, float, int]:
    """The fields of `PairStatistics`."""
    with on_device(device_of(b)):
        rows = pair_rows(a, b).get()
    count, squares, error_squares, error_dot, _, flushed, disagreements = rows.sum(0).tolist()
    return int(count), squares, error_squares, error_dot, float(rows[:, 4].max()), flushed, int(disagreements)


class Figures:
    """What examine.cu found. `values` and `pair` are the fields of `ValueStatistics` and `PairStatistics`."""

    def __init__(self, words: np.ndarray, size: int) -> None:
        self._words, totals = words, words[1:_EXPONENTS].tolist()
        kept_squares, mask_squares, largest, nans, left_out, other_left_out = totals[:6]
        not_finite, *sums, disagreements = totals[6:]
        exponents = words[_EXPONENTS:_SKETCH].view(np.int64)
        infs = int(exponents[-1] - nans)
        self.values = kept_squares + mask_squares, largest, int(nans), infs, exponents
        self.pair = size - int(not_finite), *sums, int(disagreements)
        self.sketch = Sketch(words[_SKETCH:_PAIRED], size - int(left_out), kept_squares)
        self.other_sketch = Sketch(words[_PAIRED:_WORST], size - int(other_left_out))

    def worst(self, cells: int) -> Worst:
        places, left, right = self._words[_WORST:].reshape(3, CELLS)[:, :cells]
        return Worst(places.view(np.int64), left, right)


def queue_figures(a: Array, b: Array | None) -> Callable[[], Figures]:
    """Launch examine.cu. The function that is returned waits for it."""
    with a.device as device:
        a, b = packed(_floats(a)), None if b is None else packed(_floats(b))
        stream = namespace_of("cuda").cuda.get_current_stream()
        launcher, room = _examiner(a.shape, a.dtype, None if b is None else b.dtype, device.id)
        slot, size = current_buffer().take(room, device.id, stream), a.size
        launcher(stream.ptr, 0, slot.address, a.data.ptr, 0 if b is None else b.data.ptr)
    length = _PAIRED if b is None else _END
    return lambda: Figures(slot.read().view(float64)[:length], size)


@cache
def prepare(dtype: np.dtype, card: cuda.Card) -> None:
    """Start compiling the kernels that a comparison in `dtype` needs, in the order of their use."""
    pairs = [
        _pair_kernel(*dtypes)[0] for dtypes in ((dtype, dtype), (dtype, float64), (widened(dtype), float64))
    ]
    paired, alone = (_examine_kernel(dtype, other, 0) for other in (float64, None))
    cuda.compile_ahead([paired, *pairs, alone], card.arch)


def _floats(array: Array) -> Array:
    return array if is_float(array.dtype) else cast(array, float64)


@cache
def _pair_kernel(left: np.dtype, right: np.dtype) -> tuple[cuda.Kernel, int]:
    """Return the kernel, and the number of elements that a block processes at a time."""
    itemsize = max(left.itemsize, right.itemsize)
    vec = min(4, cuda.ALIGNMENT // itemsize)  # each element takes four registers in float64
    packs = 2 if itemsize == 4 else 4
    types = {"LEFT": C_TYPES[left], "RIGHT": C_TYPES[right]}
    return kernel_named("pair_statistics", **SHAPE, PACKS=packs, VEC=vec, **types), THREADS * packs * vec


def _examine_kernel(left: np.dtype, right: np.dtype | None, size: int) -> cuda.Kernel:
    types = {"LEFT": C_TYPES[left], "RIGHT": C_TYPES[left if right is None else right]}
    types["PLACE"] = "unsigned" if size < 2**31 else "unsigned long long"
    return kernel_named("examine", **EXAMINE, **types, BOTH=right is not None)


@lru_cache(1024)
def _examiner(
    shape: tuple[int, ...], left: np.dtype, right: np.dtype | None, device: int
) -> tuple[Launcher, int]:
    """Return the kernel, and the number of bytes that it writes: the statistics, then each block's totals."""
    size, team = math.prod(shape), ceil_div(BUCKETS, EXAMINE["THREADS"])
    teams = EXAMINE["RESIDENT"] * cuda.current_card().processors // team
    blocks = team * max(1, min(teams, ceil_div(size, 8 * PACK * BUCKETS)))
    arguments = size, "figures", "left", "right", float(mask_level(left)), _grid(shape)
    launch = Launch(_examine_kernel(left, right, size), blocks, EXAMINE["THREADS"], arguments)
    words = (_PAIRED if right is None else _END) + blocks * _TOTALS
    return Launcher(Routine((launch,)), "figures left right"), 8 * words


def _grid(shape: tuple[int, ...]) -> np.ndarray:
    record = np.zeros(1, _GRID)
    divided = [
        (2**64 // math.prod(shape[axis:]) + 1, shape[axis], span.bit_length() - 1, cells)
        for axis, (cells, span) in enumerate(zip(*grid_of(shape), strict=True))
        if cells > 1 and 0 not in shape
    ]
    for axis, row in zip(record["axes"][0], divided, strict=False):
        axis[:] = np.array(row, np.uint64)
    # Along an axis, a cell ends after its span, or at the axis's end.
    runs = [
        length * math.prod(shape[axis + 1 :])
        for axis, (cells, span) in enumerate(zip(*grid_of(shape), strict=True))
        if cells > 1 and 0 not in shape
        for length in (span, shape[axis] % span or span)
    ]
    record["run"], record["aligned"] = min([PACK, *runs]), all(run % PACK == 0 for run in runs)
    return record
