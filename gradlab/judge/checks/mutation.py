"""A layer that modifies its arguments in place without autograd noticing."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gradlab.backend.devices import device_of
from gradlab.backend.dtypes import limits
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.replays import PHASES
from gradlab.kernels.layout import converted, differing, same_bits
from gradlab.stats.arrays import largest, number, relative_error, wide
from gradlab.trace.call import CallInputs, Cotangent, Outcome, ReplayOptions


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    for name, (phase, change, _) in facts.actual.overwritten.items():
        if phase == "forward" and name in facts.feed.params and _settles(facts, name):
            state.allow(phase, "the layer initialises its weights on the first call")
            continue
        incoming = isinstance(name, Cotangent)
        what = "its incoming gradient" if incoming else describe(facts.call, "forward", name)
        others = "a residual connection" if incoming else "another layer"
        evidence = (
            f"The {phase} pass overwrites {what} in place, changing values by up to {number(change)}. "
            f"Any other use of that tensor, such as {others}, sees the changed values."
        )
        fix = "Write the result into a new tensor, or copy the tensor first."
        raised = alarm(facts, phase, "mutation", evidence, fix, numeric=False)
        if phase == "forward" and name in facts.feed.params:
            state.varies = True
            state.unjudged |= dict.fromkeys(
                PHASES, "the layer overwrites weights that are needed to rerun it"
            )
        frozen = name in facts.feed.params and name not in facts.call.differentiable
        if frozen and phase == "forward" and facts.call.training:
            # As a moving average or a power iteration does, and people keep those in frozen parameters.
            fix = "If this is state that training is meant to update, register it as a buffer."
            raised = raised.but(severity="warning", fix=f"{fix} Otherwise, copy it first.")
        yield raised

    before, after = facts.feed.buffers, facts.actual.buffers
    changed = differing({name: (before[name], after[name]) for name in after})
    if facts.call.training or not changed:
        return
    # A cache fills once. Running statistics keep moving.
    again = facts.with_feed(replace(facts.feed, buffers=before | after)).actual.buffers
    for name in changed:
        if name in again and name in facts.tested("forward") and not same_bits(after[name], again[name]):
            size = (
                relative_error(after[name], before[name]) if after[name].shape == before[name].shape else 1.0
            )
            evidence = f"In eval mode every call changes the buffer `{name}`, this one by {size:.2%}."
            fix = "Update buffers only while `self.training` is true."
            yield alarm(facts, "forward", "mutation", evidence, fix, numeric=False)


def _settles(facts: Measurement, name: str) -> bool:
    """A constraint, such as a largest norm, or a first call's initialisation, holds once it is applied.

    Only rounding breaks it again. A slow drift is as small as that, but goes on in float64.
    """
    feed = _after(facts.feed, facts.replayed)
    size = largest(feed.params[name])
    again = facts.sides.tested.replay(facts.call, feed, ReplayOptions(guard=True, backward=False, poison=0.0))
    rounding = limits(facts.feed.params[name].dtype).roundoff * size
    if facts.oracle is None or _change(again, name) > thresholds.LIMIT * rounding:
        return False
    if _change(exact := facts.oracle(feed, guard=True, backward=False), name) == 0:
        return True
    feed = _after(feed.map(lambda _, array: wide(array)), exact)
    return _change(facts.oracle(feed, guard=True, backward=False), name) <= thresholds.SETTLED * size


def _after(feed: CallInputs, outcome: Outcome) -> CallInputs:
    """The feed of a second call."""
    written = {
        name: converted(outcome.overwritten[name].values, device_of(array), array.dtype)
        for name, array in feed.params.items()
        if name in outcome.overwritten
    }
    return replace(feed, params=feed.params | written, buffers=feed.buffers | outcome.buffers)


def _change(outcome: Outcome, name: str) -> float:
    written = outcome.overwritten.get(name)
    return math.inf if outcome.crash else written.change if written else 0.0
