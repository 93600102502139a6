"""Numbers, shapes and sentences as the Lab writes them."""

import html
import re

from gradlab.report import Report, Step, text
from gradlab.report.steps import TensorStats


def title(step: Step) -> str:
    return text.name(step) if step.layer == "loss" else f"{text.name(step)} {step.kind}"


def tensor(stats: TensorStats) -> str:
    """A parent's "c_proj:input" is the input of its child c_proj."""
    child, _, port = stats.name.rpartition(":")
    what = f"{port} of {child}" if child else port
    return f"gradient of {what}" if stats.role.endswith("grad") else what


def sides(report: Report) -> str:
    return (
        "Replay: this layer alone, in float64, on the tested input. Reference: the whole run on "
        f"{report.against}."
    )


def as_html(sentence: str) -> str:
    """Text stays text. Only `code` is marked up."""
    spans = text.spans(sentence)
    return "".join(
        f"<code>{html.escape(part)}</code>" if is_code else _prose(part) for part, is_code in spans
    )


def _prose(words: str) -> str:
    """A line must not break at the minus sign of 1e-7."""
    return re.sub(r"[\d.]+e-\d+%?", r'<span class="gl-number">\g<0></span>', html.escape(words))


def for_plotly(label: str) -> str:
    """Plotly reads tags in its labels, and MathJax what lies between dollars."""
    return html.escape(label, quote=False).replace("$", "&#36;")
