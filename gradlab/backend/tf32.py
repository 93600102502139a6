"""TF32 for CuPy's float32 matrix products. CuPy's switch is private, so it is touched only here."""

from collections.abc import Iterator
from contextlib import contextmanager

TF32_ROUNDOFF = 2.0**-11


@contextmanager
def use_tf32(enabled: bool) -> Iterator[None]:
    """Set TF32 for 2-D matrix products. CuPy's batched matmul ignores the switch."""
    import cupy
    from cupy._core import _routines_linalg as linalg

    before = linalg.get_compute_type(cupy.float32)
    linalg.set_compute_type(cupy.float32, linalg.COMPUTE_TYPE_TF32 if enabled else linalg.COMPUTE_TYPE_FP32)
    try:
        yield
    finally:
        linalg.set_compute_type(cupy.float32, before)
