"""A GPU buffer for the small results of many launches, which the host then reads in one copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from gradlab.backend.devices import Array, namespace_of

_ALIGNMENT = 64
_SHARED_SIZE = 1 << 22  # bytes


class _Batch:
    """Consecutive slots, which are read together."""

    def __init__(self, memory: Array, start: int, stream: Any) -> None:
        self.start = self.end = start
        self.contents: np.ndarray | None = None
        self._memory, self._stream = memory, stream

    def read(self) -> np.ndarray:
        if self.contents is None:
            self.contents, self._memory = self._memory[self.start : self.end].get(self._stream), None
        return self.contents


class Slot(NamedTuple):
    address: int
    batch: _Batch
    part: slice

    def read(self) -> np.ndarray:
        """Its bytes. The first read of a batch waits for the GPU."""
        return self.batch.read()[self.part]


class ReadbackBuffer:
    def __init__(self, size: int = 0) -> None:
        """Allocate GPU memory in chunks of the given number of bytes."""
        self._size = size
        self._open: dict[tuple[int, int], tuple[Array, _Batch]] = {}  # by device and stream

    def take(self, size: int, device: int, stream: Any) -> Slot:
        """Zeros on the current GPU and stream, for a launch that follows at once."""
        key, size = (device, stream.ptr), size + -size % _ALIGNMENT
        memory, batch = self._open.get(key, (None, None))
        if memory is None or batch is None or batch.end + size > memory.size:
            memory = namespace_of("cuda").ndarray(max(size, self._size), np.uint8)
            memory.data.memset_async(0, memory.size)
            batch = _Batch(memory, 0, stream)
        elif batch.contents is not None:
            batch = _Batch(memory, batch.end, stream)
        self._open[key], start = (memory, batch), batch.end
        batch.end += size
        return Slot(memory.data.ptr + start, batch, slice(start - batch.start, batch.end - batch.start))


_shared: ContextVar[ReadbackBuffer | None] = ContextVar("tray", default=None)


def current_buffer() -> ReadbackBuffer:
    return _shared.get() or ReadbackBuffer()


@contextmanager
def reading_in_batches() -> Iterator[None]:
    """Inside the block, this thread's launches share one readback buffer."""
    token = _shared.set(ReadbackBuffer(_SHARED_SIZE))
    try:
        yield
    finally:
        _shared.reset(token)
