"""What watching a live training loop asks of gradlab's own core."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradlab import nn
from gradlab.autograd import Tensor
from gradlab.autograd.function import unwrap
from gradlab.engines.layout import copy_of
from gradlab.kernels.cast import widen
from gradlab.kernels.statistics import value_statistics


class NativeLive:
    keeps_own_gradients = False

    def unwrapped(self, model: nn.Module) -> nn.Module:
        return model

    def copies(self, tensors: list[Tensor], into: list[Tensor] | None = None) -> list[Tensor]:
        return [Tensor(copy_of(tensor.data)) for tensor in tensors]

    def norm(self, grads: list[Any]) -> float:
        sizes = [value_statistics(unwrap(grad)) for grad in grads]
        return math.sqrt(sum(math.inf if size.nans or size.infs else size.squares for size in sizes))

    def peak_and_norm(self, values: list[Tensor], norms: list[float]) -> tuple[float, float]:
        peaks = [float(widen(value.data).max()) for value in values if value.size]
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
