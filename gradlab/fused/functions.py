"""The kernels as PyTorch autograd functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling

from gradlab.fused import calls, ops
from gradlab.fused.launchers import Spec
from gradlab.kernels.activations import Activation


def _first_derivative(backward: Callable[[Any, Tensor], Any]) -> Callable[[Any, Tensor], Any]:
    """`once_differentiable`, at no cost unless a graph of the backward pass is being recorded."""
    guarded = once_differentiable(backward)
    return lambda ctx, dy: (guarded if torch.is_grad_enabled() else backward)(ctx, dy)


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation = activation
        return calls.activate(x, None, activation)

    @staticmethod
    @_first_derivative
    def backward(ctx: Any, dy: Tensor) -> Any:
        return calls.activate(ctx.saved_tensors[0], dy, ctx.activation), None


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int, log: bool) -> Tensor:
        y = calls.softmax(x, None, axis, log)
        ctx.save_for_backward(y)
        ctx.options = axis, log
        return y

    @staticmethod
    @_first_derivative
    def backward(ctx: Any, dy: Tensor) -> Any:
        return calls.softmax(ctx.saved_tensors[0], dy, *ctx.options), None, None


class Normalize(torch.autograd.Function):
    """`running` is updated by `momentum`, or with no momentum is used in place of the input's statistics."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        spec: Spec,
        running: tuple[Tensor, Tensor] | None,
        momentum: float | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        y, moments = calls.normalize(x, weight, bias, spec, running, momentum)
        ctx.kept = moments, spec, running is not None and momentum is None
        return y

    @staticmethod
    @_first_derivative
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, bias = ctx.saved_tensors
        return *calls.normalize_backward(x, dy, weight, bias, *ctx.kept), None, None, None


# `apply` without its Python, which takes as long as a launch and matters only under functorch.
_activate = super(torch.autograd.Function, Activate).apply
_softmax = super(torch.autograd.Function, Softmax).apply
_normalize = super(torch.autograd.Function, Normalize).apply
_is_transformed = torch._C._are_functorch_transforms_active


def activate(x: Tensor, activation: Activation) -> Tensor:
    if is_compiling():
        return ops.activate(x, None, activation.name, activation.parameter)
    return (Activate.apply if _is_transformed() else _activate)(x, activation)


def softmax(x: Tensor, axis: int, log: bool) -> Tensor:
    if is_compiling():
        return ops.softmax(x, None, axis, log)
    return (Softmax.apply if _is_transformed() else _softmax)(x, axis, log)


def normalize(*arguments: Any) -> Tensor:
    if is_compiling():
        return ops.normalize(*arguments)
    return (Normalize.apply if _is_transformed() else _normalize)(*arguments)
