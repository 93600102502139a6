"""Let the GPU take a bad update back by itself, so that the host need not wait to hear of it."""

from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks

from gradlab.backend.devices import on_device
from gradlab.backend.torch_bridge import PLAIN, shares_memory
from gradlab.frameworks.modules import is_from
from gradlab.kernels.gpu import kernel_named
from gradlab.kernels.launcher import Launcher
from gradlab.kernels.routines import Launch, Routine

_LARGEST = 1 << 29  # bytes. Copying more would take the GPU longer than waiting for the host does
_SPAN, _THREADS = 1 << 16, 256  # of a block
Numbers = tuple[int, ...]


def is_busy(weight: torch.Tensor) -> bool:
    return not torch.cuda.current_stream(weight.device).query()


def guard_step(optimizer: Any, buffers: list[torch.Tensor], earlier: list[torch.Tensor]) -> "Guard | None":
    kind, weights = type(optimizer), [it for group in optimizer.param_groups for it in group["params"]]
    is_stock = is_from("torch.optim", kind) and kind is not torch.optim.LBFGS
    overheard = _global_optimizer_post_hooks or len(optimizer._optimizer_step_post_hooks) > 1
    if (
        not is_stock
        or overheard
        or not (weights[0].is_cuda and shares_memory(weights[0]) and is_busy(weights[0]))
    ):
        return None
    weights = [weight for weight in weights if weight.grad is not None]
    if not weights or sum(weight.nbytes for weight in weights) > _LARGEST:
        return None
    state = [
        it for entry in optimizer.state.values() for it in entry.values() if isinstance(it, torch.Tensor)
    ]
    counts = [it for it in state if it.is_cpu and not it.ndim]
    tensors = weights + [it for it in state if it.ndim or not it.is_cpu]
    index = weights[0].get_device()
    if not all(_is_one_span(it, index) for it in (*tensors, *buffers)) or list(map(_layout, buffers)) != list(
        map(_layout, earlier)
    ):
        return None
    try:
        fits = sum(tensor.nbytes for tensor in tensors) <= _LARGEST
        return Guard(optimizer, tensors, counts, buffers, earlier) if fits else None
    except torch.OutOfMemoryError:
        return None


class Guard:
    def __init__(
        self,
        optimizer: Any,
        tensors: list[torch.Tensor],
        counts: list[torch.Tensor],
        buffers: list[torch.Tensor],
        earlier: list[torch.Tensor],
    ) -> None:
        self._optimizer, self._counts = optimizer, counts
        self._state = {weight: dict(entry) for weight, entry in optimizer.state.items()}
        self._groups = [dict(group) for group in optimizer.param_groups]
        self._counted = torch.stack(counts) if counts else torch.empty(0)
        index = tensors[0].get_device()
        self._stepped = _Spans.of(index, _addresses(tensors), None, _sizes(tensors))
        self._buffers = _Spans.of(index, _addresses(buffers), _addresses(earlier), _sizes(buffers))
        # It lasts only for the step, when the activations have made room.
        self._copy: Any = tensors[0].new_empty(self._stepped.size, dtype=torch.uint8)
        self._stepped.copy(self._copy.data_ptr(), False, 0, 0, 0.0)

    def settle(self, figures: torch.Tensor, limit: float) -> None:
        verdict = figures.data_ptr(), figures.numel(), limit
        self._stepped.copy(self._copy.data_ptr(), True, *verdict)
        self._buffers.copy(0, True, *verdict)
        self._copy = None

    @torch.no_grad()
    def undo(self) -> None:
        if self._copy is not None:  # the step raised
            self._stepped.copy(self._copy.data_ptr(), True, 0, 0, 0.0)
        for count, value in zip(self._counts, self._counted, strict=True):
            count.copy_(value)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)
        for group, options in zip(self._optimizer.param_groups, self._groups, strict=False):
            group.update(options)


class _Spans:
    """The table of cuda/copy_unless.cu."""

    def __init__(self, index: int, live: Numbers, kept: Numbers | None, sizes: Numbers) -> None:
        """With no addresses in `kept`, the copies lie in a row."""
        *offsets, self.size = accumulate((size + -size % 16 for size in sizes), initial=0)
        rows = [
            (here + start, there + start, min(_SPAN, size - start))
            for here, there, size in zip(live, kept or offsets, sizes, strict=True)
            for start in range(0, size, _SPAN)
        ]
        self._table = torch.tensor(rows, dtype=torch.int64, device=f"cuda:{index}")
        arguments = self._table.data_ptr(), "base", "back", "figures", "count", "limit"
        launch = Launch(kernel_named("copy_unless", THREADS=_THREADS), len(rows), _THREADS, arguments)
        with on_device(f"cuda:{index}"):
            self._launcher = Launcher(Routine((launch,) if rows else ()), "base back figures count", "limit")

    @classmethod
    @lru_cache(8)
    def of(cls, index: int, live: Numbers, kept: Numbers | None, sizes: Numbers) -> "_Spans":
        return cls(index, live, kept, sizes)

    def copy(self, base: int, back: bool, figures: int, count: int, limit: float) -> None:
        stream = torch.cuda.current_stream(self._launcher.device).cuda_stream
        self._launcher(stream, 0, base, back, figures, count, limit)


def _is_one_span(tensor: torch.Tensor, index: int) -> bool:
    if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.get_device() != index:
        return False
    return tensor.is_contiguous() or (
        tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    )


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.nbytes, tensor.stride(), tensor.get_device()


def _addresses(tensors: list[torch.Tensor]) -> Numbers:
    return tuple(map(torch.Tensor.data_ptr, tensors))


def _sizes(tensors: list[torch.Tensor]) -> Numbers:
    return tuple(tensor.nbytes for tensor in tensors)
