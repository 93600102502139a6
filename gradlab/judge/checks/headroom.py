"""A healthy layer that is close to overflowing."""

from collections.abc import Iterator

from gradlab.backend.dtypes import limits
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, describe, warning
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.replays import PHASES
from gradlab.stats.arrays import number


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    for phase in PHASES if facts.recorded and not state.explained else ():
        for name, array in facts.tested(phase).items():
            ceiling, values = limits(array.dtype).largest, facts.values(phase, name)
            if (
                values.largest * thresholds.LITTLE_HEADROOM < ceiling
                or values.infs
                or facts.is_mask(phase, name)
            ):
                continue
            evidence = (
                f"In {array.dtype}, {describe(facts.call, phase, name)} reaches {number(values.largest)}: "
                f"{values.largest / ceiling:.0%} of the maximum, {number(ceiling)}."
            )
            fix = "Nothing is wrong yet, but a larger input would overflow. Scale it down, or use bfloat16."
            yield warning(
                facts, phase, "overflow", evidence, fix, name, may_be_inherited=True, group="headroom"
            )
            return
