"""Copies that keep an array's memory layout, because some faults show only in one layout."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from gradlab.backend.devices import (
    Array,
    array_device,
    device_of,
    memory_order,
    namespace,
    on_device,
    to_device,
    untranspose,
)
from gradlab.backend.dtypes import is_float
from gradlab.kernels.cast import cast
from gradlab.kernels.differ import bits_differ

Key = TypeVar("Key")
_WIDEST_SPAN = 4  # times the array's size: a thin slice of a large tensor is packed instead


def is_broadcast(array: Array) -> bool:
    return any(length > 1 and not stride for length, stride in zip(array.shape, array.strides, strict=True))


def laid_out_as(model: Array, values: Array) -> Array:
    """A copy of `values` with the strides of `model`, gaps and broadcast axes included."""
    xp = namespace(values)
    if model.flags.c_contiguous and (xp is np or values.flags.c_contiguous):
        return np.array(values, order="C") if xp is np else _duplicate(values)
    if (
        model is values
        and xp is not np
        and (dense := values.transpose(order := memory_order(values))).flags.c_contiguous
    ):
        return untranspose(_duplicate(dense), order)
    steps = [stride // model.itemsize for stride in model.strides]
    span = 1 + sum(step * (length - 1) for step, length in zip(steps, model.shape, strict=True))
    with on_device(device_of(values)):
        if not model.size or min(steps, default=0) < 0 or span > _WIDEST_SPAN * model.size:
            return xp.array(values, order="K")
        # Bits, not floats: a GPU may flush subnormals in a float copy.
        bits = _bits(xp.asarray(values))
        strides = [step * bits.itemsize for step in steps]
        copy = xp.lib.stride_tricks.as_strided(xp.zeros(span, bits.dtype), model.shape, strides)
        distinct = tuple(slice(None) if step else slice(1) for step in steps)
        copy[distinct] = bits[distinct]
        return copy.view(values.dtype)


def _duplicate(array: Array) -> Array:
    """Of a contiguous array on a GPU, at twice the speed of CuPy's copy."""
    with on_device(device_of(array)):
        copy = namespace(array).ndarray(array.shape, array.dtype)
        copy.data.copy_from_device_async(array.data, array.nbytes)
    return copy


def place_in_memory(array: Array) -> object:
    address = array.__array_interface__["data"][0] if device_of(array) == "cpu" else array.data.ptr
    return address, array.shape, array.strides


def copy_of(array: Array) -> Array:
    return laid_out_as(array, array)


def converted(array: Array, device: str | None, dtype: np.dtype | None, *, copy: bool = False) -> Array:
    """`array` for a tensor on `device` and, if it holds floats, in `dtype`. None changes nothing."""
    result = to_device(array, array_device(device)) if device else array
    if dtype is not None and is_float(array.dtype):
        with on_device(device_of(result)):
            result = cast(result, dtype)
    if result is array:
        return copy_of(array) if copy else array
    if array.flags.c_contiguous and result.flags.c_contiguous:
        return result
    same_layout = all(
        length == 1 or a * result.itemsize == b * array.itemsize
        for length, a, b in zip(array.shape, array.strides, result.strides, strict=True)
    )
    return result if same_layout else laid_out_as(array, result)


def same_bits(a: Array, b: Array) -> bool:
    return not differing({0: (a, b)})


def differing(pairs: Mapping[Key, tuple[Array, Array]]) -> list[Key]:
    """The keys of the pairs that are not the same bit for bit. A GPU is asked once, about all of its own."""
    answers: dict[Key, bool] = {}
    on_gpus: dict[str, list[Key]] = {}
    for key, (a, b) in pairs.items():
        device = device_of(a)
        if a is b or (a.shape, a.dtype, device) != (b.shape, b.dtype, device_of(b)):
            answers[key] = a is not b
        elif device == "cpu":
            answers[key] = bool((_bits(a) != _bits(b)).any())
        else:
            on_gpus.setdefault(device, []).append(key)
    for keys in on_gpus.values():
        answers |= zip(keys, bits_differ([pairs[key] for key in keys]), strict=True)
    return [key for key in pairs if answers[key]]


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}") if is_float(array.dtype) else array
