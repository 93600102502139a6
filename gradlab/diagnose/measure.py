"""Reduce a trial to the summaries that a report keeps."""

import math

import numpy as np

from gradlab.backend.devices import Array, device_of, namespace, to_numpy
from gradlab.diagnose.arrays import compare_arrays, position, wide
from gradlab.diagnose.trial import Trial
from gradlab.engines.layout import converted
from gradlab.kernels.statistics import EXPONENT_BIAS, PairStatistics, ValueStatistics, value_statistics
from gradlab.trace.steps import Element, ErrorMap, Phase, Role, Step, Summary, TensorStats

_MAP_CELLS = 256
_WORST_ELEMENTS = 5
_HISTOGRAM_BINS = 300  # enough for all of float32


def measure(trial: Trial, phase: Phase) -> Step:
    call = trial.call
    tensors = tuple(_tensor(trial, phase, name) for name in trial.tested(phase))
    return Step(
        call.layer,
        phase,
        call.kind,
        call.index,
        "tf32" if trial.tf32_errors else trial.dtype(phase).name,
        tensors,
        trial.ops.get(phase, ()),
        trial.unjudged.get(phase),
    )


def _role(trial: Trial, phase: Phase, name: str) -> Role:
    if phase == "forward":
        return "buffer" if name in trial.replayed.buffers else "output"
    return "param_grad" if name in trial.replayed.param_grads else "input_grad"


def _tensor(trial: Trial, phase: Phase, name: str) -> TensorStats:
    tested, score = trial.tested(phase)[name], trial.score(phase, name)
    exact, reference = (
        trial.counterpart(outcome, phase, name) for outcome in (trial.exact, trial.reference[1])
    )
    total = None if reference is None else compare_arrays(tested, reference)
    inherited = None if reference is None or exact is None else compare_arrays(exact, reference)
    summary = _summary(tested, trial.values(phase, name))
    size = max(score.pair.rms if score else 0.0, total.rms if total else 0.0) or summary.rms or 1.0

    def relative(pair: PairStatistics | None) -> float | None:
        return pair and (math.inf if pair.disagreements else pair.error_rms / size)

    own = relative(score and score.pair)
    if trial.is_tainted(phase, name) and score:
        own = score.pair.error_rms / size  # its NaNs are not its own
    elif summary.nans and score:
        own = math.inf  # even if float64 has them too
    handed = max(trial.handed_error(phase), trial.roundoff(phase) / 2)
    inherited_error = math.inf if trial.is_tainted(phase, name) and summary.nans else relative(inherited)
    against = reference if exact is None else exact
    error_map, worst = (None, []) if against is None or not tested.size else _locate(tested, against)
    original = None if reference is None else trial.reference[1].of(phase)[name]
    return TensorStats(
        name,
        _role(trial, phase, name),
        tested.shape,
        summary,
        None if original is None else _summary(original, value_statistics(original)),
        total=math.inf if summary.nans and total else relative(total),
        own=own,
        inherited=inherited_error,
        budget=score and score.budget / size,
        gain=None if inherited_error is None or math.isinf(handed) else inherited_error / handed,
        worst=tuple(
            Element(index, *values)  # type: ignore[arg-type]
            for index, *values in zip(
                worst, *(_pick(array, worst) for array in (tested, exact, reference)), strict=True
            )
        ),
        error_map=error_map,
    )


def _summary(array: Array, values: ValueStatistics) -> Summary:
    counts = values.exponents[1:-1]
    used = np.flatnonzero(counts)
    first, last = (used[0], min(used[-1] + 1, used[0] + 4 * _HISTOGRAM_BINS)) if used.size else (0, 0)
    first = (
        max(first, last - _HISTOGRAM_BINS)
        if last - first > _HISTOGRAM_BINS and counts[: last - _HISTOGRAM_BINS].sum() < counts.sum() / 2
        else first
    )
    finite = array.size - values.nans - values.infs
    return Summary(
        array.dtype.name,
        math.sqrt(values.squares / max(finite, 1)),
        values.largest,
        values.nans,
        values.infs,
        int(values.exponents[0]),
        int(first) + 1 - EXPONENT_BIAS,
        tuple(counts[first:last].tolist()),
    )


def _pick(array: Array | None, indices: list[tuple[int, ...]]) -> list[float | None]:
    if array is None or not indices:
        return [None] * len(indices)
    picked = array[tuple(map(list, zip(*indices, strict=True)))] if array.ndim else array.reshape(1)
    return wide(picked, "cpu").tolist()


def _cell(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Coarsen the axis that has the most cells until the grid is small enough."""
    cell = [1] * len(shape)
    while (
        math.prod(grid := [-(-length // span) for length, span in zip(shape, cell, strict=True)]) > _MAP_CELLS
    ):
        cell[grid.index(max(grid))] *= 2
    return tuple(cell)


def _locate(tested: Array, against: Array) -> tuple[ErrorMap, list[tuple[int, ...]]]:
    """The coarse map of the error, and the worst element of each of its worst cells."""
    device = max(device_of(tested), device_of(against))
    tested, against = converted(tested, device, None), converted(against, device, None)
    xp, cell = namespace(tested), _cell(tested.shape)
    if not tested.ndim:
        return ErrorMap((), (), (float(_error(tested, against)),)), [()]
    # A slab at a time, so that a large tensor needs no copy in float64.
    slabs = []
    for start in range(0, len(tested), cell[0]):
        grid = _error(tested[start : start + cell[0]], against[start : start + cell[0]]).max(axis=0)
        slabs.append(grid)
    grid = to_numpy(xp.stack(slabs))
    for axis in range(1, grid.ndim):
        grid = np.maximum.reduceat(grid, np.arange(0, grid.shape[axis], cell[axis]), axis)

    worst = []
    for flat in np.argsort(-grid, axis=None, kind="stable")[:_WORST_ELEMENTS]:
        corner = [int(i) * span for i, span in zip(np.unravel_index(flat, grid.shape), cell, strict=True)]
        block = tuple(slice(low, low + span) for low, span in zip(corner, cell, strict=True))
        inside = position(_error(tested[block], against[block]))
        worst.append(tuple(low + i for low, i in zip(corner, inside, strict=True)))
    return ErrorMap(grid.shape, cell, tuple(float(f"{value:.3g}") for value in grid.flat)), worst


def _error(tested: Array, against: Array) -> Array:
    tested, against = wide(tested), wide(against)
    error = abs(tested - against)
    if math.isfinite(float(error.max())):
        return error
    xp = namespace(error)
    return xp.where(tested == against, 0.0, xp.where(xp.isnan(error), math.inf, error))
