"""Launchers of the one-pass statistics kernels. Each block leaves a row of figures, which the host joins."""

from typing import Any

import numpy as np

from gradlab.backend import cuda
from gradlab.backend.devices import Array, device_of, namespace, on_device, to_numpy
from gradlab.backend.dtypes import float64
from gradlab.kernels.gpu import C_TYPES, SOURCES, filled, memory_order, packed

THREADS = 256
BLOCKS_PER_PROCESSOR = 8


def pair_figures(a: Array, b: Array) -> tuple[int, float, float, float, float, float, int]:
    """The fields of `PairStatistics`."""
    order = memory_order(b)
    a, b = a.transpose(order), b.transpose(order)
    with on_device(device_of(b)):
        rows = _gather("pair_statistics", 7, a, b, LEFT=C_TYPES[a.dtype], RIGHT=C_TYPES[b.dtype])
    count, squares, error_squares, error_dot, _, flushed, disagreements = rows.sum(0).tolist()
    return int(count), squares, error_squares, error_dot, float(rows[:, 4].max()), flushed, int(disagreements)


def value_figures(a: Array, exponents: int) -> tuple[float, float, int, int, np.ndarray]:
    """The fields of `ValueStatistics`."""
    with on_device(device_of(a)):
        counts = filled(a, (exponents,), np.dtype(np.int64), 0)
        rows = _gather("value_statistics", 3, a.transpose(memory_order(a)), counts, VALUE=C_TYPES[a.dtype])
    counts, nans = to_numpy(counts), int(rows[:, 2].sum())
    return float(rows[:, 0].sum()), float(rows[:, 1].max()), nans, int(counts[-1]) - nans, counts


def _gather(name: str, figures: int, first: Array, second: Array, **settings: Any) -> np.ndarray:
    vec = 8
    most = BLOCKS_PER_PROCESSOR * cuda.current_card().processors
    blocks = min(most, first.size // (4 * vec * THREADS) + 1)
    rows = namespace(first).empty((blocks, figures), float64)
    kernel = cuda.kernel(SOURCES / f"{name}.cu", THREADS=THREADS, VEC=vec, **settings)
    cuda.launch(kernel, blocks, THREADS, np.int64(first.size), rows, packed(first), packed(second))
    return to_numpy(rows)
