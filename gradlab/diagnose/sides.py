"""The two runs of a comparison."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gradlab.backend import Config
from gradlab.engines.protocol import Arrays, Call, Run, Skim
from gradlab.kernels.sketch import Sketch


@dataclass(frozen=True)
class Sides:
    """A large reference run is only skimmed at first. It is recorded when a check wants its tensors."""

    tested: Run
    against: Config
    record_reference: Callable[[], Run]
    skim: Skim | None
    separate_models: bool
    seed: int
    try_fixes: bool = True
    # Of the tested run's activations, by id: each is one call's output and the input of others.
    sketches: dict[int, Sketch] = field(default_factory=dict)
    # The kinds and shapes of stock layers that were seen to use TF32.
    in_tf32: set[object] = field(default_factory=set)

    @property
    def reference(self) -> Run:
        return self.record_reference()

    @property
    def runs(self) -> list[Run]:
        """Those that may have crashed or fallen back. A run that was skimmed did neither."""
        return [self.tested] if self.skim else [self.tested, self.reference]

    def twin(self, call: Call) -> Call | None:
        """The same call in the reference run."""
        return self.reference.find(call.key)

    def twins_arguments(self, call: Call) -> Arrays:
        return twin.feed.arguments if (twin := self.twin(call)) else {}
