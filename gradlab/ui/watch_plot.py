"""A live picture of a training watch: each layer's figures, step by step."""

import html
import math
import time
from collections.abc import Callable
from typing import Any

from plotly import graph_objects, subplots

from gradlab.watch import Watch
from gradlab.watch.figures import Size

_PAUSE = 0.5  # seconds between redraws, so that a quick loop does not flood the browser


def _log(value: float, base: int) -> float | None:
    return math.log(value, base) if 0 < value < math.inf else None


# A title, whose tensor, its figure, and colours in which dark is trouble or large.
_PANELS: list[tuple[str, str, Callable[[Size], float | None], str]] = [
    ("Activation size (log₁₀ rms)", "activations", lambda size: _log(size.rms, 10), "Blues"),
    ("Gradient size (log₁₀ rms)", "gradients", lambda size: _log(size.rms, 10), "Blues"),
    ("Doublings left before overflow", "activations", lambda size: _log(max(size.headroom, 1), 2), "Reds_r"),
    ("Gradient that is subnormal (%)", "gradients", lambda size: 100 * size.underflow, "Reds"),
]


def plot_watch(watch: Watch) -> Any:
    """A plotly widget that follows `watch`. Display it before the loop starts."""
    titles = [title for title, *_ in _PANELS]
    grid = subplots.make_subplots(
        2, 2, shared_xaxes=True, shared_yaxes=True, subplot_titles=titles, vertical_spacing=0.14
    )
    for index, (*_, colours) in enumerate(_PANELS):
        row, column = divmod(index, 2)
        bar = {"x": (0.45, 1.0)[column], "y": (0.79, 0.21)[row], "len": 0.46, "thickness": 10}
        hover = "layer %{y}, step %{x}: %{z:.3g}<extra></extra>"
        grid.add_heatmap(
            colorscale=colours,
            colorbar=bar,
            hovertemplate=hover,
            hoverongaps=False,
            row=row + 1,
            col=column + 1,
        )
    grid.update_traces(zmin=0, zmax=16, row=2).update_traces(zmax=100, row=2, col=2).update_xaxes(
        title="step", row=2
    )
    grid.update_yaxes(type="category", autorange="reversed").update_annotations(font_size=13)
    grid.update_layout(template="plotly_white", height=480, margin={"l": 10, "r": 10, "t": 30, "b": 10})
    widget, drawn = graph_objects.FigureWidget(grid), -math.inf

    def redraw(final: bool) -> None:
        nonlocal drawn
        if not watch.history or (not final and time.monotonic() - drawn < _PAUSE):
            return
        drawn, layers = time.monotonic(), list(watch.history[-1].activations)
        with widget.batch_update():
            for trace, (_, tensor, read, _) in zip(widget.data, _PANELS, strict=True):
                sizes = [getattr(sample, tensor) for sample in watch.history]
                trace.x = [sample.step for sample in watch.history]
                trace.y = [html.escape(layer or "model", quote=False) for layer in layers]
                trace.z = [[read(it[layer]) if layer in it else None for it in sizes] for layer in layers]

    watch.listeners.append(redraw)
    redraw(final=True)
    return widget
