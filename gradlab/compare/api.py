"""`gl.compare` and `gl.assert_close`."""

from dataclasses import replace
from os import PathLike
from typing import Any

from gradlab.compare import compiled, recorded
from gradlab.compare.comparer import Comparer
from gradlab.compare.progress import progress_bar
from gradlab.compare.request import Request, takes_a_request
from gradlab.diff.api import as_recording
from gradlab.report import Report
from gradlab.trace import Recording


@takes_a_request
def compare(*args: Any, **options: Any) -> Report:
    """Run a copy of `model` under `on` and under `against`, and judge every layer, forward and backward."""
    request = Request(*args, **options)
    recording = as_recording(request.against) if _is_recording(request.against) else None
    comparer = twins = Comparer(request)
    if not twins.names_agree:  # each model is judged by itself first
        comparer = Comparer(replace(request, reference_model=None))
    try:
        with progress_bar(request.progress) as advance:
            report = comparer.report(request.on, Request.against if recording else request.against, advance)
        if recording:
            return recorded.against_recording(comparer, report, recording)
        return (
            compiled.narrowed(comparer, report)
            if comparer is twins
            else recorded.against_other_names(twins, report)
        )
    finally:
        comparer.forget()


def _is_recording(against: Any) -> bool:
    named = isinstance(against, str) and against.endswith((".gradrun", ".npz", ".safetensors"))
    return named or isinstance(against, Recording | PathLike)


@takes_a_request
def assert_close(*args: Any, **options: Any) -> Report:
    """`compare`, raising an AssertionError with the diagnosis if it finds an error."""
    __tracebackhide__ = True  # pytest then points at the user's test
    report = compare(*args, **options)
    if not report.ok:
        raise AssertionError(report.diagnosis)
    if len(report.unjudged) == len(report.steps):
        raise AssertionError(
            f"No layer could be judged, so nothing was shown to be close.\n{report.diagnosis}"
        )
    return report
