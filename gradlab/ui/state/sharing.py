"""Files in and out. Nothing here replaces a file that exists."""

from dataclasses import replace
from itertools import count
from pathlib import Path

import gradlab
from gradlab.backend.devices import gpu_count, gpu_index
from gradlab.report.atomic import write_atomically
from gradlab.ui.chains import data
from gradlab.ui.state import editing
from gradlab.ui.state.session import Notice, Session

SUFFIXES = {"report": ".gradlab", "html": ".html", "json": ".json", "markdown": ".md", "chain": ".chain.json"}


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
        it for it in sorted({*SUFFIXES.values(), suffix}, key=len, reverse=True) if path.name.endswith(it)
    )
    stem = path.name.removesuffix(next(known, ""))
    paths = (path.with_name(f"{stem}{f'_{number}' if number > 1 else ''}{suffix}") for number in count(1))
    return next(it for it in paths if not any(map(Path.exists, [it, *map(it.with_suffix, companions)])))


def save(session: Session, what: str, name: str) -> Path:
    path, report = unused(name, SUFFIXES[what]), session.report
    if what == "chain":
        from gradlab.ui.chains import file  # its validator would delay every Lab's first paint

        setup = session.setup
        sides = setup.on, setup.against
        write_atomically(path, file.dumps(editing.recipe_of(session), setup.seed, session.training, sides))
    elif report is None or not session.is_current:
        raise ValueError("There is no report of these settings yet. Let the comparison finish.")
    elif what == "report":
        report.save(path)
    else:
        write_atomically(path, getattr(report, f"to_{what}")().encode())
    remark = " It holds the layers and their arguments, but no weights." if what == "chain" else ""
    session.notice = Notice("done", f"Saved {path.resolve()}.{remark}")
    return path


def load(session: Session, name: str) -> None:
    """A report, or a chain. A chain is one more edit, which undo takes back."""
    path = _path(name)
    if not path.is_file():
        raise FileNotFoundError(f"Cannot open {path}: there is no such file in {path.resolve().parent}.")
    if path.suffix.lower() != ".json":
        session.open_report(gradlab.load(path))
        return
    from gradlab.ui.chains import file

    recipe, seed, training, sides = file.load(path, editing.own_layers(session))
    if session.setup.recipe is None:
        session.open_empty()
    assert session.subject
    given, remark = session.subject.given, ""
    if recipe.data.source == "given" and given.inputs is None:
        recipe = replace(recipe, data=replace(recipe.data, source="random"))
        remark = " The file does not hold the data that it was saved with, so this is random data."
    if recipe.loss == "given" and (given.loss is None or recipe.data.source != "given"):
        recipe = replace(recipe, loss=data.loss_name(given.loss))
    on, against = sides or (
        replace(it, layers={}, keep_wide=()) for it in (session.setup.on, session.setup.against)
    )
    if absent := {
        it.device for it in (on, against) if it.device != "cpu" and gpu_index(it.device) >= gpu_count()
    }:
        on, against = (replace(it, device="cpu") if it.device in absent else it for it in (on, against))
        remark += f" It was saved for {min(absent)}, which is not here, so it runs on the CPU."
    session.change(
        replace(
            session.setup, on=on, against=against, recipe=recipe, seed=seed, training=training, patches={}
        )
    )
    session.selected = None
    session.notice = Notice("done", f"Opened {path}, with new weights.{remark}")


def code(session: Session) -> str:
    editing.recipe_of(session)
    prepared = session.prepared
    if not (session.subject and prepared and prepared.comparer and prepared.serves(session.setup)):
        raise ValueError("The chain does not run yet, so there is no code for it.")
    return session.subject.code(prepared, session.setup)
