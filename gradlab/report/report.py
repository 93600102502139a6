"""The result of a comparison."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from gradlab.report import file, markdown, page, text
from gradlab.report.atomic import StrPath, write_atomically
from gradlab.report.data import ReportData
from gradlab.report.steps import OpStats, Step


class Values(NamedTuple):
    """One tensor of a step in full, as float64 NumPy arrays."""

    tested: np.ndarray
    exact: np.ndarray | None
    reference: np.ndarray | None


class Inspector(Protocol):
    """Recomputes what a report does not keep."""

    def tensors(self, step: Step) -> dict[str, Values]: ...

    def ops(self, step: Step) -> tuple[OpStats, ...]: ...


@dataclass(repr=False)
class Report(ReportData):
    inspector: Inspector | None = field(default=None, compare=False)  # None in a report from a file

    @property
    def verdict(self) -> str:
        return text.verdict(self)

    @property
    def diagnosis(self) -> str:
        return text.diagnosis(self)

    def __repr__(self) -> str:
        return f"{self.diagnosis}\n\n{text.table(self)}"

    def tensors(self, step: Step) -> dict[str, Values]:
        """Recompute a step's tensors, by the names in `step.tensors`."""
        if self.inspector is None:
            raise ValueError("A saved report holds no tensors. Run gl.compare on the model to get them.")
        return self.inspector.tensors(step)

    def ops(self, step: Step) -> tuple[OpStats, ...]:
        """The ops inside a step. A saved report has them only where there is a finding."""
        return step.ops if step.ops or self.inspector is None else self.inspector.ops(step)

    def save(self, path: StrPath) -> Path:
        """Write a file that `gl.load` opens anywhere. If that fails, an earlier file is left as it was."""
        return write_atomically(path, file.to_bytes(self))

    def to_json(self) -> str:
        """The whole report as strict JSON. NaN and Inf are the strings "NaN", "Infinity" and "-Infinity"."""
        return file.to_json(self)

    def to_markdown(self) -> str:
        """A summary for a bug report."""
        return markdown.summary(self)

    def to_html(self) -> str:
        """One page that needs no network and runs no script."""
        return page.page(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)


def load(path: StrPath) -> Report:
    """Open a report that `report.save` wrote. It needs no GPU or PyTorch, and runs no code."""
    path = Path(path).expanduser()
    with path.open("rb") as opened:
        return from_bytes(opened.read(file.LARGEST + 1), str(path))


def from_bytes(data: bytes, name: str) -> Report:
    """Read the contents of a report's file. `name` is for the error message."""
    return Report(**vars(file.from_bytes(data, name)))
