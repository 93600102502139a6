"""Take an optimizer's next step on samples of its weights, in any dtype. The real ones are only read."""

import copy
import math
import sys
import traceback
from collections import OrderedDict, defaultdict
from typing import Any

import numpy as np
import torch

from gradlab.backend.torch_bridge import array_of, torch_dtype
from gradlab.engines.live import SAMPLE_SIZE, Update, sample_index
from gradlab.engines.torch.sharding import local

_LARGEST_WHOLE = 1 << 20  # of a weight whose state has another shape, and so cannot be sampled
_KERNEL_CHOICES = ("fused", "foreach", "capturable")


def loss_scale() -> float:
    """That of the gradient scaler that is calling the optimizer, if one is."""
    owners = (
        frame.f_locals.get("self")
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "step"
    )
    return next((it.get_scale() for it in owners if isinstance(it, torch.amp.GradScaler)), 1.0)


def shadow_step(optimizer: Any, dtype: np.dtype | None, options: dict[str, Any]) -> dict[int, Update]:
    """By the id of each weight. Without a dtype, the step is taken as the real one will be."""
    shadow = copy.copy(optimizer)  # without its hooks
    vars(shadow).update({key: it for key, it in vars(optimizer).items() if key != "step"})
    vars(shadow).update({key: OrderedDict() for key in vars(shadow) if key.endswith("_hooks")})
    shadow.state, shadow.param_groups = defaultdict(dict), []
    twins: dict[int, Any] = {}
    scale = vars(shadow).pop("grad_scale", None)  # a fused optimizer unscales for itself
    vars(shadow).pop("found_inf", None)
    with torch.no_grad():
        for group in optimizer.param_groups:
            made = {
                id(it): twin
                for it in group["params"]
                if (twin := _twin(it, optimizer, shadow, dtype)) is not None
            }
            plain = {key: False for key in _KERNEL_CHOICES if dtype is not None and key in group}
            shadow.param_groups.append(group | plain | options | {"params": list(made.values())})
            twins |= made
        for twin in twins.values() if scale is not None else ():
            twin.grad = twin.grad / scale.to(twin.device)
        before = {key: (_values(twin), _state(shadow, twin)) for key, twin in twins.items()}
        shadow.step()
        return {
            key: Update(before[key][0], _values(twin), before[key][1], _state(shadow, twin))
            for key, twin in twins.items()
        }


def _twin(weight: torch.Tensor, optimizer: Any, shadow: Any, dtype: np.dtype | None) -> torch.Tensor | None:
    if (
        weight.grad is None
        or weight.grad.is_sparse
        or not (weight.is_floating_point() and local(weight).numel())
    ):
        return None
    state = optimizer.state.get(weight, {})
    sampled = all(
        not torch.is_tensor(it) or it.ndim == 0 or it.shape == weight.shape for it in state.values()
    )
    if not sampled and math.prod(weight.shape) > _LARGEST_WHOLE:
        return None
    index = sample_index(local(weight).shape, SAMPLE_SIZE) if sampled else ...

    def take(value: Any) -> Any:
        if not torch.is_tensor(value):
            return copy.deepcopy(value)
        if value.ndim == 0 and weight.ndim:  # a count of steps
            return value.clone() if dtype is None else value.to("cpu", copy=True)
        part = local(value).detach()[index].clone(memory_format=torch.contiguous_format)
        return part if dtype is None or not part.is_floating_point() else part.cpu().to(torch_dtype(dtype))

    twin = take(weight).requires_grad_()
    twin.grad = take(weight.grad)
    shadow.state[twin].update({key: take(value) for key, value in state.items()})
    return twin


def _values(tensor: torch.Tensor) -> np.ndarray:
    return np.array(array_of(tensor.detach().cpu()))


def _state(shadow: Any, twin: torch.Tensor) -> dict[str, np.ndarray]:
    tensors = {key: it for key, it in shadow.state[twin].items() if torch.is_tensor(it) and it.ndim}
    return {key: _values(it) for key, it in tensors.items() if it.is_floating_point()}
