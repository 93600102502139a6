"""Weights that a tensor subclass keeps in a packed form, such as int8 with scales."""

import math
from collections.abc import Callable

import torch

from gradlab.backend.torch_bridge import FLOAT8, is_wrapper

# A subclass implements only the ops that its layers need.
_READERS: list[Callable[[torch.Tensor], torch.Tensor]] = [
    lambda it: it.dequantize(),
    lambda it: torch.zeros(it.shape, dtype=it.dtype, device=it.device) + it,
    lambda it: torch.nn.functional.linear(torch.eye(it.shape[-1], dtype=it.dtype, device=it.device), it).T,
]


@torch.no_grad()
def unpacked(weight: torch.Tensor) -> torch.Tensor | None:
    """The values that it stands for, as a plain tensor."""
    for read in _READERS:
        try:
            values = read(weight)
        except Exception:
            continue
        if not is_wrapper(values) and values.shape == weight.shape and values.is_floating_point():
            return (
                values.detach().to(weight.dtype if weight.is_floating_point() else values.dtype).contiguous()
            )
    return None


@torch.no_grad()
def relative_step(weight: torch.Tensor) -> float:
    """The largest gap between two neighbouring values of its format, as a share of its largest value."""
    parts = [it for it in vars(weight).values() if isinstance(it, torch.Tensor) and not is_wrapper(it)]
    codes = max(parts, key=torch.numel, default=None)
    if codes is None or codes.is_floating_point():
        return torch.finfo(codes.dtype).eps if codes is not None and codes.dtype in FLOAT8 else 0.0
    levels = 2.0 ** (8 * codes.nbytes / weight.numel())
    if codes.numel() == weight.numel():  # four bits may be kept in a byte
        levels = min(levels, 2.0 ** math.ceil(math.log2(int(codes.max()) - int(codes.min()) + 2)))
    return 2 / max(levels - 2, 1)
