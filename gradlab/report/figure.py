"""The discrepancy by layer, or for a check the size of the values, as an SVG that needs no script."""

import math
from dataclasses import dataclass
from html import escape

from gradlab.report import text
from gradlab.report.data import ReportData
from gradlab.report.steps import Step

# Middle tones, which read on light and dark pages alike.
INK, OWN, INHERITED, ROUNDING, FAULT = "#7d8590", "#3b82f6", "#c2820a", "#2da44e", "#e5484d"
WIDTH, LEFT, RIGHT = 860, 62, 850
LEGEND, PANEL = 26, 208  # heights
NONFINITE, TOP, BOTTOM, EXACT = 32, 52, 152, 170  # rows of a panel


@dataclass(frozen=True)
class Axis:
    """A log axis, with a row above it for NaN and Inf and one below for an exact match."""

    low: int
    high: int

    def __call__(self, value: float) -> float:
        if not math.isfinite(value):
            return NONFINITE
        if value <= 0:
            return EXACT
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return round(BOTTOM + (TOP - BOTTOM) * min(max(share, 0), 1), 1)


def quantity(report: ReportData) -> str:
    return "Root mean square" if report.checked else "Relative error"


def svg(report: ReportData) -> str:
    forward = [step for step in report.steps if step.phase == "forward"]
    backward = [step for step in reversed(report.steps) if step.phase == "backward"]
    panels = [it for it in [("activations →", forward), ("← gradients", backward)] if it[1]]
    axis, height = _axis(report), LEGEND + PANEL * len(panels)
    drawn = "".join(
        f'<g transform="translate(0 {LEGEND + PANEL * i})">{_panel(report, title, steps, axis)}</g>'
        for i, (title, steps) in enumerate(panels)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img" '
        f'aria-label="{quantity(report)} by layer" font-family="sans-serif" font-size="12" fill="{INK}">'
        f"{_legend(report)}{drawn}</svg>"
    )


def _axis(report: ReportData) -> Axis:
    worst = [tensor for step in report.steps if (tensor := step.worst)]
    values = [value for it in worst for value in (it.own, it.inherited, it.allowed or 0)]
    values = [it.tested.rms for it in worst] if report.checked else values
    decades = [math.log10(value) for value in values if value and 0 < value < math.inf] or [-7.5]
    low = min(max(math.floor(min(decades)), -18), 0)
    return Axis(low, max(min(math.ceil(max(decades)), 6), low + 2))


def _label(x: float, y: float, words: str, anchor: str = "start", colour: str = INK) -> str:
    return f'<text x="{x:.1f}" y="{y + 4}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def _box(x: float, width: float, top: float, bottom: float, colour: str, opacity: float) -> str:
    return (
        f'<rect x="{x:.1f}" width="{width:.2f}" y="{top}" height="{bottom - top:.1f}" '
        f'fill="{colour}" fill-opacity="{opacity}"/>'
    )


def _own(x: float, y: float, radius: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y}" r="{radius:.1f}" fill="{OWN}"/>'


def _inherited(x: float, y: float, radius: float) -> str:
    r = round(1.5 * radius, 1)
    return f'<path d="M{x - r:.1f} {y}l{r} -{r} {r} {r} -{r} {r}z" fill="none" stroke="{INHERITED}"/>'


def _legend(report: ReportData) -> str:
    if report.checked:
        fault = _label(565, 10, "✖", colour=FAULT) + _label(580, 10, "fault") + _label(630, 10, "! warning")
        return (
            _own(LEFT, 10, 4)
            + _label(LEFT + 10, 10, "Root mean square of each layer's output, and of its gradient")
            + fault
        )
    return "".join(
        [
            _label(LEFT, 10, "Relative error:"),
            _own(175, 10, 4) + _label(185, 10, "the layer's own"),
            _inherited(305, 10, 4) + _label(317, 10, "inherited"),
            _box(395, 14, 3, 17, ROUNDING, 0.25) + _label(415, 10, "what rounding allows"),
            _label(565, 10, "✖", colour=FAULT) + _label(580, 10, "fault"),
            _label(630, 10, "! warning") + _label(710, 10, "? not judged"),
        ]
    )


def _panel(report: ReportData, title: str, steps: list[Step], axis: Axis) -> str:
    decades = range(axis.high, axis.low - 1, -math.ceil((axis.high - axis.low) / 5))
    rows = {"NaN/Inf": NONFINITE, **{f"1e{decade}": axis(10.0**decade) for decade in decades}}
    rows["zero" if report.checked else "exact"] = EXACT
    parts = [f'<g font-weight="bold">{_label(0, 6, title)}</g>']
    for name, y in rows.items():
        parts += [_box(LEFT, RIGHT - LEFT, y - 0.5, y + 0.5, INK, 0.2), _label(LEFT - 8, y, name, "end")]

    width = (RIGHT - LEFT) / len(steps)
    parts += [_column(report, step, LEFT + i * width, width, axis) for i, step in enumerate(steps)]
    names = [name if len(name := text.name(step)) <= 20 else f"{name[:19]}…" for step in steps]
    room = 7 * max(map(len, names)) + 10
    for i in range(0, len(steps), math.ceil(room / width)):
        half = 3.5 * len(names[i])
        middle = min(max(LEFT + (i + 0.5) * width, half), WIDTH - half)
        parts.append(_label(middle, EXACT + 18, names[i], "middle"))
    return "".join(parts)


def _column(report: ReportData, step: Step, left: float, width: float, axis: Axis) -> str:
    status, tensor = report.status(step), step.worst
    middle, radius = left + width / 2, min(max(width / 3, 1.3), 4)
    hint = f"{text.name(step)} ({step.kind})"
    parts = [_box(left, width, NONFINITE - 8, EXACT + 8, FAULT, 0.15 if status == "error" else 0)]
    if status != "clean":
        colour = FAULT if status == "error" else INK
        parts.append(_label(middle, NONFINITE - 15, text.MARKS[status], "middle", colour))
    if tensor and report.checked:
        size = math.inf if tensor.tested.nans or tensor.tested.infs else tensor.tested.rms
        hint += f", {tensor.name}: {text.figure(size)}"
        parts.append(_own(middle, axis(size), radius))
    elif tensor:
        hint += f", {tensor.name}: own {text.figure(tensor.own)}, inherited {text.figure(tensor.inherited)}"
        if tensor.budget and math.isfinite(tensor.budget):
            parts.append(_box(left, width, axis(tensor.allowed or 0), EXACT + 8, ROUNDING, 0.18))
        for value, mark in [(tensor.inherited, _inherited), (tensor.own, _own)]:
            if value is not None:
                parts.append(mark(middle, axis(value), radius))
    return f"<g><title>{escape(hint)}</title>{''.join(parts)}</g>"
