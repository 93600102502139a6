"""Notify listeners of a training loop's module calls, backward passes and optimizer steps.

The framework's own entry points are replaced while there are listeners, so nothing is added to the user's
objects.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

_private_run = ContextVar("private_run", default=False)


@contextmanager
def private_run() -> Iterator[None]:
    """Marks gradlab's own runs of a model, so that listeners do not mistake them for the user's."""
    token = _private_run.set(True)
    try:
        yield
    finally:
        _private_run.reset(token)


in_private_run = _private_run.get


class LoopListener(Protocol):
    is_busy: bool  # it is inside a module's call, and needs no notice of nested calls

    def begin_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return a token for `end_call`, or None to be notified of the calls inside this one."""

    def end_call(self, token: Any, result: Any, error: BaseException | None) -> None: ...

    def before_backward(self) -> None:
        """The ops that lead to the loss are complete."""

    def begin_backward(self, roots: Sequence[Any], retains: bool) -> None: ...

    def end_backward(self, error: BaseException | None) -> None: ...

    def on_scale(self, loss: Any, scaled: Any, scale: Any) -> None:
        """A gradient scaler has multiplied the loss."""

    def on_clip(self, norm: Any) -> None:
        """The gradients, which have this norm, are about to be clipped."""

    def on_skip(self, optimizer: Any) -> None:
        """A gradient scaler skips an update."""

    def begin_step(self, optimizer: Any, again: bool) -> None:
        """The gradients are final. `again`: the step has called its closure once more."""

    def end_step(self, optimizer: Any) -> None: ...


# Given a function and its arguments. It calls the function, and returns the result.
OpListener = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace an attribute in every thread.

    If other code wraps the replacement meanwhile, it stays and forwards calls.
    """
    original = vars(owner)[name]
    setattr(owner, name, replacement := wrap(original))
    try:
        yield
    finally:
        if vars(owner)[name] is replacement:
            setattr(owner, name, original)


class Audience:
    """One framework's listeners. `install` replaces its entry points for as long as there are any."""

    def __init__(self, install: Callable[[ExitStack], None]) -> None:
        self._install, self._installed, self._lock = install, ExitStack(), threading.RLock()
        self._in_backward = False
        self.listeners: list[LoopListener] = []
        if hasattr(os, "register_at_fork"):  # a data loader's worker is no part of the loop
            os.register_at_fork(after_in_child=self.listeners.clear)

    def listening(self, listener: LoopListener) -> AbstractContextManager[Any]:
        with self._lock, ExitStack() as stack:
            stack.callback(self._remove, listener)
            self.listeners.append(listener)
            if len(self.listeners) == 1:
                self._install(self._installed)
            return stack.pop_all()

    def _remove(self, listener: LoopListener) -> None:
        with self._lock:
            self.listeners[:] = [other for other in self.listeners if other is not listener]
            if not self.listeners:
                self._installed.close()

    def present(self) -> list[LoopListener]:
        return [] if in_private_run() else [*self.listeners]

    def is_waiting(self) -> bool:
        """Whether any listener wants to be notified of a call.

        Every module call checks this, so it must be fast.
        """
        for listener in self.listeners:
            if not listener.is_busy:
                return not in_private_run()
        return False

    def call(self, run: Callable[..., Any], module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = None

        def end(listener: LoopListener, token: Any) -> Callable[..., None]:
            return lambda kind, error, traceback: listener.end_call(token, result, error)

        with ExitStack() as ends:
            for listener in self.present():
                if not listener.is_busy and (token := listener.begin_call(module, args, kwargs)) is not None:
                    ends.push(end(listener, token))
            result = run(*args, **kwargs)
        return result

    def backward(self, run: Callable[[], Any], roots: Sequence[Any], retains: bool) -> Any:
        if self._in_backward or in_private_run():  # checkpointing runs a backward inside another
            return run()

        def end(listener: LoopListener) -> Callable[..., None]:
            return lambda kind, error, traceback: listener.end_backward(error)

        with ExitStack() as ends:
            for listener in self.present():
                listener.before_backward()
            for listener in self.present():
                listener.begin_backward(roots, retains)
                ends.push(end(listener))
            ends.callback(setattr, self, "_in_backward", False)
            self._in_backward = True
            return run()
