"""A cast to float8 is meant to round. It is a fault where the values lie outside the format's range."""

import math
from collections.abc import Iterator

from gradlab.backend.dtypes import format_limits
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, alarm, capitalised
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.tracing import OpTrace, TracedOp
from gradlab.report.findings import Cause
from gradlab.report.text import percent
from gradlab.stats.arrays import compare_arrays, is_finite, largest, number


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    for phase in facts.op_summary.formats:
        if state.is_settled(phase) or facts.taint.reaches(phase):
            continue
        trace = OpTrace(facts, phase)
        casts = (traced for traced in trace.phase_ops if traced.op.format and traced.op.name == "cast")
        for cast in casts:
            if found := _out_of_range(cast):
                fix = "Scale the tensor to fill the format's range, and undo that afterwards."
                yield alarm(facts, phase, found[0], capitalised(found[1]), fix).at(trace, cast)
                break


def _out_of_range(cast: TracedOp) -> tuple[Cause, str] | None:
    if not cast.operands or not is_finite(given := cast.operands[0]):
        return None
    bounds, pair, peak = format_limits(cast.op.format), compare_arrays(cast.result, given), largest(given)
    spoiled = pair.error_rms > 2 * bounds.roundoff * pair.rms  # in range, the error is one rounding at most
    if peak > bounds.largest and (pair.disagreements or spoiled):
        return (
            "overflow",
            f"{cast.label} receives {number(peak)}, above the {cast.op.format} maximum of "
            f"{number(bounds.largest)}.",
        )
    if not (spoiled and pair.error_rms > thresholds.LARGE_SHARE * pair.rms and math.isfinite(pair.rms)):
        return None
    return "underflow", (
        f"{cast.label} receives values of typical magnitude {number(pair.rms)}, but {cast.op.format}'s "
        f"smallest positive number is {number(bounds.smallest_subnormal)}, so the cast has a relative "
        f"error of {percent(pair.error_rms / pair.rms)}."
    )
