"""What every optimizer shares: parameter groups, state, and an update that is rounded once."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gradlab.autograd import Tensor
from gradlab.autograd.writes import mark_written
from gradlab.backend.devices import Array, is_array, on_device, to_device
from gradlab.kernels.cast import cast, widen
from gradlab.nn.arguments import within


class Optimizer:
    """Base class for optimizers. A subclass defines `update`.

    Half-precision parameters get float32 state, because Adam's squared gradients underflow in float16.

    Args:
        params: The parameters, as from `model.parameters()`, or a list of dicts with "params" and their own
            options.
        **defaults: The options of each parameter group that does not set its own.

    Example:
        >>> class SignSGD(gl.optim.Optimizer):
        ...     def update(self, weights, grad, state, group):
        ...         weights -= group["lr"] * np.sign(grad)
        >>> w = nn.Parameter([1.0])
        >>> (3 * w).backward()
        >>> SignSGD([w], lr=0.5).step()
        >>> w.item()
        0.5
    """

    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        if isinstance(params, Tensor) or hasattr(params, "parameters"):
            raise TypeError("An optimizer takes a list of parameters, such as model.parameters().")
        self.defaults = defaults
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Tensor, dict[str, Any]] = {}
        params = list(params)
        if not params:
            raise ValueError(
                "The optimizer got no parameters. Pass model.parameters() of a model that has some."
            )
        for group in params if isinstance(params[0], dict) else [{"params": params}]:
            self.add_param_group(group)

    def add_param_group(self, group: dict[str, Any]) -> None:
        """Add `group`: a dict with "params", and any options that differ from the defaults."""
        params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        if not all(isinstance(param, Tensor) and param.is_leaf for param in params):
            raise TypeError("An optimizer can update only gradlab tensors that are not the result of an op.")
        if any(set(params) & set(other["params"]) for other in self.param_groups):
            raise ValueError("A parameter is in two groups, so it would be updated twice. Keep it in one.")
        group = self.defaults | group | {"params": list(dict.fromkeys(params))}
        for name in group.keys() & {"lr", "momentum", "eps", "weight_decay"}:
            group[name] = within(name, group[name], 0)
        self.param_groups.append(group)

    def zero_grad(self) -> None:
        """Set every parameter's `.grad` to None."""
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    @np.errstate(all="ignore")
    def step(self) -> None:
        """Update, in place, every parameter that has a gradient."""
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    with on_device(device := param.device):
                        self._step(param, group, device)

    def _step(self, param: Tensor, group: dict[str, Any], device: str) -> None:
        stored, state = param.data, self.state.setdefault(param, {})
        weights = widen(stored)
        for name, value in state.items():  # the model may have been moved since the last step
            if is_array(value):
                state[name] = cast(to_device(value, device), weights.dtype)
        self.update(weights, cast(param.grad.data, weights.dtype), state, group)
        if weights is not stored:
            stored[...] = cast(weights, stored.dtype)
        mark_written(stored, "optimizer.step()")

    def update(self, weights: Array, grad: Array, state: dict[str, Any], group: dict[str, Any]) -> None:
        """Update one parameter's `weights` and `state` in place, with the options in `group`.

        `weights` and `grad` are raw arrays in at least float32. `grad` must not be modified.
        """
        raise NotImplementedError
