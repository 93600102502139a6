"""Recompute, for one step, what a report does not keep."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from gradlab.diagnose.arrays import wide
from gradlab.diagnose.sides import Sides
from gradlab.diagnose.tracing import Opening
from gradlab.diagnose.trial import Trial
from gradlab.report import Step
from gradlab.report.report import Values
from gradlab.report.steps import OpStats

# Runs swap the process's random state, so only one thread at a time may make them.
RUN_LOCK = threading.RLock()


@contextmanager
def _taking_turn() -> Iterator[None]:
    with RUN_LOCK, np.errstate(all="ignore"):
        yield


class LiveInspector:
    def __init__(self, sides: Callable[[], Sides]) -> None:
        self._sides = sides

    def _trial(self, step: Step) -> Trial:
        sides = self._sides()
        call = sides.tested.find((step.layer, step.call))
        trial = Trial.of(sides, call) if call else None
        largest = (
            {name: trial.values(step.phase, name).largest for name in trial.tested(step.phase)}
            if trial
            else {}
        )
        # Atomic sums may differ in their last bits from run to run.
        if trial is None or not all(
            np.isclose(largest.get(it.name, -1), it.tested.largest, rtol=0.02, atol=0) for it in step.tensors
        ):
            raise ValueError(
                "This step comes out differently now: the model or its inputs have changed since the report, "
                "or the layer is not deterministic. Run gl.compare again."
            )
        return trial

    @_taking_turn()
    def tensors(self, step: Step) -> dict[str, Values]:
        if not step.tensors:
            return {}
        trial, found = self._trial(step), {}
        for name, tested in trial.tested(step.phase).items():
            others = (
                trial.counterpart(outcome, step.phase, name) for outcome in (trial.exact, trial.reference)
            )
            exact, reference = (None if other is None else wide(other, "cpu").copy() for other in others)
            found[name] = Values(wide(tested, "cpu").copy(), exact, reference)
        return found

    @_taking_turn()
    def ops(self, step: Step) -> tuple[OpStats, ...]:
        return Opening(self._trial(step), step.phase).statistics(step.phase) if step.tensors else ()
