"""Matrix products of widened arrays, as one 2-D product where possible: TF32 reaches no other."""

import math

from gradlab.backend.devices import Array, namespace


def rows(x: Array) -> Array:
    """`x` as a matrix, with all its leading axes merged."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def matmul(a: Array, b: Array) -> Array:
    """The product of matrices, or of stacks of them."""
    if all(size == 1 for size in b.shape[:-2]):
        leading = (1,) * (b.ndim - a.ndim) + a.shape[:-1]
        return (rows(a) @ b.reshape(b.shape[-2:])).reshape(*leading, b.shape[-1])
    return namespace(a).matmul(a, b)
