"""Ops that have no float64 kernel, implemented with ops that have one."""

import itertools
from collections.abc import Callable
from typing import Any

import torch


def _grouped_product(
    a: torch.Tensor,
    b: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> torch.Tensor:
    """`offs` ends each group along the axis that a 2-D operand shares among the groups."""
    if offs is None:
        return a @ b
    groups = [slice(*bounds) for bounds in itertools.pairwise([0, *offs.tolist()])]
    if a.ndim == b.ndim:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    result = a.new_zeros(a.shape[-2], b.shape[-1])
    for index, group in enumerate(groups):
        if a.ndim == 2:
            result[group] = a[group] @ b[index]
        else:
            result[:, group] = a[index] @ b[:, group]
    return result


def _scaled_product(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: Any = None,
    *_: Any,
    **__: Any,
) -> torch.Tensor:
    """With one scale for each operand, or for each of its rows or columns."""
    product = (a * scale_a) @ (b * scale_b)
    return product if bias is None else product + bias


WIDE_TWINS: dict[str, Callable[..., Any]] = {"grouped_mm": _grouped_product, "scaled_mm": _scaled_product}
