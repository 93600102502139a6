"""`gl.check` on the open model, and how its findings join those of the comparison."""

from dataclasses import dataclass, replace
from typing import Any

from gradlab.check.checker import Checker
from gradlab.check.dependence import Maps
from gradlab.report import Report, Step, text
from gradlab.report.findings import Whole
from gradlab.report.report import Inspector, Values
from gradlab.report.steps import OpStats
from gradlab.ui.state.cursor import Place, place_of
from gradlab.ui.state.subject import Prepared, Setup, Subject

CHECKING = "Checking the flow"


@dataclass(frozen=True)
class Checked:
    """The report comes first, and the maps later."""

    setup: Setup
    report: Report | None = None
    maps: Maps | None = None
    failure: str = ""  # why the report or the maps are missing

    def serves(self, setup: Setup) -> bool:
        """The check runs in float64, so of the two sides' settings only the device matters."""
        same_sides = replace(setup, on=self.setup.on, against=self.setup.against)
        return same_sides == self.setup and setup.on.device == self.setup.on.device

    @property
    def is_finished(self) -> bool:
        return self.maps is not None or bool(self.failure)


def arguments(subject: Subject, setup: Setup) -> tuple[dict[str, Any], list[str]]:
    """Those that only `gl.check` takes, and notes on the ones that no longer apply."""
    given = {**(subject.given.check or {}), "causal": setup.causal}
    options = {name: value for name, value in given.items() if value is not None}
    if not (setup.recipe and subject.recipe and setup.recipe.data != subject.recipe.data):
        return options, []
    dropped = [name for name in ("attention_mask", "document_ids") if options.pop(name, None) is not None]
    return options, [f"`{name}` is set aside: it describes the data before your edits." for name in dropped]


def checker_for(subject: Subject, prepared: Prepared, setup: Setup) -> tuple[Checker, list[str]]:
    assert prepared.example and prepared.request
    example, (options, notes) = prepared.example, arguments(subject, setup)
    options |= {"on": setup.on.device, "seed": setup.seed, "accept": prepared.request.accept}
    return Checker(example.model, example.inputs, example.loss, example.target, **options), notes


def merged(compared: Report, checked: Checked | None) -> Report:
    if checked is None:
        return compared
    if (check := checked.report) is None:
        return replace(compared, notes=[f"The flow could not be checked: {checked.failure}", *compared.notes])
    # The check says why a gradient is missing, and the comparison says more of a crash.
    has_reason = any(finding.cause == "no_gradient" for finding in check.findings)
    kept = [
        finding
        for finding in compared.findings
        if not (has_reason and finding.cause == "no_gradient" and finding.severity == "warning")
    ]
    has_crash = any(finding.cause == "crash" for finding in kept)
    new = [finding for finding in check.findings if not (has_crash and finding.cause == "crash")]

    missing = set(map(place_of, new)) - set(map(place_of, compared.steps))
    added = [replace(step, dtype="", tensors=()) for step in check.steps if place_of(step) in missing]
    steps = sorted([*compared.steps, *added], key=lambda step: step.phase != "forward")
    order = {place_of(step): index for index, step in enumerate(steps)}
    findings = sorted([*kept, *new], key=lambda finding: order.get(place_of(finding), len(steps)))
    inspector = compared.inspector and (
        _Skipping(compared.inspector, missing) if added else compared.inspector
    )
    notes = [*compared.notes, f"Also checked: {text.checked(check)}."]
    # Beside a leak, "the output is 0.00001% off" would read as the size of the leak.
    whole = Whole() if check.culprit and not (compared.culprit or text.adds_up(compared)) else compared.whole
    return replace(compared, whole=whole, steps=steps, findings=findings, notes=notes, inspector=inspector)


@dataclass
class _Skipping:
    """The comparison cannot recompute a step that only the check has."""

    inspector: Inspector
    skipped: set[Place]

    def tensors(self, step: Step) -> dict[str, Values]:
        return {} if place_of(step) in self.skipped else self.inspector.tensors(step)

    def ops(self, step: Step) -> tuple[OpStats, ...]:
        return () if place_of(step) in self.skipped else self.inspector.ops(step)
