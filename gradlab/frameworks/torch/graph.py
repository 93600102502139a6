"""Read PyTorch's autograd graph, and the hooks on its tensors."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradlab.backend.devices import Array
from gradlab.backend.torch_bridge import array_of
from gradlab.frameworks.autograd import Edge, Hook, Node, View
from gradlab.frameworks.modules import is_from

_FUNCTIONS: Any = torch._C._functions
_KINDS: dict[type, Any] = {_FUNCTIONS.ToCopyBackward0: "cast", _FUNCTIONS.CopySlices: "rewrite"}


def graph_nodes(outputs: Sequence[torch.Tensor], first: int = 0) -> Iterator[Any]:
    """The nodes that lead to `outputs`, with those of the leaves, as far back as number `first`."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node._sequence_nr() >= first:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            yield node


def is_custom(node: Any) -> bool:
    """Whether its backward rule is the user's."""
    return isinstance(node, BackwardCFunction) and not is_from("gradlab.frameworks", node._forward_cls)  # type: ignore[attr-defined]


def _edge(node: Any, index: int) -> Edge:
    return (
        (-id(node.variable), 0) if type(node) is _FUNCTIONS.AccumulateGrad else (node._sequence_nr(), index)
    )


class TorchAutograd:
    def next_node(self) -> int:
        return torch._C._autograd._get_sequence_nr()

    def edge(self, tensor: torch.Tensor) -> Edge:
        return (-id(tensor), 0) if tensor.grad_fn is None else _edge(tensor.grad_fn, tensor.output_nr)

    def view(self, tensor: torch.Tensor) -> View | None:
        if (base := tensor._base) is None or not base.requires_grad or base.dtype != tensor.dtype:
            return None
        place = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
        return View(self.edge(base), partial(_select, base.stride(), place))

    def nodes(self, outputs: Sequence[torch.Tensor], first: int) -> Iterator[Node]:
        for node in graph_nodes(outputs, first):
            if type(node) is not _FUNCTIONS.AccumulateGrad:
                inputs = [parent and _edge(parent, index) for parent, index in node.next_functions]
                kind = "custom" if is_custom(node) else _KINDS.get(type(node), "library")
                yield Node(node._sequence_nr(), inputs, kind, node)  # type: ignore[arg-type]

    def op_name(self, node: Node) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node.handle.name().partition("Backward")[0]).lower()

    def result_shape(self, node: Node) -> tuple[int, ...]:
        return tuple(node.handle._input_metadata[0].shape)

    def on_term(self, node: Node, index: int, receive: Callable[[Any], None]) -> None:
        node.handle.register_hook(lambda gradients, _: receive(gradients[index]))

    def take_hooks(self, table: Any, keep: Hook | None) -> list[Hook]:
        return [table.pop(key) for key, hook in list(table.items()) if hook is not keep]

    def hook_table(self, tensor: torch.Tensor) -> Any:
        return tensor._backward_hooks or None

    def registered_hooks(self, weight: torch.Tensor) -> dict[str, list[Hook]]:
        tables = {
            "register_hook": weight._backward_hooks,
            "register_post_accumulate_grad_hook": weight._post_accumulate_grad_hooks,
        }
        return {  # the hooks of gl.watch only read
            method: [hook for hook in (table or {}).values() if not is_from("gradlab", hook)]
            for method, table in tables.items()
        }

    def parameter_hooks(self, weight: torch.Tensor) -> list[Hook]:
        before, after = self.registered_hooks(weight).values()
        hooks: list[Hook] = [partial(_cast_back, hook) for hook in before]
        return hooks + [partial(_after_accumulation, hook, weight) for hook in after]

    def array(self, gradient: torch.Tensor) -> Array:
        if gradient.layout is not torch.strided:
            with torch._C._DisableTorchDispatch():
                gradient = gradient.to_dense()
        return array_of(gradient)


def _select(layout: tuple[int, ...], place: tuple[Any, ...], gradient: torch.Tensor) -> torch.Tensor:
    with torch._C._DisableTorchDispatch():
        return gradient.new_empty_strided(gradient.shape, layout).copy_(gradient).as_strided(*place)


def _cast_back(hook: Hook, gradient: torch.Tensor) -> torch.Tensor | None:
    """A hook's own tensors, such as a pruning mask, keep their dtype when the model's copy is cast."""
    result = hook(gradient)
    return None if result is None else result.to(gradient)


class _OptimizerStep(Exception):
    """Raised when a hook steps an optimizer. The gradient is final by then, and the step must not run."""


def _after_accumulation(hook: Hook, weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Run a post-accumulate hook, which is given the parameter. Whatever it does to the weight is undone."""
    thread = threading.get_ident()

    def refuse(*_: Any) -> None:
        if threading.get_ident() == thread:
            raise _OptimizerStep

    values, earlier, weight.grad = weight.data, weight.grad, None
    weight.data = values.to(gradient.device, gradient.dtype, copy=True)
    weight.grad = given = gradient.clone()
    try:
        with register_optimizer_step_pre_hook(refuse), suppress(_OptimizerStep):
            hook(weight)
        return given if weight.grad is None else weight.grad
    finally:
        weight.grad = None
        weight.data, weight.grad = values, earlier
