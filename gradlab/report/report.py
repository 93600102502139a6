"""The result of a comparison."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np

from gradlab.backend import Config
from gradlab.report import text
from gradlab.report.atomic import StrPath
from gradlab.report.findings import Finding
from gradlab.report.steps import OpStats, Step

Status = Literal["error", "warning", "unjudged", "clean"]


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
class Report:
    model: str  # the model's class
    on: Config
    against: Config
    steps: list[Step]  # forward in running order, then backward
    findings: list[Finding]  # in running order
    seed: int = 0
    notes: list[str] = field(default_factory=list)  # such as where the two runs took different paths
    environment: dict[str, str] = field(default_factory=dict)  # "gpu" (its name), "engine", versions
    inspector: Inspector | None = field(default=None, compare=False)  # None in a report from a file

    @property
    def ok(self) -> bool:
        return self.culprit is None

    @property
    def culprit(self) -> Finding | None:
        return next((f for f in self.findings if f.severity == "error"), None)

    @property
    def unjudged(self) -> list[Step]:
        return [step for step in self.steps if step.unjudged]

    @property
    def verdict(self) -> str:
        return text.verdict(self)

    @property
    def diagnosis(self) -> str:
        return text.diagnosis(self)

    def __repr__(self) -> str:
        return f"{self.diagnosis}\n\n{text.table(self)}"

    def findings_at(self, step: Step) -> list[Finding]:
        return [f for f in self.findings if (f.layer, f.call, f.phase) == (step.layer, step.call, step.phase)]

    def status(self, step: Step) -> Status:
        if severities := {finding.severity for finding in self.findings_at(step)}:
            return "error" if "error" in severities else "warning"
        return "unjudged" if step.unjudged else "clean"

    def tensors(self, step: Step) -> dict[str, Values]:
        """Recompute a step's tensors, by the names in `step.tensors`."""
        if self.inspector is None:
            raise ValueError("A saved report holds no tensors. Run gl.compare on the model to get them.")
        return self.inspector.tensors(step)

    def ops(self, step: Step) -> tuple[OpStats, ...]:
        """The ops inside a step. A saved report has them only where there is a finding."""
        return step.ops if step.ops or self.inspector is None else self.inspector.ops(step)

    # The writers import this module, so each is imported on use.

    def save(self, path: StrPath) -> Path:
        """Write a file that `gl.load` opens anywhere. If that fails, an earlier file is left as it was."""
        from gradlab.report.file import save

        return save(self, path)

    def to_json(self) -> str:
        """The whole report as strict JSON. NaN and Inf are the strings "NaN", "Infinity" and "-Infinity"."""
        from gradlab.report.file import to_json

        return to_json(self)

    def to_markdown(self) -> str:
        """A summary for a bug report."""
        from gradlab.report.markdown import summary

        return summary(self)

    def to_html(self) -> str:
        """One page that needs no network and runs no script."""
        from gradlab.report.page import page

        return page(self)

    def _repr_html_(self) -> str:
        from gradlab.report.page import fragment

        return fragment(self)
