"""The two runs of a comparison."""

from dataclasses import dataclass, field

from gradlab.backend import Config
from gradlab.stats.sketch import Sketch
from gradlab.trace.call import Crash, Reference, Run


@dataclass(frozen=True)
class Sides:
    tested: Run
    reference: Reference
    separate_models: bool
    seed: int
    # Of the tested run's activations, by id: each is one call's output and the input of others.
    sketches: dict[int, Sketch] = field(default_factory=dict)
    # The kinds and shapes of builtin layers that were seen to use TF32.
    in_tf32: set[object] = field(default_factory=set)

    @property
    def against(self) -> Config:
        return self.reference.config

    @property
    def crashes(self) -> list[Crash]:
        return [crash for crash in (self.tested.crash, self.reference.crash) if crash]
