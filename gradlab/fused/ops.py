"""The kernels as registered ops, which `torch.compile` keeps in its graph. Eager calls spare that detour."""

from typing import Any

import torch
from torch import Tensor

from gradlab.fused import calls
from gradlab.fused.launchers import Spec, norm_of
from gradlab.kernels.activations import Activation


def _laid_out_as(like: Tensor, result: Tensor) -> Tensor:
    """The compiler was promised `empty_like`'s strides."""
    promised = torch.empty_like(like, device="meta").stride()
    return result if result.stride() == promised else torch.empty_like(like).copy_(result)


@torch.library.custom_op("gradlab::activate", mutates_args=())
def activate(x: Tensor, dy: Tensor | None, name: str, parameter: float) -> Tensor:
    return _laid_out_as(x, calls.activate(x, dy, Activation(name, parameter)))


@torch.library.custom_op("gradlab::softmax", mutates_args=())
def softmax(x: Tensor, dy: Tensor | None, axis: int, log: bool) -> Tensor:
    return _laid_out_as(x, calls.softmax(x, dy, axis, log))


@torch.library.custom_op("gradlab::normalize", mutates_args=())
def _normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    kind: str,
    eps: float,
    size: int,
    name: str,
    parameter: float,
) -> tuple[Tensor, Tensor]:
    """With the moments, which are the given ones if there are any."""
    fixed = None if mean is None or var is None else (mean, var)
    y, moments = calls.normalize(x, weight, bias, (kind, eps, size, name, parameter), fixed, None)
    return _laid_out_as(x, y), moments


@torch.library.custom_op("gradlab::normalize_backward", mutates_args=())
def _normalize_backward(
    x: Tensor,
    dy: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor,
    fixed: bool,
    kind: str,
    eps: float,
    size: int,
    name: str,
    parameter: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """A weight or bias that is absent gets an empty gradient."""
    grads = calls.normalize_backward(x, dy, weight, bias, moments, (kind, eps, size, name, parameter), fixed)
    dx, dweight, dbias = (
        x.new_empty(0) if like is None or grad is None else _laid_out_as(like, grad)
        for like, grad in zip((x, weight, bias), grads, strict=True)
    )
    return dx, dweight, dbias


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, spec: Spec, running: Any, momentum: float | None
) -> Tensor:
    fixed = running if running is not None and momentum is None else (None, None)
    y, (mean, var) = _normalize(x, weight, bias, *fixed, *spec)
    if running is not None and momentum is not None:  # an op that has a gradient may change nothing
        count = x.numel() // mean.numel()
        for held, measured in zip(running, (mean, var * (count / (count - 1))), strict=True):
            batch = measured.detach().reshape(-1, len(held)).mean(0)
            held.copy_(held.to(batch.dtype).lerp(batch, momentum))
    return y


# What the compiler needs to know of the results

activate.register_fake(lambda x, *_: torch.empty_like(x))
softmax.register_fake(lambda x, *_: torch.empty_like(x))


@_normalize.register_fake
def _(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *options: Any) -> tuple[Tensor, ...]:
    samples, groups, *_ = (norm := norm_of(options)).layout(x.shape)
    shape = (groups,) if norm.kind == "batch" or mean is not None else (samples, groups)
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.empty_like(x), x.new_empty((2, *shape), dtype=wide)


@_normalize_backward.register_fake
def _(x: Tensor, dy: Tensor, weight: Any, bias: Any, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(
        x.new_empty(0) if tensor is None else torch.empty_like(tensor) for tensor in (x, weight, bias)
    )


# Gradients


def _keep_input(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.options = inputs[2:]


def _keep_output(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.options = inputs[2:]


def _keep_for_norm(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.options = inputs[3] is not None, *inputs[5:]


def _norm_gradients(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    x, *saved = ctx.saved_tensors
    grads = zip((x, *saved[:2]), _normalize_backward(x, dy, *saved, *ctx.options), strict=True)
    return *(None if like is None else grad for like, grad in grads), *[None] * 7


activate.register_autograd(
    lambda ctx, dy: (activate(*ctx.saved_tensors, dy, *ctx.options), None, None, None),
    setup_context=_keep_input,
)
softmax.register_autograd(
    lambda ctx, dy: (softmax(*ctx.saved_tensors, dy, *ctx.options), None, None, None),
    setup_context=_keep_output,
)
_normalize.register_autograd(_norm_gradients, setup_context=_keep_for_norm)
