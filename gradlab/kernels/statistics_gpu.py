"""Launchers of the one-pass statistics kernels. Each block leaves a row of figures, which the host joins."""

import numpy as np

from gradlab.backend import cuda
from gradlab.backend.devices import Array, device_of, namespace, on_device
from gradlab.backend.dtypes import float64, is_float
from gradlab.kernels.cast import cast
from gradlab.kernels.gpu import C_TYPES, filled, kernel_named, memory_order, packed

SHAPE = {"THREADS": 512, "RESIDENT": 2}


def pair_rows(a: Array, b: Array) -> Array:
    """The launch alone: a row of `Pair` from each block, left on the device."""
    if not b.flags.c_contiguous:
        order = memory_order(b)
        a, b = a.transpose(order), b.transpose(order)
    a, b = _floats(a), _floats(b)
    types = {"LEFT": C_TYPES[a.dtype], "RIGHT": C_TYPES[b.dtype]}
    return _gather("pair_statistics", 7, max(a.itemsize, b.itemsize), a, b, **types)


def pair_figures(a: Array, b: Array) -> tuple[int, float, float, float, float, float, int]:
    """The fields of `PairStatistics`."""
    with on_device(device_of(b)):
        rows = pair_rows(a, b).get()
    count, squares, error_squares, error_dot, _, flushed, disagreements = rows.sum(0).tolist()
    return int(count), squares, error_squares, error_dot, float(rows[:, 4].max()), flushed, int(disagreements)


def value_figures(a: Array, exponents: int) -> tuple[float, float, int, int, np.ndarray]:
    """The fields of `ValueStatistics`."""
    with on_device(device_of(a)):
        counts = filled(a, (exponents,), np.dtype(np.int64), 0)
        a = _floats(a.transpose(memory_order(a)))
        rows = _gather("value_statistics", 3, a.itemsize, a, counts, VALUE=C_TYPES[a.dtype]).get()
        counts, nans = counts.get(), int(rows[:, 2].sum())
    return float(rows[:, 0].sum()), float(rows[:, 1].max()), nans, int(counts[-1]) - nans, counts


def _floats(array: Array) -> Array:
    return array if is_float(array.dtype) else cast(array, float64)


def _gather(name: str, figures: int, itemsize: int, first: Array, second: Array, **types: str) -> Array:
    vec = min(4, cuda.ALIGNMENT // itemsize)  # each element takes four registers in float64
    packs = 2 if itemsize == 4 else 4
    most = SHAPE["RESIDENT"] * cuda.current_card().processors
    blocks = min(most, first.size // (SHAPE["THREADS"] * packs * vec) + 1)
    rows = namespace(first).empty((blocks, figures), float64)
    kernel = kernel_named(name, **SHAPE, PACKS=packs, VEC=vec, **types)
    cuda.launch(kernel, blocks, SHAPE["THREADS"], np.int64(first.size), rows, packed(first), packed(second))
    return rows
