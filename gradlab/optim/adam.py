"""Adam and its relatives."""

import math
from collections.abc import Iterable
from typing import Any

from gradlab.backend.devices import Array, namespace
from gradlab.optim.optimizer import Optimizer


class Adam(Optimizer):
    """Adam, which scales each update by a running average of the squared gradient.

    Args:
        params: The parameters, as from `model.parameters()`, or a list of dicts with "params" and their own
            options.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator of the update.
        weight_decay: The strength of the L2 penalty.
        decoupled_weight_decay: Whether to shrink the weights directly, as `AdamW` does.

    Example:
        >>> w = nn.Parameter([1.0])
        >>> (2 * w).backward()
        >>> gl.optim.Adam([w], lr=0.1).step()
        >>> round(w.item(), 4)
        0.9
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        decoupled_weight_decay: bool = False,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers, each at least 0 and below 1, not {betas!r}.")
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def update(self, weights: Array, grad: Array, state: dict[str, Any], group: dict[str, Any]) -> None:
        xp, (beta1, beta2) = namespace(weights), group["betas"]
        if not state:
            state.update(step=0, exp_avg=xp.zeros_like(weights), exp_avg_sq=xp.zeros_like(weights))
        if group["decoupled_weight_decay"]:
            weights *= 1 - group["lr"] * group["weight_decay"]
        elif group["weight_decay"]:
            grad = grad + group["weight_decay"] * weights
        state["step"] += 1
        state["exp_avg"] += (1 - beta1) * (grad - state["exp_avg"])
        state["exp_avg_sq"] *= beta2
        state["exp_avg_sq"] += (1 - beta2) * grad * grad
        rate = group["lr"] / (1 - beta1 ** state["step"])
        weights -= rate * state["exp_avg"] / self._scale(xp.sqrt(state["exp_avg_sq"]), state["step"], group)

    def _scale(self, root: Array, step: int, group: dict[str, Any]) -> Array:
        """What the mean gradient is divided by."""
        return root / math.sqrt(1 - group["betas"][1] ** step) + group["eps"]


class AdamW(Adam):
    """Adam with decoupled weight decay.

    Args:
        params: The parameters, as from `model.parameters()`, or a list of dicts with "params" and their own
            options.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator of the update.
        weight_decay: Each step multiplies the weights by `1 - lr * weight_decay`.

    Example:
        >>> w = nn.Parameter([1.0])
        >>> (2 * w).backward()
        >>> gl.optim.AdamW([w], lr=0.1).step()
        >>> round(w.item(), 4)
        0.899
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, decoupled_weight_decay=True)


class RAdam(Adam):
    """Rectified Adam, which uses plain momentum until its variance estimate is reliable.

    Args:
        params: The parameters, as from `model.parameters()`, or a list of dicts with "params" and their own
            options.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator of the update.
        weight_decay: The strength of the L2 penalty.
        decoupled_weight_decay: Whether to shrink the weights directly, as `AdamW` does.

    Example:
        >>> w = nn.Parameter([1.0])
        >>> (2 * w).backward()
        >>> gl.optim.RAdam([w], lr=0.1).step()
        >>> round(w.item(), 4)
        0.8
    """

    def _scale(self, root: Array, step: int, group: dict[str, Any]) -> Array:
        beta2 = group["betas"][1]
        correction, limit = 1 - beta2**step, 2 / (1 - beta2) - 1
        samples = limit - 2 * step * beta2**step / correction
        if samples <= 5:
            return 1.0
        rectifier = (samples - 4) * (samples - 2) * limit / ((limit - 4) * (limit - 2) * samples)
        return (root + group["eps"]) / math.sqrt(rectifier * correction)
