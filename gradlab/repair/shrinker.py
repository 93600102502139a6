"""Cut a failure down to one layer, and the smallest, plainest input that shows it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.dtypes import is_float
from gradlab.compare.comparer import Comparer
from gradlab.compare.pipeline import Progress
from gradlab.compare.progress import progress_bar
from gradlab.compare.request import Request
from gradlab.compare.selection import Accept, Patterns
from gradlab.repair.case import Case, cut_out
from gradlab.repair.pytest_file import write_test
from gradlab.report import Finding

_MOST_TRIES = 300
_FEW = 64  # up to so many, elements are tried one by one


@dataclass(repr=False)
class Reproducer:
    finding: Finding  # on the small input, under the layer's name in the model
    _case: Case
    saved: str = ""  # what the last `save` wrote, in words

    @property
    def layer(self) -> Any:
        return self._case.layer

    @property
    def inputs(self) -> Any:
        """As `compare` takes them: an array, a tuple of them, or a dict."""
        inputs = self._case.inputs
        return inputs[0] if isinstance(inputs, tuple) and len(inputs) == 1 else inputs

    def save(self, path: str | PathLike[str], *, quiet: bool = False) -> Path:
        """Write a pytest file, and beside it an .npz file if there are weights or large arrays.

        It prints what the files hold, unless `quiet`. That text is also kept in `saved`.
        """
        path = Path(path).expanduser()
        self.saved = write_test(path, self._case, self.finding)
        if not quiet:
            print(self.saved)
        return path

    def __repr__(self) -> str:
        return f"{self.finding}\n  The layer reproduces this alone, on {self.inputs!r}"


def shrink(
    model: Any,
    inputs: Any,
    on: Config | str | None = None,
    against: Config | str = "cpu/float64",
    loss: Any = None,
    target: Any = None,
    reference_model: Any = None,
    seed: int = 0,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    accept: Accept = None,
    progress: bool | Progress = True,
    finding: Finding | None = None,
) -> Reproducer:
    """Cut a failure down to one layer and the smallest input that still shows it.

    The arguments are those of `compare`. `finding` picks one of a report's findings; by default, the culprit.

    Returns:
        A `Reproducer`, whose `save(path)` writes a pytest file that fails until the layer is fixed.

    Example:
        >>> example = gl.examples.load("rmsnorm_overflow")
        >>> gl.shrink(example.model, example.inputs, on="cpu/float16").finding.cause
        'overflow'
    """
    request = Request(model, inputs, loss, target, reference_model, seed, include, exclude, accept)
    with progress_bar(progress) as bar:
        return reproducer_for(request, on, against, bar.advance, finding)


def reproducer_for(
    request: Request,
    on: Config | str | None,
    against: Config | str,
    progress: Progress,
    finding: Finding | None,
) -> Reproducer:
    comparer = Comparer(request)
    on, against = comparer.configs(on, against)
    fault = finding or comparer.report(on, against, progress, try_fixes=False).culprit
    if fault is None:
        raise ValueError(f"There is nothing to shrink: the model has no error on {on}.")
    comparer.selection.require_layers([fault.layer])
    start = _first_failing(cut_out(comparer, on, against, fault))
    comparer.forget()
    if start is None:
        raise ValueError(
            f"{fault.place} does not reproduce this {fault.cause} when it runs alone, because the fault "
            "depends on the layers around it. Share the whole report instead, with report.save."
        )
    shrinker = _Shrinker(*start, progress)
    shrinker.cut()
    shrinker.rescale()
    shrinker.simplify()
    shown = shrinker.case.run(try_fixes=True).finding or fault
    return Reproducer(replace(shown, layer=fault.layer, call=fault.call), shrinker.case)


def _first_failing(cases: Iterable[Case]) -> tuple[Case, frozenset[object]] | None:
    """The first case that shows the fault, and the other faults that it has."""
    for case in cases:
        # If the first row shows this fault and no other, the whole batch need not run.
        row = case.with_arrays(
            [_in_order_of(array, array[:1]) if array.ndim > 1 else array for array in case.arrays]
        )
        if (result := row.run()).finding and not result.other_faults:
            return row, result.other_faults
        if (result := case.run()).finding:
            return case, result.other_faults
    return None


class _Shrinker:
    def __init__(self, case: Case, other_faults: frozenset[object], progress: Progress) -> None:
        self.case, self.other_faults, self.progress, self.tries = case, other_faults, progress, 0

    def attempt(self, arrays: list[np.ndarray]) -> bool:
        if self.tries >= _MOST_TRIES or all(
            map(partial(np.array_equal, equal_nan=True), arrays, self.case.arrays)
        ):
            return False
        self.tries += 1
        self.progress(self.tries, _MOST_TRIES)
        candidate = self.case.with_arrays(arrays)
        # With a second fault, such as a fully masked row, the test would still fail after a correct fix.
        if (result := candidate.run()).finding and result.other_faults <= self.other_faults:
            self.case, self.other_faults = candidate, result.other_faults
        return self.case is candidate

    def cut(self) -> None:
        shapes = None
        while shapes != (shapes := [array.shape for array in self.case.arrays]):
            for axes in _axis_groups(shapes):
                self._cut_along(axes)
            if all(max(array.shape, default=1) >= array.size for array in self.case.arrays):
                return  # one axis is left, and it has been cut as far as it goes

    def _cut_along(self, axes: list[tuple[int, int]]) -> None:
        def length() -> int:
            return min(self.case.arrays[number].shape[axis] for number, axis in axes)

        def keeps(kept: np.ndarray) -> bool:
            arrays = self.case.arrays
            for number, axis in axes:
                arrays[number] = _in_order_of(arrays[number], arrays[number].take(kept, axis))
            return self.attempt(arrays)

        if length() > 1 and keeps(np.arange(1)):
            return
        step = length() // 2
        # Past a sixteenth of a long axis, each element fewer costs another run and shows nothing new.
        while step and (length() <= _FEW or step * 16 >= length()):
            size = length()
            starts = range(0, size, step) if size <= 8 * step or size <= _FEW // 4 else (0, size - step)
            dropped = step < size and any(
                keeps(np.delete(np.arange(size), slice(at, at + step))) for at in reversed(starts)
            )
            step = min(step, length() // 2) if dropped else step // 2

    def rescale(self) -> None:
        """A sum or a mean may need many elements only because they are too small, or too large."""
        for factor in (1 / 16, 16):
            while (size := self.size) > _FEW:
                before, arrays = self.case, self.case.arrays
                if self.attempt(
                    [array * array.dtype.type(factor) if is_float(array.dtype) else array for array in arrays]
                ):
                    self.cut()
                if self.size > size // 2:
                    self.case = before
                    break

    @property
    def size(self) -> int:
        return max((array.size for array in self.case.arrays), default=0)

    def simplify(self) -> None:
        for number, array in enumerate(self.case.arrays):
            if not is_float(array.dtype) or array.size > _FEW:
                continue
            roundings = (partial(_rounded, digits=digits) for digits in range(1, 7))
            self._first_change(number, [np.zeros_like, np.ones_like, *roundings])
            for index in np.ndindex(array.shape) if array.size <= _FEW // 4 else ():
                self._first_change(number, [partial(_with_element, index, value) for value in (0, 1)])

    def _first_change(self, number: int, changes: list[Callable[..., np.ndarray]]) -> None:
        """Make the first of the changes to one array that keeps the fault."""
        for change in changes:
            arrays = self.case.arrays
            before, arrays[number] = arrays[number], _in_order_of(arrays[number], change(arrays[number]))
            if np.array_equal(before, arrays[number]) or self.attempt(arrays):
                return


def _axis_groups(shapes: list[tuple[int, ...]]) -> Iterator[list[tuple[int, int]]]:
    """Axes to cut together: those of one position and length, those of one length, then each alone."""
    axes = [
        (number, axis)
        for number, shape in enumerate(shapes)
        for axis, length in enumerate(shape)
        if length > 1
    ]
    seen = []
    for alike in (lambda n, a: (a, shapes[n][a]), lambda n, a: shapes[n][a], lambda n, a: (n, a)):
        for key in dict.fromkeys(alike(*axis) for axis in axes):
            if (group := [axis for axis in axes if alike(*axis) == key]) not in seen:
                seen.append(group)
                yield group


def _in_order_of(model: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`values` with its axes in the memory order of `model`, on which the fault may depend."""
    result = np.empty_like(model, shape=values.shape)
    result[...] = values
    return result


def _rounded(array: np.ndarray, digits: int) -> np.ndarray:
    return np.array([float(f"{value:.{digits}g}") for value in array.ravel().tolist()]).reshape(array.shape)


def _with_element(index: tuple[int, ...], value: float, array: np.ndarray) -> np.ndarray:
    changed = array.copy()
    changed[index] = value
    return changed
