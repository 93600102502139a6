"""Determine whether a layer's gradient comes entirely from autograd's built-in rules.

If so, no rule of the user's can be wrong, and the most expensive check can be skipped.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradlab.frameworks.protocols import OpHooks
from gradlab.frameworks.torch.ops import flat

_HARMLESS = (bool, int, str, torch.dtype, torch.device, torch.layout, type(None))


class AuditMode(TorchFunctionMode):
    """Detects any call that takes the value of a tracked tensor out of the graph."""

    def __init__(self, hooks: OpHooks) -> None:
        super().__init__()
        self.hooks = hooks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.hooks.paused or self.hooks.phase == "backward" or not self.hooks.pure:
            return result
        name = getattr(func, "__name__", "")
        shape_only = name.endswith("_like") or (name.startswith("new_") and name != "new_tensor")
        tracked = any(
            isinstance(value, torch.Tensor) and value.requires_grad
            for value in flat((args, [*kwargs.values()]))
        )
        if (
            tracked
            and not shape_only
            and (name in ("data_ptr", "__set__") or any(map(_escapes, flat(result))))
        ):
            self.hooks.pure = False
        if name == "__setitem__" and not torch.is_grad_enabled():
            self.hooks.pure = False
        return result


def _escapes(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return (value.is_floating_point() or value.is_complex()) and not (
            value.requires_grad and torch.is_grad_enabled()
        )
    return not isinstance(value, _HARMLESS)
