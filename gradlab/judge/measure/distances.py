"""How far a call's tensors are from the reference run's: by their sketches, while those suffice."""

from gradlab.backend.devices import Array, is_array
from gradlab.backend.dtypes import is_float
from gradlab.capture.policy import Outline
from gradlab.judge.measure.measurement import Measurement
from gradlab.report.steps import Phase
from gradlab.stats.arrays import compare_arrays, relative
from gradlab.stats.distance import Distance as Distance
from gradlab.stats.masks import holds_mask, with_masks_alike
from gradlab.stats.sketch import estimate
from gradlab.stats.statistics import PairStatistics, ValueStatistics, value_statistics
from gradlab.trace.call import Value


def total(facts: Measurement, phase: Phase, name: str) -> Distance | None:
    """The tested tensor against the reference run's."""
    if (theirs := kept(facts, phase, name)) is None:
        return true_total(facts, phase, name) if facts.sides.reference.run.replayable else None
    mine, distances = facts.recorded_value(phase, name), facts.sides.distances
    if not is_array(theirs):
        sketch = facts.examined(phase, name).sketch
        if mine is not None:
            distances.sketches[id(mine)] = sketch
        return estimate(sketch, theirs.sketch) or true_total(facts, phase, name)
    plain = is_array(mine) and not facts.may_be_mask(phase, name)
    return distances.between(mine, theirs) if plain else true_total(facts, phase, name)


def true_total(facts: Measurement, phase: Phase, name: str) -> PairStatistics | None:
    return _against_reference(facts, "total", facts.tested(phase)[name], phase, name)


def inherited(facts: Measurement, phase: Phase, name: str) -> Distance | None:
    """The exact tensor against the reference run's."""
    exact, theirs = facts.counterpart(facts.exact, phase, name), kept(facts, phase, name)
    if exact is None or (theirs is None and not facts.sides.reference.run.replayable):
        return None
    if (
        theirs is not None
        and not is_array(theirs)
        and (found := estimate(facts.examined(phase, name).other_sketch, theirs.sketch))
    ):
        return found
    return _against_reference(facts, "inherited", exact, phase, name)


def reference_values(facts: Measurement, phase: Phase, name: str) -> tuple[str, ValueStatistics] | None:
    """The reference run's tensor: its dtype and its statistics."""
    theirs = kept(facts, phase, name)
    if theirs is None and facts.sides.reference.run.replayable and true_total(facts, phase, name):
        theirs = facts.reference.of(phase)[name]
    if theirs is None:
        return None
    return theirs.dtype.name, value_statistics(theirs) if is_array(theirs) else theirs.values


def kept(facts: Measurement, phase: Phase, name: str) -> Value | None:
    """What the reference run kept of a tensor: an array, or its statistics."""
    if (twin := facts.twin) is None or (phase == "backward" and (facts.call.unread or twin.unread)):
        return None
    table = twin.gradients if phase == "backward" else twin.buffers if name in twin.buffers else twin.outputs
    return _fitting(table.get(name), facts.tested(phase)[name])


def _fitting(theirs: Value | None, mine: Array) -> Value | None:
    usable = theirs is not None and not isinstance(theirs, Outline) and is_float(theirs.dtype)
    return theirs if usable and theirs.shape == mine.shape else None  # type: ignore[union-attr]


def input_error(facts: Measurement, phase: Phase) -> float:
    """How far the worst of the call's inputs, or of its incoming gradients, is from the reference run's."""
    if phase not in facts.input_errors:
        arrays = facts.feed.inputs if phase == "forward" else facts.feed.cotangents
        errors = (_input_error(facts, phase, name, a) for name, a in arrays.items() if is_float(a.dtype))
        facts.input_errors[phase] = max(errors, default=0.0)
    return facts.input_errors[phase]


def _input_error(facts: Measurement, phase: Phase, name: str, array: Array) -> float:
    def part(feed: object) -> dict[str, Value]:
        return getattr(feed, "inputs" if phase == "forward" else "cotangents")

    if facts.twin is None or (theirs := _fitting(part(facts.twin.feed).get(name), array)) is None:
        return 0.0
    recorded = array is part(facts.call.feed).get(name)
    if distance := facts.sides.distances.between(array, theirs) if recorded else None:
        if (error := relative(distance)) < 0.1 or not (is_array(theirs) and holds_mask(array)):
            return error
    elif not is_array(theirs) and (theirs := part(facts.reference_feed).get(name)) is None:
        return 0.0
    return relative(
        compare_arrays(array, with_masks_alike(array, theirs, True) if holds_mask(array) else theirs)
    )


def _against_reference(
    facts: Measurement, label: str, array: Array, phase: Phase, name: str
) -> PairStatistics | None:
    if (label, phase, name) not in facts.pairs:
        theirs = kept(facts, phase, name)
        if not is_array(theirs) or facts.may_be_mask(phase, name):
            theirs = facts.counterpart(facts.reference, phase, name)
        facts.pairs[label, phase, name] = None if theirs is None else compare_arrays(array, theirs)
    return facts.pairs[label, phase, name]
