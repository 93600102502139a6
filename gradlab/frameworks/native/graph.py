"""Read the graph of gradlab's own autograd core."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradlab.autograd import Tensor, engine
from gradlab.backend.devices import Array
from gradlab.frameworks.autograd import Edge, Hook, Node
from gradlab.frameworks.modules import is_from


def _edge(slot: engine.Slot) -> Edge:
    return (-id(slot), 0) if slot.node is None else (slot.node.time, slot.index)


class NativeAutograd:
    def next_node(self) -> int:
        return engine.next_time()

    def edge(self, tensor: Tensor) -> Edge:
        assert tensor._slot is not None
        return _edge(tensor._slot)

    def view(self, tensor: Tensor) -> None:
        return None  # an in-place op replaces a tensor's array, so a view has a history of its own

    def nodes(self, outputs: Sequence[Tensor], first: int) -> Iterator[Node]:
        pending, seen = [output._slot for output in outputs], set()
        while pending:
            node: Any = (slot := pending.pop()) and slot.node
            if node and node not in seen and node.time >= first:
                seen.add(node)
                pending += node.inputs
                inputs = [source and _edge(source) for source in node.inputs]
                yield Node(node.time, inputs, "library" if node.builtin else "custom", node)

    def op_name(self, node: Node) -> str:
        return node.handle.name

    def result_shape(self, node: Node) -> tuple[int, ...]:
        return next(filter(None, node.handle.results)).shape

    def on_term(self, node: Node, index: int, receive: Callable[[Any], None]) -> None:
        node.handle.hooks.append(lambda gradients: receive(gradients[index]))

    def take_hooks(self, table: Any, keep: Hook | None) -> list[Hook]:
        taken = [hook for hook in table if hook is not keep]
        table[:] = [hook for hook in table if hook is keep]
        return taken

    def hook_table(self, tensor: Tensor) -> Any:
        return (tensor._slot and tensor._slot.hooks) or None

    def registered_hooks(self, weight: Tensor) -> dict[str, list[Hook]]:
        return {"register_hook": self.parameter_hooks(weight)}

    def parameter_hooks(self, weight: Tensor) -> list[Hook]:
        return [hook for hook in self.hook_table(weight) or () if not is_from("gradlab", hook)]

    def array(self, gradient: Array) -> Array:
        return gradient
