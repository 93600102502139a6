"""A live picture of a training watch: each layer's figures, step by step, and the latest steps' gradients."""

import copy
import html
import math
import time
from collections.abc import Callable
from typing import Any

from plotly import graph_objects, subplots

from gradlab.watch import Watch
from gradlab.watch.figures import Sample, Size

_PAUSE = 0.5  # seconds between redraws, so that a quick loop does not flood the browser
_INK, _GRID, _FAULT, _CLEAR = "#7d8590", "rgba(128,128,128,0.2)", "#e5484d", "rgba(0,0,0,0)"
# From faint to strong, which reads on light and dark pages alike.
_BLUES, _REDS = ["rgba(59,130,246,0.1)", "rgb(59,130,246)"], ["rgba(229,72,77,0.08)", "rgb(229,72,77)"]


def _log(value: float, base: int) -> float | None:
    return math.log(value, base) if 0 < value < math.inf else None


# A title, whose tensor, its figure, and colours in which strong is trouble or large.
_PANELS: list[tuple[str, str, Callable[[Size], float | None], list[str]]] = [
    ("Activation size (log₁₀ rms)", "activations", lambda size: _log(size.rms, 10), _BLUES),
    ("Gradient size (log₁₀ rms)", "gradients", lambda size: _log(size.rms, 10), _BLUES),
    (
        "Doublings left before overflow",
        "activations",
        lambda size: _log(max(size.headroom, 1), 2),
        _REDS[::-1],
    ),
    ("Gradient that is subnormal (%)", "gradients", lambda size: 100 * size.underflow, _REDS),
]
_LINES = {"peak": "Largest output, in the latest steps", "norm": "Gradient norm, in the latest steps"}


def plot_watch(watch: Watch) -> Any:
    """A plotly widget that follows `watch`. Display it before the loop starts."""
    widget, drawn = graph_objects.FigureWidget(_grid()), -math.inf

    def redraw(final: bool) -> None:
        nonlocal drawn
        if watch.pulses and (final or time.monotonic() - drawn > _PAUSE):
            with widget.batch_update():
                _draw(widget, watch)
            if final:  # what a reloaded page starts from
                widget._widget_data, widget._widget_layout = copy.deepcopy((widget._data, widget._layout))
            drawn = time.monotonic()

    watch.log.listeners.append(redraw)
    redraw(final=True)
    return widget


def _grid() -> Any:
    titles = [title for title, *_ in _PANELS] + list(_LINES.values())
    grid = subplots.make_subplots(
        3, 2, subplot_titles=titles, row_heights=[3, 3, 2], vertical_spacing=0.13, horizontal_spacing=0.14
    )
    for index, (*_, colours) in enumerate(_PANELS):
        row, column = divmod(index, 2)
        bar = {"x": (0.43, 1.0)[column], "y": (0.86, 0.455)[row], "len": 0.31, "thickness": 10}
        hover = "layer %{y}, step %{x}: %{z:.3g}<extra></extra>"
        style = {"colorscale": colours, "colorbar": bar, "hovertemplate": hover, "hoverongaps": False}
        grid.add_heatmap(**style, row=row + 1, col=column + 1)
        grid.update_yaxes(type="category", autorange="reversed", showgrid=False, row=row + 1, col=column + 1)
        grid.update_xaxes(type="category", nticks=8, tickangle=0, showgrid=False, row=row + 1, col=column + 1)
    grid.update_traces(zmin=0, zmax=16, row=2).update_traces(zmax=100, row=2, col=2)
    for column in (1, 2):
        grid.add_scatter(mode="lines", line_color=_BLUES[1], name="", row=3, col=column)
    grid.update_xaxes(title="step", row=3).update_yaxes(type="log", exponentformat="e", row=3)
    grid.update_xaxes(gridcolor=_GRID, zeroline=False).update_yaxes(gridcolor=_GRID, automargin=True)
    grid.update_annotations(font_size=13)
    margin = {"l": 10, "r": 10, "t": 30, "b": 40}
    inks = {"paper_bgcolor": _CLEAR, "plot_bgcolor": _CLEAR, "font_color": _INK}
    return grid.update_layout(template="none", height=600, margin=margin, showlegend=False, **inks)


def _draw(widget: Any, watch: Watch) -> None:
    samples, fault = list(watch.history), watch.fault
    if fault and fault.report and fault.report.steps and all(sample.step != fault.step for sample in samples):
        samples.append(Sample.of(fault.step, fault.report))
    layers = list(dict.fromkeys(layer for sample in samples for layer in sample.activations))
    for trace, (_, tensor, read, _) in zip(widget.data, _PANELS, strict=False):
        sizes = [getattr(sample, tensor) for sample in samples]
        trace.x = [sample.step for sample in samples]
        trace.y = [html.escape(layer or "model", quote=False) for layer in layers]
        trace.z = [[read(size[layer]) if layer in size else None for size in sizes] for layer in layers]
    for trace, figure in zip(widget.data[len(_PANELS) :], _LINES, strict=True):
        trace.x = [pulse.step for pulse in watch.pulses]
        trace.y = [it if math.isfinite(it := getattr(pulse, figure)) else None for pulse in watch.pulses]
    if fault:
        steps = [sample.step for sample in samples]
        column = steps.index(fault.step) if fault.step in steps else None
        spans = [(column - 0.5, column + 0.5)] * len(_PANELS) if column is not None else [None] * len(_PANELS)
        widget.layout.shapes = [
            {
                "type": "rect",
                "x0": span[0],
                "x1": span[1],
                "y0": 0,
                "y1": 1,
                "line": {"color": _FAULT, "width": 2},
            }
            | {"xref": trace.xaxis, "yref": f"{trace.yaxis} domain"}
            for trace, span in zip(
                widget.data, [*spans, *[(fault.step, fault.step)] * len(_LINES)], strict=True
            )
            if span
        ]
        widget.layout.title = {
            "text": f"✖ Stopped at step {fault.step}",
            "font": {"color": _FAULT, "size": 14},
            "x": 0,
        }
        widget.layout.margin.t = 60
