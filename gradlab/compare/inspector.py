"""Recompute, for one step, what a report does not keep."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.sides import Sides
from gradlab.judge.measure.tracing import OpTrace
from gradlab.report import Step
from gradlab.report.report import Values
from gradlab.report.steps import OpStats
from gradlab.stats.arrays import wide

# Runs swap the process's random state, so only one thread at a time may make them.
RUN_LOCK = threading.RLock()


@contextmanager
def _taking_turn() -> Iterator[None]:
    with RUN_LOCK, np.errstate(all="ignore"):
        yield


class LiveInspector:
    def __init__(self, sides: Callable[[], Sides]) -> None:
        self._sides = sides

    def _facts(self, step: Step) -> Measurement:
        sides = self._sides()
        call = sides.tested.find((step.layer, step.call))
        facts = Measurement.of(sides, call) if call else None
        largest = (
            {name: facts.values(step.phase, name).largest for name in facts.tested(step.phase)}
            if facts
            else {}
        )
        # Atomic sums may differ in their last bits from run to run.
        if facts is None or not all(
            np.isclose(largest.get(tensor.name, -1), tensor.tested.largest, rtol=0.02, atol=0)
            for tensor in step.tensors
        ):
            raise ValueError(
                "This layer now gives a different result: the model or its inputs have changed since "
                "the report, "
                "or the layer is not deterministic. Run gl.compare again."
            )
        return facts

    @_taking_turn()
    def tensors(self, step: Step) -> dict[str, Values]:
        if not step.tensors:
            return {}
        facts, found = self._facts(step), {}
        for name, tested in facts.tested(step.phase).items():
            others = (
                facts.counterpart(outcome, step.phase, name) for outcome in (facts.exact, facts.reference)
            )
            exact, reference = (None if other is None else wide(other, "cpu").copy() for other in others)
            found[name] = Values(wide(tested, "cpu").copy(), exact, reference)
        return found

    @_taking_turn()
    def ops(self, step: Step) -> tuple[OpStats, ...]:
        return OpTrace(self._facts(step), step.phase).statistics(step.phase) if step.tensors else ()
