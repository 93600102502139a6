"""What the checks have decided about one call."""

from dataclasses import dataclass, field

from gradlab.report.steps import Phase


@dataclass
class CheckState:
    explained: set[Phase] = field(default_factory=set)  # phases that have an error already
    unjudged: dict[Phase, str] = field(default_factory=dict)  # and why
    allowances: dict[Phase, list[str]] = field(
        default_factory=dict
    )  # what acquitted an error over its budget
    remarks: list[str] = field(default_factory=list)
    varies: bool = False  # two runs of it differ

    def is_settled(self, phase: Phase) -> bool:
        """A wrong forward accounts for whatever is wrong in backward."""
        return bool(self.explained & {"forward", phase})

    def allow(self, phase: Phase, name: str) -> None:
        if name not in self.allowances.setdefault(phase, []):
            self.allowances[phase].append(name)
