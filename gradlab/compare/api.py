"""`gl.compare` and `gl.assert_close`."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from gradlab.backend import Config
from gradlab.compare import compiled, recorded
from gradlab.compare.comparer import Comparer
from gradlab.compare.pipeline import Progress
from gradlab.compare.progress import progress_bar
from gradlab.compare.request import Request
from gradlab.compare.selection import Accept, Patterns
from gradlab.diff.api import as_recording
from gradlab.report import Report
from gradlab.trace import Recording

_FILES = (".gradrun", ".npz", ".npy", ".safetensors", ".pt", ".pth", ".onnx")


def compare(
    model: Any,
    inputs: Any,
    on: Config | str | None = None,
    against: Config | str | Recording | PathLike[str] = "cpu/float64",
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
    """Find the layer where a model's outputs or gradients go wrong, and say why.

    A copy of the model runs forward and backward, once under `on` and once under `against`. Each layer's real
    results are then compared with what that layer gives in float64 on the same inputs.

    Args:
        model: A PyTorch or gradlab module, or a function. It is not changed.
        inputs: An array or tensor, a tuple of them, or a dict of keyword arguments.
        on: The device and dtype to test, such as "cuda/float16". By default, the best device and the model's
            own dtype.
        against: The device and dtype of the reference run, or a recording from `gl.record`.
        loss: A function `loss(output, target)`. Without one, backward starts from the model's own `loss`
            output, or else from a seeded random gradient.
        target: The second argument of `loss`.
        reference_model: A trusted implementation with the same weights.
        seed: Seeds dropout and the random gradient.
        include: Patterns, such as "encoder.*.norm", for the only layers to judge.
        exclude: Patterns for layers to leave out.
        accept: Known findings, as {"layer pattern": "cause"}. They become warnings.
        progress: Whether a long comparison shows a progress bar, or a function of (done, total).

    Returns:
        A `Report`. `report.ok` is true if there is no error and the outputs and gradients were examined.

    Example:
        >>> example = gl.examples.load("rmsnorm_overflow")
        >>> gl.compare(example.model, example.inputs, on="cpu/float16").culprit.cause
        'overflow'
    """
    request = Request(model, inputs, loss, target, reference_model, seed, include, exclude, accept)
    named = isinstance(against, str) and (against.endswith(_FILES) or any(Path(against).glob("*.npy")))
    recording = as_recording(against) if named or isinstance(against, Recording | PathLike) else None
    comparer = twins = Comparer(request)
    if not twins.names_agree:  # each model is judged by itself first
        comparer = Comparer(replace(request, reference_model=None))
    try:
        with progress_bar(progress) as bar:
            reference: Any = "cpu/float64" if recording else against
            report = comparer.report(on, reference, bar.advance, on_verdict=bar.show)
        if recording:
            return recorded.against_recording(comparer, report, recording)
        return (
            compiled.narrowed(comparer, report)
            if comparer is twins
            else recorded.against_other_names(twins, report)
        )
    finally:
        comparer.forget()


def assert_close(
    model: Any,
    inputs: Any,
    on: Config | str | None = None,
    against: Config | str | Recording | PathLike[str] = "cpu/float64",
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
    """Test a layer or a model, with no tolerance to choose. The arguments are those of `compare`.

    Returns:
        The `Report`, if it is `ok`.

    Raises:
        AssertionError: With the diagnosis, if there is an error or the results could not be examined.

    Example:
        >>> report = gl.assert_close(gl.nn.LayerNorm(8), gl.randn(4, 8), on="cpu/bfloat16")
    """
    __tracebackhide__ = True  # pytest then points at the user's test
    options: dict[str, Any] = {"include": include, "exclude": exclude, "accept": accept, "progress": progress}
    report = compare(model, inputs, on, against, loss, target, reference_model, seed, **options)
    if not report.culprit and len(report.unjudged) == len(report.steps):
        raise AssertionError(
            f"No layer could be judged, so the runs cannot be confirmed to be close.\n{report.diagnosis}"
        )
    if not report.ok:
        raise AssertionError(report.diagnosis)
    return report
