"""Queries whose keys are all masked, which a fused attention may treat as if none were."""

from collections.abc import Iterator

from gradlab.diagnose.alarm import Alarm, alarm
from gradlab.diagnose.arrays import wide
from gradlab.diagnose.attention import is_fused_attention
from gradlab.diagnose.trial import Trial
from gradlab.engines.protocol import Op
from gradlab.engines.survey import LOWEST_HALF, stand_in_masks
from gradlab.trace.steps import Phase


def check(trial: Trial, explained: set[Phase]) -> Iterator[Alarm]:
    if not (trial.recorded and stand_in_masks(trial.survey)):
        return
    found = []

    def look(op: Op) -> None:
        for mask in op.operands[3:4] if is_fused_attention(op) else ():
            found.append(bool((wide(mask).max(-1) <= LOWEST_HALF).any()))

    trial.rerun(listener=look, backward=False)
    if any(found):
        evidence = (
            "Some queries have every key masked, as left padding does. In this fused attention the mask "
            "is only −65,504, so they see all keys, later ones too, and get other values than in float64."
        )
        fix = "Nothing is wrong if those positions reach no result. Otherwise let each of them see itself."
        yield alarm(trial, "forward", "mismatch", evidence, fix, numeric=False, group="empty rows").but(
            severity="warning"
        )
