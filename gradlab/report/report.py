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
    """The result of `gl.compare`, `gl.check`, `gl.diff` or `gl.watch`.

    Print it for the diagnosis and a table of the layers. `ok` says whether the model passed, and `culprit` is
    the first error.

    Attributes:
        model: The model's class name.
        on: The `Config` that was tested.
        against: The `Config` of the reference run.
        steps: A `Step` for each layer's forward pass, in running order, and then for each backward pass.
        findings: Each `Finding`, in running order.
        seed: The seed of the run.
        notes: Remarks, such as where the two runs took different code paths.
        environment: The GPU's name and the versions of the libraries.
        whole: The relative errors of the whole model's output and gradients.
        left_out: The number of layers that `include` or `exclude` skipped.
        unexamined: The reasons, if any, why the outputs or gradients could not be examined.
        checked: The tests that `gl.check` ran.
        inspector: Recomputes tensors for `tensors` and `ops`. None in a report that was loaded from a file.

    Example:
        >>> report = gl.compare(nn.Linear(4, 2), gl.randn(3, 4), on="cpu/float16")
        >>> report.ok, report.findings
        (True, [])
    """

    inspector: Inspector | None = field(default=None, compare=False)  # None in a report from a file

    @property
    def verdict(self) -> str:
        """The result in brief."""
        return text.verdict(self)

    @property
    def diagnosis(self) -> str:
        """The verdict with the evidence, fixes and notes, as text."""
        return text.diagnosis(self)

    def __repr__(self) -> str:
        return f"{self.diagnosis}\n\n{text.table(self)}"

    def tensors(self, step: Step) -> dict[str, Values]:
        """Recompute the tensors of `step` in full. This does not work in a report from a file.

        Returns:
            A dict with the names in `step.tensors`. Each value has `tested`, `exact` and `reference`, as
            float64 NumPy arrays.

        Example:
            >>> report = gl.compare(nn.Linear(4, 2), gl.randn(3, 4), on="cpu/float16")
            >>> report.tensors(report.steps[0])["output"].tested.shape
            (3, 2)
        """
        if self.inspector is None:
            raise ValueError("A saved report holds no tensors. Run gl.compare on the model to get them.")
        return self.inspector.tensors(step)

    def ops(self, step: Step) -> tuple[OpStats, ...]:
        """Return the statistics of each op inside `step`. A file has them only for steps with a finding.

        Example:
            >>> report = gl.compare(nn.Linear(4, 2), gl.randn(3, 4), on="cpu/float16")
            >>> [op.name for op in report.ops(report.steps[0])]
            ['linear']
        """
        return step.ops if step.ops or self.inspector is None else self.inspector.ops(step)

    def save(self, path: StrPath) -> Path:
        """Write the report to `path` for `gl.load`, and return the path.

        If writing fails, an existing file is left unchanged.

        Example:
            >>> gl.check(nn.Linear(4, 2), gl.randn(3, 4)).save("run.gradlab").name
            'run.gradlab'
        """
        return write_atomically(path, file.to_bytes(self))

    def to_json(self) -> str:
        """Return the whole report as strict JSON. NaN and Inf become "NaN", "Infinity" and "-Infinity".

        Example:
            >>> import json
            >>> data = json.loads(gl.check(nn.Linear(4, 2), gl.randn(3, 4)).to_json())
        """
        return file.to_json(self)

    def to_markdown(self) -> str:
        """Return a summary in Markdown, for a bug report.

        Example:
            >>> summary = gl.check(nn.Linear(4, 2), gl.randn(3, 4)).to_markdown()
        """
        return markdown.summary(self)

    def to_html(self) -> str:
        """Return a self-contained HTML page, which needs no network and runs no script.

        Example:
            >>> page = gl.check(nn.Linear(4, 2), gl.randn(3, 4)).to_html()
        """
        return page.page(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)


def load(path: StrPath) -> Report:
    """Return the `Report` that `Report.save` wrote to `path`. This needs no GPU or PyTorch, and runs no code.

    Example:
        >>> path = gl.check(nn.Linear(4, 2), gl.randn(3, 4)).save("run.gradlab")
        >>> gl.load(path).ok
        True
    """
    path = Path(path).expanduser()
    with path.open("rb") as opened:
        return from_bytes(opened.read(file.LARGEST + 1), str(path))


def from_bytes(data: bytes, name: str) -> Report:
    """Read the contents of a report's file. `name` is for the error message."""
    return Report(**vars(file.from_bytes(data, name)))
