"""A private copy of a model. Its hooks, closures and methods act on the copy, never on the original."""

import copy
import functools
import operator
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gradlab.frameworks.modules import entries, walk, weights_of
from gradlab.frameworks.object_graph import ObjectGraph, Parts, is_open
from gradlab.frameworks.protocols import Framework, Module, Tensor
from gradlab.frameworks.tree import is_generator

Placement = tuple[str | None, np.dtype | None]  # a device and a dtype for floats. None changes nothing
AS_IT_IS: Placement = (None, None)


class Copier:
    """Copies a graph's objects, and each tensor with `place`. One that cannot be copied is shared."""

    def __init__(self, framework: Framework, graph: ObjectGraph, place: Callable[[Tensor], Tensor]) -> None:
        self._framework, self._graph, self._place = framework, graph, place
        self.twins: dict[int, Any] = {}  # the copies, by their originals' ids

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._graph.copied:
            return value
        if id(value) not in self.twins:
            self.twins.setdefault(id(value), self._copy(value))
        return self.twins[id(value)]

    def compile_alike(self, runs: bool, afresh: bool = False) -> None:
        for original in self._graph.of_type(self._framework.module_type):
            self._framework.compile_like(self(original), original, runs, afresh)

    def variables(self) -> dict[int, list[Callable[[Tensor], None]]]:
        """For each copied tensor, by id, setters for the closure variables and globals that hold it."""
        setters = defaultdict(list)
        for tensor in self._graph.of_type(self._framework.tensor_type):
            for holder, name in self._graph.holders[id(tensor)]:
                if type(holder) is types.CellType:
                    setters[id(self(tensor))].append(
                        functools.partial(setattr, self(holder), "cell_contents")
                    )
                elif type(holder) is types.FunctionType:
                    setters[id(self(tensor))].append(
                        functools.partial(operator.setitem, self(holder).__globals__, name)
                    )
        return dict(setters)  # type: ignore[arg-type]

    def _each(self, parts: Parts) -> Parts:
        copied = self._graph.copied
        return {name: self(part) if id(part) in copied else part for name, part in parts.items()}

    def _copy(self, value: Any) -> Any:
        kind, key, framework = type(value), id(value), self._framework
        parts = self._graph.parts[key]
        if issubclass(kind, framework.tensor_type):
            return self._place(value)
        if kind is types.FunctionType:
            return self._function(value)
        if (shell := self._shell(value)) is not None:
            self.twins[key] = shell  # before its parts, which may lead back to it
            empty: Parts = {name: OrderedDict() for name in self._graph.empty.get(key, ())}
            self._fill(shell, self._each(parts) | empty, self._graph.references[key])
            return shell
        parts = self._each(parts)
        if issubclass(kind, tuple | frozenset):
            return getattr(kind, "_make", kind)(parts.values())
        if kind is types.MethodType:
            return types.MethodType(parts["function"], parts["self"])
        if kind is types.BuiltinMethodType:
            return value if parts["self"] is value.__self__ else getattr(parts["self"], value.__name__)
        if kind is functools.partial:
            twin = functools.partial(parts["function"], *parts["args"], **parts["keywords"])
            vars(twin).update(parts["vars"])
            return twin
        if (target := self._graph.references[key].get("target")) is not None:
            return (weakref.ref if kind is weakref.ref else weakref.proxy)(self(target))
        try:
            return copy.deepcopy(value, dict(self.twins))
        except Exception:
            return value

    def _shell(self, value: Any) -> Any:
        """An empty object of the same type, or None if that type cannot be filled in afterwards."""
        kind: Any = type(value)
        if issubclass(kind, self._framework.module_type):
            return self._framework.shell_of(value)
        if issubclass(kind, dict | list | deque | set):
            return (
                kind() if not value and kind.__name__ in ("dict", "OrderedDict", "set") else copy.copy(value)
            )
        if kind is types.CellType:
            return types.CellType()
        return kind.__new__(kind) if is_open(kind) and not is_generator(value) else None

    def _fill(self, shell: Any, parts: Parts, references: Parts) -> None:
        if isinstance(shell, dict):
            for name, part in parts.items():
                if (key := self(name)) is not name:  # as in a table with one optimizer for each parameter
                    del shell[name]
                if part is not dict.get(shell, key):
                    shell[key] = part
            return
        if isinstance(shell, list | deque | set):
            shell.clear()
            (shell.update if isinstance(shell, set) else shell.extend)(parts.values())
            return
        if isinstance(shell, types.CellType):
            shell.cell_contents = parts.get("contents")
            return
        if isinstance(shell, self._framework.module_type):
            self._framework.set_state(shell, parts)
        else:
            for name, part in parts.items():
                object.__setattr__(shell, name, part)
        for name, member in references.items():  # its class's methods and attributes
            if (twin := self(member)) is not member and hasattr(shell, "__dict__"):
                vars(shell).setdefault(
                    name, twin.__get__(shell) if type(twin) is types.FunctionType else twin
                )

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        references, code = self._graph.references[id(function)], function.__code__
        names = [name for name in references if name[0] != " " and name not in code.co_freevars]
        names = [name for name in names if id(references[name]) in self._graph.copied]
        closure = tuple(map(self, function.__closure__ or ()))
        # The compiler caches by code object, and what it caches is bound to the globals.
        scope = dict(function.__globals__) if names else function.__globals__
        renewed = names or id(function) in self._graph.renewed
        made = types.FunctionType(
            code.replace() if renewed else code, scope, function.__name__, None, closure
        )
        twin = self.twins.setdefault(id(function), made)  # copying its closure may have copied it already
        if twin is made:
            scope.update({name: self(references[name]) for name in names})
            twin.__qualname__, twin.__module__ = function.__qualname__, function.__module__
            twin.__defaults__, twin.__kwdefaults__ = (
                self(references[" defaults"]),
                self(references[" keywords"]),
            )
            vars(twin).update(self(references[" vars"]) or {})
        return twin


def placements(
    layers: Iterable[tuple[str, Module]], placement: Callable[[str], Placement]
) -> dict[int, Placement]:
    """The placement of each weight and buffer, by id. A tied one gets the widest dtype among its layers."""
    candidates: dict[int, list[tuple[int, Placement]]] = defaultdict(list)
    for name, module in layers:
        device, dtype = placement(name)
        for _, tensor in (*entries(module._parameters), *entries(module._buffers)):
            candidates[id(tensor)].append(((dtype or tensor.dtype).itemsize, (device, dtype)))
    return {key: max(found, key=operator.itemgetter(0))[1] for key, found in candidates.items()}


def adapted(framework: Framework, *models: Module | None) -> tuple[Module | None, ...]:
    """The models, or copies that share their tensors if they need `Framework.adapt`."""
    roots = [model for model in models if model is not None]
    if not any(framework.needs_adapting(module) for root in roots for _, module in walk(root)):
        return models
    copier = Copier(framework, ObjectGraph(framework, roots), lambda tensor: tensor)
    copier.compile_alike(runs=False)
    for root in roots:
        framework.adapt(copier(root))
    return tuple(map(copier, models))


def placed_copy(
    framework: Framework, model: Module, placement: Callable[[str], Placement], strays: bool
) -> Module:
    """A copy with each layer's weights and buffers where `placement(name)` says.

    Other tensors are not moved or cast, as under `.to()`, unless `strays` is set.
    """
    (model,) = adapted(framework, model)
    places, others = placements(walk(model), placement), placement("") if strays else AS_IT_IS

    def place(tensor: Tensor) -> Tensor:
        return framework.placed(tensor, *places.get(id(tensor), others))

    hooks = [
        (weight, method, hook)
        for weight in weights_of(model).values()
        if weight.requires_grad
        for method, registered in framework.autograd.registered_hooks(weight).items()
        for hook in registered
    ]
    copier = Copier(framework, ObjectGraph(framework, [model, hooks], adopt=False), place)
    twin = copier(model)
    for weight, method, hook in hooks:
        getattr(copier(weight), method)(copier(hook))
    return twin
