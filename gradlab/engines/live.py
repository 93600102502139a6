"""What watching a live training loop asks of a framework."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

Module: TypeAlias = Any
Tensor: TypeAlias = Any


class Live(Protocol):
    def unwrapped(self, model: Module) -> Module:
        """The model inside a wrapper for distributed training."""

    def environment(self, model: Module) -> dict[str, str]:
        """The versions, the device and the switches that bear on a run's numbers."""

    def in_backward(self) -> bool: ...

    def copy(self, tensor: Tensor) -> Tensor:
        """A copy with no history."""

    def copies(self, tensors: list[Tensor], into: list[Tensor] | None = None) -> list[Tensor]:
        """`into` offers an earlier result to write over."""

    def on_gradient_tensor(self, tensor: Tensor, receive: Callable[[Tensor], object]) -> None:
        """Call `receive` with the gradient of the value that `tensor` has now."""

    def shares_stream(self, tensor: Tensor) -> bool:
        """Whether work that is queued on the tensor's array is sure to run before the framework's next op."""

    def peak(self, tensor: Tensor) -> Any:
        """Its greatest value, or NaN. It may stay on the device."""

    def norm(self, grads: list[Any]) -> Any:
        """The norm of them all. It may stay on the device."""

    def peak_and_norm(self, values: list[Tensor], norms: list[Any]) -> tuple[float, float]:
        """The greatest of `values` (NaN or Inf if any is NaN) and the sum of `norms`, in one read."""

    @property
    def keeps_own_gradients(self) -> bool:
        """Whether `after_backward` works, and finds this process's gradients unaveraged in `.grad`."""

    def after_backward(self, hook: Callable[[], None]) -> None:
        """Call `hook` when the backward pass that is running ends."""

    def before_step(self, optimizer: Any, hook: Callable[[bool], None]) -> Callable[[], None]:
        """Call `hook(skipping)` before each step. Returns a function that undoes this."""

    def share(self, number: int, device: str) -> tuple[list[int], int]:
        """Every process's number, and this one's rank."""
