"""All of gradlab's randomness. It is drawn on the host, so it does not depend on the device or the dtype."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

_shared = np.random.default_rng()
_override: ContextVar[np.random.Generator | None] = ContextVar("generator", default=None)


def generator() -> np.random.Generator:
    return _override.get() or _shared


def manual_seed(seed: int | Sequence[int]) -> None:
    """Seed initial weights, dropout, `rand` and `randn`. The values are the same on every device.

    Args:
        seed: A non-negative integer, or a sequence of them.

    Example:
        >>> gl.manual_seed(0)
        >>> first = gl.rand(3)
        >>> gl.manual_seed(0)
        >>> gl.rand(3).tolist() == first.tolist()
        True
    """
    bits = generator().bit_generator
    bits.state = type(bits)(seed).state


@contextmanager
def using_generator(source: np.random.Generator) -> Iterator[None]:
    token = _override.set(source)
    try:
        yield
    finally:
        _override.reset(token)
