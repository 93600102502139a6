"""Checks before a kernel runs. On the GPU a wrong shape would be a read out of bounds, not an exception."""

from gradlab.backend.devices import Array, DeviceError, device_of
from gradlab.backend.dtypes import is_float


def check_operands(op: str, x: Array, **others: tuple[Array | None, tuple[int, ...]]) -> None:
    """`others` pairs each further operand, which may be None, with the shape that it must have."""
    if not is_float(x.dtype):
        raise TypeError(f"{op} needs a float input, not {x.dtype}. Cast it to float32 first.")
    device = device_of(x)
    for name, (array, shape) in others.items():
        if array is None:
            continue
        if device_of(array) != device:
            raise DeviceError(
                f"{op}'s input is on {device} and its {name} on {device_of(array)}. Move one of them."
            )
        if array.shape != shape:
            raise ValueError(
                f"For an input of shape {x.shape}, {op} needs a {name} of shape {shape}, not {array.shape}."
            )
