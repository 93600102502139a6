"""A report in words and as a table."""

import math
import re

from gradlab.report.data import ReportData, Status
from gradlab.report.findings import Finding
from gradlab.report.steps import Step

MARKS = {"error": "✖", "warning": "!", "unjudged": "?", "clean": "✓"}
COLUMNS = ("", "layer", "kind", "phase", "tensor", "shape", "total", "own", "inherited", "budgets")


def title(report: ReportData) -> str:
    facts = report.environment
    label = f" (a recording, made on {facts.get('gpu', 'a CPU')})" if "recorded" in facts else ""
    return f"{report.model} on {report.on} against {report.against}{label}"


def provenance(report: ReportData) -> str:
    facts = {**report.environment, "seed": report.seed}
    return " · ".join(f"{key}: {value}" for key, value in facts.items())


def status(report: ReportData) -> Status:
    if report.findings:
        return "warning" if report.ok else "error"
    return "unjudged" if report.unjudged else "clean"


def by_importance(report: ReportData) -> list[Finding]:
    """Errors first, and otherwise in running order."""
    return sorted(report.findings, key=lambda finding: finding.severity != "error")


def headline(report: ReportData, finding: Finding) -> str:
    kinds = (f" ({step.kind})" for step in report.steps if step.layer == finding.layer)
    kind = next(kinds, "") if finding.place.startswith("Layer") else ""
    known = " (accepted)" if finding.accepted else ""
    return f"{finding.place}{kind}, {finding.phase}: {finding.cause.replace('_', ' ')}{known}."


def verdict(report: ReportData) -> str:
    """The answer in a sentence or two."""
    if culprit := report.culprit:
        return f"{headline(report, culprit)} {culprit.evidence}"
    unjudged, steps = len(report.unjudged), len(report.steps)
    if unjudged == steps:
        sentence = "No verdict: no step could be judged."
    elif unjudged:
        sentence = "No fault: every judged step is within rounding."
        sentence += f" {unjudged} of {steps} steps could not be judged."
    else:
        sentence = "No fault: every step is within rounding."
    return sentence + (f" {len(report.findings)} warning(s)." if report.findings else "")


def caveats(report: ReportData) -> list[str]:
    """All that limits the verdict."""
    reasons: dict[str | None, dict[str, None]] = {}
    for step in report.unjudged:
        reasons.setdefault(step.unjudged, {})[step.layer or "the model"] = None
    lines = []
    for reason, layers in reasons.items():
        names = ", ".join(list(layers)[:5]) + (f" and {len(layers) - 5} more" if len(layers) > 5 else "")
        lines.append(f"Not judged: {names}, because {reason}.")
    return lines + [f"Note: {note}" for note in report.notes]


def diagnosis(report: ReportData) -> str:
    all_clear = [verdict(report)] if report.ok else []
    return "\n".join([title(report), *all_clear, *map(str, report.findings), *caveats(report)])


def for_terminal(report: ReportData) -> str:
    """The diagnosis comes last, where it stays on the screen. A file's text cannot steer the terminal."""
    words = f"{table(report)}\n\n{diagnosis(report)}"
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", words)


def spans(words: str) -> list[tuple[str, bool]]:
    """The pieces of a sentence, and whether each was quoted as `code`."""
    pieces = re.split(r"(?<!`)`([^`\r\n]+)`(?!`)", words)
    return [(piece, i % 2 == 1) for i, piece in enumerate(pieces)]


def name(step: Step) -> str:
    return (step.layer or "(model)") + (f" #{step.call + 1}" if step.call else "")


def figure(value: float | None, spec: str = ".1e") -> str:
    if value is None:
        return "-"
    return "NaN/Inf" if not math.isfinite(value) else "0" if value == 0 else format(value, spec)


def rows(report: ReportData, step: Step) -> list[tuple[str, ...]]:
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
            figure(it.score, ",.0f" if 10 <= (it.score or 0) < 1e6 else ".2g"),
        )
        for it in step.tensors
    ]
    return [(head if not i else ("",) * 4) + tail for i, tail in enumerate(tails or [("",) * 6])]


def table(report: ReportData, steps: list[Step] | None = None) -> str:
    lines = [COLUMNS, *(row for step in steps or report.steps for row in rows(report, step))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
