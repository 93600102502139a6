"""How far a call's tensors are from the reference run's: by their sketches, while those suffice."""

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import is_float
from gradlab.judge.measure.facts import Measurement
from gradlab.report.steps import Phase
from gradlab.stats.array_stats import ArrayStats
from gradlab.stats.arrays import compare_arrays, holds_mask, relative, with_masks_alike
from gradlab.stats.sketch import Estimate, estimate
from gradlab.stats.statistics import PairStatistics, ValueStatistics, value_statistics

Distance = PairStatistics | Estimate


def total(facts: Measurement, phase: Phase, name: str) -> Distance | None:
    """The tested tensor against the reference run's."""
    return _estimate(facts, phase, name, exact=False) or true_total(facts, phase, name)


def true_total(facts: Measurement, phase: Phase, name: str) -> PairStatistics | None:
    return _against_reference(facts, "total", facts.tested(phase)[name], phase, name)


def inherited(facts: Measurement, phase: Phase, name: str) -> Distance | None:
    """The exact tensor against the reference run's."""
    if (exact := facts.counterpart(facts.exact, phase, name)) is None:
        return None
    found = _estimate(facts, phase, name, exact=True)
    return found or _against_reference(facts, "inherited", exact, phase, name)


def reference_values(facts: Measurement, phase: Phase, name: str) -> tuple[str, ValueStatistics] | None:
    """The reference run's tensor: its dtype and its statistics."""
    if theirs := _skimmed(facts, phase, name):
        return theirs.dtype.name, theirs.values
    if facts.counterpart(facts.reference, phase, name) is None:
        return None
    array = facts.reference.of(phase)[name]
    return array.dtype.name, value_statistics(array)


def handed_error(facts: Measurement, phase: Phase) -> float:
    """How far the worst part of the feed is from the reference run's, relatively."""
    if phase not in facts.handed:
        arrays = facts.feed.inputs if phase == "forward" else facts.feed.cotangents
        errors = (_handed(facts, phase, name, it) for name, it in arrays.items() if is_float(it.dtype))
        facts.handed[phase] = max(errors, default=0.0)
    return facts.handed[phase]


def _handed(facts: Measurement, phase: Phase, name: str, array: Array) -> float:
    skimmed = facts.figures
    theirs = skimmed and (skimmed.inputs if phase == "forward" else skimmed.cotangents).get(name)
    fits = theirs and theirs.shape == array.shape
    if theirs and fits and (distance := estimate(facts.sketches[id(array)], theirs.sketch)):
        return relative(distance)
    feed = facts.reference_feed
    other = (feed.inputs if phase == "forward" else feed.cotangents).get(name)
    if other is None or other.shape != array.shape:
        return 0.0
    error = relative(compare_arrays(array, other))
    if not error < 0.1 and holds_mask(array):
        error = relative(compare_arrays(array, with_masks_alike(array, other, True)))
    return error


def _estimate(facts: Measurement, phase: Phase, name: str, exact: bool) -> Estimate | None:
    if not (theirs := _skimmed(facts, phase, name)):
        return None
    mine, array = facts.examined(phase, name), facts.tested(phase)[name]
    if array is facts.call.outputs.get(name):
        facts.sides.sketches[id(array)] = mine.sketch
    if (key := (exact, phase, name)) not in facts.estimates:
        facts.estimates[key] = estimate(mine.other_sketch if exact else mine.sketch, theirs.sketch)
    return facts.estimates[key]


def _skimmed(facts: Measurement, phase: Phase, name: str) -> ArrayStats | None:
    theirs = facts.figures and facts.figures.of(phase).get(name)
    return theirs if theirs and theirs.shape == facts.tested(phase)[name].shape else None


def _against_reference(
    facts: Measurement, label: str, array: Array, phase: Phase, name: str
) -> PairStatistics | None:
    if (label, phase, name) not in facts.pairs:
        reference = facts.counterpart(facts.reference, phase, name)
        facts.pairs[label, phase, name] = None if reference is None else compare_arrays(array, reference)
    return facts.pairs[label, phase, name]
