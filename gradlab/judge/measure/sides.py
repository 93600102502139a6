"""The two runs of a comparison."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gradlab.backend import Config
from gradlab.judge import thresholds
from gradlab.judge.measure.ends import Ends, compare_ends, compare_outputs
from gradlab.replay.reference import Reference
from gradlab.replay.run import Run
from gradlab.stats.distance import Distances
from gradlab.trace.call import Crash


@dataclass(frozen=True)
class Sides:
    tested: Run
    reference: Reference
    separate_models: bool
    seed: int
    real_positions: Callable[[tuple[int, ...]], np.ndarray | None]  # of an output with this shape
    distances: Distances = field(default_factory=Distances)  # between the tensors of the two runs
    in_tf32: set[object] = field(default_factory=set)  # the kinds and shapes of layers seen to use TF32

    @property
    def against(self) -> Config:
        return self.reference.config

    @property
    def crashes(self) -> list[Crash]:
        return [crash for crash in (self.tested.crash, self.reference.crash) if crash]

    @property
    def draws_differ(self) -> bool:
        """Whether a fused op of the reference cannot be given the tested run's random numbers."""
        fuses = self.against.device != "cpu" and self.against.dtype != "float64"
        summaries = (call.summary for call in self.tested.calls)
        return any(summary.hidden_draws or (fuses and summary.has_attention_dropout) for summary in summaries)

    def ends_of(self, run: Run) -> Ends:
        distances = self.distances if run is self.tested else Distances()
        return compare_ends(run, self.reference.run, distances, self.real_positions)

    @cached_property
    def ends(self) -> Ends:
        return self.ends_of(self.tested)

    @cached_property
    def outputs(self) -> Ends:
        """The ends without the gradients, which are cheaper to compare after the layers'."""
        return compare_outputs(self.tested, self.reference.run, self.real_positions)

    @property
    def absorbs_masks(self) -> bool:
        """Whether the model's outputs agree. Huge negative numbers that differ on the way are then masks."""
        return not self.crashes and max(self.outputs.outputs.values(), default=0) < thresholds.LARGE_SHARE
