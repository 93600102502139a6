"""What watching a live training loop asks of a framework."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

Module: TypeAlias = Any
Tensor: TypeAlias = Any
SAMPLE_SIZE = 1 << 14  # elements of a weight


@dataclass(frozen=True)
class Update:
    """An optimizer's step on a sample of one weight."""

    before: np.ndarray
    after: np.ndarray
    state_before: dict[str, np.ndarray]
    state_after: dict[str, np.ndarray]

    @property
    def change(self) -> np.ndarray:
        return self.after.astype(np.float64) - self.before.astype(np.float64)


def sample_index(shape: Sequence[int], size: int) -> Any:
    """Evenly spread elements, about so many, with every axis kept."""
    steps = [1] * len(shape)
    while (
        math.prod(lengths := [-(-length // step) for length, step in zip(shape, steps, strict=True)]) > size
    ):
        steps[lengths.index(max(lengths))] *= 2
    return tuple(slice(None, None, step) for step in steps) or ...


def optimized_weights(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Reading(NamedTuple):
    wait: Callable[
        [], tuple[float, float]
    ]  # for the peak and the norm, and not for work that was queued later
    on_device: Any = None


class Guard(Protocol):
    def settle(self, figures: Any, limit: float) -> None:
        """After the step. The device undoes it if a `Reading` is not finite, or has a norm above `limit`."""

    def undo(self) -> None:
        """The host's part of that, such as the counts of steps."""


class Live(Protocol):
    def call_attribute(self, module: Module) -> str:
        """The attribute that calling a module goes through."""

    def is_compiling(self) -> bool:
        """Whether a compiled wrapper is calling."""

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]: ...

    def shadow_step(
        self, optimizer: Any, dtype: np.dtype | None, options: dict[str, Any]
    ) -> dict[int, Update]:
        """Its next step on samples, by the id of each weight: in a dtype, or as it will be taken."""

    def gradient_scales(self, optimizer: Any) -> tuple[float, float]:
        """Within a step: the loss scale, and the part of it that has been taken out of the gradients."""

    def restore(self, tensor: Tensor, value: Tensor) -> None: ...

    def unwrapped(self, model: Module) -> Module:
        """The model inside a wrapper for distributed training."""

    def replicated(self, model: Module) -> Module | None:
        """The model inside a wrapper that runs copies of it in threads. None for any other module."""

    def is_sharded(self, model: Module) -> bool: ...

    def whole(self, tensor: Tensor) -> Tensor:
        """Put together from its shards, if it has any. Every process must call this."""

    def gathered(self, model: Module, keep: bool = True) -> Module:
        """A sharded model as a plain one on the host, and if it is heavy, on disk.

        Every process must call this; one may `keep` it.
        """

    def on_own_gradients(self, model: Module, receive: Callable[[Any], None]) -> list[Any]:
        """Hand over each weight's gradient before any averaging. Returns the handles, a growing list."""

    def environment(self, model: Module) -> dict[str, str]:
        """The versions, the device and the switches that bear on a run's numbers."""

    def in_backward(self) -> bool: ...

    def copy(self, tensor: Tensor) -> Tensor:
        """A copy with no history."""

    def copies(self, tensors: list[Tensor], into: list[Tensor] | None = None) -> list[Tensor]:
        """`into` offers an earlier result to write over."""

    def on_gradient_tensor(self, tensor: Tensor, receive: Callable[[Tensor], object]) -> list[Any]:
        """Call `receive` with the gradient of the value that `tensor` has now. Returns the hooks' handles."""

    def shares_stream(self, tensor: Tensor) -> bool:
        """Whether work that is queued on the tensor's array is sure to run before the framework's next op."""

    def norm(self, grads: list[Any]) -> Any:
        """The norm of them all. It may stay on the device."""

    def peak_and_norm(self, values: list[Tensor], norm: Any) -> Reading:
        """Ask for the greatest of `values` (NaN or Inf if any is NaN), and for a result of `norm`."""

    @property
    def keeps_own_gradients(self) -> bool:
        """Whether `after_backward` works, and finds this process's gradients unaveraged in `.grad`."""

    @property
    def is_distributed(self) -> bool: ...

    def after_backward(self, hook: Callable[[], None]) -> None:
        """Call `hook` when the backward pass that is running ends."""

    def before_step(self, optimizer: Any, hook: Callable[[bool, bool], None]) -> Callable[[], None]:
        """Call `hook(skipping, again)` before each step, and `again` after each further call of its closure.

        Returns a function that undoes this.
        """

    def before_updates(
        self, step: Callable[[list[Tensor]], None], zero_grad: Callable[[], None]
    ) -> AbstractContextManager[Any]:
        """Call `step(weights)` before any optimizer updates its weights, and `zero_grad()` before any
        reset.
        """

    def after_step(self, optimizer: Any, hook: Callable[[], None]) -> Callable[[], None]: ...

    def guard_step(self, optimizer: Any, buffers: list[Tensor], earlier: list[Tensor]) -> Guard | None:
        """For the coming step. None unless the device is behind, and sure to be able to take it back."""

    def share(self, number: int, device: str) -> tuple[list[int], int]:
        """Every process's number, and this one's rank."""
