"""`gl.compare` and `gl.assert_close`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from gradlab.backend import Config
from gradlab.diagnose.comparer import Comparer
from gradlab.diagnose.hearing import Progress
from gradlab.diagnose.selection import Accept, Patterns
from gradlab.report import Report


def compare(
    model: Any,
    inputs: Any,
    on: Config | str | None = None,
    against: Config | str = "cpu/float64",
    loss: Any = None,
    target: Any = None,
    reference_model: Any = None,
    seed: int = 0,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    accept: Accept = None,
    progress: bool | Progress = True,
) -> Report:
    """Run a copy of `model` under `on` and under `against`, and judge every layer, forward and backward.

    model: a gradlab or PyTorch module, or a function. It is never changed.
    inputs: an array or tensor, a tuple of them, or a dict of keyword arguments.
    on: the configuration under test, such as "cuda/float16". By default, the best device
        and the model's dtype.
    loss: `loss(output, target)`. Without one, backward starts from a seeded random cotangent.
    reference_model: a trusted implementation with the same layer names and weights.
    include, exclude: patterns such as "encoder.*.norm", for the layers to judge.
    accept: known findings, as {"layer pattern": "cause"}. They become warnings.
    progress: whether a long comparison shows a bar; or a function of (done, total).
    """
    comparer = Comparer(
        model,
        inputs,
        loss=loss,
        target=target,
        reference_model=reference_model,
        seed=seed,
        include=include,
        exclude=exclude,
        accept=accept,
    )
    try:
        with progress_bar(progress) as advance:
            return comparer.report(on, against, advance)
    finally:
        comparer.forget()


def assert_close(model: Any, inputs: Any, *args: Any, **options: Any) -> Report:
    """`compare`, raising an AssertionError with the diagnosis if it finds an error."""
    __tracebackhide__ = True  # pytest then points at the user's test
    report = compare(model, inputs, *args, **options)
    if not report.ok:
        raise AssertionError(report.diagnosis)
    if report.steps and len(report.unjudged) == len(report.steps):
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
