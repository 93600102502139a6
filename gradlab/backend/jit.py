"""Keep CuPy's own compiling short. The switch is private, so it is touched only here."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_compiles(device: str) -> Iterator[None]:
    """CuPy compiles each kind of reduction with CUB, for seconds. A diagnosis uses many kinds, briefly."""
    if device == "cpu":
        yield
        return
    from cupy import _core

    before = _core.get_reduction_accelerators()
    _core.set_reduction_accelerators([])
    try:
        yield
    finally:
        _core.set_reduction_accelerators(before)
