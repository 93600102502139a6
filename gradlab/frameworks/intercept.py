"""Intercept a module's calls, in a private copy or in a live model."""

import threading
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from gradlab.frameworks.modules import base_class
from gradlab.frameworks.protocols import Module

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
ATTRIBUTES = ("_call_impl", "_compiled_call_impl", "forward")


class Tap:
    """Routes a module's calls through `around(call, args, kwargs)` until it is removed."""

    def __init__(self, module: Module, around: Around, attribute: str = "_call_impl") -> None:
        self._module, self._around, self._attribute = module, around, attribute
        self.earlier = vars(module).get(attribute)
        self.__wrapped__ = getattr(module, attribute)  # trainers read the signature of `forward`
        base: Any = base_class(module)
        self._copies = _copies_of(base)
        self._copies.add(self)
        module.__dict__[attribute] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, args, kwargs)

    def remove(self) -> None:
        self._copies.discard(self)
        if vars(self._module).get(self._attribute) is not self:  # other code has wrapped it since
            self._around = _straight_through
            return
        del self._module.__dict__[self._attribute]
        if self.earlier is not None:
            self._module.__dict__[self._attribute] = self.earlier

    def __reduce__(self) -> tuple[Any, ...]:
        """For a class that copies its `__dict__` by itself. The copy is not tapped, and needs no gradlab."""
        return partial, (_beneath(self._module, self._attribute),)


class _CleanCopies:
    """While a framework's modules have taps, its ways of copying a module leave them out.

    A tap is bound to its module, so a shallow copy with one, such as `DataParallel`'s replica, would run
    the original's weights.
    """

    def __init__(self, base: Any) -> None:
        self._base, self._taps, self._lock = base, weakref.WeakSet[Tap](), threading.RLock()
        self._originals: dict[str, Any] = {}

    def add(self, tap: Tap) -> None:
        with self._lock:
            self._taps.add(tap)
            if self._originals:
                return
            for name, cleaned in _COPIERS.items():
                if hasattr(self._base, name):
                    self._originals[name] = vars(self._base).get(name)
                    setattr(self._base, name, cleaned(getattr(self._base, name)))

    def discard(self, tap: Tap) -> None:
        with self._lock:
            self._taps.discard(tap)
            while self._originals and not self._taps:
                name, original = self._originals.popitem()
                if original is None:
                    delattr(self._base, name)
                else:
                    setattr(self._base, name, original)


def _reducing_cleanly(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def cleaned(module: Module, protocol: int) -> Any:
        parts = reduce(module, protocol)
        has_state = isinstance(parts, tuple) and len(parts) > 2 and isinstance(parts[2], dict)
        return (*parts[:2], without_taps(parts[2]), *parts[3:]) if has_state else parts

    return cleaned


def _replicating_cleanly(replicate: Callable[..., Any]) -> Callable[..., Any]:
    def cleaned(module: Module) -> Module:
        replica = replicate(module)
        replica.__dict__ = without_taps(vars(replica))
        return replica

    return cleaned


_COPIERS = {"__reduce_ex__": _reducing_cleanly, "_replicate_for_data_parallel": _replicating_cleanly}
_copies_of = cache(_CleanCopies)


def _straight_through(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return call(*args, **kwargs)


def _beneath(module: Module, attribute: str) -> Callable[..., Any]:
    call = vars(module).get(attribute)
    while isinstance(call, Tap):
        call = call.earlier
    return call or partial(getattr(type(module), attribute), module)


def without_taps(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes as they would be untapped."""
    for attribute in ATTRIBUTES:
        while isinstance(tap := state.get(attribute), Tap):
            state = {
                key: value
                for key, value in (state | {attribute: tap.earlier}).items()
                if key != attribute or value
            }
    return state
