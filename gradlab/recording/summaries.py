"""Make a large tensor small, so that each of its rows can still be compared with any other."""

import math

import numpy as np

from gradlab.backend.devices import Array, device_of, namespace, on_device, to_device, to_numpy
from gradlab.backend.dtypes import float32, float64, is_float, widened
from gradlab.kernels.cast import cast
from gradlab.kernels.sketch import mask_level
from gradlab.kernels.statistics import value_statistics
from gradlab.recording.data import Value

LARGEST_WHOLE = 1 << 17  # elements
LARGEST_WHOLE_WEIGHT = 1 << 12
CHUNK, SUMS = (
    64,
    2,
)  # so many neighbours leave so many sums. A part of a fused row is then a part of its sketch
_SAMPLE = 1024
_SIGNS = np.where(
    np.frombuffer(bytes.fromhex("9e3779b97f4a7c15f39cc0605cedc834"), np.uint8)[:, None] >> np.arange(8) & 1,
    1.0,
    -1.0,
).reshape(CHUNK, SUMS)


def rows_of(array: Array, axis: int) -> Array:
    """As floats of 32 bits or more, with zeros for masks, NaN and Inf."""
    xp, level = namespace(array), mask_level(array.dtype)
    values = cast(array, widened(array.dtype)).reshape(array.shape or (1,))
    rows = xp.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
    return (
        rows
        if rows.min() > level and rows.max() < math.inf
        else xp.where((rows > level) & (rows < math.inf), rows, 0)
    )


def sketch_rows(rows: Array) -> Array:
    """Signed sums of each chunk of a row. Distances between rows are kept, on average."""
    xp = namespace(rows)
    padded = xp.pad(rows, ((0, 0), (0, -rows.shape[1] % CHUNK))) if rows.shape[1] % CHUNK else rows
    signs = to_device(_SIGNS.astype(rows.dtype), device_of(rows))
    return (padded.reshape(-1, CHUNK) @ signs).reshape(len(rows), -1)


def sample_of(array: Array) -> np.ndarray:
    flat = array.reshape(-1)
    picked = flat.view(f"u{flat.itemsize}")[:: max(1, flat.size // _SAMPLE) | 1][:_SAMPLE].copy()
    return cast(to_numpy(picked).view(array.dtype), float64 if array.dtype == float64 else float32)


def summarised(array: Array, whole: bool, axis: int | None) -> tuple[Value, np.ndarray]:
    """`axis` holds an activation's features. A weight has none."""
    value = Value(tuple(array.shape), array.dtype.name)
    if not is_float(array.dtype) or not array.size:
        return value, np.array(to_numpy(array), order="C")
    with on_device(device_of(array)), np.errstate(all="ignore"):
        figures = value_statistics(array)
        value.rms, value.nans, value.infs = (
            math.sqrt(figures.squares / array.size),
            figures.nans,
            figures.infs,
        )
        value.largest = figures.largest
        if whole or array.size <= (LARGEST_WHOLE_WEIGHT if axis is None else LARGEST_WHOLE):
            return value, np.array(to_numpy(array), order="C")
        if axis is None:
            value.kept = "sample"
            return value, sample_of(array)
        value.kept, value.axis = "rows", axis
        return value, to_numpy(sketch_rows(rows_of(array, axis)))
