"""Compute gradients through any PyTorch graph, and the identity ops that a replay adds to it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from gradlab.backend.devices import Array
from gradlab.backend.torch_bridge import special_dtype, tensor_of
from gradlab.frameworks.torch.graph import graph_nodes


class Activation(torch.autograd.Function):
    """An identity op whose result is neither a leaf nor a view, so that it can be modified in place."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, values: Array) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return leaf.data if values is None else tensor_of(values, leaf.device, special_dtype(leaf))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


class Bridge(torch.autograd.Function):
    """Returns its first tensors unchanged. Its backward sends the given gradients to the other tensors."""

    @staticmethod
    def forward(ctx: Any, grads: list[torch.Tensor], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.grads = grads
        return tuple(tensor.data for tensor in tensors[: -len(grads)])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *grads, *ctx.grads


def gradients_of(
    outputs: Sequence[torch.Tensor], cotangents: Sequence[Array], leaves: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor | None]:
    seeds = [
        cotangent
        if isinstance(cotangent, torch.Tensor)
        else tensor_of(cotangent, output.device, special_dtype(output))
        for output, cotangent in zip(outputs, cotangents, strict=True)
    ]
    if any(map(_refuses_grad, graph_nodes(outputs))):
        torch.autograd.backward(outputs, seeds)
        grads: list[torch.Tensor | None] = [None] * len(leaves)
    else:
        grads = list(torch.autograd.grad(outputs, leaves, seeds, allow_unused=True))
    # A rule that calls backward itself, as a reversible block's does, leaves its part in `.grad`.
    for index, (leaf, grad) in enumerate(zip(leaves, grads, strict=True)):
        if leaf.is_leaf and leaf.grad is not None:
            grads[index], leaf.grad = leaf.grad if grad is None else grad + leaf.grad, None
    return grads


def _refuses_grad(node: Any) -> bool:
    """Whether the error comes from reentrant checkpointing or similar code, which refuses to run under
    `autograd.grad`.
    """
    if not isinstance(node, BackwardCFunction):
        return False
    code = getattr(inspect.unwrap(node._forward_cls.backward), "__code__", None)  # type: ignore[attr-defined]
    return code is not None and "_is_checkpoint_valid" in code.co_names
