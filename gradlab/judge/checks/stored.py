"""Weights and buffers whose own rounding spoils the layer's result. That is its doing, and not inherited."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gradlab.backend.dtypes import float32, is_float, limits
from gradlab.backend.seeds import private_generator
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.evidence import largest_gap
from gradlab.judge.measure import distances
from gradlab.judge.measure.budget import perturb
from gradlab.judge.measure.facts import Measurement
from gradlab.judge.measure.zero import is_faint
from gradlab.report.findings import Remedy
from gradlab.report.text import percent
from gradlab.stats.arrays import is_finite, relative, relative_error, wide
from gradlab.trace.call import Arrays, Outcome


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    feed = facts.feed
    narrow = {n: a for n, a in (feed.params | feed.buffers).items() if is_float(a.dtype) and a.itemsize < 4}
    if not (narrow and facts.recorded and facts.oracle) or state.is_settled("forward") or state.varies:
        return
    if facts.taint.reaches("forward") or facts.call.packed or (facts.call.index and facts.call.training):
        return
    roundoff = max(limits(array.dtype).roundoff for array in narrow.values())
    least = max(thresholds.STORED_ROUNDINGS * roundoff, thresholds.STORED_LEAST)
    names = [name for name in facts.made if facts.counterpart(facts.exact, "forward", name) is not None]
    for name in names:
        inherited = distances.inherited(facts, "forward", name)
        suspect = (
            inherited
            and relative(inherited)
            > max(least, thresholds.STORED_GAIN * distances.handed_error(facts, "forward")) / 2
        )
        if suspect and (raised := _against_the_originals(facts, name, narrow, least)):
            yield raised
            return
    if names and not facts.call.builtin:
        yield from _rounded_before(
            facts, names, {n: a for n, a in narrow.items() if n in feed.buffers}, roundoff, least
        )


def _with(facts: Measurement, values: Arrays) -> Outcome:
    assert facts.oracle is not None
    feed = facts.feed
    params, buffers = ({n: values.get(n, a) for n, a in it.items()} for it in (feed.params, feed.buffers))
    return facts.oracle(replace(feed, params=params, buffers=buffers), backward=False)


def _effect(facts: Measurement, outcome: Outcome, name: str) -> float:
    other = facts.counterpart(outcome, "forward", name)
    return 0.0 if other is None else relative_error(facts.counterpart(facts.exact, "forward", name), other)


def _against_the_originals(facts: Measurement, name: str, narrow: Arrays, least: float) -> Alarm | None:
    theirs = facts.reference_feed.params | facts.reference_feed.buffers
    originals = {
        key: theirs[key]
        for key, array in narrow.items()
        if key in theirs
        and theirs[key].shape == array.shape
        # Anything more than a rounding is another weight, which is another check's.
        and 0 < relative_error(array, theirs[key]) <= 2 * limits(array.dtype).roundoff
    }
    if facts.tested("forward")[name].size < thresholds.FEWEST_ELEMENTS:
        originals = {key: array for key, array in originals.items() if key not in facts.call.differentiable}
    if (
        not originals
        or not least < (error := _effect(facts, true := _with(facts, originals), name)) < math.inf
    ):
        return None
    if error * thresholds.NEXT_TO_ZERO > 1:
        return None
    key = max(originals, key=lambda it: _effect(facts, _with(facts, {it: originals[it]}), name))
    evidence = (
        f"`{key}` is stored in {narrow[key].dtype}, and the layer magnifies that rounding: "
        f"{largest_gap(describe('forward', name), facts.exact.outputs[name], true.outputs[name])}. "
        f"All of it is {percent(error)} off."
    )
    fix = f"Keep `{key}` in float32: leave it out when the model is cast."
    raised = alarm(facts, "forward", "precision_loss", evidence, fix, name, is_faint=is_faint(facts, name))
    return raised.but(error=error, remedies=(Remedy("dtype", float32.name, True),))


def _rounded_before(
    facts: Measurement, names: list[str], buffers: Arrays, roundoff: float, least: float
) -> Iterator[Alarm]:
    """A model that was cast before it came here has no originals. Noise of a rounding's size stands in."""
    for key, array in buffers.items():
        moved = _with(facts, {key: perturb(array, roundoff / 2, private_generator(facts.sides.seed))})
        name = max(names, key=lambda it: _effect(facts, moved, it))
        if not least < (error := _effect(facts, moved, name)) < 1 / thresholds.NEXT_TO_ZERO or not is_finite(
            array
        ):
            continue
        original = facts.reference_feed.buffers.get(key)
        whole = bool((wide(array) == wide(array).round()).all())
        if whole or (
            original is not None and original.shape == array.shape and relative_error(array, original)
        ):
            continue
        evidence = (
            f"`{key}` is stored in {array.dtype}, and one rounding of it moves "
            f"{describe('forward', name)} by {percent(error)}. "
            "The reference has the same rounded values, so it cannot show that error."
        )
        fix = f"Make `{key}` anew in float32, and leave it out when the model is cast."
        yield alarm(facts, "forward", "precision_loss", evidence, fix, name, group="stored").but(
            severity="warning"
        )
        return
