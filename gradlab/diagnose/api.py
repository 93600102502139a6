"""`gl.compare` and `gl.assert_close`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from gradlab.diagnose.comparer import Comparer
from gradlab.diagnose.pipeline import Progress
from gradlab.diagnose.request import Request, takes_a_request
from gradlab.report import Report


@takes_a_request
def compare(*args: Any, **options: Any) -> Report:
    """Run a copy of `model` under `on` and under `against`, and judge every layer, forward and backward."""
    request = Request(*args, **options)
    comparer = Comparer(request)
    try:
        with progress_bar(request.progress) as advance:
            return comparer.report(request.on, request.against, advance)
    finally:
        comparer.forget()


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


@contextmanager
def progress_bar(progress: bool | Progress) -> Iterator[Progress | None]:
    if not isinstance(progress, bool) or not progress:
        yield progress or None
        return
    with tqdm(desc="Comparing", unit="layer", delay=3, leave=False) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance
