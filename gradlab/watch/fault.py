"""A training step that went wrong: its message, and its files."""

import itertools
import re
from pathlib import Path
from typing import Any

from gradlab.report import Report
from gradlab.watch.saved_step import SavedStep


class TrainingFault(RuntimeError):
    """Raised by `gl.watch` when a NaN or Inf would reach the weights. `gl.Lab(fault)` opens the failing step.

    `str(fault)` is the message, which includes the diagnosis.

    Attributes:
        report: The diagnosis. In a distributed job it is None on the other ranks, as are `path` and `inputs`.
        path: The report's file, or None if it could not be written.
        inputs: The batch, as `gl.compare` takes it.
        step: The number of earlier forward passes with gradients.
        optimizer_step: The number of earlier updates, or the trainer's own step number.
        rank: The rank where the fault began.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = gl.optim.SGD(model.parameters())
        >>> try:
        ...     with gl.watch(model, optimizer):
        ...         model(gl.tensor([[1.0, np.nan]])).sum().backward()
        ...         optimizer.step()
        ... except gl.TrainingFault as fault:
        ...     print(fault.step, fault.report.culprit.cause)
        0 invalid_data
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
        self._step: tuple[Any, SavedStep] | None = None  # for a Lab: the module and its arguments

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


def save(report: Report, folder: Path, stem: str) -> Path:
    """An earlier file is never overwritten, and neither is the saved step beside one."""
    paths = (folder / f"{stem}{f'-{n}' if n else ''}.gradlab" for n in itertools.count())
    path = next(path for path in paths if not (path.exists() or path.with_suffix(".npz").exists()))
    return report.save(path)


def reason_of(error: BaseException | str) -> str:
    """Describe an error without the words "out of memory", which make Accelerate retry silently."""
    words = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    is_memory = isinstance(error, MemoryError) or re.search("memory|CUDNN_STATUS", words, re.IGNORECASE)
    return "there was no room on the device for it." if is_memory else f"{words.rstrip('.')}."
