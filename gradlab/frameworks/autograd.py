"""The interface through which the recorder reads a framework's autograd graph. It never adds a node."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from gradlab.backend.devices import Array

Tensor: TypeAlias = Any
Gradient: TypeAlias = Any  # what the framework gives to a hook
Hook: TypeAlias = Callable[[Gradient], Any]
# Where a tensor's gradient goes: the number of the node that made it, and which of that node's results it is.
# Nodes are numbered in the order in which forward makes them. A leaf has a negative number.
Edge: TypeAlias = tuple[int, int]


class Node(NamedTuple):
    number: int
    inputs: list[Edge | None]
    # "custom" is a user's Function. "rewrite" is an in-place op on a view, recorded on the view's base.
    kind: Literal["library", "custom", "cast", "rewrite"]
    handle: Any


class View(NamedTuple):
    base: Edge
    select: Callable[[Gradient], Gradient]  # the view's part of a gradient of its base


class Autograd(Protocol):
    def next_node(self) -> int: ...

    def edge(self, tensor: Tensor) -> Edge: ...

    def view(self, tensor: Tensor) -> View | None: ...

    def nodes(self, outputs: Sequence[Tensor], first: int) -> Iterator[Node]:
        """The nodes that lead to `outputs`, as far back as number `first`."""

    def op_name(self, node: Node) -> str:
        """The node's op name in snake case, such as "log_softmax"."""

    def result_shape(self, node: Node) -> tuple[int, ...]: ...

    def on_term(self, node: Node, index: int, receive: Callable[[Gradient | None], None]) -> None:
        """Call `receive` with the gradient that the node computes for one of its inputs."""

    def take_hooks(self, table: Any, keep: Hook | None) -> list[Hook]:
        """Remove all hooks but `keep` from a table, and return them."""

    def hook_table(self, tensor: Tensor) -> Any:
        """None if the tensor has no hooks."""

    def registered_hooks(self, weight: Tensor) -> dict[str, list[Hook]]:
        """The user's hooks on a parameter, by the name of the method that registers them."""

    def parameter_hooks(self, weight: Tensor) -> list[Hook]:
        """The user's hooks that can change the parameter's `.grad`, each as a function of the gradient."""

    def array(self, gradient: Gradient) -> Array: ...


def run_hooks(hooks: list[Hook], gradient: Gradient) -> Gradient:
    for hook in hooks:
        result = hook(gradient)
        gradient = result if hasattr(result, "shape") else gradient
    return gradient
