"""Describe a call's arguments and its layer's settings as short strings, the same in every process."""

import dataclasses
import enum
import hashlib
import inspect
import re
import types
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

LONGEST_STRING = 24
LONGEST_LIST = 16
_NUMBERS = {type(None), bool, int, float, complex}
_FUNCTIONS = (type, partial, types.FunctionType, types.BuiltinFunctionType)
_DESCRIBED = (*_NUMBERS, *_FUNCTIONS, str, tuple, list, dict, slice, enum.Enum, np.generic, np.dtype)
_SECRET = re.compile("token|key|secret|password", re.IGNORECASE)
# These describe where a run took place, not what it computed.
_LOCAL_NAME = re.compile(r"^_|(^|_)(path|dir|file|filename|device|devices|device_ids|device_map|version)$")
_LOCAL_STRING = re.compile(r"(~|\.{0,2})/.|[A-Za-z]:\\|(cpu|cuda|mps|xpu)(:\d+)?$")


class Settings:
    """Many layers share one config, so it is listed only at the first layer that is called with it."""

    def __init__(self) -> None:
        self._owners: dict[int, tuple[Any, str]] = {}  # holds the config, so that its id is not reused

    def of_layer(self, layer: str, attributes: Mapping[str, Any]) -> dict[str, str]:
        found: dict[str, str] = {}
        for key, value in attributes.items():
            if (name := _public_name(key)) is None:
                continue
            if type(value) in _NUMBERS:
                found[name] = repr(value)
            elif not _is_config(key, value):
                _add(found, name, value)
            elif self._owners.setdefault(id(value), (value, layer))[1] == layer:
                _add_fields(found, name, _fields(value))
        return found


def of_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, str]:
    """The arguments that are not tensors, by their names in the signature, with defaults applied."""
    names, defaults = _parameters(function)
    given = defaults | dict(zip(names, args, strict=False)) | kwargs
    for position in range(len(names), len(args)):
        given[f"args.{position - len(names)}"] = args[position]
    found: dict[str, str] = {}
    for name, value in given.items():
        if type(value) in _NUMBERS:
            found[name] = repr(value)
        elif _is_described(type(value)) and not _LOCAL_NAME.search(name):
            _add(found, name, value)
    return found


def _parameters(function: Callable[..., Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
    if isinstance(function, types.MethodType) and isinstance(function.__func__, types.FunctionType):
        names, defaults = _known_signature(function.__func__)
        return names[1:], defaults
    return _signature(function)


def _signature(function: Callable[..., Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names of the positional parameters, and the defaults."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a built-in or a scripted function
        return (), {}
    return (
        tuple(parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL),
        {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.default is not parameter.empty
        },
    )


_known_signature = lru_cache(512)(_signature)


@lru_cache(4096)
def _public_name(key: Any) -> str | None:
    return None if _LOCAL_NAME.search(str(key)) else f"self.{key}"


def _is_config(key: str, value: Any) -> bool:
    kind = type(value)
    if _is_described(kind) or callable(value):
        return False
    named = key in ("config", "cfg", "args", "hparams") or kind.__name__.endswith(("Config", "Namespace"))
    return dataclasses.is_dataclass(kind) or (named and hasattr(value, "__dict__"))


def _fields(config: Any) -> Mapping[str, Any]:
    if hasattr(config, "__dict__"):
        return vars(config)
    return {field.name: getattr(config, field.name, None) for field in dataclasses.fields(config)}


def _add(found: dict[str, str], name: str, value: Any) -> None:
    if isinstance(value, dict):
        if len(value) <= 4 * LONGEST_LIST and name.count(".") < 3:
            _add_fields(found, name, value)
    elif (text := _describe(name, value)) is not None:
        found[name] = text


def _add_fields(found: dict[str, str], name: str, fields: Mapping[Any, Any]) -> None:
    for key, value in fields.items():
        if isinstance(key, str) and key.isidentifier() and _public_name(key):
            _add(found, f"{name}.{key}", value)


def _is_described(kind: type) -> bool:
    return issubclass(kind, _DESCRIBED) or (kind.__name__ == "dtype" and kind.__module__ == "torch")


def _describe(name: str, value: Any, depth: int = 0) -> str | None:
    """None for a value that has no short and stable description."""
    if type(value) in _NUMBERS:
        return repr(value)
    if not _is_described(type(value)) or isinstance(value, dict) or depth > 2:
        return None
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, str):
        return _describe_string(name, str(value))
    if isinstance(value, np.generic):
        return _describe(name, value.item(), depth + 1)
    if isinstance(value, slice):
        bounds = _describe(name, (value.start, value.stop, value.step), depth)
        return bounds and f"slice{bounds}"
    # Treated alike, because a config that was saved as JSON has only lists.
    if isinstance(value, tuple | list):
        if len(value) > LONGEST_LIST:
            return None
        items = [text for item in value if (text := _describe(name, item, depth + 1)) is not None]
        return f"({', '.join(items)}{',' * (len(items) == 1)})" if len(items) == len(value) else None
    if callable(value):
        return getattr(getattr(value, "func", value), "__name__", None)
    if isinstance(value, int | float):  # a subclass, whose repr could hold anything
        return repr(int(value) if isinstance(value, int) else float(value))
    return str(value).removeprefix("torch.")  # a dtype


def _describe_string(name: str, text: str) -> str | None:
    secret = _SECRET.search(name)
    if not secret and _LOCAL_STRING.match(text):
        return None
    if secret or len(text) > LONGEST_STRING:
        return "sha256:" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
    return repr(text)
