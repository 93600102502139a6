"""How far a call's tensors are from the reference run's: by their sketches, while those suffice."""

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import is_float
from gradlab.diagnose.arrays import compare_arrays, holds_mask, relative, with_masks_alike
from gradlab.diagnose.trial import Trial
from gradlab.kernels.examination import Examination
from gradlab.kernels.sketch import Estimate, estimate
from gradlab.kernels.statistics import PairStatistics, ValueStatistics, value_statistics
from gradlab.report.steps import Phase

Distance = PairStatistics | Estimate


def total(trial: Trial, phase: Phase, name: str) -> Distance | None:
    """The tested tensor against the reference run's."""
    return _estimate(trial, phase, name, exact=False) or true_total(trial, phase, name)


def true_total(trial: Trial, phase: Phase, name: str) -> PairStatistics | None:
    return _against_reference(trial, "total", trial.tested(phase)[name], phase, name)


def inherited(trial: Trial, phase: Phase, name: str) -> Distance | None:
    """The exact tensor against the reference run's."""
    if (exact := trial.counterpart(trial.exact, phase, name)) is None:
        return None
    found = _estimate(trial, phase, name, exact=True)
    return found or _against_reference(trial, "inherited", exact, phase, name)


def reference_values(trial: Trial, phase: Phase, name: str) -> tuple[str, ValueStatistics] | None:
    """The reference run's tensor: its dtype and its statistics."""
    if theirs := _skimmed(trial, phase, name):
        return theirs.dtype.name, theirs.values
    if trial.counterpart(trial.reference, phase, name) is None:
        return None
    array = trial.reference.of(phase)[name]
    return array.dtype.name, value_statistics(array)


def handed_error(trial: Trial, phase: Phase) -> float:
    """How far the worst part of the feed is from the reference run's, relatively."""
    if phase not in trial.handed:
        arrays = trial.feed.inputs if phase == "forward" else trial.feed.cotangents
        errors = (_handed(trial, phase, name, it) for name, it in arrays.items() if is_float(it.dtype))
        trial.handed[phase] = max(errors, default=0.0)
    return trial.handed[phase]


def _handed(trial: Trial, phase: Phase, name: str, array: Array) -> float:
    skimmed = trial.figures
    theirs = skimmed and (skimmed.inputs if phase == "forward" else skimmed.cotangents).get(name)
    fits = theirs and theirs.shape == array.shape
    if theirs and fits and (distance := estimate(trial.sketches[id(array)], theirs.sketch)):
        return relative(distance)
    feed = trial.reference_feed
    other = (feed.inputs if phase == "forward" else feed.cotangents).get(name)
    if other is None or other.shape != array.shape:
        return 0.0
    error = relative(compare_arrays(array, other))
    if not error < 0.1 and holds_mask(array):
        error = relative(compare_arrays(array, with_masks_alike(array, other, True)))
    return error


def _estimate(trial: Trial, phase: Phase, name: str, exact: bool) -> Estimate | None:
    if not (theirs := _skimmed(trial, phase, name)):
        return None
    mine, array = trial.examined(phase, name), trial.tested(phase)[name]
    if array is trial.call.outputs.get(name):
        trial.sides.sketches[id(array)] = mine.sketch
    return estimate(mine.other_sketch if exact else mine.sketch, theirs.sketch)


def _skimmed(trial: Trial, phase: Phase, name: str) -> Examination | None:
    theirs = trial.figures and trial.figures.of(phase).get(name)
    return theirs if theirs and theirs.shape == trial.tested(phase)[name].shape else None


def _against_reference(
    trial: Trial, label: str, array: Array, phase: Phase, name: str
) -> PairStatistics | None:
    if (label, phase, name) not in trial.pairs:
        reference = trial.counterpart(trial.reference, phase, name)
        trial.pairs[label, phase, name] = None if reference is None else compare_arrays(array, reference)
    return trial.pairs[label, phase, name]
