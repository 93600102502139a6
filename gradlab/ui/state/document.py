"""One thing that is open in a Lab: a model with its settings and their history, or a saved report."""

from dataclasses import dataclass, field, replace

from gradlab.compare.comparer import Drift
from gradlab.repair import Plan
from gradlab.report import Finding, Report
from gradlab.ui.state.subject import Setup, Subject


@dataclass(frozen=True)
class Training:
    """The result of Train, so far."""

    setup: Setup
    steps: int  # that were asked for
    points: tuple[Drift, ...] = ()
    findings: tuple[Finding, ...] = ()  # about the tested side's updates


@dataclass(frozen=True)
class Planning:
    """The result of Plan precision with a tolerance."""

    setup: Setup  # that it started from
    plan: Plan


@dataclass(eq=False)
class Document:
    label: str
    subject: Subject | None
    setup: Setup
    report: Report | None = None  # where there is no subject
    is_stock: bool = False  # the menu can make it again, as it was opened
    past: list[Setup] = field(default_factory=list)
    future: list[Setup] = field(default_factory=list)
    trained: Training | None = None  # the latest, which outlasts changes to the setup
    planned: Planning | None = None
    shows_flow: bool = False  # the Flow view has been opened on it

    @property
    def is_checked(self) -> bool:
        """Whether `gl.check` follows each comparison."""
        return self.subject is not None and (self.shows_flow or self.subject.given.check is not None)

    @property
    def current_plan(self) -> Planning | None:
        """The latest plan, while the setup is the one that it started from or the one that it gave."""
        found = self.planned
        return (
            found
            if found and self.setup in (found.setup, replace(found.setup, on=found.plan.config))
            else None
        )

    @property
    def has_changes(self) -> bool:
        return bool(self.past or self.future or self.trained)

    @property
    def holds_work(self) -> bool:
        return not self.is_stock or self.has_changes
