"""What the launchers share: the CUDA sources, their type names, and arrays in the form that they read."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from gradlab.backend import cuda
from gradlab.backend.devices import Array, device_of, memory_order, namespace, on_device, untranspose
from gradlab.backend.dtypes import bfloat16, float16, float32, float64

SOURCES = Path(__file__).with_name("cuda")

C_TYPES = {float64: "double", float32: "float", float16: "Half", bfloat16: "Bfloat", np.dtype(bool): "bool"}
for _size, _name in {1: "char", 2: "short", 4: "int", 8: "long long"}.items():
    C_TYPES |= {np.dtype(f"i{_size}"): f"signed {_name}", np.dtype(f"u{_size}"): f"unsigned {_name}"}

ELEMENTWISE = {"THREADS": 128, "PACKS": 2}


@cache
def kernel_named(name: str, **settings: Any) -> cuda.Kernel:
    return cuda.kernel(SOURCES / f"{name}.cu", **settings)


def on_gpu(array: Array) -> bool:
    return not isinstance(array, (np.ndarray, np.generic))


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def packed(array: Array) -> Array:
    """`array`, or a copy if it is strided or unaligned. So results never depend on where the input lay."""
    if array is None or cuda.is_packed(array):
        return array
    return array.view(f"u{array.itemsize}").copy().view(array.dtype)


def elementwise_grid(name: str, size: int, itemsize: int, **settings: Any) -> tuple[cuda.Kernel, int, int]:
    """A kernel built on elementwise.cuh, its blocks and its threads. `itemsize` is the widest type's."""
    vec, threads = min(8, cuda.ALIGNMENT // itemsize), ELEMENTWISE["THREADS"]
    kernel = kernel_named(name, VEC=vec, **ELEMENTWISE, **settings)
    return kernel, ceil_div(size, threads * ELEMENTWISE["PACKS"] * vec), threads


def elementwise(name: str, inputs: Sequence[Array], dtype: np.dtype, *scalars: Any, **settings: Any) -> Array:
    """Launch a kernel built on elementwise.cuh. The result's axes lie in memory as the first input's do."""
    x = inputs[0]
    if not x.flags.c_contiguous:
        order = memory_order(x)
        with on_device(device_of(x)):
            inputs = [None if array is None else packed(array.transpose(order)) for array in inputs]
        return untranspose(elementwise(name, inputs, dtype, *scalars, **settings), order)
    kernel, blocks, threads = elementwise_grid(name, x.size, max(x.itemsize, dtype.itemsize), **settings)
    with on_device(device_of(x)):
        out = namespace(x).ndarray(x.shape, dtype)
        cuda.launch(kernel, blocks, threads, np.int64(x.size), out, *map(packed, inputs), *scalars)
    return out
