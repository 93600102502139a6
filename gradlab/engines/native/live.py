"""What watching a live training loop asks of gradlab's own core."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradlab import nn
from gradlab.autograd import Tensor
from gradlab.autograd.function import unwrap
from gradlab.backend.devices import Array, on_device
from gradlab.kernels.cast import widen
from gradlab.kernels.layout import copy_of
from gradlab.kernels.statistics import queue_value_statistics


class NativeLive:
    keeps_own_gradients = False

    def unwrapped(self, model: nn.Module) -> nn.Module:
        return model

    def environment(self, model: nn.Module) -> dict[str, str]:
        return {"device": next((str(it.device) for it in model.parameters()), "cpu")}

    def in_backward(self) -> bool:
        return False

    def copy(self, tensor: Tensor) -> Tensor:
        return Tensor(copy_of(tensor.data))

    def copies(self, tensors: list[Tensor], into: list[Tensor] | None = None) -> list[Tensor]:
        return [self.copy(tensor) for tensor in tensors]

    def on_gradient_tensor(self, tensor: Tensor, receive: Callable[[Tensor], object]) -> None:
        def hand_over(grad: Array) -> None:
            receive(Tensor(grad))

        tensor.register_hook(hand_over)

    def shares_stream(self, tensor: Tensor) -> bool:
        return True

    def peak(self, tensor: Tensor) -> Array:
        with on_device(tensor.device), np.errstate(all="ignore"):
            return widen(tensor.data).max()

    def norm(self, grads: list[Any]) -> float:
        queued = [queue_value_statistics(unwrap(grad)) for grad in grads]
        sizes = [read() for read in queued]
        return math.sqrt(sum(math.inf if size.nans or size.infs else size.squares for size in sizes))

    def peak_and_norm(self, values: list[Tensor], norms: list[float]) -> tuple[float, float]:
        peaks = [float(self.peak(value)) for value in values if value.size]
        return float(np.max([0.0, *peaks])), sum(norms)

    def after_backward(self, hook: Callable[[], None]) -> None:
        raise NotImplementedError("gradlab's backward has no such hook; see keeps_own_gradients.")

    def before_step(self, optimizer: Any, hook: Callable[[bool], None]) -> Callable[[], None]:
        step = optimizer.step

        def watched_step() -> Any:
            hook(False)
            return step()

        optimizer.step = watched_step
        return partial(delattr, optimizer, "step")

    def share(self, number: int, device: str) -> tuple[list[int], int]:
        return [number], 0
