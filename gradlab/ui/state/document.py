"""One thing that is open in a Lab: a model with its settings and their history, or a saved report."""

from dataclasses import dataclass, field

from gradlab.report import Report
from gradlab.ui.state.subject import Setup, Subject


@dataclass(eq=False)
class Document:
    label: str
    subject: Subject | None
    setup: Setup
    report: Report | None = None  # where there is no subject
    is_stock: bool = False  # the menu can make it again, as it was opened
    before: "Document | None" = None  # where undo goes once this one's own history is used up
    past: list[Setup] = field(default_factory=list)
    future: list[Setup] = field(default_factory=list)
    shows_flow: bool = False  # the Flow view has been opened on it

    @property
    def is_checked(self) -> bool:
        """Whether `gl.check` follows each comparison."""
        return self.subject is not None and (self.shows_flow or self.subject.given.check is not None)

    @property
    def holds_work(self) -> bool:
        return not self.is_stock or bool(self.past or self.future)
