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
    """Copy `data` into a new tensor that belongs to no graph.

    Args:
        data: A number, a nested list, an array, or a gradlab or PyTorch tensor.
        requires_grad: Whether `backward` computes a gradient for the result.
        device: "cpu", "cuda" or "cuda:1". By default, the device of `data`.
        dtype: Such as "float16". By default an array keeps its dtype, and Python floats become float32.

    Example:
        >>> gl.tensor([1.0, 2.0], requires_grad=True)
        tensor([1., 2.], dtype=float32, requires_grad=True)
    """
    array = as_array(data)
    if dtype is None:
        dtype = float32 if array.dtype.kind == "f" and not _has_dtype(data) else array.dtype.newbyteorder("=")
    return _create("tensor", _copy, (array,), dtype, device or device_of(array), requires_grad)


def from_dlpack(source: Any) -> tensors.Tensor:
    """Return a tensor that shares the memory of `source`, a PyTorch tensor or any other DLPack exporter.

    Example:
        >>> gl.from_dlpack(np.arange(3))
        tensor([0, 1, 2], dtype=int64)
    """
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
    """Return a tensor of zeros.

    Args:
        *shape: The sizes, as separate numbers or as one tuple.
        requires_grad: Whether `backward` computes a gradient for the result.
        device: "cpu" (the default), "cuda" or "cuda:1".
        dtype: Such as "float16". By default, float32.

    Example:
        >>> gl.zeros(3)
        tensor([0., 0., 0.], dtype=float32)
    """
    return _create("zeros", _full, (as_shape(shape), 0), dtype, device, requires_grad)


def ones(*shape: Any, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> tensors.Tensor:
    """Return a tensor of ones.

    Args:
        *shape: The sizes, as separate numbers or as one tuple.
        requires_grad: Whether `backward` computes a gradient for the result.
        device: "cpu" (the default), "cuda" or "cuda:1".
        dtype: Such as "float16". By default, float32.

    Example:
        >>> gl.ones(2, 3, dtype="float16").shape
        (2, 3)
    """
    return full(as_shape(shape), 1.0, requires_grad=requires_grad, device=device, dtype=dtype)


def full(
    shape: Any, value: float, *, requires_grad: bool = False, device: Any = None, dtype: Any = None
) -> tensors.Tensor:
    """Return a tensor of the given `shape`, filled with `value`.

    Args:
        requires_grad: Whether `backward` computes a gradient for the result.
        device: "cpu" (the default), "cuda" or "cuda:1".
        dtype: By default, float32 for a float value, int64 for an integer and bool for a boolean.

    Example:
        >>> gl.full(3, 0.5)
        tensor([0.5, 0.5, 0.5], dtype=float32)
    """
    dtype = _default_dtype(value) if dtype is None else dtype
    return _create("full", _full, (as_shape((shape,)), value), dtype, device, requires_grad)


def full_like(
    x: Any, value: float, *, requires_grad: bool = False, device: Any = None, dtype: Any = None
) -> tensors.Tensor:
    """Return a tensor with the shape of `x`, filled with `value`.

    Args:
        requires_grad: Whether `backward` computes a gradient for the result.
        device: By default, that of `x`.
        dtype: By default, that of `x`.

    Example:
        >>> gl.full_like(gl.zeros(2), 7)
        tensor([7., 7.], dtype=float32)
    """
    device, dtype = device or device_of(unwrap(x)), x.dtype if dtype is None else dtype
    return full(x.shape, value, requires_grad=requires_grad, device=device, dtype=dtype)


def zeros_like(
    x: Any, *, requires_grad: bool = False, device: Any = None, dtype: Any = None
) -> tensors.Tensor:
    """Return a tensor of zeros with the shape of `x`.

    Args:
        requires_grad: Whether `backward` computes a gradient for the result.
        device: By default, that of `x`.
        dtype: By default, that of `x`.

    Example:
        >>> gl.zeros_like(gl.ones(2))
        tensor([0., 0.], dtype=float32)
    """
    return full_like(x, 0, requires_grad=requires_grad, device=device, dtype=dtype)


def ones_like(
    x: Any, *, requires_grad: bool = False, device: Any = None, dtype: Any = None
) -> tensors.Tensor:
    """Return a tensor of ones with the shape of `x`.

    Args:
        requires_grad: Whether `backward` computes a gradient for the result.
        device: By default, that of `x`.
        dtype: By default, that of `x`.

    Example:
        >>> gl.ones_like(gl.zeros(2))
        tensor([1., 1.], dtype=float32)
    """
    return full_like(x, 1, requires_grad=requires_grad, device=device, dtype=dtype)


def eye(
    size: int, *, requires_grad: bool = False, device: Any = None, dtype: Any = float32
) -> tensors.Tensor:
    """Return the identity matrix with `size` rows.

    Args:
        requires_grad: Whether `backward` computes a gradient for the result.
        device: "cpu" (the default), "cuda" or "cuda:1".
        dtype: Such as "float16". By default, float32.

    Example:
        >>> gl.eye(2).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    return tensor(np.eye(size, dtype=bool), requires_grad, device, dtype)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    *,
    requires_grad: bool = False,
    device: Any = None,
    dtype: Any = None,
) -> tensors.Tensor:
    """Return the values from `start` up to, but not including, `stop`, at intervals of `step`.

    As with `range`, `arange(n)` counts from 0 up to `n`.

    Args:
        requires_grad: Whether `backward` computes a gradient for the result.
        device: "cpu" (the default), "cuda" or "cuda:1".
        dtype: By default, int64 if all three numbers are integers, and otherwise float32.

    Example:
        >>> gl.arange(0, 6, 2)
        tensor([0, 2, 4], dtype=int64)
    """

    def make(bounds: Any, dtype: np.dtype, device: str) -> Array:
        return _copy(np.arange(*bounds), dtype, device)

    bounds = (0, start, step) if stop is None else (start, stop, step)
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
    """Return `num` evenly spaced values from `start` to `stop`, including both.

    Args:
        requires_grad: Whether `backward` computes a gradient for the result.
        device: "cpu" (the default), "cuda" or "cuda:1".
        dtype: Such as "float16". By default, float32.

    Example:
        >>> gl.linspace(0, 1, 3)
        tensor([0. , 0.5, 1. ], dtype=float32)
    """
    return tensor(np.linspace(start, stop, num), requires_grad, device, dtype)


def _default_dtype(*values: float) -> np.dtype:
    dtype = np.asarray(values).dtype
    return float32 if is_float(dtype) else dtype


def rand(*shape: Any, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> tensors.Tensor:
    """Return random values that are uniform on [0, 1). `gl.manual_seed` seeds them.

    Args:
        *shape: The sizes, as separate numbers or as one tuple.
        requires_grad: Whether `backward` computes a gradient for the result.
        device: "cpu" (the default), "cuda" or "cuda:1".
        dtype: Such as "float16". By default, float32.

    Example:
        >>> gl.rand(2, 3).shape
        (2, 3)
    """

    def make(shape: tuple[int, ...], dtype: np.dtype, device: str) -> Array:
        below_one = 1 - limits(dtype).roundoff  # half precision would round the largest draws up to 1
        return _copy(np.asarray(np.minimum(generator().random(shape, np.float32), below_one)), dtype, device)

    return _create("rand", make, (as_shape(shape),), dtype, device, requires_grad)


def randn(*shape: Any, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> tensors.Tensor:
    """Return random values from the standard normal distribution. `gl.manual_seed` seeds them.

    Args:
        *shape: The sizes, as separate numbers or as one tuple.
        requires_grad: Whether `backward` computes a gradient for the result.
        device: "cpu" (the default), "cuda" or "cuda:1".
        dtype: Such as "float16". By default, float32.

    Example:
        >>> gl.randn(2, 3).shape
        (2, 3)
    """

    def make(shape: tuple[int, ...], dtype: np.dtype, device: str) -> Array:
        return _copy(generator().standard_normal(shape, np.float32), as_float(dtype), device)

    return _create("randn", make, (as_shape(shape),), dtype, device, requires_grad)
