import math
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from gradlab import Finding, Step
from gradlab.report import figure, text
from tests.report.reports import deep, sample, tensor

NAMES = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=y>',
    "</title></style></pre></details><h1>",
    "__init__ *a* [b](c) ![d](e) ~~f~~ &amp; $g$ \\",
    "a | b\n\n# c\n```\n<i>d",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def rendered(markdown):
    return MarkdownIt().enable(["table", "strikethrough"]).render(markdown)


EXPORTS = {
    "page": lambda report: report.to_html(),
    "notebook": lambda report: report._repr_html_(),
    "markdown": lambda report: rendered(report.to_markdown()),
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
class TestEveryExport:
    def test_leads_with_the_culprit_and_says_what_was_not_judged(self, export):
        words = Page(export(sample())).text
        order = [
            "Layer norm (norm), forward: overflow.",
            "x * x reached",
            "Widen norm",
            "tf32 (accepted)",
            "Not judged: the loss",
        ]
        places = [words.index(phrase) for phrase in order]
        assert places == sorted(places)

    @pytest.mark.parametrize("name", NAMES)
    def test_keeps_a_users_text_as_text(self, export, name):
        page = Page(export(sample(name)))
        assert page.tags == Page(export(sample())).tags
        assert " ".join(f"Widen {name}.".split()) in " ".join(page.text.split())

    def test_never_calls_an_empty_report_clean(self, export):
        assert "No verdict" in Page(export(deep(0))).text

    def test_labels_a_recording(self, export):
        report = sample()
        report.environment = {"gpu": "NVIDIA T4", "recorded": "2026-01-01"}
        assert "a saved report, made on NVIDIA T4" in Page(export(report)).text


def test_the_page_needs_nothing_else():
    html = sample().to_html()
    page = Page(html)
    assert {"svg", "table"} <= set(page.tags) and not {"script", "link"} & set(page.tags)
    assert not {"src", "href"} & dict(page.attributes).keys() and not re.search(r"url\(|@import", html)


def test_a_long_report_is_folded_in_a_notebook_and_cut_in_markdown():
    report = deep(400)
    report.findings = [
        Finding(f"block.{i}", "forward", "error", "overflow", "Big.", "Widen.") for i in range(12)
    ]
    assert "<details open>" in deep(3)._repr_html_()
    assert "<details open>" not in report._repr_html_() and "7 more findings" in report._repr_html_()
    markdown = report.to_markdown()
    assert len(markdown) < 10_000 and "2 more findings" in markdown
    assert "block.11 " in markdown and "block.399 " in markdown and "block.200 " not in markdown


def heights(errors):
    report = deep(0)
    finite = replace(tensor().tested, nans=0, infs=0)
    tensors = [replace(tensor(error), tested=finite) for error in errors]
    report.steps = [Step(str(i), "forward", "Linear", tensors=(each,)) for i, each in enumerate(tensors)]
    dots = ElementTree.fromstring(figure.svg(report)).iterfind("{*}g//{*}circle")
    return [-float(dot.get("cy")) for dot in dots]


def test_exact_and_nonfinite_errors_each_have_their_own_row():
    exact, tiny, small, large, huge, infinite, nan = heights(
        [0.0, 1e-300, 1e-6, 1e-2, 1e300, math.inf, math.nan]
    )
    assert exact < tiny < small < large < huge < infinite < nan


@given(st.lists(st.floats(min_value=0), min_size=1))
def test_a_larger_error_is_never_drawn_lower(errors):
    drawn = heights(sorted(errors))
    assert len(drawn) == len(errors) and drawn == sorted(drawn)


def test_a_name_cannot_steer_the_terminal():
    assert "\x1b" not in text.for_terminal(sample("\x1b[2J"))
