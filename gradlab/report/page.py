"""A report as static HTML: a page of its own, or a fragment for a notebook."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from gradlab.report import figure, text
from gradlab.report.data import ReportData
from gradlab.report.findings import Finding

OPEN_FINDINGS = 5
OPEN_ROWS = 12  # in a notebook; a longer table starts folded


def page(report: ReportData) -> str:
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>gradlab: {escape(text.title(report))}</title>
<style>
:root {{ color-scheme: light dark; }}
body {{ max-width: 60rem; margin: 2rem auto; padding: 0 1rem; font-family: system-ui, sans-serif; }}
{_style()}</style>
</head>
<body>{_body(report, figure.svg(report), open_table=True)}</body>
</html>
"""


def image(svg: str, about: str) -> str:
    """Viewers of untrusted notebooks strip inline SVG down to its words."""
    drawing = b64encode(svg.encode(errors="replace")).decode()
    return f'<img alt="{escape(about)}" src="data:image/svg+xml;base64,{drawing}">'


def fragment(report: ReportData, table: bool = True) -> str:
    drawing = image(figure.svg(report), f"{figure.quantity(report)} by layer")
    short = sum(len(step.tensors) for step in report.steps) <= OPEN_ROWS
    return f"<style>{_style()}</style>{_body(report, drawing, open_table=short if table else None)}"


def _style() -> str:
    return files("gradlab.report").joinpath("page.css").read_text(encoding="utf-8")


def _body(report: ReportData, drawing: str, open_table: bool | None) -> str:
    """With None, there is no table."""
    status = text.status(report)
    # The culprit's own card is the verdict, so it comes first.
    cards = [_finding(report, finding) for finding in text.by_importance(report)]
    if not text.lead(report):
        cards.insert(
            0, _card(status, f'<p class="gl-verdict">{text.MARKS[status]} {_prose(text.verdict(report))}</p>')
        )
    shown, more = cards[:OPEN_FINDINGS], cards[OPEN_FINDINGS:]
    rows = [(report.status(step), row) for step in report.steps for row in text.rows(report, step)]
    legend = f'<p class="gl-aside">{escape(text.legend(report))}</p>'
    parts = [
        f"<p><b>{escape(text.title(report))}</b></p>",
        *shown,
        _folded(text.plural(len(more), "more finding"), "".join(more)) if more else "",
        "" if not report.culprit else f"<p>{_prose(text.whole(report))}</p>",
        *(f"<p>{_prose(line)}</p>" for line in text.caveats(report)),
        drawing,
        ""
        if open_table is None
        else _folded("All layers", _table(text.columns(report), rows) + legend, open_table),
        f'<p class="gl-aside">{escape(text.provenance(report))}</p>',
    ]
    # The last two classes keep MathJax away from a $ in a layer's name.
    return f'<div class="gradlab-report mathjax_ignore tex2jax_ignore">{"".join(parts)}</div>'


def _finding(report: ReportData, finding: Finding) -> str:
    style = ' class="gl-verdict"' if finding is report.culprit else ""
    parts = [
        f"<p{style}>{text.MARKS[finding.severity]} <b>{escape(text.headline(report, finding))}</b> "
        f"{_prose(finding.evidence)}</p>",
        f"<p><b>Fix:</b> {_prose(finding.fix)}</p>",
    ]
    if finding.source:
        parts.append(f'<p class="gl-aside">At {escape(finding.source)}</p>')
    if finding.traceback:
        parts.append(_folded("Traceback", f"<pre>{escape(finding.traceback)}</pre>"))
    return _card(finding.severity, "".join(parts))


def _card(status: str, content: str) -> str:
    return f'<div class="gl-card gl-{status}">{content}</div>'


def _folded(summary: str, content: str, opened: bool = False) -> str:
    return f"<details{' open' * opened}><summary>{summary}</summary>{content}</details>"


def _prose(words: str) -> str:
    return "".join(
        f"<code>{escape(span)}</code>" if code else escape(span) for span, code in text.spans(words)
    )


def _table(columns: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    head = "".join(f"<th>{column}</th>" for column in columns)
    body = "".join(
        f'<tr class="gl-{status}">{"".join(f"<td>{escape(cell)}</td>" for cell in row)}</tr>'
        for status, row in rows
    )
    return f'<div class="gl-scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
