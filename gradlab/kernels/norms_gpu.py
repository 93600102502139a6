"""Launchers of the norm kernels. norms.py checks the arguments and is the interface."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gradlab.backend import cuda
from gradlab.backend.devices import Array, namespace, untranspose
from gradlab.backend.dtypes import widened
from gradlab.kernels.gpu import C_TYPES, ceil_div, kernel_named, packed
from gradlab.kernels.norm_spec import Norm, Stats
from gradlab.kernels.planning import plan
from gradlab.kernels.routines import Launch, Routine, Scratch
from gradlab.kernels.tiling import Job, Sets


class Problem(NamedTuple):
    """All that a norm's launches depend on."""

    norm: Norm
    shape: tuple[int, ...]
    dtype: np.dtype
    parameter_dtype: np.dtype
    has_weight: bool
    has_bias: bool
    fixed: bool
    channels_last: bool  # in memory, which needs `takes_channels_last`
    card: cuda.Card


def takes_channels_last(norm: Norm, fixed: bool) -> bool:
    """Whether each channel is one set, across the batch."""
    return norm.kind == "batch" or fixed


def forward(x: Array, weight: Array, bias: Array, norm: Norm, stats: Stats) -> Array:
    """Fills in `stats`, unless they are fixed."""
    problem, order = _problem(x, weight, bias, norm, stats.fixed)
    x = packed(x.transpose(order))
    y = namespace(x).empty(x.shape, x.dtype)
    forward_routine(problem).run(y=y, x=x, **_operands(weight, bias, stats))
    return untranspose(y, order)


def backward(
    x: Array, dy: Array, weight: Array, bias: Array, norm: Norm, stats: Stats
) -> tuple[Array, Array, Array]:
    problem, order = _problem(x, weight, bias, norm, stats.fixed)
    x, dy, xp = packed(x.transpose(order)), packed(dy.transpose(order)), namespace(x)
    dx, dweight, dbias = (None if a is None else xp.empty(a.shape, a.dtype) for a in (x, weight, bias))
    operands = _operands(weight, bias, stats)
    backward_routine(problem).run(dx=dx, dweight=dweight, dbias=dbias, x=x, dy=dy, **operands)
    return untranspose(dx, order), dweight, dbias


def update_running(mean: Array, var: Array, stats: Stats, momentum: float, unbias: float) -> None:
    running = packed(mean), packed(var)
    running_routine(mean.dtype, stats.mean.dtype, stats.mean.shape).run(
        running_mean=running[0],
        running_var=running[1],
        mean=stats.mean,
        var=stats.var,
        momentum=np.float64(momentum),
        unbias=np.float64(unbias),
    )
    for given, updated in zip((mean, var), running, strict=True):
        if updated is not given:
            given[...] = updated


@lru_cache(maxsize=4096)
def forward_routine(problem: Problem, adds: bool = False) -> Routine:
    """With `adds`, the tensor "residual" is added before the activation."""
    tiles = plan(Job(_sets(problem), problem.dtype, problem.card, 1, reduces=not problem.fixed))
    residual = "residual" if adds else None
    return tiles.routine(
        "norm_forward", "y", "x", residual, *_arguments(problem), RESIDUAL=adds, **_settings(problem)
    )


@lru_cache(maxsize=4096)
def backward_routine(problem: Problem) -> Routine:
    sets, wide, learns = _sets(problem), widened(problem.dtype), problem.has_weight or problem.has_bias
    accumulates = learns and sets.layout == "ROWS"
    tiles = plan(Job(sets, problem.dtype, problem.card, inputs=2, accumulates=accumulates))

    outer, channels, inner = {
        "ROWS": (tiles.partial_rows, sets.length, 1),
        "GROUPS": (sets.count // sets.groups, sets.groups * sets.segments, tiles.cut.strips),
        "PLANES": (sets.count // sets.groups, sets.groups, 1),
        "COLUMNS": (1, sets.length, 1),
    }[sets.layout]
    complete = outer == 1 and sets.layout in ("PLANES", "COLUMNS")  # one set has all of a weight's terms
    partials = "partials" if learns and not complete else None
    share = wide.type(1 / (sets.segments * (1 if sets.layout == "COLUMNS" else sets.length)))
    arguments = "dx", "dweight", "dbias", partials, "x", "dy", *_arguments(problem), share
    routine = tiles.routine("norm_backward", *arguments, **_settings(problem))
    if partials is None:
        return routine
    return Routine(
        (*routine.launches, _sum_partials(outer, channels, inner, wide, problem.parameter_dtype)),
        (*routine.scratch, Scratch(partials, outer * channels * inner * 2 * wide.itemsize)),
    )


@lru_cache(maxsize=4096)
def running_routine(running: np.dtype, measured: np.dtype, shape: tuple[int, ...]) -> Routine:
    """`shape` is that of the measured statistics."""
    kernel = kernel_named("update_running", RUNNING=C_TYPES[running], MEASURED=C_TYPES[measured])
    sizes = np.int64(math.prod(shape[:-1])), np.int64(shape[-1])
    arguments = "running_mean", "running_var", "mean", "var", *sizes, "momentum", "unbias"
    return Routine((Launch(kernel, ceil_div(shape[-1], 128), 128, arguments),))


def _sum_partials(outer: int, channels: int, inner: int, wide: np.dtype, parameter: np.dtype) -> Launch:
    threads = 1024 if outer * inner >= 256 else 128
    # Channels for each block: neighbours share a sector, but there should be blocks enough to fill the card.
    width = 1 if inner > 1 else min(32, 1 << max(0, channels.bit_length() - 8))
    kernel = kernel_named(
        "sum_partials", PARTIAL=C_TYPES[wide], PARAMETER=C_TYPES[parameter], THREADS=threads
    )
    arguments = "dweight", "dbias", "partials", *map(np.int64, (outer, channels, inner)), np.int32(width)
    return Launch(kernel, ceil_div(channels, width), threads, arguments)


def _problem(
    x: Array, weight: Array, bias: Array, norm: Norm, fixed: bool
) -> tuple[Problem, tuple[int, ...]]:
    """With the order of axes in which the kernel reads `x`."""
    order, last = tuple(range(x.ndim)), (0, *range(2, x.ndim), 1)
    channels_last = (
        takes_channels_last(norm, fixed) and x.shape[1] > 1 and x.transpose(last).flags.c_contiguous
    )
    parameter = next(array for array in (weight, bias, x) if array is not None)
    flags = weight is not None, bias is not None, fixed, channels_last
    problem = Problem(norm, x.shape, x.dtype, parameter.dtype, *flags, cuda.current_card())
    return problem, last if channels_last else order


def _sets(problem: Problem) -> Sets:
    samples, groups, channels, positions = problem.norm.layout(problem.shape)
    if problem.norm.kind in ("layer", "rms"):
        return Sets("ROWS", samples, channels)
    if not takes_channels_last(problem.norm, problem.fixed):
        layout: Any = "GROUPS" if channels > 1 else "PLANES"
        return Sets(layout, samples * groups, positions, channels, groups=groups)
    if positions == 1 or problem.channels_last:
        return Sets("COLUMNS", 1, groups, samples * positions)
    return Sets("PLANES", groups, positions, samples, interleaved=True, groups=groups)


def _operands(weight: Array, bias: Array, stats: Stats) -> dict[str, Array]:
    return {"weight": packed(weight), "bias": packed(bias), "mean": stats.mean, "var": stats.var}


def _arguments(problem: Problem) -> tuple[Any, ...]:
    scalar, norm = widened(problem.dtype).type, problem.norm
    return "weight", "bias", "mean", "var", scalar(norm.eps), scalar(norm.activation.parameter)


def _settings(problem: Problem) -> dict[str, Any]:
    return {
        "PARAMETER": C_TYPES[problem.parameter_dtype],
        "WEIGHT": problem.has_weight,
        "BIAS": problem.has_bias,
        "CENTRED": problem.norm.kind != "rms",
        "FIXED": problem.fixed,
        "ACTIVATION": problem.norm.activation.name,
    }
