"""Replace a library's functions for the current thread only.

While any thread is inside `redirected`, each replaced attribute holds a `_Redirect`. It forwards to that
thread's replacement, and to the original in every other thread. The last thread to leave puts the originals
back.
"""

import threading
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Attribute = tuple[Any, str]  # a module or a class, and a name in it

_replacements: ContextVar[Mapping[Attribute, Any]] = ContextVar(
    "replacements", default=types.MappingProxyType({})
)
_lock = threading.RLock()
_open_blocks: set[object] = set()
_installed: set[Attribute] = set()
_redirects: dict[Attribute, "_Redirect"] = {}  # reused, because compiled code checks a function's identity


class _Redirect:
    def __init__(self, attribute: Attribute, original: Any) -> None:
        self._attribute, self.__wrapped__ = attribute, original

    def _target(self) -> Any:
        return _replacements.get().get(self._attribute, self.__wrapped__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._target()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target(), name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__wrapped__.__reduce__()

    # torch.compile looks functions up in tables, where it must find the original's entry.
    def __eq__(self, other: object) -> bool:
        return other is self or self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def original(owner: Any, name: str) -> Any:
    """The attribute as the library defines it."""
    value = getattr(owner, name)
    return value.__wrapped__ if isinstance(value, _Redirect) else value


@contextmanager
def redirected(replacements: Mapping[Attribute, Any]) -> Iterator[None]:
    """In this block and this thread, `getattr(owner, name)` acts as `replacements[owner, name]`."""
    block, outer = object(), _replacements.get()
    try:
        with _lock:
            _open_blocks.add(block)
            for attribute in replacements.keys() - _installed:
                _install(attribute)
        _replacements.set({**outer, **replacements})
        yield
    finally:
        _replacements.set(outer)
        with _lock:
            _open_blocks.discard(block)
            while _installed and not _open_blocks:
                _uninstall(_installed.pop())


def preceded(owner: Any, name: str, hook: Callable[[Any], None]) -> dict[Attribute, Any]:
    """A replacement for `redirected`, which calls `hook(self)` before a method."""
    method = _replacements.get().get((owner, name)) or original(owner, name)

    def replacement(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        hook(self)
        return method(self, *args, **kwargs)

    return {(owner, name): replacement}


def _install(attribute: Attribute) -> None:
    value = original(*attribute)
    if attribute not in _redirects or _redirects[attribute].__wrapped__ is not value:
        _redirects[attribute] = _Redirect(attribute, value)
    setattr(*attribute, _redirects[attribute])
    _installed.add(attribute)


def _uninstall(attribute: Attribute) -> None:
    setattr(*attribute, original(*attribute))
