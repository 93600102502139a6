"""Try a fix on the whole model, by making the comparison again."""

import math
from collections.abc import Callable
from dataclasses import replace

from gradlab.backend import Config
from gradlab.backend.dtypes import limits
from gradlab.report import Finding, Report, Step
from gradlab.report.findings import Remedy


def try_loss_scale(
    finding: Finding, steps: list[Step], on: Config, compare: Callable[[Config], Report]
) -> Finding:
    grads = [tensor.reference for step in steps if step.phase == "backward" for tensor in step.tensors]
    peak = max((summary.largest for summary in grads if summary), default=0.0)
    room = limits(on.autocast or on.dtype).largest / 16 / max(peak, 1e-30)
    largest = on.loss_scale * 2.0 ** min(max(math.floor(math.log2(room)), 1), 24)
    # One that float16 itself can hold is the easiest to use.
    for scale in dict.fromkeys([min(largest, max(2.0**15, 2 * on.loss_scale)), largest]):
        errors = [it for it in compare(replace(on, loss_scale=scale)).findings if it.severity == "error"]
        if not any(it.phase == "backward" and it.cause in ("underflow", "overflow") for it in errors):
            fix = f"Use loss scaling: tried with loss_scale={scale:.0f}, and the gradients then survive."
            return replace(finding, fix=fix, remedies=(Remedy("loss_scale", scale, True),))
    fix = (
        f"Use bfloat16, which has float32's range. A loss scale of {largest:.0f} was tried, "
        "and does not help."
    )
    return replace(finding, fix=fix, remedies=(Remedy("loss_scale", largest, False),))
