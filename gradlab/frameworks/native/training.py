"""What watching a live training loop asks of gradlab's own core."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from gradlab import nn
from gradlab.autograd import Tensor
from gradlab.autograd.function import unwrap
from gradlab.backend.devices import Array, is_array, on_device
from gradlab.frameworks.redirect import preceded, redirected
from gradlab.frameworks.training import SAMPLE_SIZE, Reading, Update, optimized_weights, sample_index
from gradlab.kernels.cast import cast, widen
from gradlab.kernels.layout import converted, copy_of
from gradlab.optim.optimizer import Optimizer
from gradlab.stats.statistics import queue_value_statistics


class NativeLive:
    keeps_own_gradients = is_distributed = False

    def unwrapped(self, model: nn.Module) -> nn.Module:
        return model

    def replicated(self, model: nn.Module) -> None:
        return None

    def call_attribute(self, module: nn.Module) -> str:
        return "_call_impl"

    def is_compiling(self) -> bool:
        return False

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def shadow_step(
        self, optimizer: Any, dtype: np.dtype | None, options: dict[str, Any]
    ) -> dict[int, Update]:
        updates = {}
        for group in optimizer.param_groups:
            for weight in (it for it in group["params"] if it.grad is not None):
                take = partial(_sample, sample_index(weight.shape, SAMPLE_SIZE), dtype)
                state = {
                    key: take(it) if is_array(it) else it
                    for key, it in optimizer.state.get(weight, {}).items()
                }
                before, earlier = (
                    take(weight.data),
                    {key: it.copy() for key, it in state.items() if is_array(it)},
                )
                wide = widen(before).copy()
                with np.errstate(all="ignore"):
                    optimizer.update(wide, cast(take(weight.grad.data), wide.dtype), state, group | options)
                later = {key: it for key, it in state.items() if is_array(it)}
                updates[id(weight)] = Update(before, cast(wide, before.dtype), earlier, later)
        return updates

    def gradient_scales(self, optimizer: Any) -> tuple[float, float]:
        return 1.0, 1.0

    def restore(self, tensor: Tensor, value: Tensor) -> None:
        tensor.data = value.data

    def is_sharded(self, model: nn.Module) -> bool:
        return False

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def gathered(self, model: nn.Module, keep: bool = True) -> nn.Module:
        return model

    def on_own_gradients(self, model: nn.Module, receive: Callable[[Any], None]) -> list[Any]:
        return [
            parameter.register_hook(receive) for parameter in model.parameters() if parameter.requires_grad
        ]

    def environment(self, model: nn.Module) -> dict[str, str]:
        return {"device": next((str(parameter.device) for parameter in model.parameters()), "cpu")}

    def in_backward(self) -> bool:
        return False

    def copy(self, tensor: Tensor) -> Tensor:
        return Tensor(copy_of(tensor.data))

    def copies(self, tensors: list[Tensor], into: list[Tensor] | None = None) -> list[Tensor]:
        return [self.copy(tensor) for tensor in tensors]

    def on_gradient_tensor(self, tensor: Tensor, receive: Callable[[Tensor], object]) -> list[Any]:
        def hand_over(grad: Array) -> None:
            receive(Tensor(grad))

        return [tensor.register_hook(hand_over)]

    def shares_stream(self, tensor: Tensor) -> bool:
        return True

    def peak(self, tensor: Tensor) -> Array:
        with on_device(tensor.device), np.errstate(all="ignore"):
            return widen(tensor.data).max()

    def norm(self, grads: list[Any]) -> float:
        queued = [queue_value_statistics(unwrap(grad)) for grad in grads]
        sizes = [read() for read in queued]
        return math.sqrt(sum(math.inf if size.nans or size.infs else size.squares for size in sizes))

    def peak_and_norm(self, values: list[Tensor], norm: float) -> Reading:
        peaks = [float(self.peak(value)) for value in values if value.size]
        return Reading(lambda: (float(np.max([0.0, *peaks])), norm))

    def after_backward(self, hook: Callable[[], None]) -> None:
        raise NotImplementedError("gradlab's backward has no such hook; see keeps_own_gradients.")

    def before_step(self, optimizer: Any, hook: Callable[[bool, bool], None]) -> Callable[[], None]:
        step = optimizer.step

        def watched_step() -> Any:
            hook(False, False)
            return step()

        optimizer.step = watched_step
        return partial(delattr, optimizer, "step")

    def before_updates(
        self, step: Callable[[list[Tensor]], None], zero_grad: Callable[[], None]
    ) -> AbstractContextManager[Any]:
        return redirected(
            preceded(Optimizer, "step", lambda optimizer: step(optimized_weights(optimizer)))
            | preceded(Optimizer, "zero_grad", lambda _: zero_grad())
            | preceded(nn.Module, "zero_grad", lambda _: zero_grad())
        )

    def after_step(self, optimizer: Any, hook: Callable[[], None]) -> Callable[[], None]:
        return lambda: None  # no step is guarded, so each is checked before it is taken

    def guard_step(self, optimizer: Any, buffers: list[Tensor], earlier: list[Tensor]) -> None:
        return None

    def share(self, number: int, device: str) -> tuple[list[int], int]:
        return [number], 0


def _sample(index: Any, dtype: np.dtype | None, array: Array) -> np.ndarray:
    return converted(array[index], "cpu", dtype, copy=True)
