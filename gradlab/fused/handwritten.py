"""Hand-written RMSNorm classes, as transformers' models have, on gradlab's kernel."""

import copy
import dis
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradlab.fused import functions
from gradlab.kernels.activations import IDENTITY

_SCALES = (1e-4, 1.0, 1e4)  # the smallest shows where the epsilon is added


def epsilon_of(module: nn.Module) -> str | None:
    """The attribute that holds it, if the module computes an RMSNorm."""
    state, forward = vars(module), type(module).forward
    names = [name for name, value in state.items() if "eps" in name and type(value) is float]
    has_parts = list(module._parameters) == ["weight"] and not (module._buffers or module._modules)
    if not has_parts or len(names) != 1 or "forward" in state or not _is_straight(forward):
        return None
    weight = module._parameters["weight"]
    is_plain = type(weight) is nn.Parameter and weight.ndim == 1 and weight.is_floating_point()
    return names[0] if is_plain and _agrees(module, names[0]) else None


def _is_straight(forward: Any) -> bool:
    """With one argument and no branch, a few inputs show all that it does."""
    code = getattr(forward, "__code__", None)
    if code is None or code.co_argcount != 2 or code.co_kwonlyargcount or code.co_flags & 0b1100:
        return False
    changes = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR")
    return not any(op.opcode in dis.hasjrel or op.opname in changes for op in dis.get_instructions(code))


def _agrees(module: nn.Module, epsilon: str) -> bool:
    """On a copy with other weights: values and gradients, in each rank, mode and precision."""
    twin, generator = copy.copy(module), torch.Generator().manual_seed(0)
    vars(twin).update({k: copy.copy(v) for k, v in vars(module).items() if isinstance(v, list | dict | set)})
    width, eps = len(module._parameters["weight"]), getattr(module, epsilon)  # type: ignore[arg-type]

    def drawn(*shape: int) -> Tensor:
        return torch.randn(*shape, width, generator=generator, device="cpu", dtype=torch.float32) + 0.5

    cases = zip(_SCALES, ((3,), (2, 3), (2, 3, 2)), strict=True)
    with (
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        for twin.training, (scale, shape) in zip((True, False, True), cases, strict=True):
            weight = twin._parameters["weight"] = nn.Parameter(drawn())
            x, dy = (scale * drawn(*shape)).requires_grad_(), drawn(*shape)
            try:
                results = type(module).forward(twin, x), F.rms_norm(x, [width], weight, eps)
                mine, stock = ([y, *torch.autograd.grad(y, (x, weight), dy)] for y in results)
                twin._parameters["weight"] = nn.Parameter(weight.bfloat16())
                keeps_dtype = type(module).forward(twin, x.bfloat16()).dtype == torch.bfloat16
            except Exception:  # it is something else
                return False
            pairs = zip(mine, stock, strict=True)
            if not (
                keeps_dtype
                and all(a.shape == b.shape and (a - b).norm() <= 1e-5 * b.norm() for a, b in pairs)
            ):
                return False
    return True


@cache
def fused_class(original: Any, epsilon: str) -> type:
    """A subclass, so that whatever looks for the original class still finds it."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        weight, x = self.weight, hidden_states
        # With two dtypes, the classes differ in the dtype of their result.
        if x.dtype != weight.dtype or x.shape[-1:] != weight.shape or not (x.is_cuda or x.is_cpu):
            return original.forward(self, x)
        spec = "rms", getattr(self, epsilon), 1, IDENTITY.name, IDENTITY.parameter
        return functions.normalize(x, weight, None, spec, None, None)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (original, epsilon), *original.__reduce_ex__(self, max(protocol, 2))[2:]

    forward.__code__ = forward.__code__.replace(  # it may be called by keyword
        co_varnames=("self", original.forward.__code__.co_varnames[1], *forward.__code__.co_varnames[2:])
    )
    return type(original.__name__, (original,), {"forward": forward, "__reduce_ex__": reduce})


def _blank(original: type, epsilon: str) -> nn.Module:
    return object.__new__(fused_class(original, epsilon))
