"""Numbers, shapes and sentences as the Lab writes them."""

import html
import math
import re

from gradlab.report import Report, Step, text
from gradlab.report.steps import TensorStats


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "–"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "−Inf"
    if 10**digits <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")


def error(value: float | None) -> str:
    """A relative error."""
    if value is None or value == 0:
        return "–" if value is None else "exact"
    if not math.isfinite(value):
        return "NaN/Inf"
    return text.percent(value) if value >= 1e-4 else f"{value:.1e}".replace("e-0", "e-")


def shape(sizes: tuple[int, ...] | None) -> str:
    return "" if sizes is None else "×".join(map(str, sizes)) or "scalar"


def name(step: Step) -> str:
    return (step.layer or "(model)") + (f" #{step.call + 1}" if step.call else "")


def title(step: Step) -> str:
    return name(step) if step.layer == "loss" else f"{name(step)} {step.kind}"


def tensor(stats: TensorStats) -> str:
    """A parent's "c_proj:input" is the input of its child c_proj."""
    child, _, port = stats.name.rpartition(":")
    what = f"{port} of {child}" if child else port
    return f"gradient of {what}" if stats.role.endswith("grad") else what


def sides(report: Report) -> str:
    return f"Exact: this layer alone, in float64. Reference: the whole run on {report.against}."


def as_html(sentence: str) -> str:
    """Text stays text. Only `code` is marked up."""
    spans = text.spans(sentence)
    return "".join(f"<code>{html.escape(it)}</code>" if is_code else html.escape(it) for it, is_code in spans)


def for_plotly(label: str) -> str:
    """Plotly reads tags in its labels, and MathJax what lies between dollars."""
    return html.escape(label, quote=False).replace("$", "&#36;")
