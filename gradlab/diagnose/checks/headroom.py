"""A healthy layer that is close to overflowing."""

from collections.abc import Iterator

from gradlab.backend.dtypes import limits
from gradlab.diagnose.alarm import Alarm, alarm, describe
from gradlab.diagnose.arrays import number
from gradlab.diagnose.trial import PHASES, Trial
from gradlab.report.steps import Phase

_CLOSE = 4  # times below the largest number


def check(trial: Trial, explained: set[Phase]) -> Iterator[Alarm]:
    for phase in PHASES if trial.recorded and not explained else ():
        for name, array in trial.tested(phase).items():
            ceiling, values = limits(array.dtype).largest, trial.values(phase, name)
            if values.largest * _CLOSE < ceiling or values.infs or trial.is_mask(phase, name):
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
                trial, phase, "overflow", evidence, fix, name, may_be_inherited=True, group="headroom"
            )
            yield raised.but(severity="warning")
            return
