"""Queries whose keys are all masked, which cuDNN's attention treats as if none were."""

from collections.abc import Iterator

from gradlab.diagnose.alarm import Alarm, alarm
from gradlab.diagnose.arrays import wide
from gradlab.diagnose.attention import is_fused_attention
from gradlab.diagnose.trial import Trial
from gradlab.engines.protocol import Op
from gradlab.engines.survey import CUDNN_MASK, masks_finitely
from gradlab.trace.steps import Phase


def check(trial: Trial, explained: set[Phase]) -> Iterator[Alarm]:
    if not (trial.recorded and masks_finitely(trial.survey)):
        return
    found = []

    def look(op: Op) -> None:
        for mask in op.operands[3:4] if is_fused_attention(op) else ():
            found.append(bool((wide(mask).max(-1) <= CUDNN_MASK).any()))

    trial.rerun(listener=look, backward=False)
    if any(found):
        evidence = (
            "Some queries have every key masked, as left padding does. cuDNN's attention lets them see all "
            "keys, later ones too, where PyTorch's other back ends give zeros."
        )
        fix = (
            "Nothing is wrong if those positions reach no result. Otherwise let each see itself, "
            "or leave cuDNN out with torch.nn.attention.sdpa_kernel."
        )
        yield alarm(trial, "forward", "mismatch", evidence, fix, numeric=False, group="empty rows").but(
            severity="warning"
        )
