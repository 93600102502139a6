"""Python source for configurations, arrays and the user's layers. Text goes in only through `repr`."""

import inspect
import itertools
import keyword
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Protocol

import numpy as np

from gradlab.backend import Config

_MOST_GUESSES = 16
_MOST_OPTIONS = 16  # of a config that is written out


@dataclass(frozen=True)
class Code:
    """An expression, the modules that it names, and its value."""

    text: str
    modules: frozenset[str]
    value: Any


class Namer(Protocol):
    def named(self, value: Any) -> Code | None: ...

    def pickled(self, value: Any) -> Code: ...


def config_code(config: Config) -> str:
    plain = Config(config.device, config.dtype)
    extras = [
        f"{member.name}={getattr(config, member.name)!r}"
        for member in fields(config)
        if getattr(config, member.name) != getattr(plain, member.name)
    ]
    return f"gl.Config({', '.join([repr(config.device), repr(config.dtype), *extras])})"


def array_code(array: np.ndarray) -> str:
    def spell(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(spell, value))}]"
        if not isinstance(value, float):
            return repr(value)
        return (
            str(array.dtype.type(value))
            if math.isfinite(value)
            else repr(value).replace("inf", "np.inf").replace("nan", "np.nan")
        )

    return (
        f"np.array({spell(array.tolist())}, {array.dtype.name!r})"
        if array.size
        else f"np.zeros({array.shape}, {array.dtype.name!r})"
    )


def name_code(value: Any) -> Code | None:
    """A function or a class by the name under which another process can import it."""
    home, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    public = [
        package
        for package in ("gradlab.nn", "gradlab", "torch.nn", "torch.nn.functional", "torch")
        if home.startswith(package.split(".")[0])
    ]
    for module in [*public, home]:
        importable = module != "__main__" and all(
            part.isidentifier() and not keyword.iskeyword(part) for part in module.split(".")
        )
        if importable and name.isidentifier() and getattr(sys.modules.get(module), name, None) is value:
            return Code(f"{module}.{name}", frozenset([module]), value)
    return None


def value_code(value: Any, namer: Namer) -> Code | None:
    if isinstance(value, float) and not math.isfinite(value):
        return Code(f"float({str(value)!r})", frozenset(), value)
    if type(value) in (bool, int, float, str, type(None)):
        return Code(repr(value), frozenset(), value)
    if isinstance(value, tuple | list):
        items = [code for item in value if (code := value_code(item, namer))]
        text = f"({', '.join(item.text for item in items)}{',' * (len(items) == 1)})"
        return (
            Code(text, _modules(items), tuple(item.value for item in items))
            if len(items) == len(value)
            else None
        )
    if hasattr(value, "_modules"):
        return next(layer_codes(value, namer), None)
    if type(value) is dict or (is_dataclass(value) and not isinstance(value, type)):
        return _call_code(value, namer)
    return namer.named(value)


def _call_code(config: Any, namer: Namer) -> Code | None:
    """A dict or a dataclass of plain options."""
    options = (
        config
        if type(config) is dict
        else {member.name: getattr(config, member.name) for member in fields(config) if member.init}
    )
    maker = Code("dict", frozenset(), dict) if type(config) is dict else namer.named(type(config))
    codes = {
        name: code
        for name, option in options.items()
        if isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
        if (code := value_code(option, namer))
    }
    if maker is None or len(codes) < len(options) or len(options) > _MOST_OPTIONS:
        return None
    text = f"{maker.text}({', '.join(f'{name}={code.text}' for name, code in codes.items())})"
    return Code(text, _modules([maker, *codes.values()]), config)


def layer_codes(layer: Any, namer: Namer) -> Iterator[Code]:
    """Constructor calls, read off the layer's attributes, that build one of the same shapes."""
    if not hasattr(layer, "_modules"):
        yield from filter(None, [namer.named(layer)])
        return
    if (maker := namer.named(type(layer))) is None:
        return
    shapes = _shapes(layer)
    sizes = list(dict.fromkeys(length for shape in shapes.values() for length in shape))
    positional: list[Code | None] = []
    choices: dict[str, list[Code | None]] = {}
    for name, parameter in list(inspect.signature(type(layer).__init__).parameters.items())[1:]:
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional = [value_code(child, namer) for child in layer._modules.values()]
        elif name in layer._parameters and isinstance(parameter.default, bool):  # bias=False
            choices[name] = [value_code(layer._parameters[name] is not None, namer)]
        elif hasattr(layer, name) and (code := value_code(getattr(layer, name), namer)):
            if type(code.value) is not type(parameter.default) or code.value != parameter.default:
                choices[name] = [code]
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
            if hasattr(layer, name):  # such as a config
                choices[name] = [namer.pickled(getattr(layer, name))]
            else:  # a size that it did not keep
                choices[name] = [value_code(size, namer) for size in sizes]
    args = [code for code in positional if code]
    for picked in itertools.islice(
        itertools.product(*choices.values()), _MOST_GUESSES * (len(args) == len(positional))
    ):
        kwargs = {name: code for name, code in zip(choices, picked, strict=True) if code}
        try:
            built = maker.value(
                *(arg.value for arg in args), **{name: kwarg.value for name, kwarg in kwargs.items()}
            )
        except Exception:  # a wrong guess
            continue
        if _shapes(built) == shapes:
            listed = [arg.text for arg in args] + [f"{name}={kwarg.text}" for name, kwarg in kwargs.items()]
            yield Code(
                f"{maker.text}({', '.join(listed)})", _modules([maker, *args, *kwargs.values()]), built
            )


def _shapes(layer: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(getattr(value, "shape", ())) for name, value in layer.state_dict().items()}


def _modules(codes: list[Code]) -> frozenset[str]:
    return frozenset().union(*(code.modules for code in codes))
