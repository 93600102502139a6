"""Statistics of PyTorch's tensors, computed without waiting for the device."""

import math
from collections import defaultdict
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from gradlab.frameworks.torch.sharding import local
from gradlab.frameworks.torch.tensor_table import TensorTable
from gradlab.frameworks.training import Reading, Scalar, Squares, sample_index

_sample_index = lru_cache(1024)(sample_index)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values, as a dense tensor of real numbers."""
    tensor = local(tensor.detach())
    if tensor.is_nested or tensor.layout is not torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _widest(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if tensor.is_cpu or tensor.is_cuda else torch.float32


class TorchFigures:
    @torch.no_grad()
    def squares(self, tensors: list[torch.Tensor]) -> Squares:
        if not tensors:
            return Squares(0.0, list)
        if not (table := TensorTable.of(tensors)):
            tensors = list(map(_real, tensors))
            table = TensorTable.of(tensors)
        if table and table.all_floats:
            sums, blocks = table.squares(), table.blocks

            def each() -> list[float]:
                on_host = sums.tolist()
                return [sum(on_host[start:end]) for start, end in pairwise(blocks)]

            return Squares(sums.sum(), each)
        squares = _norms(tensors, torch.float32).square()
        if not squares.isfinite().all():  # large values overflow in the sum
            squares = _norms(tensors, _widest(squares)).square()
        return Squares(squares.sum(), squares.tolist)

    def peak(self, tensor: torch.Tensor) -> Scalar:
        return values.amax() if (values := _real(tensor)).numel() else 0.0

    def checksum(self, tensor: torch.Tensor) -> Scalar:
        values = _real(tensor)
        half = values[: (len(values) + 1) // 2] if values.ndim else values
        return half.sum(dtype=torch.float32 if half.is_floating_point() and half.itemsize < 4 else None)

    def samples(self, tensors: list[torch.Tensor], size: int) -> list[np.ndarray]:
        groups: dict[Any, dict[int, torch.Tensor]] = defaultdict(dict)  # one read for each device and dtype
        for position, tensor in enumerate(tensors):
            values = _real(tensor.to_dense() if tensor.is_sparse else tensor)
            groups[values.device, values.dtype][position] = values[_sample_index(values.shape, size)].ravel()
        found: dict[int, np.ndarray] = {}
        for group in groups.values():
            flat = np.from_dlpack(torch.cat(list(group.values())).cpu().double())
            ends = np.cumsum([len(part) for part in group.values()])
            found |= zip(group, np.split(flat, ends[:-1]), strict=True)
        return [found[position] for position in range(len(tensors))]

    def read(self, scalars: list[Scalar]) -> Reading:
        waiting = [n for n, value in enumerate(scalars) if isinstance(value, torch.Tensor) and value.is_cuda]
        if not waiting:
            numbers = [_number(value) for value in scalars]
            return Reading(lambda: numbers)
        device = scalars[waiting[0]].device
        stacked = torch.stack([local(scalars[n]).to(device, torch.float64) for n in waiting])
        on_host = stacked.to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(device).record_event()

        def wait() -> list[float]:
            arrival.synchronize()
            arrived = dict(zip(waiting, on_host.tolist(), strict=True))
            return [arrived[n] if n in arrived else _number(value) for n, value in enumerate(scalars)]

        return Reading(wait, is_ready=False)

    def on_token_weights(self, loss: torch.Tensor, receive: Any) -> list[Any]:
        nodes: list[Any] = [loss.grad_fn]
        for node in nodes:  # breadth first, and only near the loss
            if node is not None and node.name().startswith("NllLoss"):
                return [node.register_prehook(_counter(node, receive))]
            nodes += [parent for parent, _ in node.next_functions] if node and len(nodes) < 32 else []
        return []


def _counter(node: Any, receive: Any) -> Any:
    reduction = ("none", "mean", "sum")[node._saved_reduction]
    # Under checkpointing, reading a saved tensor would run the forward pass again.
    is_plain = getattr(node._raw_saved_total_weight, "unpack_hook", None) is None
    total = node._saved_total_weight.detach() if is_plain else math.nan

    def count(gradients: tuple[Any, ...]) -> None:
        if (gradient := gradients[0]) is not None:
            weight = gradient.detach().abs().amax()
            tokens = gradient.count_nonzero() if reduction == "none" else total
            receive(tokens, weight / tokens if reduction == "mean" else weight)

    return count


def _number(value: Scalar) -> float:
    return float(local(value).item() if isinstance(value, torch.Tensor) else value)


def _norms(tensors: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    dtype = torch.float64 if any(tensor.dtype is torch.float64 for tensor in tensors) else dtype
    norms = torch._foreach_norm(tensors, 2, dtype)
    return torch.stack([norm.to(norms[0].device) for norm in norms]).to(_widest(norms[0]))
