"""The kernels as PyTorch autograd functions. A backward pass that needs a graph uses PyTorch's own ops."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gradlab.fused import calls, ops, stock
from gradlab.fused.launchers import Spec
from gradlab.kernels.activations import IDENTITY, Activation


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation = activation
        return calls.activate(x, None, activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return _through(ctx.activation, ctx.saved_tensors[0], dy), None


def _through(activation: Activation, x: Tensor, dy: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return calls.activate(x, dy, activation)
    return stock.gradients(lambda x: stock.activate(x, activation.name, activation.parameter), [x], dy)[0]


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int, log: bool) -> Tensor:
        y = calls.softmax(x, None, axis, log)
        ctx.save_for_backward(y)
        ctx.options = axis, log
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (y,), (axis, log) = ctx.saved_tensors, ctx.options
        if not torch.is_grad_enabled():
            return calls.softmax(y, dy, axis, log), None, None
        dx = dy - y.exp() * dy.sum(axis, keepdim=True) if log else y * (dy - (dy * y).sum(axis, keepdim=True))
        return dx, None, None


class Normalize(torch.autograd.Function):
    """`running` is updated by `momentum`, or with no momentum is used in place of the input's statistics.

    A `residual` is added before the activation, whose gradient is then taken from the result.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        spec: Spec,
        running: tuple[Tensor, Tensor] | None,
        momentum: float | None,
        residual: Tensor | None,
    ) -> Tensor:
        y, moments = calls.normalize(x, weight, bias, spec, running, momentum, residual)
        ctx.save_for_backward(x, weight, bias, None if residual is None else y)
        ctx.kept = moments, spec, running is not None and momentum is None
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (*inputs, y), (moments, spec, fixed) = ctx.saved_tensors, ctx.kept
        if y is not None:
            dy, spec = _through(Activation(*spec[3:]), y, dy), (*spec[:3], IDENTITY.name, IDENTITY.parameter)
        if torch.is_grad_enabled():
            running = (
                moments.to(inputs[1].dtype if inputs[1] is not None else dy.dtype).unbind() if fixed else None
            )
            again = partial(stock.normalize, spec=spec, running=running, momentum=None)
            gradients: Any = stock.gradients(again, inputs, dy)
        else:
            gradients = calls.normalize_backward(inputs[0], dy, inputs[1], inputs[2], moments, spec, fixed)
        return *gradients, None, None, None, None if y is None else dy


# `apply` without its Python, which takes as long as a launch and matters only under functorch.
_activate = super(torch.autograd.Function, Activate).apply
_softmax = super(torch.autograd.Function, Softmax).apply
_normalize = super(torch.autograd.Function, Normalize).apply


def activate(x: Tensor, activation: Activation) -> Tensor:
    if stock.is_needed(x):
        return stock.activate(x, activation.name, activation.parameter)
    if is_compiling():
        return ops.activate(x, None, activation.name, activation.parameter)
    return _activate(x, activation)


def softmax(x: Tensor, axis: int, log: bool) -> Tensor:
    if stock.is_needed(x):
        return stock.softmax(x, axis, log)
    return ops.softmax(x, None, axis, log) if is_compiling() else _softmax(x, axis, log)


def normalize(*arguments: Any, residual: Tensor | None = None) -> Tensor:
    if stock.is_needed(arguments[0]):
        return stock.normalize(*arguments, residual=residual)  # type: ignore[misc]
    return ops.normalize(*arguments) if is_compiling() else _normalize(*arguments, residual)
