"""The graph and the backward loop. Gradients here are raw arrays, and none is ever written in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradlab.autograd import observe
from gradlab.autograd.checks import ShapeError, common_device
from gradlab.backend.devices import Array, device_of, is_array, namespace, on_device, to_device
from gradlab.kernels.cast import cast, widen

if TYPE_CHECKING:
    from gradlab.autograd.tensors import Tensor

_grad_enabled = ContextVar("grad_enabled", default=True)
_clock = count()


def next_time() -> int:
    """Return a timestamp that is later than every existing node, and earlier than every future one."""
    return next(_clock)


def is_grad_enabled() -> bool:
    """Return whether ops currently record a graph for `backward`.

    Example:
        >>> gl.is_grad_enabled()
        True
    """
    return _grad_enabled.get()


@contextmanager
def set_grad_enabled(enabled: bool) -> Iterator[None]:
    """Return a context manager, or decorator, in which ops record a graph only if `enabled` is true.

    Example:
        >>> with gl.set_grad_enabled(False):
        ...     gl.is_grad_enabled()
        False
    """
    token = _grad_enabled.set(bool(enabled))
    try:
        yield
    finally:
        _grad_enabled.reset(token)


def no_grad() -> Any:
    """Return a context manager, or decorator, in which ops record no graph.

    Example:
        >>> w = gl.ones(2, requires_grad=True)
        >>> with gl.no_grad():
        ...     (2 * w).requires_grad
        False
    """
    return set_grad_enabled(False)


class Slot:
    """A tensor's place in the graph: result `index` of `node`, or a leaf. It does not keep the data alive."""

    __slots__ = ("hooks", "index", "keeper", "node")

    def __init__(self, node: Node | None = None, index: int = 0) -> None:
        self.node, self.index = node, index
        self.hooks: list[Callable[[Array], Any]] = []
        self.keeper: Callable[[], Tensor | None] | None = None  # weak: the tensor whose `.grad` is filled


class Node:
    """One call of an op. `inputs` has a slot for each argument that needs a gradient, else None."""

    def __init__(self, inputs: Sequence[Slot | None]) -> None:
        self.inputs, self.time = inputs, next_time()
        self.hooks: list[
            Callable[[Sequence[Array | None]], None]
        ] = []  # called with the result of `backward`

    def backward(self, gradients: dict[int, Array]) -> Sequence[Array | None]:
        """Return the gradients of the arguments, given the gradients of the results by index."""
        raise NotImplementedError


class _Plan(NamedTuple):
    nodes: list[Node]  # latest first, which puts every op before those that feed it
    results: dict[Node, list[Slot]]
    last_use: dict[Slot, Node]


def grad(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Array]
) -> list[Array | None]:
    """The gradient of each input, or None where the outputs do not depend on it. No `.grad` changes."""
    wanted = {x._slot for x in inputs if x._slot is not None}
    found = {slot: total for slot, total in _walk(_seeds(outputs, cotangents), wanted) if slot in wanted}
    return [None if x._slot is None else found.get(x._slot) for x in inputs]


def backward(output: Tensor, cotangent: Array) -> None:
    """Add to the `.grad` of every leaf that `output` depends on."""
    taken = {id(owner_of(cotangent))}
    held = []  # so that no id is reused
    for slot, gradient in _walk(_seeds([output], [cotangent]), None):
        tensor = slot.keeper() if slot.keeper else None
        if tensor is None:
            continue
        if tensor.grad is not None:
            gradient = _accumulate(tensor.grad.data, gradient)
        elif id(owner := owner_of(gradient)) in taken:  # `a + b` passes the same array to both operands
            with on_device(device_of(gradient)):
                gradient = gradient.copy()
        else:
            taken.add(id(owner))
            held.append(owner)
        tensor.grad = gradient


def owner_of(array: Array) -> Array:
    """The array whose memory `array` is a view of, or else `array` itself."""
    while array.base is not None and is_array(array.base):
        array = array.base
    return array


def _seeds(outputs: Sequence[Tensor], cotangents: Sequence[Array]) -> dict[Slot, Array]:
    seeds: dict[Slot, Array] = {}
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if cotangent.shape != output.shape:
            raise ShapeError(
                f"A result of shape {output.shape} got a gradient of shape {cotangent.shape}. "
                "The two shapes must be equal."
            )
        if output._slot is not None:
            _add(seeds, output._slot, cast(to_device(cotangent, output.device), output.dtype))
    return seeds


def _plan(roots: list[Slot], wanted: set[Slot] | None) -> _Plan:
    results: dict[Node, list[Slot]] = {}
    seen, stack = set(roots), list(roots)
    while stack:
        slot = stack.pop()
        if slot.node is not None:
            results.setdefault(slot.node, []).append(slot)
            for source in slot.node.inputs:
                if source is not None and source not in seen:
                    seen.add(source)
                    stack.append(source)
    needed: dict[Node | None, None] = {}
    last_use: dict[Slot, Node] = {}
    for node in sorted(results, key=attrgetter("time")):
        sources = list(filter(None, node.inputs))
        if wanted is None or any(source in wanted or source.node in needed for source in sources):
            needed[node] = None
            for source in sources:
                last_use.setdefault(source, node)
    return _Plan([node for node in reversed(needed) if node is not None], results, last_use)


def _walk(pending: dict[Slot, Array], wanted: set[Slot] | None) -> Iterator[tuple[Slot, Array]]:
    """Yield each slot with its total gradient, once its hooks have seen it."""
    plan = _plan(list(pending), wanted)
    for node in plan.nodes:
        totals = {slot: _finish(pending, slot) for slot in plan.results[node] if slot in pending}
        yield from totals.items()
        if totals:
            gradients = node.backward({slot.index: total for slot, total in totals.items()})
            for hook in node.hooks:
                hook(gradients)
            for source, gradient in zip(node.inputs, gradients, strict=True):
                if source is not None and gradient is not None:
                    _add(pending, source, gradient)
        for source in node.inputs:
            if (
                source is not None
                and source.node is None
                and plan.last_use[source] is node
                and source in pending
            ):
                yield source, _finish(pending, source)
    for slot in list(pending):
        yield slot, _finish(pending, slot)


def _finish(pending: dict[Slot, Array], slot: Slot) -> Array:
    gradient = pending.pop(slot)
    for hook in tuple(slot.hooks):
        if is_array(replacement := hook(gradient)):
            gradient = replacement
    return gradient


def _add(pending: dict[Slot, Array], slot: Slot, gradient: Array) -> None:
    pending[slot] = _accumulate(pending[slot], gradient) if slot in pending else gradient


def _accumulate(a: Array, b: Array) -> Array:
    return observe.run("accumulate", _sum, (a, b), phase="backward")


@np.errstate(all="ignore")
def _sum(a: Array, b: Array) -> Array:
    with on_device(common_device("accumulate", (a, b))):
        return cast(namespace(a).asarray(widen(a) + widen(b)), a.dtype)
