"""Turn the alarms of all calls into the findings of one report."""

from collections.abc import Iterator

from gradlab.judge.alarm import Alarm
from gradlab.judge.checks import gain, recomputation
from gradlab.judge.control_flow import crashes, fallback_notes, first_divergence
from gradlab.judge.measure.sides import Sides
from gradlab.judge.severity import Effects
from gradlab.report import Finding, Step
from gradlab.report.text import plural


def judge_run(alarms: list[Alarm], steps: list[Step], sides: Sides) -> tuple[list[Alarm], list[str]]:
    """Return the final alarms, and notes on the run.

    `steps` holds the forward steps, then the backward steps, in running order. A step is inserted for each
    finding that has none.
    """
    alarms = [*alarms, *crashes(sides, located=any(alarm.finding.cause == "crash" for alarm in alarms))]
    notes = list(fallback_notes(sides))
    if divergence := first_divergence(sides):
        alarms.append(divergence)
        notes.append(divergence.finding.evidence)
    effects = Effects(steps, sides, sides.ends.gradient_norm)
    alarms = list(_without_repeats([effects.weigh(alarm) for alarm in alarms]))
    add_missing_steps(steps, [alarm.finding for alarm in alarms], sides)
    return alarms, notes


def _without_repeats(alarms: list[Alarm]) -> Iterator[Alarm]:
    """In running order, without those that only follow from another, and with one for each group."""
    causes = {alarm.finding.cause for alarm in alarms if alarm.finding.severity == "error"}
    errors_so_far, seen = False, set()
    groups: dict[str | None, list[Alarm]] = {}
    for alarm in alarms:
        groups.setdefault(alarm.group, []).append(alarm)
    for alarm in sorted(alarms, key=lambda alarm: alarm.order):
        finding = alarm.finding
        if (
            (key := (finding.layer, finding.call, finding.phase, finding.cause)) in seen
            or (alarm.may_be_inherited and errors_so_far)
            or (
                finding.cause == "crash"
                and ("dtype_leak" if finding.phase == "forward" else "mutation") in causes
            )
            or (alarm.group == gain.GROUP and "saturation" in causes)
            or (alarm.group == recomputation.DRIFTED and recomputation.REDRAWN in groups)
        ):
            continue
        group = groups[alarm.group] if alarm.group else [alarm]
        if alarm is not min(group, key=lambda member: (member.finding.severity, member.order)):
            continue
        if others := len({member.finding.layer for member in group}) - 1:
            alarm = alarm.but(
                evidence=f"{finding.evidence} The same applies to {plural(others, 'more layer')}."
            )
        errors_so_far |= finding.severity == "error" and finding.cause != "host_transfer"
        seen.add(key)
        yield alarm


def add_missing_steps(steps: list[Step], findings: list[Finding], sides: Sides) -> None:
    """A layer that crashed never returned, but the report shows each finding at a step."""
    crashed = [crash.call for crash in sides.crashes if crash.call]
    kinds = {call.key: call.kind for call in [*sides.tested.calls, *crashed]}
    for finding in findings:
        layer, call, phase = key = finding.layer, finding.call, finding.phase
        if not any((step.layer, step.call, step.phase) == key for step in steps):
            place = len(steps) if phase == "backward" else sum(step.phase == "forward" for step in steps)
            steps.insert(place, Step(layer, phase, kinds[layer, call], call))
