"""The verdict, and the other lines of text round it."""

import math
from typing import NamedTuple

from gradlab.report import Report, notation, text
from gradlab.ui.chains import data
from gradlab.ui.drawing import words
from gradlab.ui.state.checking import CHECKING
from gradlab.ui.state.cursor import Cursor
from gradlab.ui.state.session import Session, failure_notice


class Verdict(NamedTuple):
    status: str
    headline: str
    details: tuple[str, ...] = ()
    traceback: str = ""


def verdict(session: Session) -> Verdict:
    report, prepared = session.listed_report, session.prepared
    if session.failure:
        notice = failure_notice(session.failure)
        return Verdict("error", "The comparison could not run.", (notice.text,), notice.code)
    if prepared and prepared.assembly and prepared.comparer is None and prepared.serves(session.setup):
        if prepared.assembly.data_problem or prepared.assembly.recipe.layers.children:
            problem = prepared.assembly.problem or ""
            return Verdict(
                "warning", "The chain does not run yet.", (problem, "Fix it, or press Undo. Nothing is lost.")
            )
        return Verdict(
            "idle", "An empty chain.", ("Choose a layer below, and press Add. Its input is under Setup.",)
        )
    if not session.is_current and not session.jobs:
        return Verdict("idle", "Cancelled.", ("The plots are of the run before.",) if report else ())
    if report is None:
        return Verdict("idle", "Comparing…")

    headline, _, rest = report.verdict.partition(". ")
    details = [rest]
    if culprit := report.culprit:
        details.append(f"Fix: {culprit.fix}")
        if len(report.findings) > 1:
            details.append(f"There are {len(report.findings)} findings in all.")
    elif lead := text.lead(report):
        details.append(f"Fix: {lead.fix}")
    elif report.findings:
        first = report.findings[0]
        details.append(f"{first.place}, {first.phase}: {first.evidence}")
    if session.document.is_checked and not session.current_check:
        state = "are still being checked" if session.is_busy_with(CHECKING) else "have not been checked"
        details.append(f"Leaks, gradient flow and the loss {state}.")
    details += text.allowances(report)
    details += report.notes[:3] + [f"{len(report.notes) - 3} more notes are in `lab.report.notes`."] * (
        len(report.notes) > 3
    )
    return Verdict(text.status(report), headline.rstrip(".") + ".", tuple(filter(None, details)))


def as_html(said: Verdict) -> str:
    details = "".join(f"<p>{words.as_html(detail)}</p>" for detail in said.details)
    if said.traceback:
        details += (
            f"<details><summary>Traceback</summary><pre>{words.as_html(said.traceback)}</pre></details>"
        )
    mark = text.MARKS.get(said.status, "…")
    return f'<div role="status"><b><i>{mark}</i>{words.as_html(said.headline)}</b>{details}</div>'


def caption(session: Session) -> str:
    """What is being looked at."""
    report = session.report
    if subject := session.subject:
        recipe = session.setup.recipe
        if subject.caught:
            masks = ", random state" * bool(subject.caught.random_state and not session.setup.seed)
            return (
                f"{subject.caught.label} of {subject.caught.report.model}, with its batch{masks} and weights."
            )
        if recipe is None or (recipe == subject.recipe and subject.given.description):
            return subject.given.description
        source = "your data" if recipe.data.source == "given" else data.SOURCES[recipe.data.source].lower()
        return f"Input: {source}, a batch of {recipe.data.batch}, each of shape ({recipe.data.shape})."
    if report is None:
        return ""
    gpu = report.environment.get("gpu")
    if report.checked:
        return f"A check of {report.model} on {report.on}, for {text.checked(report)}."
    if any(step.twin is not None for step in report.steps):
        return f"A diff of two runs: {report.model} on {report.on}, against a run on {report.against}."
    if "step" in report.environment:
        return f"Training step {report.environment['step']} of {report.model}, on {report.on}."
    kind = "A report" if report.inspector else f"A saved report, made on {gpu}" if gpu else "A saved report"
    return f"{kind}: {report.model} on {report.on} against {report.against}."


def position(cursor: Cursor | None) -> str:
    if cursor is None or (step := cursor.step) is None:
        return ""
    steps = cursor.report.steps
    before, total = (
        sum(other.phase == step.phase for other in part) for part in (steps[: cursor.index], steps)
    )
    inside = "" if cursor.op is None else f", operation {cursor.op + 1} of {len(cursor.ops)}"
    return f"{step.phase} {before + 1} of {total}{inside}"


def training(session: Session, running: bool) -> list[str]:
    if not (trained := session.trained):
        return ["A tested copy and a reference copy are trained on this one batch."]
    done, asked = len(trained.points), trained.steps
    if not done:
        return ["Training…" if running else "Stopped before the first step."]
    state = "Finished" if done == asked else "Training:" if running else "Stopped after"
    last, setup = trained.points[-1], trained.setup
    apart = (
        f"differ by {text.percent(last.weights)}"
        if math.isfinite(last.weights + last.tested_loss)
        else "have no finite loss"
    )
    return [
        f"{state} {done:,}{f' of {asked:,}' * (done < asked)} steps. The tested loss is "
        f"{notation.number(last.tested_loss, 4)} and the reference loss "
        f"{notation.number(last.reference_loss, 4)}. "
        f"The weights {apart}.",
        *[f"That was before your latest changes, on {setup.on}."] * (setup != session.setup),
        *(f"{text.MARKS[finding.severity]} {finding.evidence} {finding.fix}" for finding in trained.findings),
    ]


def cell(result: Report | str | None, coming: bool = True) -> tuple[str, str, str]:
    """One cell of the overview: its status, its text and its tooltip."""
    if result is None:
        return "idle", "…" if coming else "not run: click to run", ""
    if isinstance(result, str):
        return "unjudged", "? did not run", result
    status, first = text.status(result), result.culprit or next(iter(result.findings), None)
    label = (
        f"{first.cause.replace('_', ' ')} in {text.called(first.layer).replace('`', '')}"
        if first
        else "no verdict"
        if result.unexamined
        else "no fault"
    )
    label += ", but far off" * (not first and text.adds_up(result))
    return status, f"{text.MARKS[status]} {label}", result.verdict
