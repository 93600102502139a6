"""Identify one of the user's layers or losses, also across kernel restarts."""

import hashlib
import sys
import types
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np

from gradlab import nn
from gradlab.autograd import Tensor

_LIBRARIES = {"gradlab", "numpy", "scipy", "cupy", "torch", *sys.stdlib_module_names}
_PLAIN = (Number, str, bytes, slice, range, Enum, PurePath, np.generic, np.dtype, np.ufunc, type(None))
_METHODS = (types.FunctionType, staticmethod, classmethod, property)


def fingerprint(value: Any, *, weights: bool) -> str:
    """A hash of its qualified name, its code, and the values and functions that the code refers to.

    File names and line numbers are left out. Without `weights`, so are the values of a module's
    parameters and buffers, because a chain file holds those.
    """
    saved = [*value.parameters(), *value.buffers()] if isinstance(value, nn.Module) and not weights else []
    saved_ids = set(map(id, saved))
    seen: dict[int, tuple[int, Any]] = {}  # holds each object, so that its id is not reused
    digest, pending = hashlib.sha256(), [value]
    while pending:
        item = pending.pop()
        if isinstance(item, _PLAIN):
            token = repr(item)
        elif id(item) in saved_ids:
            token = f"weight{item.shape}"
        elif id(item) in seen:
            token = f"#{seen[id(item)][0]}"
        else:
            if not isinstance(item, tuple | frozenset):  # Python may or may not merge equal constants
                seen[id(item)] = len(seen), item
            pending += (parts := list(_parts(item)))
            token = f"{type(item).__qualname__}:{len(parts)}"
        digest.update(token.encode() + b"\0")
    return digest.hexdigest()[:16]


def _is_users(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in _LIBRARIES


def _names(code: types.CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))


def _parts(value: Any) -> Iterator[Any]:
    """What decides how this object behaves."""
    if isinstance(value, types.FunctionType):
        yield from (value.__qualname__, value.__code__, value.__defaults__, value.__kwdefaults__)
        yield value.__closure__
        if _is_users(value):
            scope = value.__globals__
            yield {name: scope[name] for name in sorted(_names(value.__code__) & scope.keys())}
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, types.CellType):
        with suppress(ValueError):  # the cell is empty
            yield value.cell_contents
    elif isinstance(value, type):
        yield value.__qualname__
        if _is_users(value):
            yield value.__bases__
            members = vars(value).items()
            yield {
                name: member for name, member in members if name[:2] != "__" or isinstance(member, _METHODS)
            }
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.ModuleType | types.BuiltinFunctionType):
        yield value.__name__
    elif isinstance(value, Tensor):
        yield value.numpy()
    elif isinstance(value, np.ndarray):
        yield from (value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest())
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif isinstance(value, nn.Module):
        yield type(value)
        yield from (item for item in vars(value).items() if item[0] not in ("training", *value._counters))
    elif _is_users(type(value)) or isinstance(value, types.SimpleNamespace | Namespace):
        yield from (type(value), getattr(value, "__dict__", None))
    else:
        yield getattr(value, "__wrapped__", None)  # as under functools.cache
