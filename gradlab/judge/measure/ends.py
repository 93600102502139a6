"""Compare what the user gets from two runs: the outputs, and each parameter's final gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from gradlab.backend.devices import Array, device_of, is_array, to_device
from gradlab.backend.dtypes import is_float
from gradlab.replay.run import Run
from gradlab.stats.arrays import compare_arrays, has_nan, is_finite, relative, rms, total_of
from gradlab.stats.distance import Distances
from gradlab.stats.masks import holds_mask, without_masks
from gradlab.stats.sketch import Sketch, estimate
from gradlab.trace.call import Value

RealPositions = Callable[[tuple[int, ...]], np.ndarray | None]


@dataclass(frozen=True)
class Ends:
    """Errors are relative, and Inf stands for NaN too."""

    outputs: dict[str, float] = field(default_factory=dict)  # those of floats, without padding
    integers: dict[str, float] = field(default_factory=dict)  # the share of each that differs
    structure: str | None = None  # the first difference in the outputs' names and shapes
    gradients: float | None = None  # of all parameters together
    gradient_norm: float = 0.0  # in the reference run
    worst_gradient: str = ""  # the parameter that has most of that error
    unmatched: tuple[str, ...] = ()  # parameters that have a gradient in one run only
    broken_reference: str | None = None  # what is NaN or Inf in the reference run alone
    padded: bool = False

    @property
    def errors(self) -> dict[str, float]:
        """By the words for each end."""
        found = {f"`{name}`": error for name, error in (self.outputs | self.integers).items()}
        return found | ({} if self.gradients is None else {"the parameter gradients": self.gradients})


def compare_outputs(tested: Run, reference: Run, real_positions: RealPositions) -> Ends:
    ends, mine, theirs = Ends(), tested.outputs, reference.outputs
    for name in mine | theirs:
        a, b = mine.get(name), theirs.get(name)
        if a is None or b is None or (a.shape, is_float(a.dtype)) != (b.shape, is_float(b.dtype)):
            difference = f"`{name}` is {_form(a)}, and in the reference run it is {_form(b)}"
            ends = replace(ends, structure=ends.structure or difference)
            continue
        device = max(device_of(a), device_of(b))
        a, b = to_device(a, device), to_device(b, device)
        if (real := real_positions(a.shape)) is not None:
            ends, (a, b) = replace(ends, padded=True), (_rows(array, real) for array in (a, b))
        if not is_float(a.dtype):
            ends.integers[name] = int((a != b).sum()) / max(a.size, 1)
            continue
        pair = compare_arrays(*without_masks(a, b, True)) if holds_mask(a) else compare_arrays(a, b)
        if pair.disagreements and is_finite(a):
            ends = replace(ends, broken_reference=ends.broken_reference or f"`{name}`")
        else:
            error = relative(pair) if pair.rms or pair.disagreements else float(bool(pair.error_rms))
            ends.outputs[name] = math.inf if pair.count < a.size and has_nan(a) else error
    return ends


def compare_ends(tested: Run, reference: Run, distances: Distances, real_positions: RealPositions) -> Ends:
    ends = compare_outputs(tested, reference, real_positions)
    errors: dict[str, float] = {}  # squared
    squares, unmatched = 0.0, []
    for name in tested.gradients | reference.gradients:
        mine, theirs = tested.gradients.get(name, []), reference.gradients.get(name, [])
        if not (mine and theirs and mine[0].shape == theirs[0].shape):
            unmatched.append(name)
            continue
        size = math.prod(mine[0].shape)
        if len(mine) == len(theirs) == 1:
            distance = distances.between(mine[0], theirs[0])
        elif all(map(is_array, mine + theirs)):  # reentrant checkpointing makes several passes
            distance = compare_arrays(total_of(mine), total_of(theirs))
        else:
            distance = estimate(_sketch_of_sum(mine, distances), _sketch_of_sum(theirs, distances))
        if distance and not distance.disagreements and distance.count == size:
            errors[name], squares = distance.error_rms**2 * size, squares + distance.rms**2 * size
        elif all(map(_is_finite, mine)) and not all(map(_is_finite, theirs)):
            ends = replace(ends, broken_reference=ends.broken_reference or f"the gradient of `{name}`")
        else:
            errors[name] = math.inf
    ends = replace(ends, unmatched=tuple(unmatched))
    for name in unmatched:  # a gradient that is missing is zero
        if name in tested.weights and name in reference.weights:
            parts = tested.gradients.get(name) or reference.gradients[name]
            errors[name] = sum(_squares(part) for part in parts)
            squares += errors[name] * (name in reference.gradients)
    if not errors or ends.broken_reference:
        return ends
    error, norm = math.sqrt(sum(errors.values())), math.sqrt(squares)
    gradients = error / norm if norm and math.isfinite(error) else math.inf if math.isinf(error) else None
    return replace(
        ends, gradients=gradients, gradient_norm=norm, worst_gradient=max(errors, key=errors.__getitem__)
    )


def _form(array: Array | None) -> str:
    return "missing" if array is None else f"{array.dtype} of shape {array.shape}"


def _rows(array: Array, real: np.ndarray) -> Array:
    bits = array.view(f"u{array.itemsize}") if is_float(array.dtype) else array  # CuPy cannot index bfloat16
    return bits[to_device(real, device_of(array))].view(array.dtype)


def _is_finite(value: Value) -> bool:
    return is_finite(value) if is_array(value) else not (value.values.nans or value.values.infs)


def _squares(value: Value) -> float:
    if not _is_finite(value):
        return math.inf
    return rms(value) ** 2 * value.size if is_array(value) else value.values.squares


def _sketch_of_sum(parts: list[Value], distances: Distances) -> Sketch:
    sketches = [distances.sketch(part) for part in parts]
    sums = np.sum([sketch.sums for sketch in sketches], axis=0)
    return Sketch(sums, min(sketch.count for sketch in sketches), float(sums @ sums))
