"""Integer and boolean results, such as indices and masks.

They must be exact, except where two values nearly tie.
"""

from collections.abc import Iterator

from gradlab.backend.devices import Array, device_of, to_device
from gradlab.backend.dtypes import is_float
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.stats.arrays import position
from gradlab.trace.call import Outcome

_DRAWS = 3  # each is tried both ways, so one of them crosses any tie that is within its reach


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    call = facts.call
    if not facts.recorded or state.is_settled("forward") or "forward" in state.unjudged or state.varies:
        return
    for name in call.computed if not facts.taint.reaches("forward") else ():
        mine = call.outputs[name]
        # A reference model may add a mask that this one keeps as booleans.
        if is_float(mine.dtype) or is_float((call.outputs | facts.exact.outputs)[name].dtype):
            continue
        if (wrong := _differing(mine, facts.exact, name)) is None:
            state.unjudged["forward"] = (
                f"{describe(facts.call, 'forward', name)} has no exact value to compare with"
            )
        elif wrong.any() and int((wrong & ~(tied := _tied(facts, name, mine))).sum()) > int(tied.sum()):
            index, exact = position(wrong & ~tied), facts.exact.outputs[name]
            source = "the reference model's layer" if facts.oracle and facts.oracle.foreign else "float64"
            evidence = (
                f"{int(wrong.sum()):,} of {mine.size:,} elements of "
                f"{describe(facts.call, 'forward', name)} are "
                "wrong, and no "
                f"near tie explains it. At {list(index)} it is {mine[index]}, while {source} gives "
                f"{exact[index]}."
            )
            fix = (
                "Check how these values are computed, and whether they pass through a floating-point dtype "
                "with too little precision."
            )
            yield alarm(facts, "forward", "mismatch", evidence, fix, name)


def _differing(mine: Array, outcome: Outcome, name: str) -> Array | None:
    other = outcome.outputs.get(name)
    return None if other is None or other.shape != mine.shape else mine != to_device(other, device_of(mine))


def _tied(facts: Measurement, name: str, mine: Array) -> Array:
    """The elements that noise of a few roundings changes."""
    exact, reach = (
        to_device(facts.exact.outputs[name], device_of(mine)),
        2 * thresholds.LIMIT * facts.roundoff("forward"),
    )
    tied = exact != exact
    for size, draw in ((sign * reach, draw) for draw in range(_DRAWS) for sign in (1, -1)):
        moved = _differing(exact, facts.perturb(size, draw, cotangents=False, backward=False), name)
        tied = tied | (True if moved is None else moved)
    return tied
