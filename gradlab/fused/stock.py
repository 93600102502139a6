"""The same functions in PyTorch's own ops, for `torch.func`, tracing, export and second derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradlab.fused.launchers import Spec

_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # from PyTorch 2.7


def is_needed(x: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return _is_exporting()  # an exported program must load without gradlab
    return x.is_meta or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def activate(x: Tensor, name: str, parameter: float) -> Tensor:
    if name in ("leaky_relu", "elu", "softplus"):
        return getattr(F, name)(x, parameter)
    if name == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    return x if name == "identity" else getattr(F, name)(x)


def softmax(x: Tensor, axis: int, log: bool) -> Tensor:
    return x.log_softmax(axis) if log else x.softmax(axis)


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    spec: Spec,
    running: Any,
    momentum: float | None,
    residual: Tensor | None = None,
) -> Tensor:
    kind, eps, size, name, parameter = spec
    wide = torch.promote_types(x.dtype, x.dtype if weight is None else weight.dtype)
    given, statistics = x.to(wide), (*(running or (None, None)), weight, bias)
    if kind == "layer":
        y = F.layer_norm(given, x.shape[-size:], weight, bias, eps)
    elif kind == "rms":
        y = F.rms_norm(given, list(x.shape[-size:]), weight, eps)
    elif kind == "group":
        y = F.group_norm(given, size, weight, bias, eps)
    else:
        norm: Any = F.batch_norm if kind == "batch" else F.instance_norm
        y = norm(given, *statistics, running is None or momentum is not None, momentum or 0.0, eps)
    return activate(y if residual is None else y + residual, name, parameter).to(x.dtype)


def gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor | None], dy: Tensor) -> list[Any]:
    """With a graph of their own."""
    tracked = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    found = iter(torch.autograd.grad(function(*inputs), tracked, dy, create_graph=True))
    return [next(found) if tensor is not None and tensor.requires_grad else None for tensor in inputs]
