"""Find and replace the tensors in nested arguments and results."""

import copy
import enum
import logging
import operator
import random
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradlab.backend.devices import Array, is_array

_MAX_DEPTH = 8
_SHARED = (enum.Enum, types.ModuleType, logging.Logger, str, bytes, int, float, np.ndarray)
_ATOMS = {type(None), bool, int, float, str}
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


@dataclass(frozen=True)
class Placeholder:
    """Marks the place of a tensor in a recorded structure."""

    name: str


def is_generator(value: Any) -> bool:
    return isinstance(value, (*_GENERATORS, getattr(sys.modules.get("torch"), "Generator", ())))


def is_plain(value: Any) -> bool:
    """Whether it is None, a number, a string or a tuple of those, as most of a layer's attributes are."""
    return type(value) in _ATOMS or (type(value) is tuple and _ATOMS.issuperset(map(type, value)))


def map_leaves(
    value: Any,
    kind: type | tuple[type, ...],
    change: Callable[[str, Any], Any],
    path: str = "",
    *,
    objects: bool = True,
    other: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """A copy of `value` with `change(path, leaf)` for each leaf of type `kind`, and `other(x)` for the rest.

    With `objects`, plain objects such as key-value caches are entered and copied too.
    """
    if isinstance(value, kind):  # the common case
        return change(path, value)
    return _Mapper(kind, change, objects, other).visit(value, path, 0)


@dataclass
class _Mapper:
    """A class, because a recursive closure would keep the tensors until the next garbage collection."""

    kind: type | tuple[type, ...]
    change: Callable[[str, Any], Any]
    objects: bool
    other: Callable[[Any], Any]
    seen: dict[int, Any] = field(default_factory=dict)

    def visit(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, self.kind):
            return self.change(path, value)
        if value is None or isinstance(value, _SHARED) or callable(value) or depth > _MAX_DEPTH:
            return value
        if id(value) in self.seen:
            return self.seen[id(value)]
        if not isinstance(value, tuple | list | dict) and is_generator(value):
            return copy.deepcopy(value)

        def inner(key: Any, item: Any) -> Any:
            if type(item) in _ATOMS:
                return item
            return self.visit(item, f"{path}.{key}" if path else str(key), depth + 1)

        if isinstance(value, tuple):
            items = [inner(key, item) for key, item in enumerate(value)]
            if all(map(operator.is_, items, value)):
                return value
            # `_make` skips a named tuple's constructor, which may validate its items (PackedSequence).
            return getattr(type(value), "_make", type(value))(items)
        if isinstance(value, (list, dict)):
            clone = self.seen[id(value)] = copy.copy(value)
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if not is_plain(item):
                    clone[key] = inner(key, item)
            return clone
        if self.objects and _is_plain_object(value):
            kind: Any = type(value)
            duplicate = self.seen[id(value)] = kind.__new__(kind)
            vars(duplicate).update({key: inner(key, item) for key, item in vars(value).items()})
            return duplicate
        return self.other(value)


def leaves(
    value: Any, kind: type | tuple[type, ...], path: str = "", *, objects: bool = True
) -> dict[str, Any]:
    """The leaves that `map_leaves` would change, by their paths."""
    found: dict[str, Any] = {}
    _collect(value, kind, path, objects, found, set(), 0)
    return found


def _collect(
    value: Any, kind: Any, path: str, objects: bool, found: dict[str, Any], seen: set[int], depth: int
) -> None:
    if isinstance(value, kind):
        found.setdefault(path, value)
        return
    if id(value) in seen or depth > _MAX_DEPTH or callable(value):
        return
    if isinstance(value, tuple | list):
        items: Any = enumerate(value)
    elif isinstance(value, dict):
        items = value.items()
    elif objects and _is_plain_object(value):
        items = vars(value).items()
    else:
        return
    seen.update([] if isinstance(value, tuple) else [id(value)])
    for key, item in items:
        if type(item) not in _ATOMS:
            _collect(item, kind, f"{path}.{key}" if path else str(key), objects, found, seen, depth + 1)


def _is_plain_object(value: Any) -> bool:
    """Whether the object consists only of its attributes, as a key-value cache does."""
    plain = type(value).__new__ in (object.__new__, types.SimpleNamespace.__new__)
    return plain and hasattr(value, "__dict__") and not isinstance(value, _SHARED)


def map_arrays(value: Any, change: Callable[[Array], Any]) -> Any:
    """`map_leaves` for arrays, whose CuPy type cannot be named without importing CuPy."""
    return map_leaves(
        value, np.ndarray, lambda _, a: change(a), other=lambda v: change(v) if is_array(v) else v
    )


def arrays_in(value: Any) -> list[Array]:
    found: list[Array] = []
    map_arrays(value, found.append)
    return found


def named_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Name positional arguments by position, so that two implementations of a layer use the same names."""
    named = {f"input{position or ''}": arg for position, arg in enumerate(args)}
    return named | {f"{key}=" if key in named else key: arg for key, arg in kwargs.items()}
