"""Launchers of the norm kernels. norms.py checks the arguments and is the interface."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gradlab.backend import cuda
from gradlab.backend.devices import Array, namespace
from gradlab.backend.dtypes import widened
from gradlab.kernels.activations import FORMULAS
from gradlab.kernels.gpu import C_TYPES, ceil_div, kernel_named, packed, untranspose
from gradlab.kernels.planning import plan
from gradlab.kernels.tiling import Job, Sets

if TYPE_CHECKING:
    from gradlab.kernels.norms import Norm, Stats


def forward(x: Array, weight: Array, bias: Array, norm: Norm, stats: Stats) -> Array:
    """Fills in `stats`, unless they are fixed."""
    sets, order = _sets(x, norm, stats.fixed)
    x = packed(x.transpose(order))
    y = namespace(x).empty(x.shape, x.dtype)
    tiles = plan(Job(sets, x.dtype, cuda.current_card(), inputs=1, reduces=not stats.fixed))
    operands, settings = _operands(weight, bias, norm, stats), _settings(x, weight, bias, norm, stats)
    tiles.launch("norm_forward", y, x, *operands, **settings)
    return untranspose(y, order)


def backward(
    x: Array, dy: Array, weight: Array, bias: Array, norm: Norm, stats: Stats
) -> tuple[Array, Array, Array]:
    xp, wide = namespace(x), widened(x.dtype)
    dweight, dbias = (None if like is None else xp.empty(like.shape, like.dtype) for like in (weight, bias))
    learns = weight is not None or bias is not None
    sets, order = _sets(x, norm, stats.fixed)
    accumulates, costly = learns and sets.layout == "ROWS", FORMULAS[norm.activation.name].costly
    tiles = plan(Job(sets, x.dtype, cuda.current_card(), inputs=2, accumulates=accumulates, costly=costly))
    settings = _settings(x, weight, bias, norm, stats)

    outer, channels, inner = {
        "ROWS": (tiles.partial_rows, sets.length, 1),
        "GROUPS": (sets.count // sets.groups, sets.groups * sets.segments, tiles.cut.strips),
        "PLANES": (sets.count // sets.groups, sets.groups, 1),
        "COLUMNS": (1, sets.length, 1),
    }[sets.layout]
    complete = outer == 1 and sets.layout in ("PLANES", "COLUMNS")  # one set has all of a weight's terms
    partials = xp.empty((outer, channels, inner, 2), wide) if learns and not complete else None
    x, dy = packed(x.transpose(order)), packed(dy.transpose(order))
    dx = xp.empty(x.shape, x.dtype)
    operands = _operands(weight, bias, norm, stats)
    share = wide.type(1 / stats.count)
    tiles.launch("norm_backward", dx, dweight, dbias, partials, x, dy, *operands, share, **settings)
    if partials is not None:
        _sum_partials(dweight, dbias, partials, settings["PARAMETER"])
    return untranspose(dx, order), dweight, dbias


def _sum_partials(dweight: Array, dbias: Array, partials: Array, parameter_type: str) -> None:
    outer, channels, inner, _ = partials.shape
    threads = 1024 if outer * inner >= 256 else 128
    # Channels for each block: neighbours share a sector, but there should be blocks enough to fill the card.
    width = 1 if inner > 1 else min(32, 1 << max(0, channels.bit_length() - 8))
    kernel = kernel_named(
        "sum_partials",
        PARTIAL=C_TYPES[partials.dtype],
        PARAMETER=parameter_type,
        THREADS=threads,
    )
    sizes = map(np.int64, (outer, channels, inner))
    cuda.launch(kernel, ceil_div(channels, width), threads, dweight, dbias, partials, *sizes, np.int32(width))


def update_running(mean: Array, var: Array, stats: Stats, momentum: float, unbias: float) -> None:
    running = packed(mean), packed(var)
    kernel = kernel_named("update_running", RUNNING=C_TYPES[mean.dtype], MEASURED=C_TYPES[stats.mean.dtype])
    sizes = np.int64(stats.mean.size // mean.size), np.int64(mean.size)
    factors = np.float64(momentum), np.float64(unbias)
    cuda.launch(kernel, ceil_div(mean.size, 128), 128, *running, stats.mean, stats.var, *sizes, *factors)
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
