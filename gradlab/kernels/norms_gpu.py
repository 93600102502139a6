"""Launchers of the norm kernels. norms.py checks the arguments and is the interface."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gradlab.backend import cuda
from gradlab.backend.devices import Array, namespace
from gradlab.backend.dtypes import widened
from gradlab.kernels.gpu import C_TYPES, SOURCES, packed, untranspose
from gradlab.kernels.tiling import Sets, plan

if TYPE_CHECKING:
    from gradlab.kernels.norms import Norm, Stats


def forward(x: Array, weight: Array, bias: Array, norm: Norm, stats: Stats) -> Array:
    """Fills in `stats`, unless they are fixed."""
    sets, order = _sets(x, norm, stats.fixed)
    x = packed(x.transpose(order))
    y = namespace(x).empty(x.shape, x.dtype)
    plan(sets, x.dtype, cuda.current_card(), 1).launch(
        "norm_forward",
        y,
        x,
        *_operands(weight, bias, norm, stats),
        **_settings(x, weight, bias, norm, stats),
    )
    return untranspose(y, order)


def backward(
    x: Array, dy: Array, weight: Array, bias: Array, norm: Norm, stats: Stats
) -> tuple[Array, Array, Array]:
    xp, wide = namespace(x), widened(x.dtype)
    dweight, dbias = (None if like is None else xp.empty(like.shape, like.dtype) for like in (weight, bias))
    learns = weight is not None or bias is not None
    sets, order = _sets(x, norm, stats.fixed)
    tiles = plan(sets, x.dtype, cuda.current_card(), 2, learns and sets.layout == "ROWS")
    settings = _settings(x, weight, bias, norm, stats)

    outer, channels, inner = {
        "ROWS": (tiles.teams, sets.length, 1),
        "GROUPS": (sets.count // sets.groups, sets.groups * sets.segments, tiles.strips),
        "PLANES": (sets.count // sets.groups, sets.groups, 1),
        "COLUMNS": (1, sets.length, 1),
    }[sets.layout]
    partials = xp.empty((outer, channels, inner, 2), wide) if learns else None
    x, dy = packed(x.transpose(order)), packed(dy.transpose(order))
    dx = xp.empty(x.shape, x.dtype)
    operands = _operands(weight, bias, norm, stats)
    tiles.launch("norm_backward", dx, partials, x, dy, *operands, wide.type(1 / stats.count), **settings)

    if learns:
        # Enough blocks to fill the card, if there are many terms; neighbouring channels share a sector.
        threads = 1024 if outer * inner >= 256 else 128
        width = 1 if inner > 1 else min(32, 1 << max(0, channels.bit_length() - 8))
        kernel = cuda.kernel(
            SOURCES / "sum_partials.cu", T=C_TYPES[wide], PARAMETER=settings["PARAMETER"], THREADS=threads
        )
        sizes = map(np.int64, (outer, channels, inner))
        cuda.launch(kernel, -(-channels // width), threads, dweight, dbias, partials, *sizes, np.int32(width))
    return untranspose(dx, order), dweight, dbias


def update_running(mean: Array, var: Array, stats: Stats, momentum: float, unbias: float) -> None:
    running = packed(mean), packed(var)
    kernel = cuda.kernel(
        SOURCES / "update_running.cu", RUNNING=C_TYPES[mean.dtype], MEASURED=C_TYPES[stats.mean.dtype]
    )
    sizes = np.int64(stats.mean.size // mean.size), np.int64(mean.size)
    factors = np.float64(momentum), np.float64(unbias)
    cuda.launch(kernel, -(-mean.size // 128), 128, *running, stats.mean, stats.var, *sizes, *factors)
    for given, updated in zip((mean, var), running, strict=True):
        if updated is not given:
            given[...] = updated


def _sets(x: Array, norm: Norm, fixed: bool) -> tuple[Sets, tuple[int, ...]]:
    """The norm's sets, and the order of axes in which the kernel reads `x`."""
    samples, groups, channels, positions = norm.layout(x.shape)
    order = tuple(range(x.ndim))
    if norm.kind in ("layer", "rms"):
        return Sets("ROWS", samples, channels), order
    if norm.kind != "batch" and not fixed:
        layout: Any = "GROUPS" if channels > 1 else "PLANES"
        return Sets(layout, samples * groups, positions, channels, groups=groups), order
    channels_last = (0, *order[2:], 1)
    if positions == 1 or (groups > 1 and x.transpose(channels_last).flags.c_contiguous):
        return Sets("COLUMNS", 1, groups, samples * positions), channels_last
    return Sets("PLANES", groups, positions, samples, interleaved=True, groups=groups), order


def _operands(weight: Array, bias: Array, norm: Norm, stats: Stats) -> tuple[Any, ...]:
    scalar = stats.var.dtype.type
    return (
        packed(weight),
        packed(bias),
        stats.mean,
        stats.var,
        scalar(norm.eps),
        scalar(norm.activation.parameter),
    )


def _settings(x: Array, weight: Array, bias: Array, norm: Norm, stats: Stats) -> dict[str, Any]:
    return {
        "PARAMETER": C_TYPES[next(array for array in (weight, bias, x) if array is not None).dtype],
        "WEIGHT": weight is not None,
        "BIAS": bias is not None,
        "CENTRED": norm.kind != "rms",
        "FIXED": stats.fixed,
        "ACTIVATION": norm.activation.name,
    }
