"""A report's plot, as plotly's figures of the activations and of the gradients."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gradlab.report import Report, Step, notation, plot, text
from gradlab.report.plot import Column, LogScale, Point
from gradlab.ui.drawing import axes, words
from gradlab.ui.drawing.axes import Figure
from gradlab.ui.state.cursor import Place

Points = list[Point | None]
Values = list[float | None]
Trace = dict[str, Any]
_SYMBOLS = {"forward": ("circle", "square"), "backward": ("circle", "diamond")}  # for plot.ROLES
_FEWEST_COLUMNS = 5
_MOST_MARKERS = 60


def _hover(report: Report, column: Column) -> str:
    step, lines = column.step, [words.title(column.step)]
    lines += [f"{text.MARKS[f.severity]} {f.cause.replace('_', ' ')}" for f in report.findings_at(step)]
    for tensor in step.tensors[:4]:
        point = plot.point(tensor, column.fault is not None)
        errors = f"own {notation.error(point.own)}, inherited {notation.error(point.inherited)}, "
        lines.append(
            f"{words.tensor(tensor)}: {errors * (not report.checked)}size {notation.number(point.size)}"
        )
    return "<br>".join(map(words.for_plotly, lines))


class _Marks:
    """The traces of one plot. Series 0 flows from layer to layer; series 1 is buffers or parameters."""

    def __init__(self, now: list[Points], symbols: Sequence[str]) -> None:
        self._symbols, self._few = symbols, len(now[0]) <= _MOST_MARKERS
        self._both = [bool(first and second) for first, second in zip(*now, strict=True)]
        self._x = [[index + shift * both for index, both in enumerate(self._both)] for shift in (-0.21, 0.21)]

    def dots(self, scale: LogScale, series: list[Values], color: str, size: float, name: str) -> list[Trace]:
        size *= 1 if self._few else 0.6
        return [
            axes.trace(scale, x, values, color, symbol, size, name=name)
            for x, values, symbol in zip(self._x, series, self._symbols, strict=False)
        ]

    def line(
        self, scale: LogScale, series: list[Values], color: str, size: float, name: str, dash: str = "solid"
    ) -> list[Trace]:
        style = {"color": color, "width": 1.5, "dash": dash}
        line = axes.trace(scale, self._x[0], series[0], color, mode="lines", line=style, name=name)
        if not self._few:  # thousands of markers slow every frame of the page; NaN and Inf still need theirs
            series = [
                [None if value is None or math.isfinite(value) else value for value in series[0]],
                *series[1:],
            ]
        return [line, *self.dots(scale, series, color, size, f"{name} points")]

    def bars(self, scale: LogScale, series: list[Values]) -> Trace:
        """All in one outline, for the same reason."""
        corners = []
        for index, both in enumerate(self._both):
            for x, values in zip(self._x, series, strict=True):
                half = (0.21 if both else 0.42) * (1 if self._few else 1.19)
                if (value := values[index]) is not None:
                    top = scale.height(value)
                    left, right = round(x[index] - half, 2), round(x[index] + half, 2)
                    corners += [(left, scale.bottom), (left, top), (right, top), (right, scale.bottom)]
        outline = {"x": [x for x, _ in corners], "y": [y for _, y in corners], "hoverinfo": "skip"}
        return outline | {"type": "scatter", "mode": "none", "fill": "toself", "fillcolor": axes.ALLOWED}


def _each(series: list[Points], name: str) -> list[Values]:
    return [[getattr(point, name, None) for point in points] for points in series]


def _errors(
    marks: _Marks, columns: list[Column | None], now: list[Points], before: Points
) -> tuple[LogScale, list[Trace]]:
    old = _each([before], "total")
    faults = {n: column.fault for n, column in enumerate(columns) if column and column.fault is not None}
    scale = LogScale(plot.values(columns, "own", "inherited", "allowed") + old[0], is_relative=True)
    return scale, [
        marks.bars(scale, _each(now, "allowed")),
        *marks.line(scale, old, axes.BEFORE, 4, "before", "dot"),
        *marks.line(scale, _each(now, "inherited"), axes.INHERITED, 5, "inherited"),
        *marks.dots(scale, _each(now, "own"), axes.OWN, 8.5, "own"),
        axes.trace(scale, faults, list(faults.values()), axes.ERROR, "star", 12, name="fault"),
    ]


def _sizes(
    marks: _Marks, columns: list[Column | None], now: list[Points], before: Points
) -> tuple[LogScale, list[Trace]]:
    old = _each([before], "size")
    scale = LogScale(plot.values(columns, "size", "reference_size") + old[0], is_relative=False)
    return scale, [
        *marks.line(scale, old, axes.BEFORE, 4, "before", "dot"),
        *marks.line(scale, _each(now, "reference_size"), axes.INHERITED, 11, "reference"),
        *marks.dots(scale, _each(now, "size"), axes.OWN, 7, "tested"),
    ]


def by_layer(report: Report, previous: Mapping[Place, Step], phase: str, quantity: str) -> Figure:
    keys, columns = list(plot.layers(report)), plot.panel(report, phase)
    now = [[column.points[series] if column else None for column in columns] for series in (0, 1)]
    before = [plot.points(old)[0] if (old := previous.get((*key, phase))) else None for key in keys]
    draw, title = (_sizes, "Root mean square") if quantity == "size" else (_errors, "Relative error")
    scale, traces = draw(_Marks(now, _SYMBOLS[phase]), columns, now, before)
    drawn = {place: column for place, column in enumerate(columns) if column}

    for severity, color in (("error", axes.ERROR), ("warning", axes.WARNING)):
        marked = [place for place, column in drawn.items() if column.status == severity]
        mark = {
            "x": marked,
            "y": [scale.top] * len(marked),
            "text": text.MARKS[severity],
            "hoverinfo": "skip",
        }
        style = {"mode": "text", "textposition": "top center", "textfont": {"color": color, "size": 13}}
        traces.append(mark | style | {"type": "scatter", "cliponaxis": False, "name": severity})
    # One unseen point a layer takes the hover and the click, however small its marks are.
    traces.append(
        {
            "type": "scatter",
            "x": list(drawn),
            "y": [(scale.top + scale.bottom) / 2] * len(drawn),
            "customdata": [column.index for column in drawn.values()],
            "hovertext": [_hover(report, column) for column in drawn.values()],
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
    xaxis, yaxis = xaxis | axes.titled("Layer"), axes.axis(scale) | axes.titled(title)
    figure = axes.figure(
        traces, xaxis, yaxis, hovermode="x", hoverdistance=-1, margin=axes.MARGIN | {"t": 16}
    )
    # The view knows its width, and so chooses which of these fit.
    named = {(step.layer, step.call): step for step in report.steps}
    return figure | {"labels": [_labels(named[key]) for key in keys]}


def _labels(step: Step) -> list[str]:
    """The section of "encoder.block.6.attention.q" is "encoder.block.6"."""
    section = re.match(r"(.*?\.)??\d+(?=\.|$)|[^.]*", step.layer)
    labels = words.title(step), text.name(step), section[0] if section and step.layer else "(model)"
    return list(map(words.for_plotly, labels))
