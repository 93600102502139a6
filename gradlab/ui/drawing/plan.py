"""The trade-off of a precision plan: its error against its memory."""

import math

from gradlab.repair import Plan
from gradlab.repair.memory import size_text
from gradlab.repair.tolerance import Point
from gradlab.ui.drawing import axes, words
from gradlab.ui.drawing.axes import Figure

_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3, "bytes": 1.0}


def _text(point: Point) -> str:
    first, *rest = [f"+ layer {layer}" if layer else "+ the whole model" for layer in point.added] or [
        "as it is"
    ]
    return f"{first} and {len(rest)} more" if rest else first


def tradeoff(plan: Plan) -> Figure:
    """One labelled point for each measured plan, and a line at the tolerance."""
    points, tolerance = plan.tradeoff, plan.tolerance or 0.0
    most = max(point.extra_bytes for point in points) or 1
    unit, size = next((unit, size) for unit, size in _UNITS.items() if most >= size)
    finite = [error for error in (tolerance, *(point.error for point in points)) if math.isfinite(error)]
    low, high = min(finite), max(finite)
    room = (high - low) or abs(high) or 1.0
    trace = {
        "type": "scatter",
        "mode": "lines+markers+text",
        "x": [point.extra_bytes / size for point in points],
        "y": [point.error if math.isfinite(point.error) else None for point in points],
        "text": [words.for_plotly(_text(point)) for point in points],
        "textposition": "top right",
        "line": {"color": axes.OWN, "width": 1.5},
        "marker": {"color": axes.OWN, "size": 7},
        "hoverinfo": "text",
        "hovertext": [
            words.for_plotly(f"{_text(point)}: error {point.error:.3g}, {size_text(point.extra_bytes)} more")
            for point in points
        ],
    }
    line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": tolerance, "y1": tolerance}
    return axes.figure(
        [trace],
        {"range": [-0.02 * most / size, 1.25 * most / size]} | axes.titled(f"More memory, in {unit}"),
        {"range": [low - room / 10, high + room / 5], "tickformat": ".3~g", "nticks": 5}
        | axes.titled("Error"),
        shapes=[line | {"line": {"color": axes.INHERITED, "width": 1.5, "dash": "dash"}}],
    )
