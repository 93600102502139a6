"""A report as Markdown, short enough to paste into a bug report."""

import re

from gradlab.report import text
from gradlab.report.data import ReportData
from gradlab.report.findings import Finding

MOST_FINDINGS = 10
MOST_STEPS = 30


def summary(report: ReportData) -> str:
    findings = text.by_importance(report)
    parts = [f"### gradlab: {_escaped(text.title(report))}"]
    if not report.culprit:
        parts.append(f"{text.MARKS[text.status(report)]} {_prose(text.verdict(report))}")
    parts += [part for finding in findings[:MOST_FINDINGS] for part in _finding(report, finding)]
    if findings[MOST_FINDINGS:]:
        parts.append(f"The full report has {text.plural(len(findings) - MOST_FINDINGS, 'more finding')}.")
    if report.culprit and (overall := text.whole(report)):
        parts.append(_prose(overall))
    parts += [*map(_prose, text.caveats(report)), _steps(report), _escaped(text.provenance(report))]
    return "\n\n".join(parts) + "\n"


def _finding(report: ReportData, finding: Finding) -> list[str]:
    headline = f"{text.MARKS[finding.severity]} **{_escaped(text.headline(report, finding))}**"
    where = f" (at {_escaped(finding.source)})" if finding.source else ""
    parts = [f"{headline} {_prose(finding.evidence)}{where}", f"**Fix:** {_prose(finding.fix)}"]
    return [*parts, _folded("Traceback", finding.traceback)] if finding.traceback else parts


def _steps(report: ReportData) -> str:
    steps = report.steps
    if len(steps) <= MOST_STEPS:
        return _folded("All layers", text.table(report))

    def interest(i: int) -> tuple[bool, float]:
        worst = steps[i].worst
        return bool(report.findings_at(steps[i])), (worst and worst.score) or 0.0

    chosen = sorted(sorted(range(len(steps)), key=interest, reverse=True)[:MOST_STEPS])
    which = "" if report.checked else "The worst "
    return _folded(
        f"{which}{MOST_STEPS} of {len(steps)} layer passes", text.table(report, [steps[i] for i in chosen])
    )


def _folded(title: str, block: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block))])
    return f"<details><summary>{title}</summary>\n\n{fence}text\n{block.rstrip()}\n{fence}\n\n</details>"


def _escaped(words: str) -> str:
    # An underscore inside a word is never emphasis, and names are full of them.
    return re.sub(r"[\\`*\[\]<>&~|$#@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", re.sub(r"\s+", " ", words))


def _prose(words: str) -> str:
    return "".join(f"`{span}`" if code else _escaped(span) for span, code in text.spans(words))
