"""What a watch has seen and found."""

import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gradlab.judge.measure.source import is_users
from gradlab.report import Finding, Report
from gradlab.report.text import printable
from gradlab.watch.fault import TrainingFault, reason_of
from gradlab.watch.figures import Sample

_LATEST, _CURVE = 100, 1000  # pulses


class Pulse(NamedTuple):
    """What is read at every step."""

    step: int
    peak: float  # of the model's outputs
    norm: float  # of all gradients, before any clipping
    loss: float | None = None


class Log:
    def __init__(self, keep: int) -> None:
        self.step = -1  # counts forward passes with gradients
        self.updates = 0
        self.count_updates: Callable[[], int] = lambda: self.updates  # a trainer has its own count
        self.findings: list[Finding] = []
        self.found_at: list[int] = []  # the step of each finding
        self.fault: TrainingFault | None = None
        self.blind_spots: list[str] = []
        self.unapplied: Report | None = None  # of a NaN that did not reach the weights
        self.check: Report | None = None  # of the first batch
        self.history: deque[Sample] = deque(maxlen=keep)
        self.pulses: deque[Pulse] = deque(maxlen=_LATEST)
        self.curve: list[Pulse] = []  # evenly spread over the whole run
        self.listeners: list[Callable[[bool], None]] = []  # told of each step, and with True of the end
        self.on_update: Callable[[], None] = lambda: None
        self._pulses, self._stride = 0, 1

    def add_pulse(self, pulse: Pulse) -> None:
        self.pulses.append(pulse)
        if self._pulses % self._stride == 0:
            self.curve.append(pulse)
        if len(self.curve) > _CURVE:
            self.curve[:], self._stride = self.curve[::2], 2 * self._stride
        self._pulses += 1
        for listener in self.listeners:
            listener(False)

    def has(self, cause: str) -> bool:
        return any(finding.cause == cause for finding in self.findings)

    def add(self, finding: Finding, step: int | None = None, message: str | None = None) -> None:
        self.findings.append(finding)
        self.found_at.append(step := max(self.step, 0) if step is None else step)
        warn(message or f"At training step {step}, gradlab found:\n{finding}")

    def note_blind_spot(self, sentence: str) -> None:
        if sentence not in self.blind_spots:
            self.blind_spots.append(sentence)
            warn(sentence)

    @contextmanager
    def surviving(self, task: str) -> Iterator[None]:
        """Models and optimizers can be anything. What fails on one must not end the user's run."""
        try:
            yield
        except (TrainingFault, Warning):
            raise
        except Exception as error:
            self.note_blind_spot(f"gl.watch could not {task}: {reason_of(error)}")


def warn(message: str) -> None:
    """Attributed to the user's line."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    level = next((level for level, module in enumerate(modules, 1) if is_users(module)), 1)
    warnings.warn(printable(message), RuntimeWarning, stacklevel=level)
