"""A report in words and as a table."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from gradlab.trace.steps import Step

if TYPE_CHECKING:
    from gradlab.trace.report import Report

MARKS = {"error": "✖", "warning": "!", "unjudged": "?", "clean": "✓"}
COLUMNS = ("", "layer", "kind", "phase", "tensor", "shape", "total", "own", "inherited", "budgets")


def verdict(report: Report) -> str:
    """The answer in a sentence or two."""
    if culprit := report.culprit:
        step = next(step for step in report.steps if culprit in report.findings_at(step))
        kind = f" ({step.kind})" if culprit.place.startswith("Layer") else ""
        return (
            f"{culprit.place}{kind}, {culprit.phase}: {culprit.cause.replace('_', ' ')}. {culprit.evidence}"
        )
    sentence = (
        "No fault: every judged step is within rounding."
        if report.unjudged
        else "No fault: every step is within rounding."
    )
    if report.unjudged:
        sentence += f" {len(report.unjudged)} of {len(report.steps)} steps could not be judged."
    return sentence + (f" {len(report.findings)} warning(s)." if report.findings else "")


def diagnosis(report: Report) -> str:
    """The findings, and all that limits them."""
    parts = [f"{report.model} on {report.on} against {report.against}"]
    parts += [verdict(report)] * report.ok + [str(finding) for finding in report.findings]
    reasons: dict[str | None, dict[str, None]] = {}
    for step in report.unjudged:
        reasons.setdefault(step.unjudged, {})[step.layer or "the model"] = None
    for reason, layers in reasons.items():
        names = ", ".join(list(layers)[:5]) + (f" and {len(layers) - 5} more" if len(layers) > 5 else "")
        parts.append(f"Not judged: {names}, because {reason}.")
    return "\n".join(parts + [f"Note: {note}" for note in report.notes])


def figure(value: float | None, spec: str = ".1e") -> str:
    if value is None:
        return "-"
    return "NaN/Inf" if not math.isfinite(value) else "0" if value == 0 else format(value, spec)


def rows(report: Report, step: Step) -> list[tuple[str, ...]]:
    """One row for each of a step's tensors. Errors are relative; `budgets` is the own error's score."""
    head = (
        MARKS[report.status(step)],
        (step.layer or "(model)") + (f" #{step.call + 1}" if step.call else ""),
        step.kind,
        step.phase,
    )
    tails = [
        (
            it.name,
            "×".join(map(str, it.shape)) or "scalar",
            *map(figure, (it.total, it.own, it.inherited)),
            figure(it.score, ".2g"),
        )
        for it in step.tensors
    ]
    return [(head if not i else ("",) * 4) + tail for i, tail in enumerate(tails or [("",) * 6])]


def table(report: Report) -> str:
    lines = [COLUMNS, *(row for step in report.steps for row in rows(report, step))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
