"""A training step that went wrong: its message, and its files."""

import itertools
import re
from pathlib import Path
from typing import Any

from gradlab.report import Report
from gradlab.watch.saved_step import SavedStep


class TrainingFault(RuntimeError):
    """Raised by `gl.watch` when a NaN or Inf would reach the weights. `gl.Lab(fault)` opens the step.

    Attributes:
        report: The diagnosis. It is None on the ranks where the fault did not begin, as are the next two.
        path: The report's file, or None if it could not be written.
        inputs: The batch, as `gl.compare` takes it.
        step: The count of forward passes with gradients, from 0.
        optimizer_step: The count of updates, or the trainer's own step number.
        rank: The rank where it began.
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


def save(report: Report, folder: Path, stem: str) -> Path:
    """An earlier file is never overwritten, and neither is the saved step beside one."""
    paths = (folder / f"{stem}{f'-{n}' if n else ''}.gradlab" for n in itertools.count())
    path = next(path for path in paths if not (path.exists() or path.with_suffix(".npz").exists()))
    return report.save(path)


def reason_of(error: BaseException | str) -> str:
    """Accelerate swallows any error that quotes "out of memory", and tries a smaller batch."""
    words = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    is_memory = isinstance(error, MemoryError) or re.search("memory|CUDNN_STATUS", words, re.IGNORECASE)
    return "there was no room on the device for it." if is_memory else f"{words.rstrip('.')}."
