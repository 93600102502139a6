"""Reduce CuPy's compile time. The switch is private, so it is used only here."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_compiles(device: str) -> Iterator[None]:
    """Turn off CUB reductions.

    Each kind takes seconds to compile, and a diagnosis uses many kinds only briefly.
    """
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
