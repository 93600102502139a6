"""A layer whose result is in a wider type than anything that it was given."""

from collections.abc import Iterator

from gradlab.backend.dtypes import as_dtype, float64, is_float
from gradlab.judge.alarm import Alarm, alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.facts import Measurement
from gradlab.judge.measure.tracing import OpTrace, TracedOp


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    call, run = facts.call, facts.sides.tested
    if not facts.recorded or call.layer in run.departures:
        return
    flowing = [
        array for name, array in (call.feed.inputs | call.feed.params).items() if not name.startswith("self.")
    ]
    given = {array.dtype for array in flowing if is_float(array.dtype)} | {as_dtype(run.config.dtype)}
    for name in call.made:
        result = call.outputs[name]
        if result.itemsize <= max(dtype.itemsize for dtype in given):
            continue
        # Float32 from a half-precision layer is often meant. It is a fault once a later layer chokes on it.
        if result.dtype != float64 and not _reaches_crash(facts, name):
            continue
        trace = OpTrace(facts, "forward")
        first = next(
            (
                it
                for it in trace.ops
                if it.result is not None
                and it.result.dtype == result.dtype
                and it.result.shape == result.shape
            ),
            None,
        )
        evidence = f"It was given {run.config.dtype}, but {describe('forward', name)} is {result.dtype}"
        evidence += f", since {first.label}." if first else "."
        if run.crash and _reaches_crash(facts, name):
            evidence += f" A later layer raised {run.crash.summary}"
        fix = "Give constants and state the input's dtype: register them as buffers, or cast the result back."
        raised = alarm(facts, "forward", "dtype_leak", evidence, fix, name, numeric=False)
        raised = raised.at(trace, first)
        if first and _widens_on_purpose(first) and not _reaches_crash(facts, name):
            fix = "Nothing is wrong if that is meant. Otherwise cast the result back."
            raised = raised.but(severity="warning", fix=fix)
        yield raised.but(severity="warning") if call.is_loss else raised
        return


def _widens_on_purpose(traced: TracedOp) -> bool:
    """As `x.double()` does. A leak is a promotion by a wide operand, or comes out of a user's kernel."""
    assert traced.result is not None
    widest = max((it.itemsize for it in traced.op.operands if is_float(it.dtype)), default=None)
    return traced.op.builtin and traced.written and widest is not None and widest < traced.result.itemsize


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
