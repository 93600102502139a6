"""Count CuPy's reads from the GPU. Its hook for that is private, so it is touched only here."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


@contextmanager
def counting_reads(device: str) -> Iterator[list[None]]:
    """Yields a list that gains an entry whenever this thread waits for a value: float(x), x.get(), `if x`."""
    reads: list[None] = []
    # CuPy plans to remove this hook. Without it, reads inside a user's rule are not counted.
    if device == "cpu" or not find_spec("cupy._core.syncdetect"):
        yield reads
        return
    from cupy._core import syncdetect

    allowed, thread = syncdetect._is_allowed, threading.get_ident()

    def note() -> bool:
        reads.extend([None] * (threading.get_ident() == thread))
        return allowed()

    syncdetect._is_allowed = note
    try:
        yield reads
    finally:
        syncdetect._is_allowed = allowed
