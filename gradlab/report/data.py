"""A report's data, which is all that the exporters and the file format need."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from gradlab.backend import Config
from gradlab.report.findings import Finding, Whole
from gradlab.report.steps import Step

Status = Literal["error", "warning", "unjudged", "clean"]


@dataclass(repr=False)
class ReportData:
    model: str  # the model's class
    on: Config
    against: Config
    steps: list[Step]  # forward in running order, then backward
    findings: list[Finding]  # in running order
    seed: int = 0
    notes: list[str] = field(default_factory=list)  # such as where the two runs took different paths
    environment: dict[str, str] = field(default_factory=dict)  # "gpu" (its name), "engine", versions
    _: KW_ONLY
    whole: Whole = field(default_factory=Whole)
    left_out: int = 0  # layers that `include` or `exclude` kept from being judged
    unexamined: list[str] = field(default_factory=list)  # why the outputs or gradients could not be examined
    checked: list[str] = field(default_factory=list)  # the tests that `gl.check` ran. Empty for other tools

    @property
    def ok(self) -> bool:
        """Whether there is no error, and the outputs and gradients were examined."""
        return self.culprit is None and not self.unexamined

    @property
    def culprit(self) -> Finding | None:
        """The first finding that is an error, or None."""
        return next((f for f in self.findings if f.severity == "error"), None)

    @property
    def unjudged(self) -> list[Step]:
        """The steps that have no verdict. Each says why in its `unjudged`."""
        return [step for step in self.steps if step.unjudged]

    def findings_at(self, step: Step) -> list[Finding]:
        """Return the findings of `step`.

        Example:
            >>> report = gl.check(nn.Chain(nn.Softmax(dim=0)), gl.randn(4, 8))
            >>> [finding.cause for finding in report.findings_at(report.steps[0])]
            ['batch_leak']
        """
        return [f for f in self.findings if f.position == (step.layer, step.call, step.phase)]

    def status(self, step: Step) -> Status:
        """Return "error", "warning", "unjudged" or "clean" for `step`.

        Example:
            >>> report = gl.compare(nn.Linear(4, 2), gl.randn(3, 4), on="cpu/float32")
            >>> report.status(report.steps[0])
            'clean'
        """
        if severities := {finding.severity for finding in self.findings_at(step)}:
            return "error" if "error" in severities else "warning"
        return "unjudged" if step.unjudged else "clean"
