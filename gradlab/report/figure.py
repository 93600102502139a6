"""A report's plot as an SVG that needs no script."""

import math
from collections.abc import Callable
from html import escape

from gradlab.report import notation, plot, text
from gradlab.report.data import ReportData
from gradlab.report.plot import Column, LogScale

# Middle tones, which read on light and dark pages alike.
INK, OWN, INHERITED, ROUNDING, FAULT = "#7d8590", "#3b82f6", "#c2820a", "#2da44e", "#e5484d"
WIDTH, LEFT, RIGHT = 860, 84, 850
_LEGEND, _PANEL = 26, 208  # heights
_TOP, _BOTTOM = 30, 176  # of a panel's scale
_TITLES = {"forward": "Activations →", "backward": "← Gradients"}
Height = Callable[[float], float]


def quantity(report: ReportData) -> str:
    return "Root mean square" if report.checked else "Relative error"


def document(content: str, height: float, about: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img" '
        f'aria-label="{escape(about)}" font-family="sans-serif" font-size="12" fill="{INK}">{content}</svg>'
    )


def svg(report: ReportData) -> str:
    panels = {phase: columns for phase in _TITLES if any(columns := plot.panel(report, phase))}
    drawn = "".join(
        f'<g transform="translate(0 {_LEGEND + _PANEL * i})">{_panel(report, _TITLES[phase], columns)}</g>'
        for i, (phase, columns) in enumerate(panels.items())
    )
    content = _legend(report) + drawn if panels else ""
    return document(content, _LEGEND * bool(panels) + _PANEL * len(panels), f"{quantity(report)} by layer")


def label(x: float, y: float, words: str, anchor: str = "start", colour: str = INK) -> str:
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def box(x: float, width: float, top: float, bottom: float, colour: str, opacity: float) -> str:
    return (
        f'<rect x="{x:.1f}" width="{width:.2f}" y="{top:.1f}" height="{bottom - top:.1f}" '
        f'fill="{colour}" fill-opacity="{opacity:.2f}"/>'
    )


def _own(x: float, y: float, radius: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y}" r="{radius:.1f}" fill="{OWN}"/>'


def _inherited(x: float, y: float, radius: float) -> str:
    r = round(1.5 * radius, 1)
    return f'<path d="M{x - r:.1f} {y}l{r} -{r} {r} {r} -{r} {r}z" fill="none" stroke="{INHERITED}"/>'


def _legend(report: ReportData) -> str:
    marks = (
        label(655, 10, "✖ error", colour=FAULT) + label(710, 10, "! warning") + label(776, 10, "? not judged")
    )
    if report.checked:
        return _own(LEFT, 10, 4) + label(LEFT + 10, 10, "each layer's output, and its gradient") + marks
    star = plot.star_label(report)
    return "".join(
        [
            _own(LEFT, 10, 4) + label(LEFT + 10, 10, "own error"),
            _inherited(175, 10, 4) + label(187, 10, "inherited error"),
            box(290, 14, 3, 17, ROUNDING, 0.25) + label(310, 10, "allowed by rounding"),
            label(445, 10, "★", colour=FAULT) + label(460, 10, star) if star else "",
            marks,
        ]
    )


def _panel(report: ReportData, title: str, columns: list[Column | None]) -> str:
    names = ("size",) if report.checked else ("own", "inherited", "allowed")
    scale = LogScale(plot.values(columns, *names), is_relative=not report.checked)

    def place(height: float) -> float:
        return round(_BOTTOM + (_TOP - _BOTTOM) * (height - scale.bottom) / (scale.top - scale.bottom), 1)

    turned = label(-(_TOP + _BOTTOM) / 2, 6, quantity(report), "middle")
    parts = [f'<g font-weight="bold">{label(0, 6, title)}</g><g transform="rotate(-90)">{turned}</g>']
    for height, name in scale.ticks().items():
        y = place(height)
        parts += [box(LEFT, RIGHT - LEFT, y - 0.5, y + 0.5, INK, 0.2), label(LEFT - 8, y, name, "end")]

    width = (RIGHT - LEFT) / len(columns)
    drawn = {i: column for i, column in enumerate(columns) if column}
    parts += [
        _column(report, column, LEFT + i * width, width, lambda value: place(scale.height(value)))
        for i, column in drawn.items()
    ]
    labels = {i: name if len(name := text.name(c.step)) <= 20 else f"{name[:19]}…" for i, c in drawn.items()}
    room = 7 * max(map(len, labels.values())) + 10
    for i in list(labels)[:: math.ceil(room / width)]:
        half = 3.5 * len(labels[i])
        middle = min(max(LEFT + (i + 0.5) * width, half), WIDTH - half)
        parts.append(label(middle, _BOTTOM + 12, labels[i], "middle"))
    return "".join(parts)


def _column(report: ReportData, column: Column, left: float, width: float, height: Height) -> str:
    middle, hint = left + width / 2, f"{text.name(column.step)} ({column.step.kind})"
    parts = [box(left, width, _TOP, _BOTTOM, FAULT, 0.15 * (column.status == "error"))]
    if column.status != "clean":
        colour = FAULT if column.status == "error" else INK
        parts.append(label(middle, _TOP - 9, text.MARKS[column.status], "middle", colour))
    points = [point for point in column.points if point]
    for index, point in enumerate(points):
        share = width / len(points)
        x, radius = left + (index + 0.5) * share, min(max(share / 3, 1.3), 4)
        if report.checked:
            hint += f", size {notation.number(point.size)}"
            marks = [(point.size, _own)]
        else:
            hint += f", own {notation.error(point.own)}, inherited {notation.error(point.inherited)}"
            marks = [(point.inherited, _inherited), (point.own, _own)]
            if point.allowed:
                parts.append(box(x - share / 2, share, height(point.allowed), _BOTTOM, ROUNDING, 0.18))
        parts += [mark(x, height(value), radius) for value, mark in marks if value is not None]
    if column.fault is not None:
        parts.append(f'<g font-size="16">{label(middle, height(column.fault) + 1, "★", "middle", FAULT)}</g>')
    return f"<g><title>{escape(hint)}</title>{''.join(parts)}</g>"
