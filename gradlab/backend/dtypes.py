"""The four float types, in one table: NumPy's own tests do not count bfloat16 as a float."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

float16: np.dtype = np.dtype(np.float16)
bfloat16: np.dtype = np.dtype(ml_dtypes.bfloat16)
float32: np.dtype = np.dtype(np.float32)
float64: np.dtype = np.dtype(np.float64)
FLOATS = (float64, float32, float16, bfloat16)

_SPELLINGS = {
    spelling: dtype
    for dtype, spellings in {
        float64: "float64 fp64 f64 double",
        float32: "float32 fp32 f32 float single",
        float16: "float16 fp16 f16 half",
        bfloat16: "bfloat16 bf16",
    }.items()
    for spelling in spellings.split()
}


@dataclass(frozen=True)
class Limits:
    roundoff: float  # the largest relative error of one rounding
    largest: float
    smallest_normal: float
    smallest_subnormal: float


def format_limits(spec: Any) -> Limits:
    """The limits of a float dtype, or of a float8 format given by name."""
    info = ml_dtypes.finfo(spec)
    return Limits(float(info.eps) / 2, float(info.max), float(info.tiny), float(info.smallest_subnormal))


_LIMITS = {dtype: format_limits(dtype) for dtype in FLOATS}


def as_dtype(spec: Any) -> np.dtype:
    """The dtype that a name ("fp16", "int64"), a NumPy type or a PyTorch dtype stands for."""
    if isinstance(spec, str) or type(spec).__module__ == "torch":
        spec = str(spec).strip().lower().rpartition(".")[2]
        spec = _SPELLINGS.get(spec, spec)
    try:
        return np.dtype(spec)
    except TypeError:
        raise ValueError(f"Unknown dtype {spec!r}. Use float64, float32, float16 or bfloat16.") from None


def as_float(spec: Any) -> np.dtype:
    dtype = as_dtype(spec)
    if not is_float(dtype):
        raise ValueError(f"{spec!r} is not a float type. Use float64, float32, float16 or bfloat16.")
    return dtype


_HALVES = {float16, bfloat16}  # a set, because comparing two dtypes is slow


def is_float(dtype: np.dtype) -> bool:
    return dtype in _LIMITS


def limits(dtype: Any) -> Limits:
    return _LIMITS[dtype if isinstance(dtype, np.dtype) and dtype in _LIMITS else as_float(dtype)]


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype in which arithmetic on `dtype` is done, before the result is rounded once."""
    return float32 if dtype in _HALVES else dtype


def promote(a: np.dtype, b: np.dtype) -> np.dtype:
    """PyTorch's promotion rule: a float wins over any integer, and float16 with bfloat16 gives float32."""
    if a == b:
        return a
    if is_float(a) != is_float(b):
        return a if is_float(a) else b
    return np.promote_types(widened(a), widened(b))
