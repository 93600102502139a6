"""The one place where every op passes, forward and backward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

Phase = Literal["forward", "backward"]


@dataclass
class OpCall:
    name: str
    phase: Phase
    args: tuple[Any, ...]  # raw arrays and plain values; in backward, the gradients of the op's results
    kwargs: dict[str, Any]
    node: object | None  # the op's ctx: the same object in its forward and its backward
    builtin: bool


Proceed = Callable[[OpCall], Any]
Observer = Callable[[OpCall, Proceed], Any]

_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Pass every op to `observer(call, proceed)`. The innermost observer is called first."""
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)


def run(
    name: str,
    compute: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    phase: Phase = "forward",
    node: object | None = None,
    builtin: bool = True,
) -> Any:
    observers, kwargs = _observers.get(), kwargs or {}
    if not observers:
        return compute(*args, **kwargs)
    return _proceed(observers, compute, OpCall(name, phase, args, kwargs, node, builtin))


def _proceed(observers: tuple[Observer, ...], compute: Callable[..., Any], call: OpCall) -> Any:
    if not observers:
        return compute(*call.args, **call.kwargs)
    return observers[-1](call, partial(_proceed, observers[:-1], compute))
