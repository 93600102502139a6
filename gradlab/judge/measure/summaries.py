"""Reduce a call's facts to the summaries that a report keeps."""

import math

import numpy as np

from gradlab.backend.devices import Array, device_of, is_array, memory_order, to_device, to_numpy
from gradlab.judge.measure import distances
from gradlab.judge.measure.measurement import Measurement
from gradlab.report.steps import Element, ErrorMap, Phase, Role, Step, Summary, TensorStats
from gradlab.stats.arrays import examined_together, wide
from gradlab.stats.error_map import Worst, gaps, grid_of
from gradlab.stats.statistics import EXPONENT_BIAS, ValueStatistics

_WORST_ELEMENTS = 5
_LOWEST, _HIGHEST = EXPONENT_BIAS - 160, EXPONENT_BIAS + 139  # a little more than float32's range


def summarise(facts: Measurement, phase: Phase) -> Step:
    call = facts.call
    tensors = tuple(_tensor(facts, phase, name) for name in facts.tested(phase))
    chosen = facts.sides.tested.config.layer_dtype(call.layer)  # its result may be cast back
    dtype = "tf32" if facts.tf32_errors else chosen or facts.dtype(phase).name
    return Step(call.layer, phase, call.kind, call.index, dtype, tensors)


def _role(facts: Measurement, phase: Phase, name: str) -> Role:
    if phase == "forward":
        return "buffer" if name in facts.actual.buffers else "output"
    return "param_grad" if name in facts.actual.param_grads else "input_grad"


def _tensor(facts: Measurement, phase: Phase, name: str) -> TensorStats:
    tested, score = facts.tested(phase)[name], facts.score(phase, name)
    summary = summary_of(tested.size, tested.dtype.name, facts.values(phase, name))
    total, theirs = distances.total(facts, phase, name), distances.reference_values(facts, phase, name)
    size = max(score.pair.rms if score else 0.0, total.rms if total else 0.0) or summary.rms or 1.0
    tainted = facts.taint.reaches(phase, name)

    def relative(pair: distances.Distance | None, spoiled: bool) -> float | None:
        """`spoiled` marks a NaN even where both results have it."""
        return None if pair is None else math.inf if spoiled or pair.disagreements else pair.error_rms / size

    own = None
    if score:  # NaNs that a layer received are not its own
        own = score.pair.error_rms / size if tainted else relative(score.pair, summary.nans > 0)
    inherited = relative(distances.inherited(facts, phase, name), tainted and summary.nans > 0)
    handed = max(distances.input_error(facts, phase), facts.roundoff(phase) / 2)
    error_map, worst = _locate(facts, phase, name)
    return TensorStats(
        name,
        _role(facts, phase, name),
        tested.shape,
        summary,
        None if theirs is None else summary_of(tested.size, *theirs),
        total=relative(total, summary.nans > 0),
        own=own,
        inherited=inherited,
        budget=score.budget / size if score else None,
        gain=None if inherited is None or math.isinf(handed) else inherited / handed,
        worst=worst,
        error_map=error_map,
    )


def summary_of(size: int, dtype: str, values: ValueStatistics) -> Summary:
    used = np.flatnonzero(values.exponents[1:-1]) + 1
    first, last = (int(used[0]), int(used[-1]) + 1) if used.size else (_LOWEST, _LOWEST)
    counts = values.exponents[first:last].tolist()
    if first < _LOWEST or last > _HIGHEST + 1:
        places = np.clip(np.arange(first, last), _LOWEST, _HIGHEST)
        first, counts = int(places[0]), np.bincount(places - places[0], counts).astype(int).tolist()
    rms = math.sqrt(values.squares / max(size - values.nans - values.infs, 1))
    zeros = int(values.exponents[0])
    return Summary(
        dtype, rms, values.largest, values.nans, values.infs, zeros, first - EXPONENT_BIAS, tuple(counts)
    )


def _locate(facts: Measurement, phase: Phase, name: str) -> tuple[ErrorMap | None, tuple[Element, ...]]:
    """The coarse map of the error, and the worst element of each of its worst cells."""
    tested, exact = facts.tested(phase)[name], facts.counterpart(facts.exact, phase, name)
    theirs = distances.kept(facts, phase, name)
    reference = theirs if is_array(theirs) else None
    if not tested.size or (exact is None and reference is None):
        return None, ()
    worst = (examined_together(tested, reference) if exact is None else facts.examined(phase, name)).worst
    error_map, chosen = map_of(worst, tested.shape)
    places = np.unravel_index(worst.places[chosen], tested.shape or (1,))
    indices = [index[: tested.ndim] for index in zip(*(axis.tolist() for axis in places), strict=True)]
    nothing = [None] * len(indices)
    exacts = nothing if exact is None else worst.right[chosen].tolist()
    references = nothing if reference is None else _pick(reference, places)
    elements = tuple(map(Element, indices, worst.left[chosen].tolist(), exacts, references))
    return error_map, elements


def map_of(worst: Worst, shape: tuple[int, ...]) -> tuple[ErrorMap, np.ndarray]:
    """The map, and its worst cells."""
    errors = gaps(worst.left, worst.right)
    chosen = np.argsort(-errors, kind="stable")[:_WORST_ELEMENTS]
    return ErrorMap(*grid_of(shape), tuple(_three_digits(errors).tolist())), chosen


def _three_digits(values: np.ndarray) -> np.ndarray:
    """So that a saved map is short."""
    scale = 10.0 ** (2 - np.floor(np.log10(values)))
    rounded = np.rint(values * scale) / scale
    return np.where(np.isfinite(rounded), rounded, values)


def _pick(array: Array, places: tuple[np.ndarray, ...]) -> list[float]:
    """By offsets in memory, so that no layout needs a copy. As integers, which need no new kernel."""
    array = array.reshape(array.shape or (1,))
    order = memory_order(array)
    offsets = np.ravel_multi_index([places[axis] for axis in order], [array.shape[axis] for axis in order])
    bits = array.transpose(order).view(f"u{array.itemsize}")
    return wide(to_numpy(bits.take(to_device(offsets, device_of(array)))).view(array.dtype)).tolist()
