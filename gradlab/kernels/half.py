"""The half types to float32 and back on the CPU, with the bits that NumPy and ml_dtypes give.

Their casts go one element at a time, and NumPy's takes over 20 times as long to round to a subnormal, which
most float16 gradients are. These are a few passes of vectorised ufuncs.
"""

from functools import cache

import numpy as np

from gradlab.backend.dtypes import bfloat16, float16, float32

_BLOCK = 2**17  # each pass then stays in the cache
_SINGLES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
_SMALLEST_NORMAL = np.full(_BLOCK, 2.0**-14, np.float32)  # np.maximum is slow with a scalar


def convert(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`x.astype(dtype)`."""
    rule, fewest = _RULES.get((x.dtype, dtype), (None, 0))
    if rule is None or x.size < fewest:
        return x.astype(dtype)
    _keep_freed_memory()
    y = np.empty_like(x, dtype)
    with np.nditer(
        [x, y], ["external_loop", "buffered"], [["readonly"], ["writeonly"]], buffersize=_BLOCK
    ) as it:
        for source, target in it:
            rule(source, target)
    return y


@cache
def _keep_freed_memory() -> None:
    """Spare each op the page faults of its float32 temporaries, which cost more than filling them.

    glibc gives free memory back to the system once it has twice the largest block that was ever freed.
    """
    np.empty(2**24, np.uint8)


def _widen_float16(half: np.ndarray, single: np.ndarray) -> None:
    _SINGLES.take(half.view(np.uint16), out=single, mode="wrap")


def _narrow_float16(single: np.ndarray, half: np.ndarray) -> None:
    size = np.abs(single)
    if not size.max() < 65520:
        half[...] = single
        return
    # Adding 2¹³ times a value's power of two leaves its 11 leading bits, rounded to even, at the low end.
    # The addend also carries float16's exponent there, so the sum's low 16 bits are the result.
    addend = np.maximum(size, _SMALLEST_NORMAL[: len(size)]).view(np.uint32)
    addend >>= 23
    addend *= (1 << 23) + (1 << 10)
    addend += (13 << 23) - (113 << 10)
    size += addend.view(np.float32)
    result, sign = half.view(np.uint16), np.signbit(single).astype(np.uint16)
    result[...] = size.view(np.uint32)
    sign *= 0x8000
    result |= sign


def _widen_bfloat16(half: np.ndarray, single: np.ndarray) -> None:
    bits = single.view(np.uint32)
    bits[...] = half.view(np.uint16)
    bits <<= 16


def _narrow_bfloat16(single: np.ndarray, half: np.ndarray) -> None:
    if np.isnan(single.max()):
        half[...] = single
        return
    bits = single.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1  # a tie goes to the even side
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    half.view(np.uint16)[...] = rounded


# Each with the fewest elements for which it is the quicker.
_RULES = {
    (float16, float32): (_widen_float16, 2**12),
    (float32, float16): (_narrow_float16, 2**12),
    (bfloat16, float32): (_widen_bfloat16, 2**14),
    (float32, bfloat16): (_narrow_bfloat16, 2**16),
}
