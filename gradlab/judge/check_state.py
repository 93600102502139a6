"""What the checks have decided about one call so far."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gradlab.judge.measure.budget import Score
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.replays import PHASES
from gradlab.report.steps import Phase


@dataclass
class CheckState:
    explained: set[Phase] = field(default_factory=set)  # phases that have an error already
    unjudged: dict[Phase, str] = field(default_factory=dict)  # and why
    allowances: dict[Phase, list[str]] = field(default_factory=dict)  # why a large error was accepted
    remarks: list[str] = field(default_factory=list)
    varies: bool = False  # two runs of it differ

    def is_settled(self, phase: Phase) -> bool:
        """A wrong forward pass accounts for whatever is wrong in backward."""
        return bool(self.explained & {"forward", phase})

    def allow(self, phase: Phase, name: str | None) -> None:
        if name and name not in self.allowances.setdefault(phase, []):
            self.allowances[phase].append(name)

    def open_scores(
        self, facts: Measurement, phases: tuple[Phase, ...] = PHASES
    ) -> Iterator[tuple[Phase, str, Score]]:
        """The tensors that still need a verdict, have an exact value, and were not computed from a NaN."""
        for phase in phases:
            for name in facts.tested(phase):
                if self.is_settled(phase) or phase in self.unjudged:
                    break
                if (score := facts.score(phase, name)) and not facts.taint.reaches(phase, name):
                    yield phase, name, score
