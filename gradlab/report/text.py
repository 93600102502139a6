"""A report in words and as a table."""

import math
import re
from collections.abc import Collection

from gradlab.report import notation, plot
from gradlab.report.data import ReportData, Status
from gradlab.report.findings import Finding
from gradlab.report.notation import percent as percent
from gradlab.report.steps import LARGE_SHARE, LIMIT, Step, TensorStats

MARKS = {"error": "✖", "warning": "!", "unjudged": "?", "clean": "✓"}
_MEANINGS = {
    "clean": "no fault",
    "error": "an error",
    "warning": "a warning",
    "unjudged": "could not be judged",
}
_SCOPE = "Only numerical faults were checked, and only on this batch."
COLUMNS = ("", "layer", "kind", "phase", "tensor", "shape", "total", "own", "inherited", "allowed")


def title(report: ReportData) -> str:
    if report.checked:
        return f"{report.model}, checked on {report.on}"
    facts = report.environment
    label = f" (a saved report, made on {facts.get('gpu', 'a CPU')})" if "recorded" in facts else ""
    return f"{report.model} on {report.on} against {report.against}{label}"


def provenance(report: ReportData) -> str:
    facts = {**report.environment, "seed": report.seed}
    return " · ".join(f"{key}: {value}" for key, value in facts.items())


def status(report: ReportData) -> Status:
    if report.culprit or report.unexamined:
        return "error" if report.culprit else "unjudged"
    if report.findings or adds_up(report):
        return "warning"
    return "unjudged" if report.unjudged or not (report.steps or report.checked) else "clean"


def adds_up(report: ReportData) -> bool:
    """Whether the runs end far apart."""
    return max(report.whole.output or 0.0, report.whole.gradients or 0.0) >= LARGE_SHARE


def off(error: float) -> str:
    return f"off by {percent(error)}" if math.isfinite(error) else "not finite"


def differs(error: float, many: bool = False) -> str:
    if not math.isfinite(error):
        return f"contain{'s' * (not many)} NaN or Inf"
    return f"differ{'s' * (not many)} by {percent(error)}"


def called(layer: str) -> str:
    return {"": "the model's own code", "loss": "the loss"}.get(layer, f"layer `{layer}`")


def whole(report: ReportData) -> str:
    """How far the runs end up apart, or nothing if that was not measured."""
    figures, parts = report.whole, []
    if figures.output is not None:
        which = f" `{figures.output_name}`" if figures.output_name else ""
        parts.append(f"output{which} {differs(figures.output)}" + " (not counting padding)" * figures.padded)
    if figures.gradients is not None:
        parts.append(f"parameter gradients {differs(figures.gradients, many=True)}")
    sentences = [f"Compared with the reference, the model's {' and its '.join(parts)}."] if parts else []
    if figures.layers and (figures.output or figures.gradients) and sum(figures.layers.values()) > 0.5:
        *others, last = map(called, figures.layers)
        names = f"{', '.join(others)} and {last}" if others else last
        sentences.append(f"Most of the difference comes from {names}.")
    if (report.culprit or figures.output is None) and figures.gradients is None and figures.reason:
        sentences.append(figures.reason)
    return " ".join(sentences)


def by_importance(report: ReportData) -> list[Finding]:
    """Errors first, and otherwise in running order."""
    return sorted(report.findings, key=lambda finding: finding.severity != "error")


def headline(report: ReportData, finding: Finding) -> str:
    kinds = (f" ({step.kind})" for step in report.steps if step.layer == finding.layer)
    kind = next(kinds, "") if finding.place.startswith("Layer") else ""
    known = " (accepted)" if finding.accepted else ""
    return f"{finding.place}{kind}, {finding.phase}: {finding.cause.replace('_', ' ')}{known}."


def checked(report: ReportData) -> str:
    """The tests that `gl.check` ran, as a list in a sentence."""
    return listed(report.checked, len(report.checked))


def lead(report: ReportData) -> Finding | None:
    """The culprit, or else what a watch found in the training loop."""
    return report.culprit or next((f for f in report.findings if f.phase == "update"), None)


def verdict(report: ReportData) -> str:
    """The answer in a sentence or two."""
    unjudged, steps = len(report.unjudged), len(report.steps)
    if finding := lead(report):
        parts = [headline(report, finding), finding.evidence]
    elif report.unexamined or (unjudged == steps and not report.checked):
        why = " ".join(report.unexamined) or "No layer could be judged."
        return (
            f"No verdict: {why[0].lower()}{why[1:]}"
            + f" The report has {plural(len(report.findings), 'warning')}." * bool(report.findings)
        )
    elif report.checked:
        scope = "" if "updates" in report.environment else ", on this batch"
        parts = ["No fault found.", f"The checks covered {checked(report)}{scope}."]
    elif adds_up(report):
        gradients = report.whole.gradients or 0.0
        what, error = (
            ("gradients are", gradients)
            if gradients >= LARGE_SHARE
            else ("output is", report.whole.output or 0.0)
        )
        parts = [
            f"No {'judged ' * bool(unjudged or report.left_out)}layer is at fault, but the {what} "
            f"{off(error)}.",
            report.whole.reason or "",
        ]
    else:
        parts = [
            f"No fault: every {'judged ' * bool(unjudged or report.left_out)}layer is within rounding error.",
            _SCOPE,
        ]
    parts += [
        whole(report),
        f"{unjudged} of {steps} layer passes (forward and backward) could not be judged." * bool(unjudged),
        f"The comparison excludes {plural(report.left_out, 'layer')}." * bool(report.left_out),
        f"The report has {plural(len(report.findings), 'warning')}."
        * bool(report.findings and not lead(report)),
    ]
    return " ".join(filter(None, parts))


def listed(names: Collection[str], most: int = 5) -> str:
    """As "a, b and c", or "a, b and 7 more"."""
    *others, last = [*list(names)[:most], *[f"{len(names) - most} more"] * (len(names) > most)] or [""]
    return f"{', '.join(others)}{' and ' * bool(others)}{last}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def caveats(report: ReportData) -> list[str]:
    """All that limits the verdict."""
    reasons: dict[str | None, dict[str, None]] = {}
    for step in report.unjudged:
        reasons.setdefault(step.unjudged, {})[called(step.layer)] = None
    lines = [f"Not judged: {listed(layers)}. Reason: {reason}." for reason, layers in reasons.items()]
    return lines + allowances(report) + [f"Note: {note}" for note in report.notes]


def allowances(report: ReportData) -> list[str]:
    """Why some layers are shown as correct although their error is over the usual limit."""
    reasons: dict[str, dict[str, None]] = {}
    for step in report.steps:
        if any((tensor.score or 0) > LIMIT for tensor in step.tensors) and report.status(step) == "clean":
            for reason in step.allowances:
                reasons.setdefault(reason, {})[called(step.layer)] = None
    return [f"Tolerance raised for {listed(layers)}. Reason: {reason}." for reason, layers in reasons.items()]


def diagnosis(report: ReportData) -> str:
    all_clear = [] if report.culprit else [verdict(report)]
    overall = filter(None, [whole(report), *report.unexamined]) if report.culprit else []
    return "\n".join([title(report), *all_clear, *map(str, report.findings), *overall, *caveats(report)])


def for_terminal(report: ReportData) -> str:
    """The diagnosis comes last, where it stays on the screen."""
    return printable(f"{table(report)}\n\n{diagnosis(report)}")


def printable(words: str) -> str:
    """A layer's name or a file's text must not steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", words)


def spans(words: str) -> list[tuple[str, bool]]:
    """The pieces of a sentence, and whether each was quoted as `code`."""
    pieces = re.split(r"(?<!`)`([^`\r\n]+)`(?!`)", words)
    return [(piece, i % 2 == 1) for i, piece in enumerate(pieces)]


def name(step: Step) -> str:
    return (step.layer or "(model)") + (f" #{step.call + 1}" if step.call else "")


def columns(report: ReportData) -> tuple[str, ...]:
    """A check has no reference, so it gives sizes in place of errors."""
    return (*COLUMNS[:6], "rms", "largest", "zeros", "NaN/Inf") if report.checked else COLUMNS


def _figures(report: ReportData, tensor: TensorStats, fault: float | None) -> tuple[str, ...]:
    if report.checked:
        values = tensor.tested
        zeros = percent(values.zeros / (math.prod(tensor.shape) or 1))
        return (
            notation.number(values.rms),
            notation.number(values.largest),
            zeros,
            str(values.nans + values.infs),
        )
    point = plot.point(tensor, fault is not None)
    total, own, inherited, allowed = map(
        notation.error, (point.total, point.own, point.inherited, point.allowed)
    )
    starred = "★" if fault == plot.UNSIZED else f"★ {notation.error(fault)}"
    return total, own if fault is None else starred, inherited, allowed


def legend(report: ReportData) -> str:
    used = {report.status(step) for step in report.steps}
    marks = ", ".join(f"{MARKS[status]} {meaning}" for status, meaning in _MEANINGS.items() if status in used)
    if report.checked:
        return f"{marks}. rms: the root mean square of the values."
    if star := plot.star_label(report):
        marks += f", ★ {star}"
    return (
        f"{marks}. Errors are relative.\n"
        "total: against the reference. own: added by this layer. inherited: from its inputs. "
        "allowed: what rounding can add."
    )


def rows(report: ReportData, step: Step) -> list[tuple[str, ...]]:
    """One row for each of a step's tensors. Errors are relative, and `allowed` is the limit for `own`."""
    head = (
        MARKS[report.status(step)],
        name(step),
        step.kind,
        step.phase,
    )
    tails = [
        (
            tensor.name,
            notation.shape(tensor.shape),
            *_figures(report, tensor, plot.fault_of(report, step)),
        )
        for tensor in step.tensors
    ]
    return [(head if not i else ("",) * 4) + tail for i, tail in enumerate(tails or [("",) * 6])]


def table(report: ReportData, steps: list[Step] | None = None) -> str:
    lines = [columns(report), *(row for step in steps or report.steps for row in rows(report, step))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    body = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return "\n".join([*body, "", legend(report)]) if report.steps else ""
