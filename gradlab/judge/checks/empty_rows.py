"""Queries whose keys are all masked. Attention kernels disagree about them, and it seldom matters."""

import math
from collections.abc import Iterator

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, warning
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.kernels.layout import converted
from gradlab.stats.arrays import wide
from gradlab.trace.call import Arrays, Op


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    """Where the exact replay copies the kernel's mask value, these rows show no own error."""
    if facts.recorded and facts.op_summary.stand_in_masks and marked_outputs(facts):
        yield alarm(facts)


def account_for(facts: Measurement, name: str, wrong: Array) -> bool:
    """Whether the wrong elements of an output all come from such rows."""
    if (marked := marked_outputs(facts).get(name)) is None:
        return False
    reached = namespace(wrong).isnan(wide(marked, device_of(wrong)))
    return not bool(reached.all() or (wrong & ~reached).any())


def alarm(facts: Measurement) -> Alarm:
    evidence = (
        "Some queries have every key masked, as happens with left padding. For these queries, this "
        "attention kernel differs from float64: some kernels return zeros, and others attend to every "
        "key, including future ones."
    )
    fix = (
        "No change is needed if those positions are never used. Otherwise, let each of them attend to itself."
    )
    return warning(facts, "forward", "mismatch", evidence, fix, numeric=False, group="empty rows")


def marked_outputs(facts: Measurement) -> Arrays:
    """The layer's outputs with NaN wherever such a row reaches. Nothing if there is no such row."""
    found = []

    def mark(op: Op) -> None:
        if op.is_fused_attention and len(op.operands) > 3:
            output, empty = op.results[0], wide(op.operands[3]).max(-1)[..., None] <= thresholds.MASKED_SCORE
            if empty.any():
                found.append(op)
                marked = namespace(output).where(empty, math.nan, wide(output))
                output[...] = converted(marked, None, output.dtype)

    fused = facts.op_summary.has_fused_attention
    outputs = facts.rerun(listener=mark, backward=False).outputs if fused else {}
    return outputs if found else {}
