"""Reduce a trial to the summaries that a report keeps."""

import math

import numpy as np

from gradlab.backend.devices import Array, device_of, to_device, to_numpy
from gradlab.diagnose.arrays import describe_values, wide
from gradlab.diagnose.trial import Trial
from gradlab.kernels.error_map import worst_by_cell
from gradlab.kernels.gpu import memory_order
from gradlab.kernels.statistics import EXPONENT_BIAS, PairStatistics, ValueStatistics
from gradlab.trace.steps import Element, ErrorMap, Phase, Role, Step, Summary, TensorStats

_MAP_CELLS = 256
_WORST_ELEMENTS = 5
_EXPONENTS = slice(EXPONENT_BIAS - 160, EXPONENT_BIAS + 140)  # a little more than float32's range


def measure(trial: Trial, phase: Phase) -> Step:
    call = trial.call
    tensors = tuple(_tensor(trial, phase, name) for name in trial.tested(phase))
    dtype = "tf32" if trial.tf32_errors else trial.dtype(phase).name
    ops, unjudged = trial.ops.get(phase, ()), trial.unjudged.get(phase)
    return Step(call.layer, phase, call.kind, call.index, dtype, tensors, ops, unjudged)


def _role(trial: Trial, phase: Phase, name: str) -> Role:
    if phase == "forward":
        return "buffer" if name in trial.replayed.buffers else "output"
    return "param_grad" if name in trial.replayed.param_grads else "input_grad"


def _tensor(trial: Trial, phase: Phase, name: str) -> TensorStats:
    tested, score = trial.tested(phase)[name], trial.score(phase, name)
    exact, reference = (trial.counterpart(it, phase, name) for it in (trial.exact, trial.reference[1]))
    summary, total = _summary(tested, trial.values(phase, name)), trial.total(phase, name)
    size = max(score.pair.rms if score else 0.0, total.rms if total else 0.0) or summary.rms or 1.0
    tainted = trial.taint.reaches(phase, name)

    def relative(pair: PairStatistics | None, spoiled: bool) -> float | None:
        """`spoiled` marks a NaN even where both results have it."""
        return None if pair is None else math.inf if spoiled or pair.disagreements else pair.error_rms / size

    own = None
    if score:  # NaNs that a layer was handed are not its own
        own = score.pair.error_rms / size if tainted else relative(score.pair, summary.nans > 0)
    inherited = relative(trial.inherited(phase, name), tainted and summary.nans > 0)
    handed = max(trial.handed_error(phase), trial.roundoff(phase) / 2)
    error_map, worst = _locate(tested, exact, reference)
    original = None if reference is None else trial.reference[1].of(phase)[name]
    return TensorStats(
        name,
        _role(trial, phase, name),
        tested.shape,
        summary,
        None if original is None else _summary(original, describe_values(original)),
        total=relative(total, summary.nans > 0),
        own=own,
        inherited=inherited,
        budget=score.budget / size if score else None,
        gain=None if inherited is None or math.isinf(handed) else inherited / handed,
        worst=worst,
        error_map=error_map,
    )


def _summary(array: Array, values: ValueStatistics) -> Summary:
    counts = values.exponents[_EXPONENTS].copy()
    counts[0] += values.exponents[1 : _EXPONENTS.start].sum()
    counts[-1] += values.exponents[_EXPONENTS.stop : -1].sum()
    used = np.flatnonzero(counts)
    first, last = (int(used[0]), int(used[-1]) + 1) if used.size else (0, 0)
    finite = array.size - values.nans - values.infs
    return Summary(
        array.dtype.name,
        math.sqrt(values.squares / max(finite, 1)),
        values.largest,
        values.nans,
        values.infs,
        int(values.exponents[0]),
        first + _EXPONENTS.start - EXPONENT_BIAS,
        tuple(counts[first:last].tolist()),
    )


def _cell(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Coarsen the axis that has the most cells until the grid is small enough."""
    cell, grid = [1] * len(shape), list(shape)
    while math.prod(grid) > _MAP_CELLS:
        axis = grid.index(max(grid))
        cell[axis] *= 2
        grid[axis] = -(-shape[axis] // cell[axis])
    return tuple(cell)


def _locate(
    tested: Array, exact: Array | None, reference: Array | None
) -> tuple[ErrorMap | None, tuple[Element, ...]]:
    """The coarse map of the error, and the worst element of each of its worst cells."""
    against = reference if exact is None else exact
    if against is None or not tested.size:
        return None, ()
    device, shape = max(device_of(tested), device_of(against)), tested.shape or (1,)
    cell = _cell(shape)
    grid, flat = worst_by_cell(
        to_device(tested, device).reshape(shape), to_device(against, device).reshape(shape), cell
    )
    chosen = flat.flat[np.argsort(-grid, axis=None, kind="stable")[:_WORST_ELEMENTS]]
    places = np.unravel_index(chosen, shape)

    def pick(array: Array | None) -> list:
        if array is None:
            return [None] * len(chosen)
        # By their offsets in memory, so that no layout needs a copy. As integers, which need no new kernel.
        order = memory_order(array.reshape(shape))
        offsets = np.ravel_multi_index([places[axis] for axis in order], [shape[axis] for axis in order])
        bits = array.reshape(shape).transpose(order).view(f"u{array.itemsize}")
        return wide(to_numpy(bits.take(to_device(offsets, device_of(array)))).view(array.dtype)).tolist()

    rank = tested.ndim
    indices = [tuple(index[:rank]) for index in np.transpose(places).tolist()]
    worst = tuple(map(Element, indices, pick(tested), pick(exact), pick(reference)))
    values = tuple(float(f"{value:.3g}") for value in grid.ravel().tolist())
    return ErrorMap(grid.shape[:rank], cell[:rank], values), worst
