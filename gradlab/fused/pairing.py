"""Fuse a norm with the activation that its parent is about to call. Every other call runs it alone.

The norm returns a `Pending`, which the parent's own code adds a residual to and hands to the activation. So
each module stays what it was, and is called as it was.
"""

import itertools
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradlab.fused.activations import as_activation
from gradlab.fused.sites import Site, sites_of
from gradlab.kernels.activations import IDENTITY, Activation

_FUNCTIONS = {
    function: Activation(name)
    for name in ("relu", "leaky_relu", "elu", "gelu", "silu", "mish", "sigmoid", "tanh")
    for owner in (F, torch)
    if (function := getattr(owner, name, None)) and function not in (F.sigmoid, F.tanh)
}
_ADDITIONS = {"add", "__add__", "__radd__"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OVERRIDES = {"forward", "_call_impl"}
# The frames between a module's caller and its `forward`. A hook adds another, and then nothing is fused.
_PLUMBING = {"Module._call_impl", "Module._wrapped_call_impl", "_calling.<locals>.call"}
Normalize = Callable[[Activation, Tensor | None], Tensor]  # given the activation, and a residual


def kernel_of(follower: Any) -> Activation | None:
    """If it is one of PyTorch's own activations, and nobody observes it."""
    if not isinstance(follower, nn.Module):
        return next((kernel for function, kernel in _FUNCTIONS.items() if function is follower), None)
    state = vars(follower)
    is_stock = type(follower).__module__ == "torch.nn.modules.activation" and _OVERRIDES.isdisjoint(state)
    if not is_stock or any(map(state.get, _HOOKS)) or state.get("_compiled_call_impl"):
        return None
    try:
        return as_activation(follower)
    except (TypeError, ValueError):
        return None


def follower_at(site: Site, parent: nn.Module, scope: dict[str, Any]) -> Any:
    if site.activation[0] == "self":
        return parent._modules.get(site.activation[1]) if len(site.activation) == 2 else None
    found = scope.get(site.activation[0])
    for name in site.activation[1:]:
        found = getattr(found, name, None)
    return found


def follower_in(chain: nn.Module, norm: nn.Module) -> Any:
    """In a `Sequential`, if the norm is in it only once."""
    layers = [*chain._modules.values(), None]
    return layers[layers.index(norm) + 1] if layers.count(norm) == 1 else None


def can_add(kernel: Activation) -> bool:
    """With a residual, backward has only the result to take the activation's gradient from."""
    return kernel.name == "relu" or (kernel.name == "leaky_relu" and kernel.parameter > 0)


@lru_cache(4096)
def _site_at(code: CodeType, instruction: int) -> Site | None:
    _, line, _, column = next(itertools.islice(code.co_positions(), instruction // 2, None))
    return sites_of(code).get((line, column))


def coming(norm: nn.Module, frame: FrameType | None) -> tuple[Activation, bool] | None:
    """The activation that the norm's caller applies next, and whether it adds something first.

    `frame` is that of the caller of the norm's `forward`.
    """
    while frame and frame.f_code.co_qualname in _PLUMBING:
        frame = frame.f_back
    if frame is None or sys.gettrace():  # in a debugger, the user may look at the norm's result
        return None
    if frame.f_code is nn.Sequential.forward.__code__:
        chain = frame.f_locals["self"]
        kernel = (
            kernel_of(follower_in(chain, norm)) if type(chain).__iter__ is nn.Sequential.__iter__ else None
        )
        return (kernel, False) if kernel else None
    if not (site := _site_at(frame.f_code, frame.f_lasti)):
        return None
    # With gradients on, changing a norm's input is an error in PyTorch too. Otherwise it is allowed.
    if site.waits and not torch.is_grad_enabled():
        return None
    parent = frame.f_locals["self"]
    if getattr(parent, "_modules", {}).get(site.norm) is not norm:
        return None
    kernel = kernel_of(follower_at(site, parent, frame.f_globals))
    return (kernel, site.adds) if kernel and (can_add(kernel) or not site.adds) else None


class Pending:
    """A norm's result that is computed when the activation asks for it."""

    __slots__ = ("_activation", "_adds", "_input", "_normalize", "_residual", "_version")

    def __init__(self, normalize: Normalize, input: Tensor, activation: Activation, adds: bool) -> None:
        self._normalize, self._input, self._activation, self._adds = normalize, input, activation, adds
        self._residual: Tensor | None = None
        self._version = None if input.is_inference() else input._version

    def _compute(self, activation: Activation) -> Tensor:
        if self._version not in (None, None if self._input.is_inference() else self._input._version):
            raise RuntimeError(
                "A norm's input was changed in place before its residual was added, so `fused.swap` cannot "
                "fuse them. Compute the residual first, or do not change that tensor in place."
            )
        return self._normalize(activation, self._residual)

    def _takes(self, other: Any) -> bool:
        x = self._input
        if not (self._adds and type(other) in (Tensor, nn.Parameter)):
            return False
        return (other.shape, other.stride(), other.dtype, other.device) == (
            x.shape,
            x.stride(),
            x.dtype,
            x.device,
        )

    def _with(self, residual: Tensor) -> "Pending":
        self._residual, self._adds = residual, False
        return self

    def __add__(self, other: Any) -> Any:
        other = other._compute(IDENTITY) if isinstance(other, Pending) else other
        return self._with(other) if self._takes(other) else self._compute(IDENTITY) + other

    def __radd__(self, other: Any) -> Any:
        return self._with(other) if self._takes(other) else other + self._compute(IDENTITY)

    def __iadd__(self, other: Any) -> Any:
        other = other._compute(IDENTITY) if isinstance(other, Pending) else other
        return self._with(other) if self._takes(other) else self._compute(IDENTITY).add_(other)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in _ADDITIONS:  # of a tensor on the left
            return args[1].__radd__(args[0])
        return args[0]._compute(args[0]._activation)
