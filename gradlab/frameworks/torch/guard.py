"""Snapshots of tensors, with which the GPU can undo a non-finite update while the host runs ahead."""

from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks

from gradlab.frameworks.modules import is_from
from gradlab.frameworks.torch.tensor_table import TensorTable
from gradlab.frameworks.training import Guard

_nbytes = attrgetter("nbytes")
_LARGEST = 1 << 29  # bytes. Copying more would take the GPU longer than waiting for the host does


class TorchSnapshot:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors, self._table = tensors, TensorTable.of(tensors)
        if self._table:
            self._flat = self._table.save()
        else:
            self._tensors = [tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
            self._copies = [tensor.detach().clone() for tensor in self._tensors]

    def pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        values = self._table.unpack(self._flat, self._tensors) if self._table else self._copies
        return [
            (tensor, torch.nn.Parameter(value, tensor.requires_grad) if _is_parameter(tensor) else value)
            for tensor, value in zip(self._tensors, values, strict=True)
        ]

    def restore_unless_finite(self, flag: torch.Tensor) -> None:
        table = TensorTable.of(self._tensors)  # rebuilt, because the model may have resized a buffer
        if table and self._table and table.offsets is self._table.offsets:
            table.restore_unless_finite(self._flat, flag)

    @property
    def is_on_gpu(self) -> bool:
        return self._table is not None or not self._tensors


def _is_parameter(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter


def is_busy(weight: torch.Tensor) -> bool:
    return not torch.cuda.current_stream(weight.device).query()


@cache
def _has_room(device: torch.device, size: int) -> bool:
    """Whether there is enough memory to keep the snapshot during the next forward pass."""
    return size <= _LARGEST and 4 * size < torch.cuda.mem_get_info(device)[0]


def guard_step(optimizer: Any, weights: list[torch.Tensor], buffers: list[Any], squares: Any) -> Guard | None:
    kind = type(optimizer)
    is_stock = is_from("torch.optim", kind) and kind is not torch.optim.LBFGS
    hooks = (*_global_optimizer_post_hooks.values(), *optimizer._optimizer_step_post_hooks.values())
    is_observed = not all(is_from("gradlab", hook) for hook in hooks)  # a hook would see the bad update
    if not (is_stock and weights and weights[0].is_cuda) or is_observed:
        return None
    if not all(snapshot.is_on_gpu for snapshot in buffers) or not is_busy(weights[0]):
        return None
    if not _has_room(weights[0].device, sum(map(_nbytes, weights))):
        return _gate(optimizer, buffers, squares)
    counts, state = list[torch.Tensor](), list[torch.Tensor]()
    for entry in optimizer.state.values():
        for value in entry.values():
            if isinstance(value, torch.Tensor):
                (counts if value.is_cpu and not value.ndim else state).append(value)
    table = TensorTable.of(weights + state)
    if not table or not _has_room(weights[0].device, int(table.offsets[-1])):
        return _gate(optimizer, buffers, squares)
    return TorchGuard(optimizer, table, weights, counts, buffers)


def _gate(optimizer: Any, buffers: list[TorchSnapshot], squares: Any) -> "FusedGate | None":
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    is_free = not hasattr(optimizer, "found_inf") and getattr(squares, "is_cuda", False)
    return FusedGate(optimizer, buffers, squares) if is_fused and is_free else None


class FusedGate:
    """Makes a fused optimizer skip its step if a flag on the GPU is set, as it does for a gradient scaler."""

    keeps_weights = False

    def __init__(self, optimizer: Any, buffers: list[TorchSnapshot], squares: torch.Tensor) -> None:
        self._optimizer, self._buffers, self._squares = optimizer, buffers, squares
        optimizer.found_inf = (~squares.isfinite()).float()

    def settle(self, flag: torch.Tensor) -> None:
        self.undo()
        for snapshot in reversed(self._buffers):
            snapshot.restore_unless_finite(self._squares)

    def pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return []

    def undo(self) -> None:
        vars(self._optimizer).pop("found_inf", None)


class TorchGuard:
    keeps_weights = True

    def __init__(
        self,
        optimizer: Any,
        table: TensorTable,
        weights: list[torch.Tensor],
        counts: list[torch.Tensor],
        buffers: list[TorchSnapshot],
    ) -> None:
        self._optimizer, self._weights, self._counts, self._buffers = optimizer, weights, counts, buffers
        self._state = [(weight, entry.copy()) for weight, entry in optimizer.state.items()]
        self._counted = torch.stack(counts) if counts else torch.empty(0)
        self._table, self._flat = table, table.save()

    def settle(self, flag: torch.Tensor) -> None:
        self._table.restore_unless_finite(self._flat, flag)
        for snapshot in reversed(self._buffers):
            snapshot.restore_unless_finite(flag)

    def pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        values = self._table.unpack(self._flat, self._weights)
        return [(w, torch.nn.Parameter(value)) for w, value in zip(self._weights, values, strict=False)]

    @torch.no_grad()
    def undo(self) -> None:
        for count, value in zip(self._counts, self._counted, strict=True):
            count.copy_(value)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)
