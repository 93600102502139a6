"""Checks of a training loop. Each is an invariant of the real steps, and needs no reference run."""

from typing import Any

from gradlab.frameworks.events import private_run
from gradlab.report import Finding
from gradlab.watch.checks.base import Check, Context
from gradlab.watch.checks.batches import RepeatedBatch
from gradlab.watch.checks.coverage import NotOptimized
from gradlab.watch.checks.divergence import Divergence
from gradlab.watch.checks.first_batch import FirstBatch
from gradlab.watch.checks.loss import LossMistakes
from gradlab.watch.checks.mode import EvalMode
from gradlab.watch.checks.movement import NotUpdated
from gradlab.watch.checks.precision import Precision
from gradlab.watch.checks.replicas import ReplicaDrift
from gradlab.watch.checks.stale import StaleGradient
from gradlab.watch.checks.weighting import UnevenWeighting
from gradlab.watch.records import Step
from gradlab.watch.tape import Call

_OTHERS = (NotOptimized, StaleGradient, NotUpdated, ReplicaDrift, UnevenWeighting, RepeatedBatch, EvalMode)


class Checks:
    def __init__(self, context: Context) -> None:
        self._log = context.log
        self._precision, self._divergence = Precision(context), Divergence(context)
        self._checks: list[Check] = [LossMistakes(context), *(kind(context) for kind in _OTHERS)]
        self._checks += [self._precision, self._divergence, FirstBatch(context)]

    def each(self, event: str, *arguments: Any) -> None:
        with private_run():
            for check in self._checks:
                if event in vars(type(check)) and not check.is_done:
                    try:
                        getattr(check, event)(*arguments)
                    except Exception:
                        check.is_done = True
                        with self._log.surviving(f"look for {check.subject}"):
                            raise

    def want_inspection(self) -> bool:
        return any(check.wants_inspection and not check.is_done for check in self._checks)

    def predict_nonfinite(self, step: Step, norm: float) -> Finding | None:
        with self._log.surviving(f"judge the updates of {type(step.optimizer).__name__}"):
            return self._precision.judge(step, norm)
        return None

    def divergence(self, step: Step) -> Finding | None:
        return self._divergence.before_fault(step)

    def finish(self, first_call: Call | None) -> None:
        self.each("finish", first_call)

    def close(self) -> None:
        for check in self._checks:
            check.close()
