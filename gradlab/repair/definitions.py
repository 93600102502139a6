"""What a test cannot import, such as a layer from a notebook's cell: its source, and all that it uses."""

import ast
import builtins
import inspect
import io
import itertools
import linecache
import pickle
import symtable
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gradlab.repair.pruning import Pruner
from gradlab.repair.source import Code, name_code, value_code

UNPICKLE = """def unpickle(name):
    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(globals().get)})
    return unpickler(io.BytesIO(saved_arrays[name])).load()  # uses the current definition of each class"""


class UnwritableError(Exception):
    pass


class Definitions:
    def __init__(self, pruner: Pruner) -> None:
        self.pruner = pruner
        self.statements: list[str] = []  # each after those that it needs
        self.modules: set[str] = set()
        self.homes: set[str] = set()  # the modules that unpickling imports
        self.pickles: dict[str, bytes] = {}
        self._bound: dict[str, Any] = {}

    def named(self, value: Any) -> Code | None:
        """A function or a class: imported, or else defined here."""
        owner = getattr(value, "__self__", None)
        if inspect.isclass(owner) and (base := self.named(owner)):  # such as MyFunction.apply
            return Code(f"{base.text}.{value.__name__}", base.modules, value)
        if (code := name_code(value)) or not isinstance(value, FunctionType | type):
            return code
        name = next((name for name, bound in self._bound.items() if bound is value), None)
        return Code(name or self._define(value), frozenset(), value)

    def pickled(self, value: Any) -> Code:
        """Any object, as it is. Its classes go by name, so a fixed class takes effect."""
        definitions, buffer = self, io.BytesIO()

        class Pickler(pickle.Pickler):
            def persistent_id(self, member: Any) -> str | None:
                if not isinstance(member, FunctionType | type):
                    return None
                if _can_be_imported(member):
                    definitions.homes.add(member.__module__)
                    return None
                return code.text if (code := definitions.named(member)) else None

        try:
            Pickler(buffer).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise UnwritableError(f"it cannot be pickled: {error}") from None
        name = f"object{len(self.pickles)}"
        self.pickles[name] = buffer.getvalue()
        return Code(f"unpickle({name!r})", frozenset(["io", "pickle"]), value)

    def _define(self, value: Any) -> str:
        is_lambda = value.__name__ == "<lambda>"
        numbered = (f"function{number}" for number in itertools.count(1))
        name = next(free for free in numbered if free not in self._bound) if is_lambda else value.__name__
        source = f"{name} = {_source(value)}" if is_lambda else _source(value)
        self._reserve(name, value)
        scope = _scope(value)
        for free in sorted(set(_global_names(symtable.symtable(source, "", "exec"))) - {name}):
            if free in scope:
                self._bind(free, scope[free])
            elif not (hasattr(builtins, free) or free.startswith("__")):
                raise UnwritableError(f"`{free}` was not found")
        self.statements.append(source)
        return name

    def _reserve(self, name: str, value: Any) -> bool:
        if name in self._bound and self._bound[name] is not value:
            raise UnwritableError(f"two different objects are named `{name}`")
        is_new, self._bound[name] = name not in self._bound, value
        return is_new

    def _bind(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType):
            if self._reserve(name, value):
                self.modules.add(value.__name__ if name == value.__name__ else f"{value.__name__} as {name}")
            return
        if name in self._bound and self._bound[name] is value:
            return
        pruned = self.pruner.variable(name, value)
        code = value_code(pruned, self) or self.pickled(pruned)
        self.modules |= code.modules
        if code.text != name and self._reserve(name, value):
            self.statements.append(f"{name} = {code.text}")


def _can_be_imported(value: Any) -> bool:
    return (
        value.__module__ != "__main__" and "<" not in value.__qualname__ and value.__module__ in sys.modules
    )


def _functions(value: Any) -> list[Any]:
    members = vars(value).values() if inspect.isclass(value) else [value]
    unwrapped = (inspect.unwrap(getattr(member, "fget", member)) for member in members)
    return [function for function in unwrapped if isinstance(function, FunctionType)]


def _scope(value: Any) -> dict[str, Any]:
    """What the names in its source mean."""
    scope = dict(getattr(sys.modules.get(value.__module__), "__dict__", {}))
    scope |= {base.__name__: base for base in getattr(value, "__bases__", ()) if base.__name__ not in scope}
    for function in (function for function in _functions(value) if function.__module__ == value.__module__):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope |= function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    return scope


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (
        symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()
    )
    for child in table.get_children():
        yield from _global_names(child)


def _source(value: Any) -> str:
    """`inspect.getsource` finds no class in a notebook, and cannot tell two lambdas on a line apart."""
    codes = [
        function.__code__
        for function in _functions(value)
        if linecache.getlines(function.__code__.co_filename)
    ]
    # A class with no method of its own, such as a dataclass, is in the latest cell that defines one so named.
    home = getattr(sys.modules.get(value.__module__), "__file__", None)
    files = [code.co_filename for code in codes] + ([home] if home else list(reversed(linecache.cache)))
    for file in files:
        if value.__name__.strip("<>") not in (text := "".join(linecache.getlines(file))):
            continue
        code = next((code for code in codes if code.co_filename == file), None)
        if found := [node for node in ast.walk(ast.parse(text)) if _defines(node, value.__name__, code)]:
            node: Any = found[-1]
            if isinstance(node, ast.Lambda):
                return ast.unparse(node)
            lines = text.split("\n")[_first_line(node) - 1 : node.end_lineno]
            return textwrap.dedent("\n".join(lines))
    raise UnwritableError(f"the source of `{value.__name__}` was not found")


def _first_line(node: Any) -> int:
    return min(part.lineno for part in (node, *node.decorator_list))


def _defines(node: Any, name: str, code: CodeType | None) -> bool:
    if isinstance(node, ast.Lambda) and name == "<lambda>" and code:
        start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        places = [(line, column) for line, _, column, last in code.co_positions() if last]
        return node.lineno == code.co_firstlineno and all(start <= place <= end for place in places)
    if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name != name:
        return False
    return code is None or _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0)
