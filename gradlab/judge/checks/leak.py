"""A layer whose result is in a wider type than anything that it was given."""

from collections.abc import Iterator

from gradlab.backend.dtypes import as_dtype, float64, is_float
from gradlab.judge.alarm import Alarm, alarm, describe, warning
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.tracing import OpTrace, TracedOp


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    call, run = facts.call, facts.sides.tested
    if not facts.recorded or call.layer in run.departures:
        return
    flowing = (x for name, x in (call.feed.inputs | call.feed.params).items() if not name.startswith("self."))
    widest = max([as_dtype(run.config.dtype).itemsize, *(x.itemsize for x in flowing if is_float(x.dtype))])
    for name in call.made:
        result = call.outputs[name]
        if result.itemsize <= widest:
            continue
        # Float32 from a half-precision layer is often meant. It is a fault if a later layer crashes on it.
        crashes = _reaches_crash(facts, name)
        if result.dtype != float64 and not crashes:
            continue
        trace = OpTrace(facts, "forward")
        wide_ops = (traced for traced in trace.ops if traced.result.dtype == result.dtype)
        first = next((traced for traced in wide_ops if traced.result.shape == result.shape), None)
        evidence = (
            f"The layer receives {run.config.dtype}, but {describe(facts.call, 'forward', name)} is "
            f"{result.dtype}"
        )
        evidence += f". The dtype changes at {first.label}." if first else "."
        evidence += f" A later layer raised {run.crash.summary}" if run.crash and crashes else ""
        fix = "Give constants and state the input's dtype: register them as buffers, or cast the result back."
        if meant := first and _widens_on_purpose(first) and not crashes:
            fix = "No change is needed if this is intended. Otherwise, cast the result back."
        make = warning if meant or call.is_loss else alarm
        yield make(facts, "forward", "dtype_leak", evidence, fix, name, numeric=False).at(trace, first)
        return


def _widens_on_purpose(traced: TracedOp) -> bool:
    """As `x.double()` does. A leak is a promotion by a wide operand, or comes out of a user's kernel."""
    widest = max((operand.itemsize for operand in traced.operands), default=0)
    return traced.op.builtin and traced.written and 0 < widest < traced.result.itemsize


def _reaches_crash(facts: Measurement, name: str) -> bool:
    run = facts.sides.tested
    if not (run.crash and run.crash.phase == "forward" and run.crash.call):
        return False
    leaked = facts.call.outputs[name]
    reached = {id(leaked)}
    for call in run.calls:
        if not call.children and any(id(array) in reached for array in call.feed.inputs.values()):
            reached |= {id(array) for array in call.outputs.values() if array.dtype == leaked.dtype}
    return any(id(array) in reached for array in run.crash.call.feed.inputs.values())
