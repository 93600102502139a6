"""Record how a loop gets from its batch to its loss: the calls of models, and the ops between and after them.

An entry lives as long as the tensors that come from it, so a pass that backward never reaches leaves nothing.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradlab.frameworks.autograd import Edge
from gradlab.frameworks.protocols import Framework, Tensor
from gradlab.frameworks.training import Scalar
from gradlab.frameworks.tree import leaves, map_leaves
from gradlab.judge.measure.source import Site, current_site
from gradlab.watch.models import Buffers

IN_PLACE = " in place"  # the path of a result that is the op's first argument
_LARGEST_COPY = 1 << 26  # elements. A larger constant is only referred to


@dataclass(frozen=True, eq=False)
class Slot:
    """Stands for a tensor among an entry's arguments."""

    shape: tuple[int, ...]
    value: Tensor = None  # a copy. None for an op's operand that comes from `source`
    source: "Source | None" = None
    is_lost: bool = False  # it has a gradient, but was made by code that the tape did not see


@dataclass(eq=False)
class Entry:
    function: Any
    arguments: Any  # (args, kwargs), with a Slot for each tensor but the weights
    site: Site
    autocast: Any
    number: int
    nodes: range = range(0)  # those that it added to the autograd graph
    results: list[int] = field(default_factory=list)  # their ids

    @property
    def slots(self) -> list[Slot]:
        return list(leaves(self.arguments, Slot).values())


@dataclass(eq=False, kw_only=True)
class Call(Entry):
    """An outermost call of a module that has weights. `function` is the module."""

    step: int
    device: str
    training: bool
    random_state: Callable[[], Any]
    buffers: Buffers
    is_reused: bool  # the loop has passed this very tensor before
    peak: Scalar = 0.0
    hooks: list[Any] = field(default_factory=list)

    def values(self) -> Any:
        """(args, kwargs), as they were."""
        return map_leaves(self.arguments, Slot, lambda _, slot: slot.value)


class Source(NamedTuple):
    entry: Entry
    path: str


def loop_site() -> Site:
    """The user's line, past a trainer's or a wrapper's."""
    return current_site(past_packages=True) or current_site() or Site()


def history(*last: Entry) -> list[Entry]:
    """Those entries and all that lead to them, in the order in which they ran."""
    found, pending = set(last), list(last)
    while pending:
        parents = {slot.source.entry for slot in pending.pop().slots if slot.source} - found
        found |= parents
        pending += parents
    return sorted(found, key=lambda entry: entry.number)


class Tape:
    def __init__(self, framework: Framework) -> None:
        self._framework, self._numbers = framework, itertools.count()
        self._made: dict[int, tuple[weakref.ref[Tensor], Edge, Source]] = {}
        self.device = "cpu"  # of the latest call

    def source_of(self, tensor: Tensor) -> Source | None:
        known = self._made.get(id(tensor)) if tensor.requires_grad else None
        return known[2] if known and known[1] == self._framework.autograd.edge(tensor) else None

    def describe(self, function: Any, args: Any, kwargs: Any, is_call: bool) -> tuple[Any, ...]:
        """The leading fields of an entry, before it runs."""
        framework, kind = self._framework, self._framework.tensor_type
        # The tensors inside other objects, such as a key-value cache, are not worth a copy at every call.
        direct = set(map(id, leaves((args, kwargs), kind, objects=False).values()))

        def slot(_: str, tensor: Tensor) -> Any:
            if framework.is_weight(tensor):
                return tensor
            shape, source = framework.shape_and_dtype(tensor)[0], self.source_of(tensor)
            if source and not is_call:
                return Slot(shape, None, source)
            copies = id(tensor) in direct and math.prod(shape) <= _LARGEST_COPY
            # A copy of a leaf will do, except as that which `autograd.grad` differentiates by.
            is_copyable = tensor.is_leaf and getattr(function, "__name__", "") != "grad"
            is_lost = tensor.requires_grad and not (source or is_copyable)
            return Slot(shape, framework.copy(tensor) if copies else tensor.detach(), source, is_lost)

        arguments = map_leaves((args, kwargs), kind, slot, objects=is_call)
        autocast = framework.modes(self.device).autocast
        return function, arguments, loop_site(), autocast, next(self._numbers)

    def is_followed(self, args: Any, kwargs: Any) -> bool:
        """Whether an op on these may be a part of the way to a loss."""
        operands = leaves((args, kwargs), self._framework.tensor_type, objects=False).values()
        return any(tensor.requires_grad for tensor in operands)

    def add_results(self, entry: Entry, result: Any, first_node: int) -> Iterator[tuple[str, Tensor]]:
        """Yields those that have a gradient."""
        autograd, made = self._framework.autograd, self._made
        entry.nodes = range(first_node, autograd.next_node())
        for path, tensor in leaves(result, self._framework.tensor_type).items():
            if tensor.requires_grad and not self._framework.is_weight(tensor):
                key = id(tensor)
                reference = weakref.ref(tensor, lambda _, key=key: made.pop(key, None))  # type: ignore[misc]
                made[key] = reference, autograd.edge(tensor), Source(entry, path)
                entry.results.append(key)
                yield path, tensor

    def add_op(self, entry: Entry, result: Any, args: Any, first_node: int) -> None:
        # `x[i] = y` returns nothing.
        results = {IN_PLACE: args[0]} if result is None and args else result
        list(self.add_results(entry, results, first_node))

    def forget(self, entries: list[Entry]) -> None:
        """After backward. The user may keep the loss, and must not keep our copies of the batch with it."""
        for entry in entries:
            for key in entry.results:
                if key in self._made and self._made[key][2].entry is entry:
                    del self._made[key]
            while isinstance(entry, Call) and entry.hooks:
                entry.hooks.pop().remove()

    def clear(self) -> None:
        self.forget(history(*(source.entry for *_, source in list(self._made.values()))))
