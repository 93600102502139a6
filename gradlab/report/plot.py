"""What a report's plot shows.

The Lab, the exported page, a notebook's picture and the table all draw this.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradlab.report.data import ReportData, Status
from gradlab.report.notation import percent, power
from gradlab.report.steps import Step, TensorStats

UNSIZED = -1.0  # in the place of a fault's error, if it has none, as a crash or a random draw has none
ROLES = {"forward": ("output", "buffer"), "backward": ("input_grad", "param_grad")}
_LARGEST_ALLOWED = 10.0  # a gradient that should be zero has a vast budget, which would flatten the rest


@dataclass(frozen=True)
class Point:
    """One tensor. A value is NaN or Inf if the tensor holds one, and None if there is nothing to draw."""

    own: float | None = None
    inherited: float | None = None
    total: float | None = None
    allowed: float | None = None
    size: float | None = None
    reference_size: float | None = None


@dataclass(frozen=True)
class Column:
    """One layer, in one direction."""

    index: int  # in the report's steps
    step: Step
    status: Status
    points: tuple[Point | None, ...]  # for each of the phase's ROLES, the tensor that is nearest to a fault
    fault: float | None  # the error behind a fault that its own error does not show. It is drawn instead


def layers(report: ReportData) -> dict[tuple[str, int], int]:
    """Each layer's place along both panels."""
    keys = dict.fromkeys((step.layer, step.call) for step in report.steps)
    return {key: place for place, key in enumerate(keys)}


def panel(report: ReportData, phase: str) -> list[Column | None]:
    steps = {(s.layer, s.call): (index, s) for index, s in enumerate(report.steps) if s.phase == phase}
    return [column(report, *steps[key]) if key in steps else None for key in layers(report)]


def column(report: ReportData, index: int, step: Step) -> Column:
    fault = fault_of(report, step)
    return Column(index, step, report.status(step), points(step, fault is not None), fault)


def points(step: Step, is_starred: bool = False) -> tuple[Point | None, ...]:
    def worst(role: str) -> Point | None:
        tensors = (tensor for tensor in step.tensors if tensor.role == role)
        tensor = max(tensors, key=lambda tensor: tensor.score or 0.0, default=None)
        return point(tensor, is_starred) if tensor else None

    return tuple(map(worst, ROLES.get(step.phase, ())))


def point(tensor: TensorStats, is_starred: bool = False) -> Point:
    def error(value: float | None) -> float | None:
        """A report says Inf for any disagreement about NaN or Inf. The values tell which it was."""
        has_nan = tensor.tested.nans or (tensor.reference and tensor.reference.nans)
        return math.nan if value == math.inf and has_nan else value

    sizes = (
        None if side is None else math.nan if side.nans else math.inf if side.infs else side.rms
        for side in (tensor.tested, tensor.reference)
    )
    # A layer that passes NaN on matches its replay, but that is no error of zero.
    passes_nan = tensor.own == 0 and bool(tensor.inherited == math.inf or tensor.tested.nans)
    own = None if passes_nan or is_starred or (tensor.own == 0 and tensor.tested.infs) else error(tensor.own)
    allowed = (
        min(tensor.allowed, _LARGEST_ALLOWED)
        if tensor.allowed and own is not None and not tensor.tested.infs
        else None
    )
    inherited = math.nan if tensor.tested.nans and passes_nan else error(tensor.inherited)
    return Point(
        own, inherited, error(tensor.total), allowed if own is None or own < math.inf else None, *sizes
    )


def fault_of(report: ReportData, step: Step) -> float | None:
    """None unless the step has an error that its own error does not show, such as a wrong backward rule."""
    is_shown = any((tensor.own or 0.0) > (tensor.allowed or 0.0) for tensor in step.tensors)
    if report.status(step) != "error" or is_shown or report.checked:
        return None
    errors = [finding.error for finding in report.findings_at(step)]
    errors += [
        math.nan if t.tested.nans else math.inf for t in step.tensors if t.tested.nans or t.tested.infs
    ]
    errors += [t.total for t in step.tensors if t.total and t.total > (t.allowed or 0.0)]
    return next((error for error in errors if error), UNSIZED)


def star_label(report: ReportData) -> str | None:
    """What the stars that stand for `fault_of` mean in this report. None if it has none."""
    is_nonfinite = {
        not math.isfinite(fault) and any(tensor.tested.nans or tensor.tested.infs for tensor in step.tensors)
        for step in report.steps
        if (fault := fault_of(report, step)) is not None
    }
    if len(is_nonfinite) != 1:
        return "NaN, Inf or another fault" if is_nonfinite else None
    return "NaN or Inf starts here" if is_nonfinite.pop() else "fault found by another test"


class LogScale:
    """Heights are powers of ten, with a lane below them for zero, and lanes above for what has no size."""

    def __init__(self, values: Iterable[float | None], is_relative: bool) -> None:
        known = [value for value in values if value is not None]
        logs = [math.log10(value) for value in known if 0 < value < math.inf]
        self.high = math.ceil(max(logs, default=0))
        self.low = min(math.floor(min(logs, default=-8)), self.high - 2)
        self._label: Callable[[int], str] = (
            (lambda ten: percent(10.0 ** min(ten, 300))) if is_relative else power
        )
        self._zero, lane = "0%" if is_relative else "0", (self.high - self.low) / 4.5
        self.lanes = {"0": self.low - lane}
        for label in ("Inf", "NaN", "fault"):
            if label in map(self.lane_of, known):
                self.lanes[label] = self.high + lane * len(self.lanes)
        self.bottom, self.top = self.low - 1.5 * lane, max(self.high, *self.lanes.values()) + 0.4 * lane

    @staticmethod
    def lane_of(value: float) -> str | None:
        if not math.isfinite(value):
            return "NaN" if math.isnan(value) else "Inf"
        return "fault" if value == UNSIZED else None if value else "0"

    def height(self, value: float) -> float:
        return self.lanes[lane] if (lane := self.lane_of(value)) else round(math.log10(value), 3)

    def ticks(self) -> dict[float, str]:
        tens = range(self.high, self.low - 1, -math.ceil((self.high - self.low) / 4))
        lanes = {height: self._zero if lane == "0" else lane for lane, height in self.lanes.items()}
        return {ten: self._label(ten) for ten in tens} | lanes


def values(columns: Iterable[Column | None], *names: str) -> list[float | None]:
    """All that a scale must hold."""
    found = [column for column in columns if column]
    drawn = [getattr(point, name) for column in found for point in column.points if point for name in names]
    return drawn + [column.fault for column in found] * ("own" in names)
