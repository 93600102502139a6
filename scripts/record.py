"""Run the notebooks' code on a GPU, and save the reports that they open where there is none.

    python scripts/record.py [--out FOLDER] [NOTEBOOK ...]

A notebook that opens recordings/NAME.gradlab has the live report in the variable NAME. Jupyter is not needed.
"""

import argparse
import json
import linecache
import re
import sys
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import gradlab as gl
from gradlab.backend.devices import require_device

NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"


def recordings_in(notebook: Path) -> list[str]:
    return re.findall(r"recordings/(\w+)\.gradlab", notebook.read_text(encoding="utf-8"))


def run(notebook: Path) -> dict[str, Any]:
    """The notebook's variables, after all of its cells but the widgets."""
    variables = {"__name__": "notebook"}
    cells = [it for it in json.loads(notebook.read_bytes())["cells"] if it["cell_type"] == "code"]
    for number, cell in enumerate(cells, 1):
        if "widget" not in cell["metadata"].get("tags", ()):
            source, name = "".join(cell["source"]), f"{notebook.name}, cell {number}"
            linecache.cache[name] = len(source), None, source.splitlines(True), name  # findings quote it
            exec(compile(source, name, "exec"), variables)
    return variables


def labelled(report: gl.Report) -> gl.Report:
    """The report marked as a recording, with this machine's folders cut from its tracebacks."""
    findings = [
        replace(it, traceback=it.traceback and re.sub(r'(?<=File ")[^"]*/', "", it.traceback))
        for it in report.findings
    ]
    return replace(
        report, findings=findings, environment=report.environment | {"recorded": str(date.today())}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(NOTEBOOKS.glob("*.ipynb")))
    parser.add_argument("--out", type=Path, default=NOTEBOOKS / "recordings")
    args = parser.parse_args()
    try:
        require_device("cuda")
    except RuntimeError as error:
        sys.exit(str(error))
    args.out.mkdir(parents=True, exist_ok=True)
    for notebook in filter(recordings_in, args.notebooks):
        reports = {name: it for name, it in run(notebook).items() if isinstance(it, gl.Report)}
        for name, report in reports.items():
            print(f"{notebook.name}, {name}: {report.diagnosis}\n")
        for name in recordings_in(notebook):
            labelled(reports[name]).save(args.out / f"{name}.gradlab")


if __name__ == "__main__":
    main()
