"""Stochastic gradient descent."""

from collections.abc import Iterable
from typing import Any

from gradlab.backend.devices import Array
from gradlab.optim.optimizer import Optimizer


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    Args:
        params: The parameters, as from `model.parameters()`, or a list of dicts with "params" and their own
            options.
        lr: The learning rate.
        momentum: The decay rate of the momentum buffer, such as 0.9.
        dampening: The share of each gradient that is left out of the momentum buffer.
        weight_decay: The strength of the L2 penalty.
        nesterov: Whether to use Nesterov momentum.

    Example:
        >>> w = nn.Parameter([1.0])
        >>> (2 * w).backward()
        >>> gl.optim.SGD([w], lr=0.25).step()
        >>> w.item()
        0.5
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov=True needs a momentum, such as 0.9, and no dampening.")
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )

    def update(self, weights: Array, grad: Array, state: dict[str, Any], group: dict[str, Any]) -> None:
        if group["weight_decay"]:
            grad = grad + group["weight_decay"] * weights
        if momentum := group["momentum"]:
            if "momentum_buffer" in state:
                state["momentum_buffer"] *= momentum
                state["momentum_buffer"] += (1 - group["dampening"]) * grad if group["dampening"] else grad
            else:
                state["momentum_buffer"] = grad.copy()
            grad = (
                grad + momentum * state["momentum_buffer"] if group["nesterov"] else state["momentum_buffer"]
            )
        weights -= group["lr"] * grad
