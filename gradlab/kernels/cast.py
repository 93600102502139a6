"""Conversion between dtypes, rounded once."""

from typing import Any

import numpy as np

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import as_dtype, bfloat16, float32, float64, widened
from gradlab.kernels.gpu import C_TYPES, elementwise, on_gpu
from gradlab.kernels.half import convert


def cast(x: Array, dtype: Any) -> Array:
    """`x` itself if it has that dtype, and otherwise a copy in the same memory order."""
    if x.dtype is dtype:
        return x
    dtype = dtype if isinstance(dtype, np.dtype) else as_dtype(dtype)
    if x.dtype == dtype:
        return x
    if on_gpu(x):
        if x.dtype not in C_TYPES or dtype not in C_TYPES:
            raise TypeError(f"Cannot cast {x.dtype} to {dtype}. Use floats, integers or booleans.")
        return elementwise("cast", [x], dtype, FROM=C_TYPES[x.dtype], TO=C_TYPES[dtype])
    with np.errstate(all="ignore"):
        if dtype == bfloat16 and not np.can_cast(x.dtype, float32):
            x = _round_to_odd(np.asarray(x, float64))
        return convert(x, dtype)


def widen(x: Array) -> Array:
    """`x` in the type that its arithmetic is carried out in."""
    return cast(x, widened(x.dtype)) if x.dtype.itemsize == 2 else x


def _round_to_odd(x: np.ndarray) -> np.ndarray:
    """ml_dtypes reaches bfloat16 through float32. An odd last bit keeps that step from making a false tie."""
    single = x.astype(float32)
    away, inexact = np.abs(single) > np.abs(x), np.abs(single - x) > 0
    bits = single.view(np.uint32)
    bits -= away
    bits |= inexact
    return single
