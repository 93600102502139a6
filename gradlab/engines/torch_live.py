"""What watching a live training loop asks of PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch


class TorchLive:
    def unwrapped(self, model: torch.nn.Module) -> torch.nn.Module:
        return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model

    @torch.no_grad()
    def copies(
        self, tensors: list[torch.Tensor], into: list[torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
        fits = into is not None and [(it.shape, it.dtype) for it in into] == [
            (it.shape, it.dtype) for it in tensors
        ]
        copies = into if fits and into else [torch.empty_like(tensor) for tensor in tensors]
        for dtype in {tensor.dtype for tensor in tensors}:  # one launch for all of a type
            pairs = [pair for pair in zip(copies, tensors, strict=True) if pair[0].dtype == dtype]
            torch._foreach_copy_([copy for copy, _ in pairs], [tensor for _, tensor in pairs])
        return copies

    @torch.no_grad()
    def norm(self, grads: list[torch.Tensor]) -> torch.Tensor:
        dense = [grad._values() if grad.is_sparse else grad for grad in grads] or [torch.zeros(())]
        wide = torch.float64 if any(grad.dtype == torch.float64 for grad in dense) else torch.float32
        norms = list(torch._foreach_norm(dense, 2, wide))
        if len({grad.device for grad in dense}) > 1:
            norms = [norm.to(norms[0].device) for norm in norms]
        return torch.stack(norms).double().norm()

    @torch.no_grad()
    def peak_and_norm(self, values: list[torch.Tensor], norms: list[torch.Tensor]) -> tuple[float, float]:
        # A mask of −inf in an output is normal; a loss of −inf shows in the gradients.
        peaks = [value.max().double() for value in values if value.numel()]
        figures = [it.to((peaks + norms)[0].device) for it in peaks + norms]
        read = np.array(torch.stack(figures).tolist() if figures else [])
        return float(read[: len(peaks)].max(initial=0.0)), float(read[len(peaks) :].sum())

    @property
    def keeps_own_gradients(self) -> bool:
        return not (torch.distributed.is_available() and torch.distributed.is_initialized())

    def after_backward(self, hook: Callable[[], None]) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(hook)

    def before_step(self, optimizer: Any, hook: Callable[[bool], None]) -> Callable[[], None]:
        # A gradient scaler calls a fused optimizer even for a step that it skips.
        return optimizer.register_step_pre_hook(
            lambda it, *_: hook(bool(getattr(it, "found_inf", False)))
        ).remove

    def share(self, number: int, device: str) -> tuple[list[int], int]:
        group = torch.distributed
        if self.keeps_own_gradients:
            return [number], 0
        numbers = torch.zeros(group.get_world_size(), dtype=torch.int32, device=device)
        numbers[group.get_rank()] = number
        group.all_reduce(numbers)
        return numbers.tolist(), group.get_rank()
