"""What a check of the loop is given, and what it may do."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradlab.frameworks.protocols import Framework, Tensor
from gradlab.frameworks.training import Peers
from gradlab.judge.measure.source import Site
from gradlab.report import Finding
from gradlab.report.findings import Cause
from gradlab.report.steps import Phase
from gradlab.report.text import listed
from gradlab.watch.log import Log
from gradlab.watch.models import Models
from gradlab.watch.options import Options
from gradlab.watch.records import Pass, Step
from gradlab.watch.tape import Call


class Context(NamedTuple):
    framework: Framework
    models: Models
    log: Log
    options: Options
    peers: Callable[[], Peers | None]


class Check:
    """A subclass overrides the events that it needs. It hears of no more once it has made its finding."""

    subject: str  # completes "look for"

    def __init__(self, context: Context) -> None:
        self.framework, self.models, self.log, self.options, self.peers = context
        self.is_done = self.wants_inspection = False

    def before_backward(self, backward: Pass, roots: Sequence[Tensor]) -> None: ...

    def after_backward(self, backward: Pass) -> None: ...

    def on_skip(self) -> None:
        """A gradient scaler has skipped an update."""

    def before_step(self, step: Step) -> None: ...

    def on_step_taken(self, step: Step) -> None:
        """The optimizer has just returned."""

    def after_step(self, step: Step) -> None:
        """Its numbers have been read. On a GPU, the next forward pass may have run by then."""

    def finish(self, first_call: Call | None) -> None:
        """`first_call` is None if there has been a backward pass."""

    def close(self) -> None:
        """Let go of the user's objects."""

    def names(self, weights: Sequence[Tensor]) -> tuple[str, str]:
        """The first one's layer, and a list of them for a sentence."""
        known = self.models.weight_names()
        names = [
            f"`{known[id(weight)]}`" if id(weight) in known else f"a weight of shape {tuple(weight.shape)}"
            for weight in weights
        ]
        return known.get(id(weights[0]), "").rpartition(".")[0], listed(names, 3)

    def found(
        self, layer: str, cause: Cause, evidence: str, fix: str, site: Site, phase: Phase = "update"
    ) -> None:
        self.is_done = True
        if not self.log.has(cause):
            self.log.add(Finding(layer, phase, "warning", cause, evidence, fix, source=site.source or None))
