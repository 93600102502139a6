"""The kernels as PyTorch autograd functions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gradlab.fused.bridge import alongside, as_array, as_tensor
from gradlab.kernels.activations import Activation, activate, activate_backward
from gradlab.kernels.norms import Norm, normalize, normalize_backward, update_running
from gradlab.kernels.softmax import softmax, softmax_backward


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation = activation
        with alongside(x):
            return as_tensor(activate(as_array(x), activation))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x,) = ctx.saved_tensors
        with alongside(x):
            return as_tensor(activate_backward(as_array(x), as_array(dy), ctx.activation)), None


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int, log: bool) -> Tensor:
        with alongside(x):
            y = as_tensor(softmax(as_array(x), axis, log))
        ctx.save_for_backward(y)
        ctx.options = axis, log
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        (y,) = ctx.saved_tensors
        with alongside(y):
            return as_tensor(softmax_backward(as_array(y), as_array(dy), *ctx.options)), None, None


class Normalize(torch.autograd.Function):
    """`running` is updated by `momentum`, or with no momentum is used in place of the input's statistics."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        norm: Norm,
        running: tuple[Tensor, Tensor] | None,
        momentum: float | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.norm = norm
        with alongside(x):
            moments = running and (as_array(running[0]), as_array(running[1]))
            fixed = moments if momentum is None else None
            y, ctx.stats = normalize(as_array(x), as_array(weight), as_array(bias), norm, fixed)
            if moments and momentum is not None:
                update_running(*moments, ctx.stats, momentum)
            return as_tensor(y)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        with alongside(dy):
            x, weight, bias = map(as_array, ctx.saved_tensors)
            gradients = normalize_backward(x, as_array(dy), weight, bias, ctx.norm, ctx.stats)
            return *map(as_tensor, gradients), None, None, None


@torch.compiler.disable
def apply(function: Any, *arguments: Any) -> Tensor:
    """torch.compile cannot trace the launchers, so it is told to call them as they are."""
    return function.apply(*arguments)
