"""Find all that a model holds or refers to, through attributes, containers, closures and globals."""

import dis
import enum
import functools
import logging
import sys
import sysconfig
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import numpy as np

from gradlab.frameworks.intercept import without_taps
from gradlab.frameworks.protocols import Framework, Module, Tensor
from gradlab.frameworks.tree import is_generator, is_plain

_SHARED = (type, types.ModuleType, enum.Enum, logging.Logger, np.dtype, np.generic, bytes, range)
_PROXIES = (weakref.ProxyType, weakref.CallableProxyType)
# A function may refer to a whole data set or to the notebook's shell, so the search from one is bounded.
_MAX_DEPTH, _MAX_PARTS = 5, 1000
_IMMUTABLE = 1 << 8  # the flag of a class that is written in C

Parts = dict[Any, Any]


@cache
def is_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    path = str(getattr(sys.modules.get(package), "__file__", None) or "")
    installed = "-packages" in path or path.startswith(sysconfig.get_path("stdlib"))
    known = package == "gradlab" or package in sys.stdlib_module_names
    return package != "__main__" and (installed or known)


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested_code(constant)


@lru_cache(4096)
def _global_names(code: types.CodeType) -> frozenset[str]:
    instructions = (op for inner in _nested_code(code) for op in dis.get_instructions(inner))
    return frozenset(op.argval for op in instructions if op.opname == "LOAD_GLOBAL")


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in sorted(_global_names(function.__code__)) if name in scope}


class ObjectGraph:
    """The graph of objects behind some roots.

    What the roots hold is `owned`. What their functions only refer to stays shared with a copy, unless it
    leads back to something owned. With `adopt`, modules, tensors and generators found that way are owned too.
    """

    def __init__(self, framework: Framework, roots: list[Any], adopt: bool = True) -> None:
        self._framework = framework
        self._is_shared: dict[type, bool] = {}
        self._members: dict[type, Parts] = {}
        self.objects: dict[int, Any] = {}
        self.parts: dict[int, Parts] = {}  # the objects that each object holds
        self.references: dict[int, Parts] = {}  # the objects that each object only refers to
        # The holders of each object, with their keys.
        self.holders: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
        self.owned: set[int] = set()
        self.renewed: set[int] = set()  # functions whose copies must miss the compiler's cache
        self.empty: dict[int, list[str]] = {}  # each module's empty hook tables, left out of its parts
        held, referred = deque(roots), deque[tuple[Any, int]]()
        while held or referred:
            value, depth = (held.popleft(), 0) if held else referred.popleft()
            key, is_function = id(value), type(value) is types.FunctionType
            owned = not is_function and (not depth or (adopt and self._is_state(value, depth)))
            if key in (self.owned if owned else self.objects):
                continue
            if key not in self.objects:
                self._visit(value)
            if owned:
                self.owned.add(key)
                held.extend(filter(self._is_node, self.parts[key].values()))
            elif depth < _MAX_DEPTH and len(self.parts[key]) <= _MAX_PARTS:
                referred.extend((part, depth + 1) for part in self.parts[key].values() if self._is_node(part))
            if not isinstance(value, (weakref.ref, *_PROXIES)):
                referred.extend((part, 1) for part in self.references[key].values() if self._is_node(part))

    @functools.cached_property
    def compiled(self) -> set[int]:
        """The plain functions that are called through a compiler."""
        functions = {key: obj for key, obj in self.objects.items() if type(obj) is types.FunctionType}
        return {id(self._framework.eager_function(obj)) for obj in functions.values()} & functions.keys()

    @functools.cached_property
    def copied(self) -> set[int]:
        """The ids of the objects that a copy duplicates: the owned ones, and all that lead to them."""
        found = self.owned | self.renewed
        pending = list(found)
        while pending:
            for holder, _ in self.holders.get(pending.pop(), ()):
                if id(holder) not in found:
                    found.add(id(holder))
                    pending.append(id(holder))
        return found

    def of_type(self, kind: type) -> list[Any]:
        return [obj for key, obj in self.objects.items() if key in self.owned and issubclass(type(obj), kind)]

    def name_of(self, value: Module | Tensor) -> str:
        """The variable, attribute or key that it was first found under."""
        holder, key = self.holders[id(value)][0]
        return self.name_of(holder) if isinstance(holder, types.CellType) else str(key).replace(".", "_")

    def _is_state(self, value: Any, depth: int) -> bool:
        if issubclass(type(value), self._framework.tensor_type):
            named = depth == 1 or type(self.holders[id(value)][0][0]) is types.CellType
            return named or self._framework.is_weight(value)
        return issubclass(type(value), self._framework.module_type) or is_generator(value)

    def _is_node(self, value: Any) -> bool:
        if (kind := type(value)) not in self._is_shared:
            self._is_shared[kind] = issubclass(kind, _SHARED) or self._framework.is_shared(value)
        return not (self._is_shared[kind] or is_plain(value))

    def _visit(self, value: Any) -> None:
        key = id(value)
        self.objects[key], self.parts[key] = value, self._parts(value)
        if (references := _references(value)) is None:
            if (kind := type(value)) not in self._members:
                self._members[kind] = _members(kind)
            references = self._members[kind]
        self.references[key] = references
        for parts in (self.parts[key], self.references[key]):
            for name, part in parts.items():
                if not is_plain(part):
                    self.holders[id(part)].append((value, name))
                if not is_plain(name):  # a table whose keys are parameters
                    self.holders[id(name)].append((value, ""))

    def _parts(self, value: Any) -> Parts:
        kind: Any = type(value)
        if issubclass(kind, dict):
            return dict(dict.items(value))
        if issubclass(kind, list | tuple | deque | set | frozenset):
            return dict(enumerate(value))
        if issubclass(kind, self._framework.module_type):
            state = without_taps(self._framework.state_of(value))
            # Each module has a dozen empty hook tables, and visiting them would take most of the time.
            self.empty[id(value)] = [
                key
                for key, part in state.items()
                if type(part) is OrderedDict and not part and "hooks" in key
            ]
            for key in self.empty[id(value)]:
                del state[key]
            return state
        if kind is types.CellType:
            return {"contents": value.cell_contents} if value != types.CellType() else {}
        if kind is types.MethodType:
            return {"function": value.__func__, "self": value.__self__}
        if kind is types.BuiltinMethodType:
            return {"self": value.__self__}
        if kind is functools.partial:
            return {
                "function": value.func,
                "args": value.args,
                "keywords": value.keywords,
                "vars": vars(value),
            }
        return _attributes_of(value) if is_open(kind) and not is_generator(value) else {}


@cache
def is_open(kind: type) -> bool:
    """Whether an instance can be copied by its attributes: no C state, `__del__` or `__deepcopy__`."""
    made_in_python = all(base is object or not base.__flags__ & _IMMUTABLE for base in kind.__mro__)
    plain = kind is types.SimpleNamespace or (made_in_python and kind.__new__ is object.__new__)
    return plain and not (hasattr(kind, "__del__") or hasattr(kind, "__deepcopy__"))


def _attributes_of(value: Any) -> Parts:
    state: Any = object.__getstate__(value) or {}
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else dict(state)


def _references(value: Any) -> Parts | None:
    kind = type(value)
    if kind is weakref.ref:
        return {"target": value()}
    if kind in _PROXIES:
        return {"target": value.__repr__.__self__}
    if kind is types.FunctionType:
        # These keys start with a space, so that they cannot clash with a variable.
        found = {
            " defaults": value.__defaults__,
            " keywords": value.__kwdefaults__,
            " vars": vars(value) or None,
        }
        found |= dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        return found if is_library(value.__globals__.get("__name__", "")) else _globals_of(value) | found
    return None


def _members(kind: type) -> Parts:
    """The methods and class attributes that the user wrote, which may refer to modules too."""
    bases = [base for base in kind.__mro__[::-1] if not is_library(base.__module__)]
    members = {
        name: value for base in bases for name, value in vars(base).items() if not name.startswith("__")
    }
    return {
        name: value
        for name, value in members.items()
        if type(value) is types.FunctionType or not hasattr(value, "__get__")
    }
