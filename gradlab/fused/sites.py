"""Find the places in a `forward` method where a norm's result goes nowhere but into an activation.

The source is read and never run, so this has no side effects, and holds for every branch.
"""

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

Position = tuple[int | None, ...]  # the last line and column of a call, as in `co_positions`
_JUMPS = (ast.Return, ast.Raise, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom, ast.Await)


class Site(NamedTuple):
    norm: str  # an attribute of `self`
    activation: tuple[str, ...]  # a dotted name, such as ("self", "relu") or ("F", "silu")
    adds: bool  # something is added in between
    waits: bool  # other code runs before that, and might change the norm's input


@lru_cache(1024)
def sites_of(code: CodeType) -> dict[Position, Site]:
    """Empty if the source cannot be found, or has changed since it was imported."""
    if "forward" not in code.co_name or code.co_varnames[:1] != ("self",):
        return {}
    function = _definition(code)
    return dict(_Method(function, code).sites()) if function else {}


@lru_cache(64)
def _parsed(filename: str, source: str) -> tuple[ast.Module, CodeType] | None:
    try:
        return ast.parse(source), compile(source, filename, "exec", dont_inherit=True)
    except SyntaxError:
        return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _definition(code: CodeType) -> ast.FunctionDef | None:
    parsed = _parsed(code.co_filename, "".join(linecache.getlines(code.co_filename)))
    if not parsed or not any(_is_same(code, other) for other in _nested(parsed[1])):
        return None
    functions = (node for node in ast.walk(parsed[0]) if isinstance(node, ast.FunctionDef))
    starts = (
        (node, min([node.lineno, *(part.lineno for part in node.decorator_list)])) for node in functions
    )
    return next(
        (node for node, line in starts if (node.name, line) == (code.co_name, code.co_firstlineno)), None
    )


def _is_same(code: CodeType, other: CodeType) -> bool:
    """Not by their bytecode: a notebook compiles a class apart from its cell's imports, and so
    differently.
    """
    names = code.co_names, code.co_varnames, code.co_firstlineno
    return names == (other.co_names, other.co_varnames, other.co_firstlineno) and (
        set(code.co_positions()) == set(other.co_positions())
    )


def _dotted(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return *owner, node.attr
    return (node.id,) if isinstance(node, ast.Name) else ()


def _mentions(node: ast.AST, name: str) -> int:
    return sum(isinstance(part, ast.Name) and part.id == name for part in ast.walk(node))


def _calls(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Call) for part in ast.walk(node))


def _assigned(statement: ast.AST) -> str | None:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return targets[0].id if len(targets) == 1 and isinstance(targets[0], ast.Name) else None


class _Method:
    def __init__(self, function: ast.FunctionDef, code: CodeType) -> None:
        self._function, self._locals = function, set(code.co_varnames) - set(code.co_cellvars)
        self._waits = False
        self._parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}

    def sites(self) -> Iterator[tuple[Position, Site]]:
        nodes = list(ast.walk(self._function))
        is_plain = not any(isinstance(node, ast.Try | ast.TryStar) for node in nodes)
        if not is_plain or any(_assigned(node) == "self" for node in nodes):
            return
        for node in nodes:
            name = _dotted(node.func) if isinstance(node, ast.Call) else ()
            if len(name) == 2 and name[0] == "self" and (found := self._start(node)):
                yield (node.end_lineno, node.end_col_offset), Site(name[1], *found)  # type: ignore[attr-defined]

    def _start(self, call: ast.AST) -> tuple[tuple[str, ...], bool, bool] | None:
        self._waits = False
        found = self._follow(call, adds=False)
        return (*found, self._waits) if found else None

    def _follow(self, value: ast.AST, adds: bool) -> tuple[tuple[str, ...], bool] | None:
        """The function that the value is the only argument of, after at most one addition."""
        user = self._parents[value]
        if isinstance(user, ast.Call):
            is_alone = user.args == [value] and all(keyword.arg == "inplace" for keyword in user.keywords)
            name = _dotted(user.func)
            is_known = name and (name[0] == "self" or name[0] not in self._locals)
            return (name, adds) if is_alone and is_known else None
        if isinstance(user, ast.BinOp):
            self._waits |= _calls(user.right if user.left is value else user.left)
            return self._follow(user, True) if isinstance(user.op, ast.Add) and not adds else None
        variable = _assigned(user)
        return self._follow_variable(user, variable, adds) if variable and variable in self._locals else None

    def _follow_variable(self, after: ast.AST, name: str, adds: bool) -> tuple[tuple[str, ...], bool] | None:
        block = next(body for _, body in ast.iter_fields(self._parents[after]) if _holds(body, after))
        later = block[block.index(after) + 1 :]
        # Only a residual may be computed meanwhile, as a ResNet's `downsample` is.
        waited = 0
        while later[waited:] and not _mentions(later[waited], name):
            waited += 1
        if not later[waited:] or any(
            isinstance(node, _JUMPS) for s in later[:waited] for node in ast.walk(s)
        ):
            return None
        user = later[waited]
        self._waits |= waited > 0 or (isinstance(user, ast.AugAssign) and _calls(user))
        if isinstance(user, ast.AugAssign) and _dotted(user.target) == (name,):
            is_addition = isinstance(user.op, ast.Add) and not adds and not _mentions(user.value, name)
            return self._follow_variable(user, name, True) if is_addition else None
        if (
            not isinstance(user, ast.Assign | ast.Return)
            or not user.value
            or _mentions(user.value, name) != 1
        ):
            return None
        is_last = (
            isinstance(user, ast.Return) or _assigned(user) == name or _mentions(self._function, name) == 2
        )
        read = next(node for node in ast.walk(user.value) if isinstance(node, ast.Name) and node.id == name)
        found = self._follow(read, adds) if is_last and self._always_runs(read, user) else None
        return found if found and (not waited or (found[1] and not adds)) else None

    def _always_runs(self, node: ast.AST, statement: ast.AST) -> bool:
        """Once, before any other call in its statement, and not in a branch or a comprehension."""
        place = node.lineno, node.col_offset  # type: ignore[attr-defined]
        calls = (call for call in ast.walk(statement) if isinstance(call, ast.Call))
        if any((call.end_lineno, call.end_col_offset) <= place for call in calls):
            return False
        while (node := self._parents[node]) is not statement:
            if not isinstance(node, ast.Call | ast.BinOp | ast.Tuple):
                return False
        return True


def _holds(body: object, statement: ast.AST) -> bool:
    return isinstance(body, list) and statement in body
