"""Files in and out. Nothing here replaces a file that exists."""

from itertools import count
from pathlib import Path
from typing import Any

import gradlab
from gradlab.backend import Config
from gradlab.report.atomic import write_atomically
from gradlab.report.file import FORMAT as REPORT_FORMAT
from gradlab.ui.state.session import Notice, Session

SUFFIXES = {"report": ".gradlab", "html": ".html", "json": ".json", "markdown": ".md", "chain": ".chain.json"}
_FORMATS = {
    "chain": "The model, to edit later (.chain.json)",
    "report": "The results, to open in a Lab (.gradlab)",
    "html": "The results as a web page (.html)",
    "markdown": "The results as Markdown (.md)",
    "json": "The results as JSON (.json)",
}


def _path(typed: str) -> Path:
    """File managers put quotes round a path that they copy."""
    if not (typed := typed.strip().strip("\"'")):
        raise ValueError("Type a file name first.")
    return Path(typed).expanduser()


def unused(name: str, suffix: str, *companions: str) -> Path:
    """name.suffix, or else name_2.suffix, and so on. The name is free with each companion suffix too."""
    path = _path(name)
    if not path.parent.is_dir():
        raise ValueError(f"Cannot save {path}: there is no folder {path.parent}.")
    if path.is_dir() and name.rstrip().endswith(("/", "\\", ".")):
        raise ValueError(f"{path} is a folder. Add a file name.")
    known = (
        known
        for known in sorted({*SUFFIXES.values(), suffix}, key=len, reverse=True)
        if path.name.endswith(known)
    )
    stem = path.name.removesuffix(next(known, ""))
    paths = (path.with_name(f"{stem}{f'_{number}' if number > 1 else ''}{suffix}") for number in count(1))
    return next(
        path for path in paths if not any(map(Path.exists, [path, *map(path.with_suffix, companions)]))
    )


def formats(session: Session) -> dict[str, str]:
    return {what: label for what, label in _FORMATS.items() if what != "chain" or session.setup.recipe}


def chosen_format(session: Session) -> str:
    """Until the user chooses: the model if they have edited it, since only that cannot be made again."""
    if session.file_format in formats(session):
        return session.file_format
    is_edited = session.subject and session.setup.recipe and session.setup.recipe != session.subject.recipe
    return "chain" if is_edited else "report"


def save_as(session: Session, name: str) -> Path:
    """A suffix that the user has typed goes before the menu."""
    by_length = sorted(SUFFIXES, key=lambda what: -len(SUFFIXES[what]))
    typed = (what for what in by_length if _path(name).name.lower().endswith(SUFFIXES[what]))
    what, chosen = next(typed, None), chosen_format(session)
    return save(session, chosen if what is None or (what, chosen) == ("json", "chain") else what, name)


def save(session: Session, what: str, name: str) -> Path:
    path, report = unused(name, SUFFIXES[what]), session.report
    remark = ""
    if what == "chain":
        from gradlab.ui.state import saved_chains  # its validator would delay every Lab's first paint

        remark = saved_chains.save(session, path)
    elif report is None or not session.is_current:
        raise ValueError("There is no report of these settings yet. Let the comparison finish.")
    elif what == "report":
        report.save(path)
    else:
        write_atomically(path, getattr(report, f"to_{what}")().encode())
    session.notice = Notice("done", f"Saved {path.resolve()}.{remark}")
    return path


def files_here() -> list[str]:
    """Those that can be opened, the newest first."""
    found = [
        path
        for suffix in ("report", "chain")
        for path in Path().glob(f"*{SUFFIXES[suffix]}")
        if path.is_file()
    ]
    return [path.name for path in sorted(found, key=lambda path: -path.stat().st_mtime)]


def load(session: Session, name: str, given: dict[str, Any] | None = None, **settings: Config) -> None:
    """A report, or a chain. What was open stays in the menu."""
    path = _path(name)
    if not path.is_file():
        raise FileNotFoundError(f"Cannot open {path}: there is no such file in {path.resolve().parent}.")
    with path.open("rb") as stream:
        is_chain = path.suffix.lower() == ".json" and REPORT_FORMAT.encode() not in stream.read(200)
    if not is_chain:
        session.open_report(gradlab.load(path), path.name)
        return
    from gradlab.ui.state import saved_chains

    remarks = saved_chains.load(session, path, given or {}, settings)
    session.notice = Notice("done", f"Opened {path}.{remarks}")
