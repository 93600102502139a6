"""Run the notebooks' code on a GPU, and save the reports that they open where there is none.

    python scripts/record.py [--out FOLDER] [NOTEBOOK ...]

A notebook that opens recordings/NAME.gradlab has the live report in the variable NAME. Jupyter is not needed.
"""

import argparse
import json
import linecache
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import gradlab as gl
from gradlab.backend.devices import require_device

NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"


def recordings_in(notebook: Path) -> list[str]:
    return re.findall(r"recordings/(\w+)\.gradlab", notebook.read_text(encoding="utf-8"))


def reports_of(notebook: Path) -> Iterator[tuple[str, gl.Report]]:
    """Run every cell but the widgets, and give each report as it is made."""
    variables: dict[str, Any] = {"__name__": "notebook"}
    cells = [it for it in json.loads(notebook.read_bytes())["cells"] if it["cell_type"] == "code"]
    for number, cell in enumerate(cells, 1):
        if "widget" not in cell["metadata"].get("tags", ()):
            source, name = "".join(cell["source"]), f"{notebook.name}, cell {number}"
            linecache.cache[name] = len(source), None, source.splitlines(True), name  # findings quote it
            known = set(variables)
            exec(compile(source, name, "exec"), variables)
            yield from (
                (key, it) for key, it in variables.items() if key not in known and isinstance(it, gl.Report)
            )


def labelled(report: gl.Report) -> gl.Report:
    """The report, marked with the day on which it was saved."""
    return replace(report, environment=report.environment | {"recorded": str(date.today())})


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
        for name, report in reports_of(notebook):
            print(f"{notebook.name}, {name}: {report.diagnosis}\n", flush=True)
            if name in recordings_in(notebook):
                labelled(report).save(args.out / f"{name}.gradlab")


if __name__ == "__main__":
    main()
