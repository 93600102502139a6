"""What the plotly figures share. A colour such as "--gl-own" is a CSS variable, so it follows the theme."""

import math
from collections.abc import Iterable
from typing import Any

Figure = dict[str, Any]
TEXT, FAINT, GRID = "--gl-text", "--gl-faint", "--gl-grid"
OWN, INHERITED, ALLOWED = "--gl-own", "--gl-inherited", "--gl-allowed"
ERROR, WARNING, BEFORE = "--gl-error", "--gl-warning", "--gl-before"
# A log axis has no place for these, so each gets a lane and a marker of its own.
SYMBOLS = {"NaN": "x", "Inf": "triangle-up", "0": "circle-open"}


def figure(data: list[dict[str, Any]], xaxis: dict[str, Any], yaxis: dict[str, Any], **layout: Any) -> Figure:
    axis = {"gridcolor": GRID, "linecolor": GRID, "zeroline": False, "fixedrange": True, "automargin": False}
    legend = {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom", "itemwidth": 30}
    base = {
        "xaxis": axis | {"showgrid": False, "showline": True} | xaxis,
        "yaxis": axis | yaxis,
        "margin": {"l": 46, "r": 8, "t": 6, "b": 20, "autoexpand": False},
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


def power(exponent: int) -> str:
    return f"{10.0**exponent:g}" if -2 <= exponent <= 3 else f"1e{exponent}"


class LogScale:
    """Heights are powers of ten, with a lane below them for zero, and lanes above for Inf and NaN."""

    def __init__(self, values: Iterable[float | None], zero: str) -> None:
        known = [value for value in values if value is not None]
        logs = [math.log10(value) for value in known if 0 < value < math.inf]
        self.high = math.ceil(max(logs, default=0))
        self.low = min(math.floor(min(logs, default=-8)), self.high - 2)
        self._lane = lane = (self.high - self.low) / 4.5
        self.lanes = {"0": self.low - lane}
        self._labels = {"0": zero}
        for label, test in (("Inf", math.isinf), ("NaN", math.isnan)):
            if any(map(test, known)):
                self.lanes[label] = self.high + lane * len(self.lanes)
        self.bottom, self.top = self.low - 1.5 * lane, max(self.high, *self.lanes.values()) + 0.4 * lane

    @staticmethod
    def lane_of(value: float) -> str | None:
        return "NaN" if math.isnan(value) else "Inf" if math.isinf(value) else None if value else "0"

    def height(self, value: float | None) -> float | None:
        if value is None:
            return None
        return self.lanes[lane] if (lane := self.lane_of(value)) else round(math.log10(value), 3)

    def axis(self) -> dict[str, Any]:
        ticks = range(self.high, self.low - 1, -math.ceil((self.high - self.low) / 4))
        return {
            "range": [self.bottom, self.top],
            "tickvals": [*ticks, *self.lanes.values()],
            "ticktext": [*map(power, ticks), *(self._labels.get(lane, lane) for lane in self.lanes)],
        }

    def trace(
        self,
        x: Iterable[float],
        values: list[float | None],
        color: str,
        symbol: str = "circle",
        size: float = 7,
        **style: Any,
    ) -> dict[str, Any]:
        lanes = [None if value is None else self.lane_of(value) for value in values]
        symbols = [SYMBOLS[lane] if lane else symbol for lane in lanes]
        sizes = [max(size, 9) if lane in ("NaN", "Inf") else size for lane in lanes]
        return {
            "type": "scatter",
            "x": list(x),
            "y": [self.height(value) for value in values],
            "mode": "markers",
            "marker": {"color": color, "symbol": symbols, "size": sizes, "opacity": 1, "line": {"width": 0}},
            "hoverinfo": "skip",
            **style,
        }
