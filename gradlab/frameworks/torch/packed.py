"""Weights that a tensor subclass keeps in a packed form, such as int8 with scales."""

import math
from collections.abc import Callable

import torch

from gradlab.backend.torch_bridge import FLOAT8, is_wrapper

# A subclass implements only the ops that its layers need, so these are tried in turn.
_READERS: list[Callable[[torch.Tensor], torch.Tensor]] = [
    lambda w: w.dequantize(),
    lambda w: torch.zeros(w.shape, dtype=w.dtype, device=w.device) + w,
    lambda w: torch.nn.functional.linear(torch.eye(w.shape[-1], dtype=w.dtype, device=w.device), w).T,
]


@torch.no_grad()
def unpacked(weight: torch.Tensor) -> torch.Tensor | None:
    """The dequantised values as a plain tensor, or None if they cannot be read."""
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
    parts = [
        part for part in vars(weight).values() if isinstance(part, torch.Tensor) and not is_wrapper(part)
    ]
    codes = max(parts, key=torch.numel, default=None)
    if codes is None or codes.is_floating_point():
        return torch.finfo(codes.dtype).eps if codes is not None and codes.dtype in FLOAT8 else 0.0
    levels = 2.0 ** (8 * codes.nbytes / weight.numel())
    if codes.numel() == weight.numel():  # four bits may be kept in a byte
        levels = min(levels, 2.0 ** math.ceil(math.log2(int(codes.max()) - int(codes.min()) + 2)))
    return 2 / max(levels - 2, 1)
