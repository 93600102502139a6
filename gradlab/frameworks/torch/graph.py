"""Tell the parts of a gradient apart by the nodes of PyTorch's graph that they come from."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from gradlab.backend.devices import Array
from gradlab.backend.torch_bridge import array_of, special_dtype, tensor_of
from gradlab.frameworks.protocols import Edge, Use


def graph_nodes(outputs: Sequence[torch.Tensor]) -> Iterator[Any]:
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            yield node


class TorchGraph:
    def __init__(self, outputs: Sequence[torch.Tensor], cotangents: Sequence[Array]) -> None:
        self._numbers = {node: node._sequence_nr() for node in graph_nodes(outputs)}
        self.uses: dict[Edge, list[Use]] = defaultdict(list)
        for output, cotangent in zip(outputs, cotangents, strict=True):
            self.uses[self.edge(output)].append(
                Use(-1, None, tensor_of(cotangent, output.device, special_dtype(output)))
            )
        for node, number in self._numbers.items():
            for place, (target, slot) in enumerate(node.next_functions):
                self.uses[getattr(target, "variable", target), slot].append(Use(number, node, place))

    @staticmethod
    def next_node() -> int:
        return torch._C._autograd._get_sequence_nr()

    @staticmethod
    def edge(tensor: torch.Tensor) -> Edge:
        return tensor.grad_fn or tensor, tensor.output_nr

    @staticmethod
    def edges(tensor: torch.Tensor) -> list[Edge]:
        return [TorchGraph.edge(it) for it in (tensor, tensor._base) if it is not None]

    def edges_into(self, nodes: range) -> set[Edge]:
        first, end = (
            bisect.bisect_left(self._inner, it, key=self._number) for it in (nodes.start, nodes.stop)
        )
        return set(self._inner[first:end])

    def _number(self, edge: Edge) -> int:
        return self._numbers[edge[0]]

    @cached_property
    def _inner(self) -> list[Edge]:
        return sorted((edge for edge in self.uses if edge[0] in self._numbers), key=self._number)

    @staticmethod
    def add_up(uses: list[Use], receive: Callable[[Array], None]) -> None:
        parts: list[torch.Tensor | None] = []
        count = len(uses)  # a hook must not hold the nodes: no collector sees through them

        def add(part: torch.Tensor | None) -> None:
            parts.append(part)
            if len(parts) == count and (found := [it for it in parts if it is not None]):
                with torch._C._DisableTorchDispatch():
                    array = array_of(sum(found[1:], found[0]).to_dense())
                parts.clear()
                if array is not None:
                    receive(array)

        for use in uses:
            if use.node is None:
                add(use.part)
            else:
                use.node.register_hook(partial(lambda place, grads, _: add(grads[place]), use.part))
