"""Errors for incompatible values. `Module.__call__` adds the name of the layer that raised one."""

from collections.abc import Iterable

from gradlab.backend.devices import Array, DeviceError, device_of
from gradlab.backend.dtypes import is_float


class DTypeError(TypeError):
    """An op received a dtype that it does not accept, or two dtypes that must be equal and are not."""


class ShapeError(ValueError):
    """A value has a shape that the op cannot take."""


def common_device(op: str, arrays: Iterable[Array]) -> str:
    devices = map(device_of, arrays)
    first = next(devices, "cpu")
    if other := next(filter(first.__ne__, devices), None):
        target = other if first == "cpu" else first
        raise DeviceError(
            f"`{op}` got values on two devices, {first} and {other}. Move them to one, with "
            f"model.to({target!r}) and x.to({target!r}). A layer's constant moves with the model only if "
            "it is registered: self.register_buffer(name, value)."
        )
    return first


def require_float(op: str, x: Array) -> None:
    if not is_float(x.dtype):
        raise DTypeError(f"`{op}` needs a float input, not {x.dtype}. Cast it with x.astype('float32').")


def require_same_dtype(op: str, x: Array, *weights: Array | None) -> None:
    require_float(op, x)
    for weight in weights:
        if weight is not None and weight.dtype != x.dtype:
            raise DTypeError(
                f"`{op}` got a {x.dtype} input but {weight.dtype} weights. Cast the input with "
                f"x.astype('{weight.dtype}'), or the model with model.to(dtype='{x.dtype}')."
            )


def require_indices(op: str, what: str, indices: Array, count: int) -> None:
    if indices.dtype.kind not in "iu":
        raise DTypeError(f"`{op}` needs integer {what}, not {indices.dtype}. Cast them with astype('int64').")
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not 0 <= index < count:
            raise IndexError(f"`{op}` needs {what} from 0 to {count - 1}, but got {index}.")
