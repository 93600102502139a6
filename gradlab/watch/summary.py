"""Sum a watch up, in a report and in a few lines."""

from dataclasses import replace
from pathlib import Path

from gradlab.report import Report
from gradlab.report.text import plural, printable
from gradlab.watch.diagnosis import bare_report
from gradlab.watch.fault import save
from gradlab.watch.log import Log
from gradlab.watch.loop import Loop

_CERTAIN = ("not_optimized", "stale_gradient", "not_updated", "replica_drift", "divergence")
_CERTAIN += ("broadcast", "double_softmax")  # type: ignore[assignment]
NO_MODEL = (
    "gradlab saw no call of a PyTorch or gradlab model, so no layer was examined. It cannot see into a "
    "compiled function, nor into processes that the program starts: launch those with torchrun."
)


def _has_seen_a_model(loops: list[Loop]) -> bool:
    return any(loop.has_seen_a_call for loop in loops)


def note_if_blind(log: Log, loops: list[Loop]) -> None:
    if not (_has_seen_a_model(loops) or log.updates or log.fault):
        log.note_blind_spot(NO_MODEL)


def report_of(log: Log, loops: list[Loop]) -> Report:
    loop = max(loops, key=lambda loop: loop.has_seen_a_call)
    fault = log.fault.report if log.fault else log.unapplied
    base = fault or log.check or bare_report(loop.framework, loop.models, [], checked=[])
    own = base.findings if fault else [f for f in base.findings if f.severity == "warning"]
    found = [replace(f, severity="error") if f.cause in _CERTAIN else f for f in log.findings if f not in own]
    checked = [] if fault else [f"{plural(log.updates, 'update')} of the training loop"] * bool(log.updates)
    if not (fault or log.updates) and _has_seen_a_model(loops):
        checked = ["NaN in the outputs"]
    unexamined = [] if _has_seen_a_model(loops) else [NO_MODEL]
    if log.fault and not fault:
        unexamined.append(f"Rank {log.fault.rank} had a fault, and has saved its report.")
    return replace(
        base,
        model=" and ".join(kind for loop in loops for kind in loop.models.kinds) or base.model,
        findings=[*own, *found] if fault else [*found, *own],
        checked=[*checked, *base.checked],
        unexamined=unexamined + (base.unexamined if base.steps else []),
        notes=base.notes + log.blind_spots,
        environment=base.environment | {"updates": str(log.updates)},
    )


def conclude(log: Log, loops: list[Loop], folder: Path) -> tuple[str, Path | None]:
    """The lines to print, and the report's file."""
    if not (_has_seen_a_model(loops) or log.updates or log.fault):
        return NO_MODEL, None
    report, peers = report_of(log, loops), next(filter(None, (loop.peers for loop in loops)), None)
    rank = f" on rank {peers.rank}" if peers else ""
    lines = [f"gradlab watched {report.model} for {plural(log.updates, 'update')}{rank}."]
    in_fault = log.fault.report.culprit if log.fault and log.fault.report else None
    shown = [str(log.fault)] if log.fault else []
    shown += [str(finding) for finding in log.findings if finding != in_fault]
    lines += shown
    if not shown:
        lines.append(report.verdict)
    lines += log.blind_spots
    if peers and peers.rank and not (in_fault or log.findings):  # one report of a healthy job is enough
        return printable("\n".join(lines)), None
    try:
        path = save(report, folder, "gradlab-run" + (f"-rank{peers.rank}" if peers else ""))
        lines.append(f"Open the run's report with: gradlab view --lab {path}")
    except OSError as error:
        path = None
        lines.append(f"The report could not be saved: {error}")
    return printable("\n".join(lines)), path
