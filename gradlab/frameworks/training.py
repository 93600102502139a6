"""The interface that a framework implements for `gl.watch`."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gradlab.frameworks.events import LoopListener, OpListener

Module: TypeAlias = Any
Tensor: TypeAlias = Any
Scalar: TypeAlias = Any  # a float, or a scalar that is still on its device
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
    """An index that selects about the given number of evenly spread elements, and keeps every axis."""
    steps = [1] * len(shape)
    while (
        math.prod(lengths := [-(-length // step) for length, step in zip(shape, steps, strict=True)]) > size
    ):
        steps[lengths.index(max(lengths))] *= 2
    return tuple(slice(None, None, step) for step in steps) or ...


def optimized_weights(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Squares(NamedTuple):
    """Sums of squares of some tensors. They are finite if the tensors are."""

    total: Scalar
    each: Callable[[], list[float]]  # waits for the device


class Reading(NamedTuple):
    wait: Callable[[], list[float]]  # for these numbers, and not for work that was queued later
    is_ready: bool = True


class Snapshot(Protocol):
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor, and the value that it had."""


class Guard(Snapshot, Protocol):
    """A snapshot of the weights, taken before an update whose NaN check is deferred."""

    # If False, it holds no weights, and only prevents non-finite gradients from being applied.
    keeps_weights: bool

    def settle(self, flag: Scalar) -> None:
        """Call after the step.

        If `flag` is not finite, the device restores the weights, state and buffers.
        """

    def undo(self) -> None:
        """Restore the state that is kept on the host, such as the step counts."""


class OpRecorder(Protocol):
    def start(self) -> None: ...

    def stop(self) -> None: ...


class Peers(Protocol):
    """The processes of a distributed job."""

    rank: int
    size: int

    def all_watch(self) -> bool: ...

    def post(self, key: str, value: Any) -> None: ...

    def take(self, key: str, rank: int, seconds: float = 0) -> Any:
        """Return what that rank posted, or None on timeout. Only one process may take it."""

    def meet(self, key: str, value: Any, seconds: float) -> list[Any] | None:
        """Exchange values with all processes. Returns None if one does not arrive in time."""

    def add_up(self, value: Scalar) -> Scalar:
        """Sum over all processes. This is a collective, so every process must call it."""

    def is_replicated(self, model: Module, name: str, weight: Tensor) -> bool | None:
        """Whether every process should hold the same values. None if only the values can tell."""


class Live(Protocol):
    optimizer_type: type

    # Models

    def call_attribute(self, module: Module) -> str:
        """The attribute that calling a module goes through."""

    def unwrapped(self, model: Module) -> Module:
        """The model inside a wrapper for distributed training."""

    def replicated(self, model: Module) -> Module | None:
        """The model inside a wrapper that runs copies of it in threads. None for any other module."""

    def innermost(self, model: Module) -> Module:
        """The model inside all wrappers that only distribute or compile it."""

    def is_redirected(self, module: Module) -> bool:
        """Whether calling it runs a method other than `forward`, or is a replica's call."""

    def is_sharded(self, model: Module) -> bool: ...

    def steps_with_peers(self, model: Module) -> bool:
        """Whether each process updates only its share of the weights."""

    def whole(self, tensor: Tensor) -> Tensor:
        """Assemble a tensor from its shards, if it has any. Every process must call this."""

    def gathered(self, model: Module, keep: bool = True) -> Module:
        """A sharded model as a plain one on the host, and if it is heavy, on disk.

        Every process must call this; one may `keep` it.
        """

    def environment(self, model: Module) -> dict[str, str]:
        """The versions, the device and the settings that affect a run's results."""

    def peers(self) -> Peers | None:
        """None outside a distributed job."""

    # Events

    def listening(self, listener: LoopListener) -> AbstractContextManager[Any]: ...

    def op_recorder(self, listener: OpListener) -> OpRecorder: ...

    def before_updates(
        self, step: Callable[[list[Tensor]], None], zero_grad: Callable[[], None]
    ) -> AbstractContextManager[Any]:
        """Call `step(weights)` before any optimizer updates its weights, and `zero_grad()` before any
        reset.
        """

    def in_backward(self) -> bool: ...

    def is_capturing(self) -> bool:
        """Whether GPU work is being recorded into a graph, and not run."""

    def on_gradient_tensor(self, tensor: Tensor, receive: Callable[[Tensor], object]) -> list[Any]:
        """Call `receive` with the gradient of the value that `tensor` has now. Returns the hooks' handles."""

    def on_token_weights(self, loss: Tensor, receive: Callable[[Scalar, Scalar], None]) -> list[Any]:
        """In backward, call `receive(tokens, weight of each)` for the cross-entropy that `loss` comes
        from.
        """

    # Optimizers

    def stepping_optimizers(self, optimizer: Any) -> list[Any]:
        """The optimizers that take its steps, including itself, as far as `listening` can see them."""

    def shadow_step(
        self, optimizer: Any, dtype: np.dtype | None, options: dict[str, Any]
    ) -> dict[int, Update]:
        """Simulate the next step on samples, in the given dtype or the real ones.

        Returns updates by weight id.
        """

    def gradient_scales(self, optimizer: Any) -> tuple[float, float]:
        """Within a step: the loss scale, and the part of it that has been taken out of the gradients."""

    def guard_step(
        self, optimizer: Any, weights: list[Tensor], buffers: list[Snapshot], squares: Scalar
    ) -> Guard | None:
        """Return a guard for the next step, or None unless the device is busy and can certainly undo the
        step.
        """

    # Tensors. Only `samples`, `Squares.each` and `Reading.wait` wait for the device.

    def copy(self, tensor: Tensor) -> Tensor:
        """A copy with no history."""

    def snapshot(self, tensors: list[Tensor]) -> Snapshot: ...

    def restore(self, tensor: Tensor, value: Tensor) -> None: ...

    def shares_stream(self, tensor: Tensor) -> bool:
        """Whether work that is queued on the tensor's array is sure to run before the framework's next op."""

    def squares(self, tensors: list[Tensor]) -> Squares: ...

    def peak(self, tensor: Tensor) -> Scalar:
        """The greatest value, or NaN if there is one."""

    def checksum(self, tensor: Tensor) -> Scalar:
        """A number that is equal for equal tensors, and almost always differs if their rows are reordered."""

    def samples(self, tensors: list[Tensor], size: int) -> list[np.ndarray]:
        """About `size` elements of each, in float64. Tensors of one shape give the same elements."""

    def read(self, scalars: list[Scalar]) -> Reading: ...
