"""The worst error in each cell of a coarse grid over a tensor, and where it lies."""

import math

import numpy as np

from gradlab.backend.devices import Array, device_of, namespace, on_device, to_numpy
from gradlab.backend.dtypes import float64
from gradlab.kernels.cast import cast


@np.errstate(all="ignore")
def worst_by_cell(a: Array, b: Array, cell: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The largest |a − b| of each cell, and the flat index of its element. A NaN counts as Inf."""
    xp, rank = namespace(a), a.ndim
    grid = tuple(-(-length // span) for length, span in zip(a.shape, cell, strict=True))
    # Some rows of cells at a time, so that a large tensor needs no copy in float64.
    room = 1 << (18 if xp is np else 24)
    rows = cell[0] * max(1, room // (cell[0] * math.prod(a.shape[1:])))
    values, offsets = [], []
    with on_device(device_of(a)):
        for start in range(0, len(a), rows):
            x, y = cast(a[start : start + rows], float64), cast(b[start : start + rows], float64)
            counts = (-(-len(x) // cell[0]), *grid[1:])
            error = xp.zeros([count * span for count, span in zip(counts, cell, strict=True)])
            inside = error[tuple(map(slice, x.shape))]
            xp.abs(xp.subtract(x, y, out=inside), out=inside)
            if math.isnan(float(error.sum())):
                inside[...] = xp.where(x == y, 0.0, xp.where(xp.isnan(inside), math.inf, inside))
            split = error.reshape([size for pair in zip(counts, cell, strict=True) for size in pair])
            cells = split.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)).reshape(
                -1, math.prod(cell)
            )
            values.append(to_numpy(cells.max(axis=1)))
            offsets.append(to_numpy(cells.argmax(axis=1)))
    corners = np.unravel_index(np.arange(math.prod(grid)), grid)
    within = np.unravel_index(np.concatenate(offsets), cell)
    index = [corner * span + offset for corner, span, offset in zip(corners, cell, within, strict=True)]
    return np.concatenate(values).reshape(grid), np.ravel_multi_index(index, a.shape).reshape(grid)
