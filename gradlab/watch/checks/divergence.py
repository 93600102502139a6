"""The loss and the weights must not both run away."""

import math
import weakref
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gradlab.report import Finding
from gradlab.stats.arrays import number
from gradlab.watch.checks.base import Check, Context
from gradlab.watch.records import Step

_WINDOW = 20  # updates
# How many times the loss and the weights' norm must have grown: within the window, or since the start.
# A value function's loss may well grow a thousand times, but slowly. A new task raises only the loss.
_QUICKLY, _SLOWLY = (100, 2), (1e6, 10)


class _Mark(NamedTuple):
    label: int
    loss: float  # the largest so far, in size
    weights: float  # their norm


@dataclass
class _Course:
    first: _Mark
    count: int  # of the weights
    latest: deque[_Mark] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    was_high: bool = False


class Divergence(Check):
    subject = "divergence"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._courses: weakref.WeakKeyDictionary[Any, _Course] = weakref.WeakKeyDictionary()
        self._last: tuple[int, Finding] | None = None  # the latest update that looked divergent

    def after_step(self, step: Step) -> None:
        if not step.loss or not math.isfinite(step.loss):
            return
        course, mark = self._courses.get(step.optimizer), _Mark(step.label, abs(step.loss), step.weight_norm)
        if course is None or len(step.weights) > course.count:  # more weights have a larger norm
            # The first update may already be too long, so the weights are taken from before it.
            mark = mark._replace(weights=step.weight_norm * _shrinkage(step))
            course = self._courses[step.optimizer] = _Course(mark, len(step.weights))
        elif finding := self._judge(course, step, mark):
            self._last = step.label, finding
            if course.was_high and not self.log.has("divergence"):
                self.log.add(finding)
        course.was_high = self._last is not None and self._last[0] == step.label
        course.latest.append(
            mark._replace(loss=max([mark.loss, *(m.loss for m in list(course.latest)[-1:])]))
        )

    def before_fault(self, step: Step) -> Finding | None:
        """A NaN that only ends a divergence is not worth finding in a layer."""
        is_recent = self._last is not None and step.label - self._last[0] <= 2
        return replace(self._last[1], severity="error") if self._last and is_recent else None

    def _judge(self, course: _Course, step: Step, now: _Mark) -> Finding | None:
        for then, (loss, weights) in ((course.latest[0], _QUICKLY), (course.first, _SLOWLY)):
            if now.loss > loss * then.loss and now.weights > weights * then.weights > 0:
                rate = max(float(group.get("lr") or 0) for group in step.optimizer.param_groups)
                evidence = (
                    f"Between updates {then.label} and {now.label}, the loss grew from "
                    f"{number(then.loss)} to "
                    f"{number(now.loss)}, and the weights' norm from {number(then.weights)} to "
                    f"{number(now.weights)}."
                )
                fix = f"Lower the learning rate, which is {rate:g}, or add a warm-up or gradient clipping."
                return Finding(
                    "", "update", "warning", "divergence", evidence, fix, source=step.site.source or None
                )
        return None


def _shrinkage(step: Step) -> float:
    """The weights' norm before the update, over that after it."""
    if not (inspection := step.inspection):
        return 1.0
    sizes = [math.prod(weight.shape) for weight in step.weights]
    before, after = (
        sum(
            size * float((sample**2).mean())
            for size, sample in zip(sizes, samples, strict=True)
            if sample.size
        )
        for samples in (inspection.before, inspection.after)
    )
    return math.sqrt(before / after) if before and after else 1.0
