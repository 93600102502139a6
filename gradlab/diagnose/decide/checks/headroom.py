"""A healthy layer that is close to overflowing."""

from collections.abc import Iterator

from gradlab.backend.dtypes import limits
from gradlab.diagnose import thresholds
from gradlab.diagnose.decide.alarm import Alarm, alarm, describe
from gradlab.diagnose.decide.ruling import Ruling
from gradlab.diagnose.measure.arrays import number
from gradlab.diagnose.measure.facts import Facts
from gradlab.diagnose.measure.replays import PHASES


def check(facts: Facts, ruling: Ruling) -> Iterator[Alarm]:
    for phase in PHASES if facts.recorded and not ruling.explained else ():
        for name, array in facts.tested(phase).items():
            ceiling, values = limits(array.dtype).largest, facts.values(phase, name)
            if (
                values.largest * thresholds.LITTLE_HEADROOM < ceiling
                or values.infs
                or facts.is_mask(phase, name)
            ):
                continue
            evidence = (
                f"In {array.dtype}, {describe(phase, name)} reaches {number(values.largest)}: "
                f"{values.largest / ceiling:.0%} of the largest number, {number(ceiling)}."
            )
            fix = (
                "Nothing is wrong yet. A larger input would overflow: scale it down, "
                "or use bfloat16 or float32 here."
            )
            raised = alarm(
                facts, phase, "overflow", evidence, fix, name, may_be_inherited=True, group="headroom"
            )
            yield raised.but(severity="warning")
            return
