"""The models that a loop calls, and the names of their parts."""

import gc
import sys
from collections import Counter
from itertools import chain
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

from gradlab.frameworks.modules import entries, is_from, join, walk, weights_of
from gradlab.frameworks.protocols import Framework, Module, Tensor

_MOST_SEARCHES = 8  # each reads all of the process's objects


def instances(kind: type) -> list[Any]:
    return [value for value in gc.get_objects() if issubclass(type(value), kind)]


class Parts:
    """A module's weights and buffers. Walking it at every step would take too long."""

    def __init__(self, module: Module) -> None:
        modules = [part for _, part in walk(module)]
        self._tables = [
            table for part in modules for table in (part._modules, part._parameters) if len(table)
        ]
        self._buffer_tables = [part._buffers for part in modules if len(part._buffers)]
        self._contents = _values(self._tables)
        self.weights = list(weights_of(module).values())

    def has_grown(self) -> bool:
        """Much quicker than `is_current`."""
        return sum(map(len, self._tables)) != len(self._contents)

    def is_current(self) -> bool:
        contents = _values(self._tables)
        return len(contents) == len(self._contents) and all(map(is_, contents, self._contents))

    def buffers(self, framework: Framework) -> "Buffers":
        return Buffers(framework, self._buffer_tables)


class Buffers:
    """A module's buffers as they are now. Its forward pass may change them, or replace them."""

    def __init__(self, framework: Framework, tables: list[Any]) -> None:
        self._tables, self._tensors = tables, _values(tables)
        self.snapshot = framework.snapshot([buffer for buffer in self._tensors if buffer is not None])

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each buffer that the module has by then, and the value that it had."""
        values = {id(buffer): value for buffer, value in self.snapshot.pairs()}
        now = current if len(current := _values(self._tables)) == len(self._tensors) else self._tensors
        pairs = zip(now, self._tensors, strict=True)
        return [(new, values[id(old)]) for new, old in pairs if new is not None and id(old) in values]


def _values(tables: list[Any]) -> list[Any]:
    return list(chain.from_iterable([table.values() for table in tables]))


class Models:
    def __init__(self, framework: Framework, given: Module | None) -> None:
        self._framework, self._searches = framework, 0
        self.given = None if given is None else framework.innermost(given)
        self._roots: WeakKeyDictionary[Module, None] = WeakKeyDictionary()
        self._parts: WeakKeyDictionary[Module, Parts] = WeakKeyDictionary()
        self.called_at: WeakKeyDictionary[Module, int] = WeakKeyDictionary()  # the latest step
        self._kinds = Counter[str]()  # the roots' classes, which outlast them
        self.step_with_peers = False
        if given is not None:
            self._add_root(given)

    def _add_root(self, outer: Module) -> None:
        self.step_with_peers |= self._framework.steps_with_peers(outer)
        self._roots[root := self._framework.innermost(outer)] = None
        self._kinds[self._framework.kind(dict(walk(root))[""])] += 1

    @property
    def kinds(self) -> list[str]:
        return [f"{count} × {kind}" if count > 1 else kind for kind, count in self._kinds.items()]

    def parts(self, module: Module, refresh: bool = False) -> Parts:
        if (parts := self._parts.get(module)) is None or (refresh and not parts.is_current()):
            parts = self._parts[module] = Parts(module)
        return parts

    def has_weights(self, outer: Module, module: Module) -> bool:
        """Of a module that is being called. A new one is noted, with the model that it is a part of."""
        if module in self._parts:
            return bool(self._parts[module].weights)
        if has_weights := bool(self.parts(module).weights):
            self.step_with_peers |= self._framework.steps_with_peers(outer)
            if self.place_of(module) is None:
                self._add_root(self._outermost(module))
        return has_weights

    def _outermost(self, module: Module) -> Module:
        """A loop may call only a model's children, as Lightning modules do."""
        self._searches += 1
        if self._searches > _MOST_SEARCHES:
            return module
        parents: dict[int, Module] = {}
        others = [other for other in instances(self._framework.module_type) if "_modules" in vars(other)]
        for parent in sorted(others, key=lambda other: len(other._modules)):
            if not is_from("gradlab.frameworks", type(parent)):
                parents |= dict.fromkeys(map(id, parent._modules.values()), parent)
        while id(module) in parents:
            module = parents.pop(id(module))
        return module

    def named_roots(self) -> dict[str, Module]:
        """The given model, or the only one, adds nothing to its layers' names."""
        roots, counts, named = list(self._roots), Counter[str](), {}
        variables = {id(value): key for key, value in vars(sys.modules["__main__"]).items() if key[0] != "_"}
        for root in roots:
            name = variables.get(id(root)) or type(root).__name__
            counts[name] += 1
            is_main = root is self.given or len(roots) == 1
            named["" if is_main else f"{name}{counts[name] if counts[name] > 1 else ''}"] = root
        return named

    def place_of(self, module: Module) -> tuple[Module, str] | None:
        """The model that it is a part of, and its name there."""
        found = ((root, name) for root in self._roots for name, part in walk(root) if part is module)
        return next(found, None)

    def name_of(self, module: Module) -> str:
        names = (
            name
            for prefix, root in self.named_roots().items()
            for name, m in walk(root, prefix)
            if m is module
        )
        return next(names, type(module).__name__)

    def weight_names(self) -> dict[int, str]:
        names: dict[int, str] = {}
        for prefix, root in self.named_roots().items():
            for name, module in walk(root, prefix):
                for key, weight in entries(module._parameters):
                    names.setdefault(id(weight), join(name, key))
        return names
