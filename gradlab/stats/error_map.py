"""The worst error in each cell of a coarse grid over a tensor, and where it lies."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gradlab.backend.dtypes import float64
from gradlab.kernels.cast import cast

CELLS = 256
_ROOM = 1 << 18  # elements at a time, so that a large tensor needs no copy in float64


@dataclass(frozen=True)
class Worst:
    """For each cell in C order: the flat index of its worst element, and that element in both tensors."""

    places: np.ndarray
    left: np.ndarray
    right: np.ndarray


@lru_cache(1024)
def grid_of(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The cells along each axis, and the elements that a cell spans, which are powers of two."""
    grid, cell = list(shape), [1] * len(shape)
    while math.prod(grid) > CELLS:
        axis = grid.index(max(grid))
        cell[axis] *= 2
        grid[axis] = -(-shape[axis] // cell[axis])
    return tuple(grid), tuple(cell)


def gaps(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """|a − b|, where a NaN counts as Inf."""
    error = np.subtract(a, b, out=out)
    np.abs(error, out=error)
    if math.isnan(error.sum()):
        error[...] = np.where(a == b, 0.0, np.where(np.isnan(error), math.inf, error))
    return error


@np.errstate(all="ignore")
def worst_on_cpu(a: np.ndarray, b: np.ndarray) -> Worst:
    a, b = np.atleast_1d(a, b)
    (grid, cell), rank = grid_of(a.shape), a.ndim
    rows, offsets = cell[0] * max(1, _ROOM // (cell[0] * math.prod(a.shape[1:]))), []
    for start in range(0, len(a), rows):
        x, y = cast(a[start : start + rows], float64), cast(b[start : start + rows], float64)
        counts = (-(-len(x) // cell[0]), *grid[1:])
        error = np.zeros([count * span for count, span in zip(counts, cell, strict=True)])
        gaps(x, y, out=error[tuple(map(slice, x.shape))])
        split = error.reshape([size for pair in zip(counts, cell, strict=True) for size in pair])
        cells = split.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
        offsets.append(cells.reshape(-1, math.prod(cell)).argmax(axis=1))
    corners = np.unravel_index(np.arange(math.prod(grid)), grid)
    within = np.unravel_index(np.concatenate(offsets), cell)
    index = tuple(corner * span + offset for corner, span, offset in zip(corners, cell, within, strict=True))
    return Worst(np.ravel_multi_index(index, a.shape), cast(a[index], float64), cast(b[index], float64))
