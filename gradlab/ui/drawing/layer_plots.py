"""The two plots by layer, activations and gradients, and the two plots of training."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradlab.diagnose.budget import LIMIT
from gradlab.diagnose.comparer import Drift
from gradlab.trace import Report, Step
from gradlab.trace.steps import TensorStats
from gradlab.trace.text import MARKS
from gradlab.ui.drawing import axes, words
from gradlab.ui.drawing.axes import Figure, LogScale
from gradlab.ui.state.cursor import Place

Pick = Callable[[Step], TensorStats | None]
Column = list[TensorStats | None]
_FEWEST_COLUMNS = 5


def columns(report: Report) -> dict[tuple[str, int], int]:
    """A layer's place along both plots."""
    keys = dict.fromkeys((step.layer, step.call) for step in report.steps)
    return {key: index for index, key in enumerate(keys)}


def _worst(*roles: str) -> Pick:
    def pick(step: Step) -> TensorStats | None:
        found = (it for it in step.tensors if it.role in roles)
        return max(found, key=lambda it: it.score or 0.0, default=None)

    return pick


_SERIES: dict[str, list[tuple[str, Pick]]] = {
    "forward": [("circle", _worst("output")), ("square", _worst("buffer"))],
    "backward": [("circle", _worst("input_grad")), ("diamond", _worst("param_grad"))],
}


def _error(tensor: TensorStats | None, which: str) -> float | None:
    """A report says Inf for any disagreement about NaN or Inf. The values tell which it was."""
    if tensor is None:
        return None
    value = getattr(tensor, which)
    if which == "own" and value == 0 and tensor.inherited == math.inf:
        return None  # nothing finite was left to compare, which is no exact match
    if value == math.inf and (tensor.tested.nans or (tensor.reference and tensor.reference.nans)):
        return math.nan
    return value


def _allowed(tensor: TensorStats | None) -> float | None:
    # A gradient that is zero in exact arithmetic has a vast relative budget, which would flatten the rest.
    return min(LIMIT * tensor.budget, 10.0) if tensor and tensor.budget else None


def _size(tensor: TensorStats | None, side: str) -> float | None:
    if (summary := getattr(tensor, side, None)) is None:
        return None
    return math.nan if summary.nans else math.inf if summary.infs else summary.rms


def _hover(report: Report, step: Step | None) -> str:
    if step is None:
        return ""
    causes = [f"{MARKS[it.severity]} {it.cause}" for it in report.findings_at(step)]
    tensors = [
        f"{it.name}: own {words.error(it.own)}, inherited {words.error(it.inherited)}, "
        f"size {words.number(_size(it, 'tested'))}"
        for it in step.tensors[:4]
    ]
    return "<br>".join(map(words.for_plotly, [words.title(step), *causes, *tensors]))


def _error_traces(
    now: list[Column], before: Column, x: list[list[float]], symbols: list[str], size: float
) -> tuple[LogScale, list[Any]]:
    own, inherited = (
        [[_error(it, which) for it in column] for column in now] for which in ("own", "inherited")
    )
    allowed = [[_allowed(it) for it in column] for column in now]
    old = [_error(it, "total") for it in before]
    scale = LogScale([it for column in (*own, *inherited, *allowed, old) for it in column], "exact")
    traces = []
    for i, column in enumerate(allowed):
        tops = [None if it is None else round(math.log10(it) - scale.bottom, 3) for it in column]
        widths = [0.84 if not i and position == int(position) else 0.42 for position in x[i]]
        bar = {"x": x[i], "y": tops, "base": scale.bottom, "width": widths, "hoverinfo": "skip"}
        traces.append(bar | {"type": "bar", "marker": {"color": axes.ALLOWED, "line": {"width": 0}}})
    traces.append(_previous(scale, x[0], old, size))
    for i, symbol in enumerate(symbols):
        line = {} if i else {"mode": "lines+markers", "line": {"color": axes.INHERITED, "width": 1.5}}
        traces.append(
            scale.trace(x[i], inherited[i], axes.INHERITED, symbol, size * 0.7, name="inherited", **line)
        )
    traces += [
        scale.trace(x[i], own[i], axes.OWN, it, size * 1.2, name="own") for i, it in enumerate(symbols)
    ]
    return scale, traces


def _size_traces(
    now: list[Column], before: Column, x: list[list[float]], symbols: list[str], size: float
) -> tuple[LogScale, list[Any]]:
    tested = [[_size(it, "tested") for it in column] for column in now]
    reference = [[_size(it, "reference") for it in column] for column in now]
    old = [_size(it, "tested") for it in before]
    scale = LogScale([it for column in (*tested, *reference, old) for it in column], "zero")
    traces = [_previous(scale, x[0], old, size)]
    for i, symbol in enumerate(symbols):
        line = {} if i else {"mode": "lines+markers", "line": {"color": axes.INHERITED, "width": 1.5}}
        traces.append(
            scale.trace(x[i], reference[i], axes.INHERITED, symbol, size * 1.6, name="reference", **line)
        )
        traces.append(scale.trace(x[i], tested[i], axes.OWN, symbol, size, name="tested"))
    return scale, traces


def _previous(scale: LogScale, x: list[float], values: list[float | None], size: float) -> dict[str, Any]:
    line = {"color": axes.FAINT, "width": 1.5, "dash": "dot"}
    return scale.trace(
        x, values, axes.FAINT, size=size * 0.6, mode="lines+markers", line=line, opacity=0.6, name="before"
    )


def by_layer(report: Report, previous: Mapping[Place, Step], phase: str, plot: str) -> Figure:
    keys = list(columns(report))
    indices = {(it.layer, it.call): index for index, it in enumerate(report.steps) if it.phase == phase}
    steps = [report.steps[indices[key]] if key in indices else None for key in keys]
    symbols, picks = zip(*_SERIES[phase], strict=True)
    now = [[pick(step) if step else None for step in steps] for pick in picks]
    before = [picks[0](old) if (old := previous.get((*key, phase))) else None for key in keys]
    shifts = [0.21 if first and second else 0 for first, second in zip(*now, strict=True)]
    x = [[index + sign * shift for index, shift in enumerate(shifts)] for sign in (-1, 1)]
    draw = _size_traces if plot == "size" else _error_traces
    scale, traces = draw(now, before, x, list(symbols), 7 if len(keys) <= 60 else 4)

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
    drawn = axes.figure(
        traces, xaxis, scale.axis(), hovermode="x", hoverdistance=-1, barmode="overlay", margin=margin
    )
    # The view knows its width, and so chooses which of these fit.
    named = {(step.layer, step.call): step for step in report.steps}
    return drawn | {"labels": [_labels(named[key]) for key in keys]}


def _labels(step: Step) -> list[str]:
    """The section of "encoder.block.6.attention.q" is "encoder.block.6"."""
    section = re.match(r"(.*?\.)??\d+(?=\.|$)|[^.]*", step.layer)
    labels = words.title(step), words.name(step), section[0] if section else ""
    return list(map(words.for_plotly, labels))


def drift(points: Sequence[Drift]) -> list[Figure]:
    x = list(range(1, len(points) + 1))

    def curves(zero: str, *series: tuple[str, str, float, list[float]], notes: list[str]) -> Figure:
        sizes: list[list[float | None]] = [[abs(it) for it in values] for *_, values in series]
        scale = LogScale([it for values in sizes for it in values], zero)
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
    furthest = [max(it.by_parameter, key=it.by_parameter.__getitem__, default="") for it in points]
    gaps = [
        words.for_plotly(f"{name}: {words.error(it.weights)}")
        for name, it in zip(furthest, points, strict=True)
    ]
    loss_gaps = [(it.tested_loss - it.reference_loss) / (it.reference_loss or 1) for it in points]
    return [
        curves(
            "zero",
            ("reference", axes.INHERITED, 5, [it.reference_loss for it in points]),
            ("tested", axes.OWN, 1.5, [it.tested_loss for it in points]),
            notes=losses,
        ),
        curves(
            "exact",
            ("loss", axes.INHERITED, 1.5, loss_gaps),
            ("weights", axes.OWN, 1.5, [it.weights for it in points]),
            notes=gaps,
        ),
    ]
