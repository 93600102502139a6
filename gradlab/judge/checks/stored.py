"""Weights and buffers whose own rounding spoils the layer's result. That counts as the layer's own error."""

from collections.abc import Iterator

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import float32, is_float, limits
from gradlab.backend.seeds import private_generator
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, alarm, describe, warning
from gradlab.judge.check_state import CheckState
from gradlab.judge.evidence import largest_gap
from gradlab.judge.measure import distances
from gradlab.judge.measure.budget import perturb
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.severity import tolerance_for
from gradlab.report.findings import Remedy
from gradlab.report.text import percent
from gradlab.stats.arrays import is_finite, relative, relative_error, wide
from gradlab.trace.call import Arrays, Outcome


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    feed = facts.feed
    narrow = {
        key: x for key, x in (feed.params | feed.buffers).items() if is_float(x.dtype) and x.itemsize < 4
    }
    if not (narrow and facts.recorded and facts.oracle) or state.is_settled("forward") or state.varies:
        return
    if facts.taint.reaches("forward") or facts.call.packed or (facts.call.index and facts.call.training):
        return
    roundoff = max(limits(array.dtype).roundoff for array in narrow.values())
    least = max(thresholds.STORED_ROUNDINGS * roundoff, thresholds.STORED_LEAST)
    names = [name for name in facts.made if facts.counterpart(facts.exact, "forward", name) is not None]
    for name in names:
        inherited = distances.inherited(facts, "forward", name)
        received = thresholds.STORED_GAIN * distances.input_error(facts, "forward")
        suspect = inherited and relative(inherited) > max(least, received) / 2
        if suspect and (raised := _against_the_originals(facts, name, narrow, least)):
            yield raised
            return
    if names and not facts.call.builtin:
        buffers = {name: array for name, array in narrow.items() if name in feed.buffers}
        yield from _rounded_before(facts, names, buffers, roundoff, least)


def _replay_with(facts: Measurement, values: Arrays) -> Outcome:
    assert facts.oracle is not None
    return facts.oracle(facts.feed.map(values.get, cotangents=False), backward=False)


def _effect(facts: Measurement, outcome: Outcome, name: str) -> float:
    other = facts.counterpart(outcome, "forward", name)
    return 0.0 if other is None else relative_error(facts.counterpart(facts.exact, "forward", name), other)


def _against_the_originals(facts: Measurement, name: str, narrow: Arrays, least: float) -> Alarm | None:
    theirs = facts.reference_feed.params | facts.reference_feed.buffers
    # A result of few elements may be near zero by chance, and then any trained weight seems to spoil it.
    skipped = (
        facts.call.differentiable
        if facts.tested("forward")[name].size < thresholds.FEWEST_ELEMENTS
        else set()
    )
    originals = {
        key: theirs[key]
        for key, array in narrow.items()
        if key in theirs
        and key not in skipped
        and theirs[key].shape == array.shape
        # A difference of more than one rounding is another check's business.
        and 0 < relative_error(array, theirs[key]) <= 2 * limits(array.dtype).roundoff
    }
    if not originals:
        return None
    true = _replay_with(facts, originals)
    if not least < (error := _effect(facts, true, name)) <= 1 / thresholds.NEXT_TO_ZERO:
        return None
    key = max(originals, key=lambda key: _effect(facts, _replay_with(facts, {key: originals[key]}), name))
    what = describe(facts.call, "forward", name)
    evidence = (
        f"`{key}` is stored in {narrow[key].dtype}, and the layer amplifies that rounding error: "
        f"{largest_gap(what, facts.exact.outputs[name], true.outputs[name])}. "
        f"The tensor's relative error is {percent(error)}."
    )
    fix = f"Keep `{key}` in float32: leave it out when the model is cast."
    raised = alarm(
        facts, "forward", "precision_loss", evidence, fix, name, tolerance=tolerance_for(facts, name)
    )
    return raised.but(error=error, remedies=(Remedy("dtype", float32.name, True),))


def _rounded_before(
    facts: Measurement, names: list[str], buffers: Arrays, roundoff: float, least: float
) -> Iterator[Alarm]:
    """A model that was cast before it came here has no originals. Noise of a rounding's size stands in."""
    for key, array in buffers.items():
        if not is_finite(array) or (wide(array) == wide(array).round()).all():
            continue  # whole numbers were not rounded
        moved = _replay_with(facts, {key: perturb(array, roundoff / 2, private_generator(facts.sides.seed))})
        error, name = max((_effect(facts, moved, name), name) for name in names)
        if not least < error < 1 / thresholds.NEXT_TO_ZERO:
            continue
        original: Array = facts.reference_feed.buffers.get(key, array)
        if original.shape == array.shape and relative_error(array, original):
            continue
        evidence = (
            f"`{key}` is stored in {array.dtype}, and rounding it to that dtype can change "
            f"{describe(facts.call, 'forward', name)} by {percent(error)}. "
            "The reference has the same rounded values, so it cannot show that error."
        )
        fix = f"Recompute `{key}` in float32, and leave it out when the model is cast."
        yield warning(facts, "forward", "precision_loss", evidence, fix, name, group="stored")
        return
