"""Summarise a large tensor so that each of its rows can still be compared with any other."""

import math
from functools import cache

import numpy as np

from gradlab.backend.devices import Array, to_numpy
from gradlab.backend.dtypes import float64, is_float, widened
from gradlab.kernels.cast import cast
from gradlab.stats.sketch import mask_level
from gradlab.stats.summary_queue import CHUNK, SIGNS
from gradlab.trace.recording import Value

LARGEST_WHOLE = 1 << 17  # elements
LARGEST_WHOLE_WEIGHT = 1 << 12
_SAMPLE = 1024
_PIECE = 1 << 15  # elements that stay in the cache


def rows_of(array: np.ndarray, axis: int) -> np.ndarray:
    """As floats of 32 bits or more, with zeros for masks, NaN and Inf."""
    level = mask_level(array.dtype)
    values = cast(array, widened(array.dtype)).reshape(array.shape or (1,))
    rows = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
    return (
        rows
        if rows.min() > level and rows.max() < math.inf
        else np.where((rows > level) & (rows < math.inf), rows, 0)
    )


def sketch_rows(rows: np.ndarray) -> np.ndarray:
    """Signed sums of each chunk of a row. Distances between rows are kept, on average."""
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % CHUNK))) if rows.shape[1] % CHUNK else rows
    return (padded.reshape(-1, CHUNK) @ SIGNS.astype(rows.dtype)).reshape(len(rows), -1)


def sampled(size: int) -> range:
    """The elements of a large weight that are kept."""
    return range(0, size, max(1, size // _SAMPLE) | 1)[:_SAMPLE]


def sample_of(array: np.ndarray) -> np.ndarray:
    return cast(array.flat[np.array(sampled(array.size))], widened(array.dtype))


def blank_value(array: Array, whole: bool, axis: int | None) -> Value:
    """A `Value` with no statistics yet. `axis` is an activation's feature axis; a weight has none."""
    value = Value(tuple(array.shape), _name_of(array.dtype), negative_infs=0)
    if (
        whole
        or not is_float(array.dtype)
        or array.size <= (LARGEST_WHOLE_WEIGHT if axis is None else LARGEST_WHOLE)
    ):
        return value
    value.kept, value.axis = ("sample", -1) if axis is None else ("rows", axis)
    return value


@cache
def _name_of(dtype: np.dtype) -> str:
    return dtype.name  # cached, because NumPy recomputes it each time


def _measure(value: Value, array: np.ndarray) -> None:
    flat, squares, negative_infs = array.ravel("K"), 0.0, 0
    for start in range(0, flat.size, _PIECE):
        piece = cast(flat[start : start + _PIECE], float64)
        largest = float(np.abs(piece).max())
        if not math.isfinite(largest):
            value.nans += int(np.isnan(piece).sum())
            value.infs += int(np.isinf(piece).sum())
            negative_infs += int((piece == -math.inf).sum())
            piece = np.where(np.isfinite(piece), piece, 0.0)
            largest = float(np.abs(piece).max())
        squares += float(np.einsum("i,i->", piece, piece))  # not BLAS, which would wake its threads
        value.largest = max(value.largest, largest)
    value.rms, value.negative_infs = math.sqrt(squares / flat.size), negative_infs


@np.errstate(all="ignore")
def summarised(array: Array, whole: bool, axis: int | None) -> tuple[Value, np.ndarray]:
    """On the host. `summariser.py` does the same on a GPU."""
    value, array = blank_value(array, whole, axis), to_numpy(array)
    if is_float(array.dtype) and array.size:
        _measure(value, array)
    if value.kept == "rows":
        return value, sketch_rows(rows_of(array, value.axis))
    if value.kept == "sample":
        return value, sample_of(array)
    return value, np.array(array, order="C")
