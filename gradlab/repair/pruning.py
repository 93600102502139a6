"""Keep what a layer does not need, such as an access token in its config, out of a saved test."""

import copy
import enum
import inspect
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

REMOVED = "<removed>"  # text stays text, so that a constructor can still format it
_MOST_TRIALS = 100
_MOST_ITEMS, _DEEPEST = 256, 40  # a longer or deeper container is kept or removed as a whole
_MOST_NUMBERS = 16  # a longer list of numbers is data, not a setting

Key = tuple[int, Any]  # the id of the owner, and the name or index in it


@dataclass(frozen=True)
class Part:
    name: str  # such as "layer.config.token"
    depth: int
    is_text: bool


class Pruner:
    """Copies objects without the parts in `removed`, and lists every part that could be removed."""

    def __init__(self, removed: frozenset[Key]) -> None:
        self.removed = removed
        self.parts: dict[Key, Part] = {}
        self._copies: dict[int, Any] = {}

    def variable(self, name: str, value: Any) -> Any:
        return self._member(None, name, value, name, 0)

    def copy(self, value: Any, name: str, depth: int = 0) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy(value.__self__, name, depth + 1))
        if _is_setting(value) or depth > _DEEPEST:
            return value

        def item(key: Any, member: Any) -> Any:
            return self._member(value, key, member, f"{name}[{key!r}]", depth + 1)

        if isinstance(value, dict | list | tuple) and len(value) > _MOST_ITEMS:
            return value
        if type(value) is partial:
            keywords = {key: item(key, member) for key, member in value.keywords.items()}
            return partial(value.func, *map(item, range(len(value.args)), value.args), **keywords)
        if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_fields")):
            return tuple.__new__(type(value), map(item, range(len(value)), value))
        if (twin := _shallow_copy(value)) is value:
            return value
        self._copies[id(value)] = twin
        if isinstance(value, dict):
            for key, member in value.items():
                dict.__setitem__(twin, key, item(key, member))
        elif isinstance(value, list):
            twin[:] = map(item, range(len(value)), value)
        for key, member in _attributes(value).items():
            if _is_layer(value) and key == "_modules":
                member = {tag: self.copy(child, f"{name}.{tag}", depth + 1) for tag, child in member.items()}
            elif not (_is_layer(value) and key in ("_parameters", "_buffers")):
                member = self._member(value, key, member, f"{name}.{key}", depth + 1)
            if key in getattr(value, "__dict__", ()):
                vars(twin)[key] = member
            else:
                object.__setattr__(twin, key, member)
        return twin

    def _member(self, owner: Any, key: Any, value: Any, name: str, depth: int) -> Any:
        if not _is_setting(value):
            self.parts.setdefault((id(owner), key), Part(name, depth, isinstance(value, str | bytes)))
            if (id(owner), key) in self.removed:
                return REMOVED if isinstance(value, str) else None
        return self.copy(value, name, depth)


def unneeded(
    parts: dict[Key, Part], same_without: Callable[[frozenset[Key]], dict[Key, Part] | None]
) -> frozenset[Key]:
    """The parts that can be removed, found by bisection from the outside in.

    `same_without` gives the parts that are then left, or None if the test behaves differently.
    """
    removed: frozenset[Key] = frozenset()
    needed: set[Key] = set()
    groups: list[list[Key]] = []
    for _ in range(_MOST_TRIALS):
        if not groups:
            if not (untried := [key for key in parts if key not in removed and key not in needed]):
                break
            depth = min(parts[key].depth for key in untried)
            groups = [[key for key in untried if parts[key].depth == depth]]
        group = groups.pop()
        if (left := same_without(removed.union(group))) is not None:
            removed, parts = removed.union(group), left
        elif len(group) == 1:
            needed.update(group)
        else:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return removed


def _is_setting(value: Any) -> bool:
    """Numbers, flags and code are always kept, since the fixed layer may read one that this one does not."""
    if isinstance(value, MethodType):
        return inspect.isclass(value.__self__)
    if isinstance(value, tuple | list):
        return len(value) <= _MOST_NUMBERS and all(isinstance(item, numbers.Number | None) for item in value)
    if isinstance(value, str | dict | set) and not isinstance(value, enum.Enum):
        return not value and not getattr(value, "__dict__", None)
    return (
        isinstance(value, numbers.Number | np.bool_ | np.dtype | enum.Enum | type | None)
        or inspect.isroutine(value)
        or inspect.ismodule(value)
        or (type(value).__module__, type(value).__name__) in (("torch", "dtype"), ("torch", "device"))
    )


def _is_layer(value: Any) -> bool:
    return "_modules" in getattr(value, "__dict__", ())


def _attributes(value: Any) -> dict[str, Any]:
    slots = {
        name: getattr(value, name)
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if inspect.ismemberdescriptor(member) and hasattr(value, name)
    }
    return slots | dict(getattr(value, "__dict__", {}))


def _shallow_copy(value: Any) -> Any:
    """`value` itself, if it has no members or if changing a copy could affect it."""
    kind = type(value)
    if hasattr(kind, "__del__") or hasattr(kind, "__dlpack__"):
        return value
    if not isinstance(value, dict | list) and not _attributes(value):
        return value
    try:
        twin = object.__new__(kind) if _is_layer(value) else copy.copy(value)
    except Exception:  # the user's class refuses
        return value
    return value if getattr(twin, "__dict__", 0) is getattr(value, "__dict__", 1) else twin
