"""New tensors. Floats default to float32, and tensors to the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradlab.autograd import observe, tensors
from gradlab.autograd.checks import DTypeError
from gradlab.autograd.function import unwrap
from gradlab.autograd.ops.shapes import as_shape
from gradlab.autograd.random import generator
from gradlab.backend.devices import (
    Array,
    device_of,
    is_array,
    namespace_of,
    on_device,
    require_device,
    to_device,
)
from gradlab.backend.dtypes import as_dtype, as_float, float32, is_float, limits
from gradlab.kernels import dlpack
from gradlab.kernels.cast import cast


def tensor(data: Any, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> tensors.Tensor:
    """A copy of `data`, outside any graph. An array keeps its dtype; Python floats become float32."""
    array = as_array(data)
    if dtype is None:
        dtype = float32 if array.dtype.kind == "f" and not _has_dtype(data) else array.dtype.newbyteorder("=")
    return _create("tensor", _copy, (array,), dtype, device or device_of(array), requires_grad)


def from_dlpack(source: Any) -> tensors.Tensor:
    """A tensor that shares the memory of a PyTorch tensor, or of any other DLPack exporter."""
    return tensors.Tensor(as_array(source))


def as_array(data: Any) -> Array:
    """`data` as a NumPy or CuPy array, without a copy where it has one."""
    data = unwrap(data)
    if not is_array(data) and hasattr(data, "__dlpack__"):
        data = dlpack.share(data.detach() if getattr(data, "requires_grad", False) else data)
    array = data if is_array(data) and not isinstance(data, np.ndarray) else np.asarray(data)
    if array.dtype.kind not in "biuf" and not is_float(array.dtype):
        raise DTypeError(f"A tensor holds real numbers or booleans, but this data has dtype {array.dtype}.")
    return array


def _has_dtype(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return hasattr(data, "dtype") or hasattr(data, "__array__")


def _create(
    name: str, make: Callable[..., Array], args: tuple[Any, ...], dtype: Any, device: Any, requires_grad: bool
) -> tensors.Tensor:
    arguments = (*args, as_dtype(float32 if dtype is None else dtype), require_device(device or "cpu"))
    return tensors.Tensor(observe.run(name, make, arguments), requires_grad)


def _copy(array: Array, dtype: np.dtype, device: str) -> Array:
    with on_device(device_of(array)):
        result = to_device(cast(array, dtype), device)
        return array.copy("K") if result is array else result


def _full(shape: tuple[int, ...], value: float, dtype: np.dtype, device: str) -> Array:
    with on_device(device):
        result = namespace_of(device).empty(shape, dtype)
        result[...] = _copy(np.asarray(value), dtype, device)
        return result


def zeros(*shape: Any, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> tensors.Tensor:
    return _create("zeros", _full, (as_shape(shape), 0), dtype, device, requires_grad)


def ones(*shape: Any, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> tensors.Tensor:
    return full(as_shape(shape), 1.0, requires_grad=requires_grad, device=device, dtype=dtype)


def full(
    shape: Any, value: float, *, requires_grad: bool = False, device: Any = None, dtype: Any = None
) -> tensors.Tensor:
    dtype = _default_dtype(value) if dtype is None else dtype
    return _create("full", _full, (as_shape((shape,)), value), dtype, device, requires_grad)


def full_like(x: Any, value: float, **options: Any) -> tensors.Tensor:
    return full(x.shape, value, **{"device": device_of(unwrap(x)), "dtype": x.dtype} | options)


def zeros_like(x: Any, **options: Any) -> tensors.Tensor:
    return full_like(x, 0, **options)


def ones_like(x: Any, **options: Any) -> tensors.Tensor:
    return full_like(x, 1, **options)


def eye(
    size: int, *, requires_grad: bool = False, device: Any = None, dtype: Any = float32
) -> tensors.Tensor:
    return tensor(np.eye(size, dtype=bool), requires_grad, device, dtype)


def arange(
    *bounds: float, requires_grad: bool = False, device: Any = None, dtype: Any = None
) -> tensors.Tensor:
    """`arange(stop)`, `arange(start, stop)` or `arange(start, stop, step)`."""

    def make(bounds: Any, dtype: np.dtype, device: str) -> Array:
        return _copy(np.arange(*bounds), dtype, device)

    dtype = _default_dtype(*bounds) if dtype is None else dtype
    return _create("arange", make, (bounds,), dtype, device, requires_grad)


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    *,
    requires_grad: bool = False,
    device: Any = None,
    dtype: Any = float32,
) -> tensors.Tensor:
    return tensor(np.linspace(start, stop, num), requires_grad, device, dtype)


def _default_dtype(*values: float) -> np.dtype:
    dtype = np.asarray(values).dtype
    return float32 if is_float(dtype) else dtype


def rand(*shape: Any, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> tensors.Tensor:
    """Uniform on [0, 1)."""

    def make(shape: tuple[int, ...], dtype: np.dtype, device: str) -> Array:
        below_one = 1 - limits(dtype).roundoff  # a half type would round the largest draws up to 1
        return _copy(np.asarray(np.minimum(generator().random(shape, np.float32), below_one)), dtype, device)

    return _create("rand", make, (as_shape(shape),), dtype, device, requires_grad)


def randn(*shape: Any, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> tensors.Tensor:
    """Standard normal."""

    def make(shape: tuple[int, ...], dtype: np.dtype, device: str) -> Array:
        return _copy(generator().standard_normal(shape, np.float32), as_float(dtype), device)

    return _create("randn", make, (as_shape(shape),), dtype, device, requires_grad)
