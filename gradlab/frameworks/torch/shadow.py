"""Simulate an optimizer's next step on samples of its weights, in any dtype.

The real weights are only read.
"""

import copy
import math
import sys
import traceback
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from gradlab.backend.torch_bridge import array_of, torch_dtype
from gradlab.frameworks.events import private_run
from gradlab.frameworks.randomness import host_state, set_host_state
from gradlab.frameworks.torch.sharding import local
from gradlab.frameworks.training import SAMPLE_SIZE, Update, sample_index
from gradlab.frameworks.tree import leaves

_LARGEST_WHOLE = 1 << 20  # elements, for a weight that cannot be sampled because its state has another shape
_KERNEL_CHOICES = ("fused", "foreach", "capturable")


def loss_scale() -> float:
    """The scale of the gradient scaler that is calling the optimizer, if there is one."""
    owners = (
        frame.f_locals.get("self")
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "step"
    )
    return next((owner.get_scale() for owner in owners if isinstance(owner, torch.amp.GradScaler)), 1.0)


def shadow_step(optimizer: Any, dtype: np.dtype | None, options: dict[str, Any]) -> dict[int, Update]:
    """Return the simulated update of each weight, by id. Without a dtype, the step uses the real dtypes."""
    shadow = object.__new__(type(optimizer))
    shadow.state, shadow.param_groups = defaultdict(dict), []
    twins: dict[int, Any] = {}
    # L-BFGS takes all weights as one vector. Only its first move needs no further pass of the model.
    joint = isinstance(optimizer, torch.optim.LBFGS)
    options = {"max_iter": 1, "line_search_fn": None} | options if joint else options
    if joint and sum(param.numel() for param in optimizer.param_groups[0]["params"]) > _LARGEST_WHOLE:
        raise ValueError(f"its step cannot be sampled, and it has more than {_LARGEST_WHOLE:,} weights.")
    with torch.no_grad():
        for group in optimizer.param_groups:
            made = {
                id(param): twin
                for param in group["params"]
                if (twin := _twin(param, optimizer, shadow, dtype, joint)) is not None
            }
            plain = {key: False for key in _KERNEL_CHOICES if dtype is not None and key in group}
            shadow.param_groups.append(group | plain | options | {"params": list(made.values())})
            twins |= made
        _copy_attributes(optimizer, shadow, twins)
        scale: Any = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales for itself
        for twin in twins.values() if scale is not None else ():
            twin.grad = twin.grad / scale.to(twin.device)
        before = _on_host({key: _tensors(shadow, twin) for key, twin in twins.items()})
        with _unnoticed(twins.values()):
            _without_hooks(type(optimizer).step)(shadow, *[lambda: torch.zeros(())] * joint)
        after = _on_host({key: _tensors(shadow, twin) for key, twin in twins.items()})
    return {
        key: Update(before[key].pop(None), after[key].pop(None), before[key], after[key]) for key in twins
    }


def _without_hooks(step: Any) -> Any:
    return step.__wrapped__ if getattr(step, "hooked", False) else step


@contextmanager
def _unnoticed(weights: Iterable[torch.Tensor]) -> Iterator[None]:
    """Restore the random generators afterwards, because an optimizer may draw noise."""
    gpus, before = {weight.get_device() for weight in weights if weight.is_cuda}, host_state()
    try:
        with private_run(), torch.random.fork_rng(gpus):
            yield
    finally:
        set_host_state(before)


def _copy_attributes(optimizer: Any, shadow: Any, twins: dict[int, Any]) -> None:
    """Copy attributes so that the simulated optimizer refers to none of the real weights or state."""
    left_out = ("state", "param_groups", "step", "grad_scale", "found_inf")
    attributes: dict[str, Any] = {
        key: OrderedDict() if key.endswith("_hooks") else var
        for key, var in vars(optimizer).items()
        if key not in left_out
    }
    inner = leaves(attributes, (torch.optim.Optimizer, torch.nn.Module))
    if others := [type(other).__name__ for other in inner.values() if other is not optimizer]:
        raise ValueError(
            f"replaying its step would modify the {others[0]} inside it. Watch a plain optimizer."
        )
    pairs = [
        (optimizer, shadow),
        (optimizer.state, shadow.state),
        (optimizer.param_groups, shadow.param_groups),
        *zip(optimizer.param_groups, shadow.param_groups, strict=True),
    ]
    vars(shadow).update(copy.deepcopy(attributes, twins | {id(real): twin for real, twin in pairs}))


def _twin(
    weight: torch.Tensor, optimizer: Any, shadow: Any, dtype: np.dtype | None, joint: bool
) -> torch.Tensor | None:
    if (weight.grad is None and not joint) or not (weight.is_floating_point() and local(weight).numel()):
        return None
    state = optimizer.state.get(weight, {})
    sampled = not joint and all(
        not torch.is_tensor(value) or value.ndim == 0 or value.shape == weight.shape
        for value in state.values()
    )
    if not sampled and math.prod(weight.shape) > _LARGEST_WHOLE:
        return None
    index = sample_index(local(weight).shape, SAMPLE_SIZE) if sampled else ...

    def take(value: Any) -> Any:
        if isinstance(value, list):
            return [take(item) for item in value]
        if not torch.is_tensor(value):
            return copy.deepcopy(value)
        if value.is_sparse:
            return take(value.to_dense()).to_sparse(value.sparse_dim())
        if value.ndim == 0 and weight.ndim:  # a count of steps
            return value.clone() if dtype is None else value.to("cpu", copy=True)
        part = local(value).detach()[index].clone(memory_format=torch.contiguous_format)
        return part if dtype is None or not part.is_floating_point() else part.cpu().to(torch_dtype(dtype))

    twin = take(weight).requires_grad_()
    twin.grad = take(weight.grad)
    shadow.state[twin].update({key: take(value) for key, value in state.items()})
    return twin


def _tensors(shadow: Any, twin: torch.Tensor) -> dict[Any, torch.Tensor]:
    """A weight's state tensors by name, and the weight itself under the key None."""
    state = shadow.state[twin].items()
    return {None: twin} | {
        key: value
        for key, value in state
        if torch.is_tensor(value) and value.ndim and value.is_floating_point()
    }


def _on_host(tables: dict[int, dict[Any, torch.Tensor]]) -> dict[int, dict[Any, np.ndarray]]:
    """Copy tensors to the host, with one transfer for each device and dtype."""
    groups = defaultdict(list)
    for key, table in tables.items():
        for name, tensor in table.items():
            groups[tensor.device, tensor.dtype].append((key, name, tensor.to_dense()))
    arrays: dict[int, dict[Any, Any]] = {key: dict.fromkeys(table) for key, table in tables.items()}
    for group in groups.values():
        flat, start = array_of(torch.cat([tensor.reshape(-1) for *_, tensor in group]).cpu()), 0
        for key, name, tensor in group:
            arrays[key][name] = flat[start : (start := start + tensor.numel())].reshape(tensor.shape)
    return arrays
