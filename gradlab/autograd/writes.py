"""Detect an in-place write to an array that a backward pass still needs.

Writes and graph nodes are stamped by one clock. The forward pass does no extra work, and backward inspects a
node's saved arrays only if something was written after that node was created.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from gradlab.autograd.engine import next_time, owner_of
from gradlab.backend.devices import Array, is_array


class _Write(NamedTuple):
    time: int
    cause: str


_writes: dict[int, _Write] = {}  # the last write, by the id of the array that owns the memory
_latest = -1


def mark_written(array: Array, cause: str) -> None:
    """Record a write to `array`. As in PyTorch, it counts for every view of the same memory."""
    global _latest
    owner = owner_of(array)
    if id(owner) not in _writes:
        weakref.finalize(owner, _writes.pop, id(owner), None)
    _latest = next_time()
    _writes[id(owner)] = _Write(_latest, cause)


def require_unchanged(op: str, saved: Iterable[Any], since: int) -> None:
    """Raise if an array in `saved`, or in a list or tuple there, was written after the time `since`."""
    if _latest < since:
        return
    for value in saved:
        if isinstance(value, list | tuple):
            require_unchanged(op, value, since)
        elif is_array(value) and (write := _writes.get(id(owner_of(value)))) and write.time > since:
            raise RuntimeError(
                f"`{op}` saved a {value.dtype} tensor of shape {value.shape} for its backward pass, but "
                f"{write.cause} has since modified it in place. Call backward() before the modification, "
                "run the forward pass again after it, or give the op a copy, x.copy()."
            )
