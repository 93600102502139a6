"""A layer whose result is in a wider type than anything that it was given."""

from collections.abc import Iterator

from gradlab.backend.dtypes import as_dtype, float64, is_float
from gradlab.diagnose.alarm import Alarm, alarm, describe
from gradlab.diagnose.tracing import Opening
from gradlab.diagnose.trial import Trial
from gradlab.report.steps import Phase


def check(trial: Trial, explained: set[Phase]) -> Iterator[Alarm]:
    call, run = trial.call, trial.sides.tested
    if not trial.recorded or call.layer in run.departures:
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
        if result.dtype != float64 and not _reaches_crash(trial, name):
            continue
        opening = Opening(trial, "forward")
        first = next(
            (
                it
                for it in opening.ops
                if it.result is not None
                and it.result.dtype == result.dtype
                and it.result.shape == result.shape
            ),
            None,
        )
        trial.ops["forward"] = opening.statistics("forward", first)
        evidence = f"It was given {run.config.dtype}, but {describe('forward', name)} is {result.dtype}"
        evidence += f", since {first.label}." if first else "."
        if run.crash and _reaches_crash(trial, name):
            evidence += f" A later layer raised {run.crash.summary}"
        fix = "Give constants and state the input's dtype: register them as buffers, or cast the result back."
        raised = alarm(trial, "forward", "dtype_leak", evidence, fix, name, numeric=False)
        raised = raised.but(op=first.op.name, source=first.source or None) if first else raised
        yield raised.but(severity="warning") if call.is_loss else raised
        return


def _reaches_crash(trial: Trial, name: str) -> bool:
    run = trial.sides.tested
    if not (run.crash and run.crash.phase == "forward" and run.crash.call):
        return False
    leaked = trial.call.outputs[name]
    reached = {id(leaked)}
    for call in run.calls:
        if not call.children and any(id(array) in reached for array in call.feed.inputs.values()):
            reached |= {id(array) for array in call.outputs.values() if array.dtype == leaked.dtype}
    return any(id(array) in reached for array in run.crash.call.feed.inputs.values())
