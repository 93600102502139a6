"""The two plots by layer, activations and gradients, and the two plots of training."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

from gradlab.compare.comparer import Drift
from gradlab.judge.thresholds import LIMIT
from gradlab.report import Report, Step
from gradlab.report.steps import TensorStats
from gradlab.report.text import MARKS
from gradlab.ui.drawing import axes, words
from gradlab.ui.drawing.axes import Figure, LogScale
from gradlab.ui.drawing.marks import conviction, is_convicted_otherwise
from gradlab.ui.state.cursor import Place

Pick = Callable[[Step], TensorStats | None]
Column = list[TensorStats | None]
Values = list[float | None]
Trace = dict[str, Any]
_FEWEST_COLUMNS = 5
_MOST_MARKERS = 60


def columns(report: Report) -> dict[tuple[str, int], int]:
    """A layer's place along both plots."""
    keys = dict.fromkeys((step.layer, step.call) for step in report.steps)
    return {key: index for index, key in enumerate(keys)}


def _worst(*roles: str) -> Pick:
    def pick(step: Step) -> TensorStats | None:
        found = (tensor for tensor in step.tensors if tensor.role in roles)
        return max(found, key=lambda it: it.score or 0.0, default=None)

    return pick


_SERIES: dict[str, list[tuple[str, Pick]]] = {
    "forward": [("circle", _worst("output")), ("square", _worst("buffer"))],
    "backward": [("circle", _worst("input_grad")), ("diamond", _worst("param_grad"))],
}


def is_measured(tensor: TensorStats) -> bool:
    """False where NaN and Inf left nothing to measure, which is neither an exact match nor a small budget."""
    return tensor.own != math.inf and not (tensor.own == 0 and tensor.inherited == math.inf)


def _error(tensor: TensorStats | None, which: str) -> float | None:
    """A report says Inf for any disagreement about NaN or Inf. The values tell which it was."""
    if tensor is None:
        return None
    value = getattr(tensor, which)
    if which == "own" and value == 0 and not is_measured(tensor):
        return None
    if value == math.inf and (tensor.tested.nans or (tensor.reference and tensor.reference.nans)):
        return math.nan
    return value


def _allowed(tensor: TensorStats | None) -> float | None:
    # A gradient that is zero in exact arithmetic has a vast relative budget, which would flatten the rest.
    return min(LIMIT * tensor.budget, 10.0) if tensor and is_measured(tensor) and tensor.budget else None


def _size(tensor: TensorStats | None, side: str) -> float | None:
    if (summary := getattr(tensor, side, None)) is None:
        return None
    return math.nan if summary.nans else math.inf if summary.infs else summary.rms


def _hover(report: Report, step: Step | None) -> str:
    if step is None:
        return ""
    causes = [f"{MARKS[finding.severity]} {finding.cause}" for finding in report.findings_at(step)]
    tensors = [
        f"{words.tensor(tensor)}: "
        + f"own {words.error(tensor.own)}, inherited {words.error(tensor.inherited)}, " * (not report.checked)
        + f"size {words.number(_size(tensor, 'tested'))}"
        for tensor in step.tensors[:4]
    ]
    return "<br>".join(map(words.for_plotly, [words.title(step), *causes, *tensors]))


class _Marks:
    """The traces of one plot. Series 0 flows from layer to layer; series 1 is buffers or parameters."""

    def __init__(self, now: list[Column], symbols: Sequence[str]) -> None:
        self._symbols, self._few = symbols, len(now[0]) <= _MOST_MARKERS
        self._both = [bool(first and second) for first, second in zip(*now, strict=True)]
        self._x = [[index + shift * both for index, both in enumerate(self._both)] for shift in (-0.21, 0.21)]

    def dots(self, scale: LogScale, series: list[Values], color: str, size: float, name: str) -> list[Trace]:
        size *= 1 if self._few else 0.6
        return [
            scale.trace(x, values, color, symbol, size, name=name)
            for x, values, symbol in zip(self._x, series, self._symbols, strict=False)
        ]

    def line(
        self, scale: LogScale, series: list[Values], color: str, size: float, name: str, dash: str = "solid"
    ) -> list[Trace]:
        style = {"color": color, "width": 1.5, "dash": dash}
        line = scale.trace(self._x[0], series[0], color, mode="lines", line=style, name=name)
        if not self._few:  # thousands of markers slow every frame of the page; NaN and Inf still need theirs
            series = [[None if it is None or math.isfinite(it) else it for it in series[0]], *series[1:]]
        return [line, *self.dots(scale, series, color, size, f"{name} points")]

    def bars(self, scale: LogScale, series: list[Values]) -> Trace:
        """All in one outline, for the same reason."""
        corners = []
        for index, both in enumerate(self._both):
            for x, values in zip(self._x, series, strict=True):
                half = (0.21 if both else 0.42) * (1 if self._few else 1.19)
                if (top := scale.height(values[index])) is not None:
                    left, right = round(x[index] - half, 2), round(x[index] + half, 2)
                    corners += [(left, scale.bottom), (left, top), (right, top), (right, scale.bottom)]
        outline = {"x": [x for x, _ in corners], "y": [y for _, y in corners], "hoverinfo": "skip"}
        return outline | {"type": "scatter", "mode": "none", "fill": "toself", "fillcolor": axes.ALLOWED}


def _each(read: Callable[..., float | None], series: list[Column], *args: str) -> list[Values]:
    return [[read(it, *args) for it in column] for column in series]


def _errors(
    marks: _Marks, now: list[Column], before: Column, faults: dict[int, float | None]
) -> tuple[LogScale, list[Trace]]:
    """`faults` are the columns that were not convicted by rounding's bar, and what convicted them."""
    own, inherited, allowed = _each(_error, now, "own"), _each(_error, now, "inherited"), _each(_allowed, now)
    old = _each(_error, [before], "total")
    for column in faults:
        for values in (*own, *allowed):
            values[column] = None
    figures = {column: fault for column, fault in faults.items() if fault is not None}
    scale = LogScale(chain(*own, *inherited, *allowed, *old, figures.values()), "exact")
    return scale, [
        marks.bars(scale, allowed),
        *marks.line(scale, old, axes.BEFORE, 4, "before", "dot"),
        *marks.line(scale, inherited, axes.INHERITED, 5, "inherited"),
        *marks.dots(scale, own, axes.OWN, 8.5, "own"),
        scale.trace(figures, list(figures.values()), axes.ERROR, "star", 12, name="fault"),
    ]


def _sizes(marks: _Marks, now: list[Column], before: Column) -> tuple[LogScale, list[Trace]]:
    tested, reference = _each(_size, now, "tested"), _each(_size, now, "reference")
    old = _each(_size, [before], "tested")
    scale = LogScale(chain(*tested, *reference, *old), "zero")
    return scale, [
        *marks.line(scale, old, axes.BEFORE, 4, "before", "dot"),
        *marks.line(scale, reference, axes.INHERITED, 11, "reference"),
        *marks.dots(scale, tested, axes.OWN, 7, "tested"),
    ]


def by_layer(report: Report, previous: Mapping[Place, Step], phase: str, plot: str) -> Figure:
    keys = list(columns(report))
    indices = {
        (step.layer, step.call): index for index, step in enumerate(report.steps) if step.phase == phase
    }
    steps = [report.steps[indices[key]] if key in indices else None for key in keys]
    symbols, picks = zip(*_SERIES[phase], strict=True)
    now = [[pick(step) if step else None for step in steps] for pick in picks]
    before = [picks[0](old) if (old := previous.get((*key, phase))) else None for key in keys]
    faults = {
        column: conviction(report, step)
        for column, step in enumerate(steps)
        if step and is_convicted_otherwise(report, step)
    }
    marks = _Marks(now, symbols)
    scale, traces = _sizes(marks, now, before) if plot == "size" else _errors(marks, now, before, faults)

    for severity, color in (("error", axes.ERROR), ("warning", axes.WARNING)):
        marked = [index for index, step in enumerate(steps) if step and report.status(step) == severity]
        mark = {"x": marked, "y": [scale.top] * len(marked), "text": MARKS[severity], "hoverinfo": "skip"}
        style = {"mode": "text", "textposition": "top center", "textfont": {"color": color, "size": 13}}
        traces.append(mark | style | {"type": "scatter", "cliponaxis": False, "name": severity})
    # One unseen point a layer takes the hover and the click, however small its marks are.
    targets = [index for index, step in enumerate(steps) if step]
    traces.append(
        {
            "type": "scatter",
            "x": targets,
            "y": [(scale.top + scale.bottom) / 2] * len(targets),
            "customdata": [indices[keys[index]] for index in targets],
            "hovertext": [_hover(report, steps[index]) for index in targets],
            "hoverinfo": "text",
            "mode": "lines",
            "line": {"width": 0},
        }
    )
    spare = max(_FEWEST_COLUMNS - len(keys), 0) / 2
    xaxis = {
        "range": [-0.5 - spare, len(keys) - 0.5 + spare],
        "fixedrange": False,
        "tickangle": 0,
        "tickcolor": axes.FAINT,
    }
    margin = {"l": 46, "r": 8, "t": 16, "b": 22, "autoexpand": False}
    drawn = axes.figure(traces, xaxis, scale.axis(), hovermode="x", hoverdistance=-1, margin=margin)
    # The view knows its width, and so chooses which of these fit.
    named = {(step.layer, step.call): step for step in report.steps}
    return drawn | {"labels": [_labels(named[key]) for key in keys]}


def _labels(step: Step) -> list[str]:
    """The section of "encoder.block.6.attention.q" is "encoder.block.6"."""
    section = re.match(r"(.*?\.)??\d+(?=\.|$)|[^.]*", step.layer)
    labels = words.title(step), words.name(step), section[0] if section and step.layer else "(model)"
    return list(map(words.for_plotly, labels))


def drift(points: Sequence[Drift]) -> list[Figure]:
    x = list(range(1, len(points) + 1))

    def curves(zero: str, *series: tuple[str, str, float, list[float]], notes: list[str]) -> Figure:
        sizes: list[list[float | None]] = [[abs(value) for value in values] for *_, values in series]
        scale = LogScale([value for values in sizes for value in values], zero)
        traces = [
            scale.trace(
                x,
                values,
                color,
                size=5,
                name=name,
                mode="lines+markers",
                line={"color": color, "width": width},
            )
            for (name, color, width, _), values in zip(series, sizes, strict=True)
        ]
        traces[-1] |= {"hoverinfo": "text", "hovertext": notes}
        return axes.figure(traces, {"tickformat": "d"}, scale.axis(), hovermode="x")

    losses = [
        f"step {step}: {words.number(it.tested_loss, 5)}, against {words.number(it.reference_loss, 5)}"
        for step, it in zip(x, points, strict=True)
    ]
    furthest = [max(point.by_parameter, key=point.by_parameter.__getitem__, default="") for point in points]
    gaps = [
        words.for_plotly(f"{words.error(it.weights)}, most of it in {name}")
        for name, it in zip(furthest, points, strict=True)
    ]
    loss_gaps = [(point.tested_loss - point.reference_loss) / (point.reference_loss or 1) for point in points]
    return [
        curves(
            "zero",
            ("reference", axes.INHERITED, 5, [point.reference_loss for point in points]),
            ("tested", axes.OWN, 1.5, [point.tested_loss for point in points]),
            notes=losses,
        ),
        curves(
            "exact",
            ("loss", axes.INHERITED, 1.5, loss_gaps),
            ("weights", axes.OWN, 1.5, [point.weights for point in points]),
            notes=gaps,
        ),
    ]
