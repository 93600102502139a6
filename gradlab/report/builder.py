"""The one place where a tool's steps and findings become a report."""

from collections.abc import Iterable
from typing import Any

from gradlab.backend import Config
from gradlab.report.findings import Finding
from gradlab.report.report import Report
from gradlab.report.steps import Step


def build_report(
    model: str,
    on: Config,
    against: Config,
    steps: list[Step],
    findings: list[Finding],
    unexamined: Iterable[str] = (),
    **fields: Any,
) -> Report:
    """Nothing is called clean that was not examined: a report in which no step was judged is not `ok`."""
    reasons = list(unexamined)
    if (
        not reasons
        and all(step.unjudged for step in steps)
        and not any(f.severity == "error" for f in findings)
    ):
        reasons.append("No layer could be judged.")
    return Report(model, on, against, steps, findings, unexamined=reasons, **fields)
