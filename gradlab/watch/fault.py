"""A training step that went wrong: its message, and its files."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from gradlab.backend.dtypes import float64, is_float
from gradlab.frameworks.protocols import Framework
from gradlab.frameworks.tree import leaves, named_arguments
from gradlab.kernels.layout import converted
from gradlab.report import Report
from gradlab.report.text import percent
from gradlab.watch.moment import StepSnapshot
from gradlab.watch.saved_step import SavedStep

_OUTLYING = 10  # times the median row


class TrainingFault(RuntimeError):
    """`report`, `path` and `inputs` are None in the processes where the fault did not begin.

    step: counts forward passes with gradients.
    optimizer_step: counts updates, or is the trainer's own number.
    """

    def __init__(
        self,
        message: str,
        step: int,
        rank: int,
        report: Report | None,
        path: Path | None,
        inputs: Any = None,
        optimizer_step: int | None = None,
    ) -> None:
        super().__init__(message)
        self.step, self.rank, self.report, self.path = step, rank, report, path
        self.inputs, self.optimizer_step = inputs, optimizer_step
        self._step: tuple[Any, SavedStep] | None = (
            None  # for a Lab: the module that was called, and with what
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (
            str(self),
            self.step,
            self.rank,
            self.report,
            self.path,
            self.inputs,
            self.optimizer_step,
        )


def save(report: Report, step: SavedStep | None, folder: Path, stem: str) -> Path:
    """The report, and beside it the step. An earlier file is never overwritten."""
    paths = (folder / f"{stem}{f'-{n}' if n else ''}.gradlab" for n in itertools.count())
    path = next(path for path in paths if not (path.exists() or path.with_suffix(".npz").exists()))
    report.save(path)
    if step:
        step.save(path.with_suffix(".npz"))
    return path


def explain_spike(framework: Framework, report: Report, moment: StepSnapshot) -> str:
    sizes = {
        f"{step.layer}.{name}".lstrip("."): grad.tested.rms**2 * math.prod(grad.shape)
        for step in report.steps
        for name, grad in step.param_grads.items()
    }
    largest = sorted(sizes, key=lambda name: -sizes[name])[:2]
    words = [f"`{name}` has {percent(sizes[name] / (sum(sizes.values()) or 1))}" for name in largest]
    sentences = [f"Of its square, {' and '.join(words)}."] if words else []
    if report.ok and (report.whole.gradients or 0.0) < 0.5:
        sentences.append(
            "Float64 gives the same spike, so the data or the weights cause it, not the arithmetic."
        )
    given = leaves(named_arguments(*moment.arguments), framework.tensor_type)
    for what, tensors in (("the input", given), ("the gradient that reaches the output", moment.cotangents)):
        if row := next(
            filter(None, (_outlying_row(framework.array(tensor)) for tensor in tensors.values())), None
        ):
            return " ".join([*sentences, f"In {what}, {row}."])
    return " ".join(sentences)


def _outlying_row(array: Any) -> str | None:
    if array is None or not is_float(array.dtype) or array.ndim < 2 or not array.size:
        return None
    values = converted(array, "cpu", float64)
    norms = np.sqrt((values**2).sum(-1 if values.ndim < 4 else tuple(range(1, values.ndim))))
    index, usual = np.unravel_index(norms.argmax(), norms.shape), float(np.median(norms))
    if not norms[index] > _OUTLYING * usual > 0:
        return None
    where = f"row {index[0]}" + (f", token {index[1]}," if len(index) > 1 else "")
    return f"{where} is {norms[index] / usual:,.0f} times the usual size"
