"""Float16 to float32 and back on the CPU, with the bits that NumPy gives.

NumPy takes over 20 times as long to round to a subnormal, and most float16 gradients are subnormal.
"""

import numpy as np

_BLOCK = 2**16  # each pass then stays in the cache
_SINGLES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
_SMALLEST_NORMAL = np.full(_BLOCK, 2.0**-14, np.float32)  # np.maximum is slow with a scalar


def convert(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`x.astype(dtype)`."""
    rule = {"ef": _widen, "fe": _narrow}.get(x.dtype.char + dtype.char)
    if rule is None or x.size < 2**12 or not (x.dtype.isnative and dtype.isnative):
        return x.astype(dtype)
    y = np.empty_like(x, dtype)
    with np.nditer(
        [x, y], ["external_loop", "buffered"], [["readonly"], ["writeonly"]], buffersize=_BLOCK
    ) as it:
        for source, target in it:
            rule(source, target)
    return y


def _widen(half: np.ndarray, single: np.ndarray) -> None:
    _SINGLES.take(half.view(np.uint16), out=single, mode="wrap")


def _narrow(single: np.ndarray, half: np.ndarray) -> None:
    size = np.abs(single)
    if not size.max() < 65520:
        half[...] = single
        return
    # Adding 2¹³ times a value's power of two leaves its 11 leading bits, rounded to even, at the low end.
    bits = size.view(np.uint32)
    power = np.maximum(size, _SMALLEST_NORMAL[: len(size)]).view(np.uint32)
    power &= 0x7F800000
    power += 13 << 23
    size += power.view(np.float32)
    power >>= 13
    bits += power
    result = half.view(np.uint16)
    result[...] = bits
    result -= (126 << 10) & 0xFFFF
    result |= np.signbit(single) * np.uint16(0x8000)
