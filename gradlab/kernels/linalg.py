"""Matrix products of widened arrays, as one 2-D product where possible: TF32 reaches no other."""

import math

import numpy as np

from gradlab.backend.devices import Array


def rows(x: Array) -> Array:
    """`x` as a matrix, with all its leading axes merged."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def matmul(a: Array, b: Array) -> Array:
    """The product of matrices, or of stacks of them."""
    if isinstance(a, np.ndarray) and a.ndim == b.ndim == 3 and len(a) == 1:  # it has no axes to merge
        return _product(a, b)
    if a.ndim + b.ndim > 4 and math.prod(b.shape[:-2]) == 1:
        leading = (1,) * (b.ndim - a.ndim) + a.shape[:-1]
        return _product(rows(a), b.reshape(b.shape[-2:])).reshape(*leading, b.shape[-1])
    return _product(a, b)


def _product(a: Array, b: Array) -> Array:
    (height, depth), width = a.shape[-2:], b.shape[-1]
    if depth == 1 and b.shape[-2] == 1 and isinstance(a, np.ndarray):
        return a * b  # NumPy's matmul has only a slow loop for an outer product
    thin = height * width <= 256 or min(height, width) == 1
    if thin and depth >= 1024 and isinstance(a, np.ndarray) and a.dtype == np.float32:
        # The CPU's BLAS adds up such a product in a few long chains, which lose digits.
        return np.matmul(a, b, dtype=np.float64).astype(np.float32)
    return a @ b
