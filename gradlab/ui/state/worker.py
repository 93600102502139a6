"""One background thread for all Labs: a comparison sets process-wide switches, so they take turns."""

import atexit
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from gradlab.compare.comparer import RUN_LOCK, Comparer

_leaving = threading.Event()
_brief: deque[Callable[[], None]] = deque()
_recorded: weakref.WeakSet[Comparer] = weakref.WeakSet()


class Cancelled(BaseException):
    """Not an Exception, so that nothing between the worker and the check mistakes it for a crash."""


@dataclass(eq=False)
class Job:
    label: str
    done: int = 0
    total: int = 0
    cancelled: bool = False
    finished: threading.Event = field(default_factory=threading.Event)

    def check(self) -> None:
        if self.cancelled or _leaving.is_set():
            raise Cancelled


def make_room_for(comparer: Comparer) -> None:
    """Only one Lab keeps its recorded runs. Running a cell again would otherwise fill the memory."""
    for other in set(_recorded) - {comparer}:
        other.forget()
    _recorded.add(comparer)


def submit(work: Callable[[], None], is_brief: bool = False) -> None:
    """Brief work may also run in the middle of long work."""
    if is_brief:
        _brief.append(work)
    _queue().put(run_brief_work if is_brief else work)


def run_brief_work() -> None:
    while _brief:
        _brief.popleft()()


@cache
def _queue() -> queue.SimpleQueue[Callable[[], None]]:
    waiting: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            work = waiting.get()
            with RUN_LOCK:
                work()
            del work  # it holds a Lab, which may be closed

    threading.Thread(target=serve, name="gradlab", daemon=True).start()
    atexit.register(_stop)
    return waiting


def _stop() -> None:
    """PyTorch aborts a process that exits in the middle of an op."""
    _leaving.set()
    RUN_LOCK.acquire(timeout=5)
