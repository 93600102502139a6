"""Support for `gl.watch` in gradlab's own core."""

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
from gradlab.frameworks.native import events
from gradlab.frameworks.redirect import preceded, redirected
from gradlab.frameworks.training import SAMPLE_SIZE, Reading, Squares, Update, optimized_weights, sample_index
from gradlab.kernels.cast import cast, widen
from gradlab.kernels.layout import converted, copy_of
from gradlab.optim.optimizer import Optimizer
from gradlab.stats.statistics import queue_value_statistics


class NativeLive:
    optimizer_type: type = Optimizer
    listening = staticmethod(events.audience.listening)
    op_recorder = staticmethod(events.NativeOpRecorder)

    def unwrapped(self, model: nn.Module) -> nn.Module:
        return model

    def replicated(self, model: nn.Module) -> None:
        return None

    def call_attribute(self, module: nn.Module) -> str:
        return "_call_impl"

    def innermost(self, model: nn.Module) -> nn.Module:
        return model

    def is_redirected(self, module: nn.Module) -> bool:
        return False

    def steps_with_peers(self, model: nn.Module) -> bool:
        return False

    def peers(self) -> None:
        return None

    def is_capturing(self) -> bool:
        return False

    def stepping_optimizers(self, optimizer: Any) -> list[Any]:
        return [optimizer] * isinstance(optimizer, Optimizer)

    def shadow_step(
        self, optimizer: Any, dtype: np.dtype | None, options: dict[str, Any]
    ) -> dict[int, Update]:
        updates = {}
        for group in optimizer.param_groups:
            for weight in (param for param in group["params"] if param.grad is not None):
                take = partial(_sample, sample_index(weight.shape, SAMPLE_SIZE), dtype)
                state = {
                    key: take(value) if is_array(value) else value
                    for key, value in optimizer.state.get(weight, {}).items()
                }
                before, earlier = (
                    take(weight.data),
                    {key: value.copy() for key, value in state.items() if is_array(value)},
                )
                wide = widen(before).copy()
                with np.errstate(all="ignore"):
                    optimizer.update(wide, cast(take(weight.grad.data), wide.dtype), state, group | options)
                later = {key: value for key, value in state.items() if is_array(value)}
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

    def environment(self, model: nn.Module) -> dict[str, str]:
        return {"device": next((str(parameter.device) for parameter in model.parameters()), "cpu")}

    def in_backward(self) -> bool:
        return False

    def copy(self, tensor: Tensor) -> Tensor:
        return Tensor(copy_of(tensor.data))

    def snapshot(self, tensors: list[Tensor]) -> "_Snapshot":
        return _Snapshot((tensor, self.copy(tensor)) for tensor in tensors)

    def on_gradient_tensor(self, tensor: Tensor, receive: Callable[[Tensor], object]) -> list[Any]:
        def hand_over(grad: Array) -> None:
            receive(Tensor(grad))

        return [tensor.register_hook(hand_over)]

    def shares_stream(self, tensor: Tensor) -> bool:
        return True

    def on_token_weights(self, loss: Tensor, receive: Any) -> list[Any]:
        return []  # gradlab's own losses are not followed token by token

    def peak(self, tensor: Tensor) -> Array:
        with on_device(tensor.device), np.errstate(all="ignore"):
            return widen(tensor.data).max() if tensor.size else 0.0

    def checksum(self, tensor: Tensor) -> Array:
        with on_device(tensor.device), np.errstate(all="ignore"):
            return widen(tensor.data[: (len(tensor) + 1) // 2] if tensor.shape else tensor.data).sum()

    def squares(self, tensors: list[Tensor]) -> Squares:
        queued = [queue_value_statistics(unwrap(tensor)) for tensor in tensors]
        sizes = [read() for read in queued]
        each = [math.inf if size.nans or size.infs else size.squares for size in sizes]
        return Squares(sum(each), lambda: each)

    def samples(self, tensors: list[Tensor], size: int) -> list[np.ndarray]:
        return [_sample(sample_index(t.shape, size), np.dtype(np.float64), t.data).ravel() for t in tensors]

    def read(self, scalars: list[Any]) -> Reading:
        numbers = [float(unwrap(value)) for value in scalars]
        return Reading(lambda: numbers)

    def before_updates(
        self, step: Callable[[list[Tensor]], None], zero_grad: Callable[[], None]
    ) -> AbstractContextManager[Any]:
        return redirected(
            preceded(Optimizer, "step", lambda optimizer: step(optimized_weights(optimizer)))
            | preceded(Optimizer, "zero_grad", lambda _: zero_grad())
            | preceded(nn.Module, "zero_grad", lambda _: zero_grad())
        )

    def guard_step(self, optimizer: Any, weights: list[Tensor], buffers: list[Any], squares: Any) -> None:
        return None  # each step is checked before it is taken


class _Snapshot(list[tuple[Tensor, Tensor]]):
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        return self


def _sample(index: Any, dtype: np.dtype | None, array: Array) -> np.ndarray:
    return converted(array[index], "cpu", dtype, copy=True)
