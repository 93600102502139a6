"""Reads of the GPU's memory from the host, each of which makes the host wait."""

from collections.abc import Iterator

from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, alarm, warning
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.replays import PHASES
from gradlab.judge.measure.tracing import OpTrace


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    for phase in PHASES if facts.recorded and not facts.call.builtin else ():
        reads = [op for op in facts.op_summary.ops if op.phase == phase and op.host_read]
        from_gpu = [op for op in reads if op.host_read != "cpu"]
        copies = [op for op in from_gpu if op.terms >= thresholds.MANY_READS]
        if is_error := len(from_gpu) >= thresholds.MANY_READS:
            what = f"makes {len(from_gpu):,} separate copies from the GPU to the host."
        elif copies:
            what = f"copies {sum(op.terms for op in copies):,} elements from the GPU to the host."
        elif len(reads) >= thresholds.MANY_READS and facts.device == "cpu":
            what = (
                f"reads {len(reads):,} values into Python one by one. On a GPU each read would force a "
                "synchronisation."
            )
        else:
            continue
        fix = "Do the work with vectorised tensor ops, on the device that holds the data."
        raised = (alarm if is_error else warning)(
            facts, phase, "host_transfer", f"The {phase} pass {what}", fix, numeric=False
        )
        ops = (traced for traced in OpTrace(facts, phase).all_ops if traced.op.phase == phase)
        read = next((traced for traced in ops if traced.op.name == reads[-1].name), None)
        yield raised.but(op=read.op.name, source=read.site.source or None) if read else raised
