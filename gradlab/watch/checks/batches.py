"""Consecutive updates must get different batches."""

import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradlab.watch.checks.base import Check, Context
from gradlab.watch.records import SAMPLE_SIZE, Step

_FEWEST_VALUES = 8  # distinct ones. A batch with fewer, such as one state of a small game, repeats by chance


@dataclass
class _Streaks:
    checksum: float | None = None
    length: int = 0
    earlier: deque[int] = field(default_factory=lambda: deque(maxlen=2))  # the lengths of finished ones


class RepeatedBatch(Check):
    """Full-batch training never changes its batch, and several epochs on one batch pass the same tensor."""

    subject = "repeated batches"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._streaks: weakref.WeakKeyDictionary[Any, _Streaks] = weakref.WeakKeyDictionary()

    def after_step(self, step: Step) -> None:
        if not (step.latest and step.latest.calls):
            return
        streaks, call = self._streaks.setdefault(step.optimizer, _Streaks()), step.latest.calls[0]
        if step.checksum == streaks.checksum:
            streaks.length += not call.is_reused
            return
        streaks.earlier.append(streaks.length)
        streaks.checksum, streaks.length = step.checksum, 1
        times = streaks.earlier[0]
        if times < 2 or list(streaks.earlier) != [times, times]:
            return
        samples = self.framework.samples([slot.value for slot in call.slots[:3]], SAMPLE_SIZE)
        if len(np.unique(np.concatenate(samples))) >= _FEWEST_VALUES:
            evidence = f"Each batch arrives {times} times in a row, as a new tensor with the same values."
            fix = (
                "If a DataLoader has several workers, each has a copy of the data set and of its random "
                "generator. Seed each worker from `torch.utils.data.get_worker_info()`, or split the "
                "data by it."
            )
            self.found("", "repeated_batch", evidence, fix, call.site)
