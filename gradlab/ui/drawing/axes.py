"""What the plotly figures share. A colour such as "--gl-own" is a CSS variable, so it follows the theme."""

from collections.abc import Iterable, Sequence
from typing import Any

from gradlab.report.plot import LogScale

Figure = dict[str, Any]
TEXT, FAINT, GRID = "--gl-text", "--gl-faint", "--gl-grid"
OWN, INHERITED, ALLOWED = "--gl-own", "--gl-inherited", "--gl-allowed"
ERROR, WARNING, BEFORE = "--gl-error", "--gl-warning", "--gl-before"
# A log axis has no place for these, so each gets a lane and a marker of its own.
SYMBOLS = {"NaN": "x", "Inf": "triangle-up", "0": "circle-open"}
MARGIN = {"l": 72, "r": 8, "t": 8, "b": 34, "autoexpand": False}  # with room for the axes' titles


def figure(data: list[dict[str, Any]], xaxis: dict[str, Any], yaxis: dict[str, Any], **layout: Any) -> Figure:
    axis = {"gridcolor": GRID, "linecolor": GRID, "zeroline": False, "fixedrange": True, "automargin": False}
    legend = {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom", "itemwidth": 30}
    base = {
        "xaxis": axis | {"showgrid": False, "showline": True} | xaxis,
        "yaxis": axis | yaxis,
        "margin": MARGIN,
        "font": {"size": 11, "color": TEXT},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "hoverlabel": {
            "bgcolor": "--gl-paper",
            "bordercolor": FAINT,
            "font": {"color": TEXT},
            "align": "left",
        },
        "showlegend": False,
        "legend": legend,
    }
    return {"data": data, "layout": base | layout}


def titled(title: str) -> dict[str, Any]:
    return {"title": {"text": title, "standoff": 4, "font": {"size": 11, "color": FAINT}}}


def axis(scale: LogScale) -> dict[str, Any]:
    ticks = scale.ticks()
    return {"range": [scale.bottom, scale.top], "tickvals": list(ticks), "ticktext": list(ticks.values())}


def trace(
    scale: LogScale,
    x: Iterable[float],
    values: Sequence[float | None],
    color: str,
    symbol: str = "circle",
    size: float = 7,
    **style: Any,
) -> dict[str, Any]:
    lanes = [None if value is None else scale.lane_of(value) for value in values]
    symbols = [symbol if symbol == "star" else SYMBOLS.get(lane or "", symbol) for lane in lanes]
    sizes = [max(size, 9) if lane in ("NaN", "Inf") else size for lane in lanes]
    return {
        "type": "scatter",
        "x": list(x),
        "y": [None if value is None else scale.height(value) for value in values],
        "mode": "markers",
        "marker": {"color": color, "symbol": symbols, "size": sizes, "opacity": 1, "line": {"width": 0}},
        "hoverinfo": "skip",
        **style,
    }
