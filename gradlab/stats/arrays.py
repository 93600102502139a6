"""Small reductions and queries on arrays, on whichever device holds them."""

import math
import re
from functools import cache
from typing import Any

import numpy as np

from gradlab.backend.devices import Array, device_of, namespace, to_device
from gradlab.backend.dtypes import float64, is_float
from gradlab.backend.seeds import private_generator
from gradlab.kernels.layout import converted
from gradlab.stats.array_stats import ArrayStats, examine
from gradlab.stats.sketch import Estimate
from gradlab.stats.statistics import PairStatistics, pair_statistics, value_statistics

_PIECE = 1 << 20  # elements
_NOISE_LENGTH = 1_048_573  # a prime, so that it lines up with no axis


def wide(array: Array, device: str | None = None) -> Array:
    return converted(array, device, float64)


def total_of(arrays: list[Array]) -> Array:
    """Their sum, in float64."""
    return namespace(arrays[0]).asarray(sum(map(wide, arrays)))


def pieces(array: Array) -> list[Any]:
    """Indices that cut it along its first axis, so that work on a large one needs little memory."""
    most = _PIECE if device_of(array) == "cpu" else 32 * _PIECE
    if array.size <= most:
        return [...]
    rows = max(1, most * len(array) // array.size)
    return [slice(start, start + rows) for start in range(0, len(array), rows)]


def compare_arrays(a: Array, b: Array) -> PairStatistics:
    """`a` against `b`, on the GPU if either is there."""
    device = max(device_of(a), device_of(b))
    return pair_statistics(to_device(a, device), to_device(b, device))


def examined_together(a: Array, b: Array) -> ArrayStats:
    """On the GPU if either is there."""
    device = max(device_of(a), device_of(b))
    return examine(to_device(a, device), to_device(b, device))


def relative_error(a: Array, b: Array) -> float:
    return relative(compare_arrays(a, b))


def relative(pair: PairStatistics | Estimate) -> float:
    if pair.disagreements:
        return math.inf
    return pair.error_rms / pair.rms if pair.rms else math.inf if pair.error_rms else 0.0


def rms(array: Array) -> float:
    return compare_arrays(array, array).rms


def is_finite(array: Array) -> bool:
    if not is_float(array.dtype):
        return True
    if device_of(array) != "cpu":
        return compare_arrays(array, array).count == array.size
    # Compare the bits, because NumPy is slow in half precision.
    bits, infinity = array.view(f"u{array.itemsize}"), _infinity_bits(array.dtype)
    return not bool(((bits & infinity) == infinity).any())


@cache
def _infinity_bits(dtype: np.dtype) -> Array:
    return np.array(np.inf, dtype).view(f"u{dtype.itemsize}")[()]


def has_nan(array: Array) -> bool:
    return not is_finite(array) and bool(namespace(array).isnan(wide(array)).any())


def largest(array: Array) -> float:
    """The largest finite magnitude."""
    return value_statistics(array).largest


def position(mask: Array) -> tuple[int, ...]:
    """The index of the first largest element."""
    return tuple(int(i) for i in np.unravel_index(int(mask.argmax()), mask.shape))


def finite_part(array: Array) -> Array:
    xp = namespace(array)
    return xp.where(xp.isfinite(array), array, 0.0)


@cache
def _noise_table(device: str) -> Array:
    values = private_generator(0).uniform(-(3**0.5), 3**0.5, _NOISE_LENGTH)
    return to_device(np.concatenate([values, values]), device)


def noise(like: Array, generator: np.random.Generator) -> Array:
    """Fresh float64 noise with mean 0 and variance 1. Tiling one table is many times quicker than drawing."""
    start = int(generator.integers(_NOISE_LENGTH))
    table = _noise_table(device_of(like))[start : start + min(like.size, _NOISE_LENGTH)]
    tiled = (
        namespace(like).tile(table, -(-like.size // _NOISE_LENGTH))
        if like.size > table.size
        else table.copy()
    )
    return tiled[: like.size].reshape(like.shape)


def number(value: float) -> str:
    """A number as one would say it: 90,000 and 1.58 and 3e-7."""
    if not math.isfinite(value):
        return str(value).replace("nan", "NaN").replace("inf", "Inf")
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else _digits(value, 4)


def _digits(value: float, digits: int) -> str:
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")


def in_place_of(got: Array, exact: Array) -> str:
    """Format two numbers with as many digits as it takes to tell them apart."""
    values = float(got), float(exact)
    spellings = [
        map(number, values),
        *([_digits(value, digits) for value in values] for digits in range(5, 18)),
    ]
    pairs = [tuple(pair) for pair in spellings]
    return " instead of ".join(next((pair for pair in pairs if pair[0] != pair[1]), pairs[0]))
