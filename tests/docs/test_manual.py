"""The manual's examples print what it shows, and its links lead somewhere."""

import json
import re
from typing import get_args
from urllib.parse import unquote

import pytest

from gradlab.report.findings import Cause
from tests.docs.examples import ROOT, with_real_output

GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]
PAGES = [
    *GUIDES,
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]


def text_of(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return text


def without_figures(text):
    """The last digits depend on the CPU and the version of PyTorch, and the columns' widths on those."""
    return [" ".join(re.sub(r"-?\d[\d.,]*(e-?\d+)?", "N", line).split()) for line in text.splitlines()]


def needs(path):
    return [pytest.mark.gpu] * bool(re.search(r"^import (cupy|triton)", text_of(path), re.MULTILINE))


@pytest.mark.parametrize("path", [pytest.param(path, marks=needs(path), id=path.stem) for path in GUIDES])
def test_the_examples_print_what_the_page_shows(path, tmp_path):
    page = text_of(path)
    assert "```console\n$ " in page and "Traceback" not in page
    real = with_real_output(page, tmp_path)
    assert without_figures(real) == without_figures(page), f"Run: python -m tests.docs.examples {path}"


def prose_of(path):
    return re.sub(r"^```.*?^```$", "", text_of(path), flags=re.DOTALL | re.MULTILINE)


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(path):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(path)):
        name, _, anchor = unquote(link).partition("#")
        target = path.parent / name if name else path
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_links_to_every_page():
    readme = text_of(ROOT / "README.md")
    assert [path for path in ROOT.glob("docs/**/*.md") if f"({path.relative_to(ROOT)}" not in readme] == []


def test_every_cause_is_explained():
    page = text_of(ROOT / "docs" / "causes.md")
    assert [cause for cause in get_args(Cause) if f"`{cause}`" not in page] == []
