"""Figures over time as an SVG, for a notebook that is opened with no kernel."""

import html
from typing import Any

from gradlab.report import figure as svg
from gradlab.report import notation
from gradlab.ui.drawing import axes
from gradlab.ui.drawing.axes import Figure

_HEIGHT, _FOOT = 150, 34


def picture(figures: list[Figure], titles: list[str]) -> str:
    top, parts = 0, []
    for figure, title in zip(figures, titles, strict=True):
        height = figure.get("height", _HEIGHT)
        parts.append(f'<g transform="translate(0 {top})">{_panel(figure, title, height - _FOOT)}</g>')
        top += height
    return svg.document("".join(parts), top, "The training run, step by step")


def _panel(figure: Figure, title: str, bottom: float) -> str:
    layout, left = figure["layout"], max(svg.LEFT, figure["layout"]["margin"]["l"])
    heights = [y for trace in figure["data"] for y in trace["y"] if y is not None] or [0]
    (first, last), (low, high) = (
        layout["xaxis"]["range"],
        layout["yaxis"].get("range", (min(heights), max(heights))),
    )

    def x(step: float) -> float:
        return left + (svg.RIGHT - left) * (step - first) / (last - first)

    def y(height: float) -> float:
        return bottom - (bottom - 22) * (height - low) / ((high - low) or 1)

    ticks = zip(layout["yaxis"].get("tickvals", ()), layout["yaxis"].get("ticktext", ()), strict=True)
    parts = [f'<g font-weight="bold">{svg.label(left, 8, title)}</g>']
    for height, words in list(ticks) or [(value, notation.number(value)) for value in (low, high)]:
        parts.append(svg.label(left - 6, y(height), html.unescape(words), "end"))
    for step in sorted({round(share * last / 1.01) for share in (0, 0.25, 0.5, 0.75, 1)}):
        parts.append(svg.label(x(step), bottom + 12, f"{step:,}", "middle"))
    for trace in figure["data"]:
        if trace["type"] == "heatmap":
            parts += _cells(trace, x, y)
        else:
            pairs = zip(trace["x"], trace["y"], strict=True)
            points = " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in pairs if value is not None)
            parts.append(f'<polyline points="{points}" fill="none" stroke="{svg.OWN}" stroke-width="1.5"/>')
    for shape in layout["shapes"]:
        colour = svg.FAULT if shape["line"]["color"] == axes.ERROR else svg.INHERITED
        parts.append(svg.box(x(shape["x0"]) - 1, 2, 20, bottom, colour, 1))
    return "".join(parts)


def _cells(trace: dict[str, Any], x: Any, y: Any) -> list[str]:
    edges, low, high = list(map(x, trace["x"])), trace.get("zmin", 0), trace.get("zmax", 1)
    colour = svg.OWN if "zmin" in trace else svg.FAULT
    return [
        svg.box(
            left, right - left, y(row - 0.5), y(row + 0.45), colour, 0.1 + 0.9 * (value - low) / (high - low)
        )
        for row, values in enumerate(trace["z"])
        for left, right, value in zip(edges, edges[1:], values, strict=False)
        if value is not None
    ]
