"""The plots of a run over time: the Lab's Train, and a watch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gradlab.compare.comparer import Drift
from gradlab.report import notation, text
from gradlab.report.plot import LogScale
from gradlab.ui.drawing import axes, words
from gradlab.ui.drawing.axes import Figure
from gradlab.watch.figures import Sample
from gradlab.watch.log import Log

Item = TypeVar("Item")
Series = tuple[str, str, float, list[float]]  # its name, colour, width and values
_MOST_POINTS, _MOST_MARKERS, _MOST_LABELS = 300, 60, 40  # a page takes seconds to draw thousands
_WIDE = 100  # the largest loss over the smallest, from which its axis is logarithmic
_ROW = 15  # pixels for each layer


def thinned(items: Sequence[Item]) -> list[Item]:
    """Evenly spread, with the last."""
    stride = math.ceil(len(items) / _MOST_POINTS) or 1
    return [*items[:-1:stride], *items[-1:]]


def curves(x: list[int], title: str, series: list[Series], notes: list[str], kind: str) -> Figure:
    """`kind` is "loss", "size" or "error". A loss has a linear axis, unless that would hide its course."""
    every = [value for *_, values in series for value in values]
    is_wide = bool(every) and max(every) > _WIDE * min(every) > 0
    is_linear = kind == "loss" and not is_wide and all(map(math.isfinite, every))
    is_linear |= kind == "loss" and any(-math.inf < value < 0 for value in every)
    scale, traces = LogScale(map(abs, every), is_relative=kind == "error"), []
    for name, colour, width, values in series:
        trace = axes.trace(scale, x, list(map(abs, values)), colour, size=5 * (len(x) <= _MOST_MARKERS))
        trace |= {"name": name, "mode": "lines+markers", "line": {"color": colour, "width": width}}
        traces.append(trace | ({"y": [v if math.isfinite(v) else None for v in values]} if is_linear else {}))
    traces[-1] |= {"hoverinfo": "text", "hovertext": notes}
    yaxis = {"tickformat": ".4~g", "nticks": 5} if is_linear else axes.axis(scale)
    xaxis = {"tickformat": ",d"} | axes.titled("Step")
    return axes.figure(traces, xaxis, yaxis | axes.titled(title), hovermode="x", margin=axes.MARGIN)


def drift(points: Sequence[Drift]) -> list[Figure]:
    x, points = thinned(range(1, len(points) + 1)), thinned(points)
    losses = [
        f"step {step}: tested {notation.number(point.tested_loss, 5)}, "
        f"reference {notation.number(point.reference_loss, 5)}"
        for step, point in zip(x, points, strict=True)
    ]
    furthest = [max(point.by_parameter, key=point.by_parameter.__getitem__, default="") for point in points]
    gaps = [
        words.for_plotly(f"{notation.error(point.weights)}, most of it in {name}")
        for name, point in zip(furthest, points, strict=True)
    ]
    loss_gaps = [(point.tested_loss - point.reference_loss) / (point.reference_loss or 1) for point in points]
    both: list[Series] = [
        ("reference", axes.INHERITED, 5, [point.reference_loss for point in points]),
        ("tested", axes.OWN, 1.5, [point.tested_loss for point in points]),
    ]
    apart: list[Series] = [
        ("loss", axes.INHERITED, 1.5, loss_gaps),
        ("weights", axes.OWN, 1.5, [point.weights for point in points]),
    ]
    return [curves(x, "Loss", both, losses, "loss"), curves(x, "Difference", apart, gaps, "error")]


def _by_size(which: str, read: Callable[[Any], float]) -> Callable[[Sample], dict[str, float]]:
    return lambda sample: {layer: read(size) for layer, size in getattr(sample, which).items()}


# What each heat map shows, and how its values are written.
MAPS: dict[str, tuple[Callable[[Sample], dict[str, float]], Callable[[float], str]]] = {
    "Activation size": (
        _by_size("activations", lambda s: s.rms if s.headroom else math.inf),
        notation.number,
    ),
    "Gradient size": (_by_size("gradients", lambda s: s.rms if s.headroom else math.inf), notation.number),
    "Update / weight": (lambda sample: sample.updates, notation.error),
    "Range used": (
        _by_size("activations", lambda s: 1 / s.headroom if s.headroom else math.inf),
        notation.error,
    ),
    "Subnormal gradients": (_by_size("gradients", lambda s: s.underflow), notation.error),
}


def watch(log: Log, chosen: str) -> dict[str, Any]:
    """All that a watch's plot shows. Its figures share one axis of steps."""
    fault, latest = log.fault, list(log.pulses)
    earlier = [pulse for pulse in log.curve if not latest or pulse.step < latest[0].step]
    pulses, samples = thinned(earlier) + latest, list(log.history)
    if fault and fault.report and fault.report.steps and all(s.step != fault.step for s in samples):
        samples.append(Sample.of(fault.step, fault.report))
    events = [(step, f) for step, f in zip(log.found_at, log.findings, strict=True)]
    events += [(fault.step, fault.report.culprit)] if fault and fault.report and fault.report.culprit else []
    last = max([1, log.step, *(pulse.step for pulse in pulses)])

    def line(title: str, kind: str, pairs: list[tuple[int, float]]) -> Figure:
        notes = [f"step {step:,}: {notation.number(value)}" for step, value in pairs]
        series: Series = title, axes.OWN, 1.5, [value for _, value in pairs]
        return curves([step for step, _ in pairs], title, [series], notes, kind)

    figures = [
        line("Loss", "loss", [(pulse.step, pulse.loss) for pulse in pulses if pulse.loss is not None]),
        line("Gradient norm", "size", [(pulse.step, pulse.norm) for pulse in pulses]),
        _heat_map(thinned(samples), chosen, last),
    ]
    margin = max(figure["layout"]["margin"]["l"] for figure in figures)
    for figure in figures:
        layout = figure["layout"]
        layout["xaxis"]["range"] = [-0.01 * last, 1.01 * last]
        layout["margin"] = layout["margin"] | {"l": margin, "r": 84}
        layout["shapes"] = [_marker(step, finding.severity) for step, finding in events]
    findings = [
        {
            "step": step,
            "severity": finding.severity,
            "cause": f"Step {step:,}. {finding.place}: {finding.cause.replace('_', ' ')}",
            "source": finding.source,
            "text": f"{finding.evidence} {finding.fix}",
        }
        for step, finding in events
    ]
    return {"figures": figures, "findings": findings, "maps": list(MAPS), "map": chosen} | _state(log)


def _state(log: Log) -> dict[str, str]:
    if log.fault:
        return {"status": "error", "headline": str(log.fault).partition(". ")[0].rstrip(".") + "."}
    if not log.updates:
        return {"status": "idle", "headline": "No update yet."}
    found = text.plural(len(log.findings), "finding") if log.findings else "no finding"
    status = "warning" if log.findings else "clean"
    return {"status": status, "headline": f"{text.plural(log.updates, 'update')}, and {found}."}


def _marker(step: int, severity: str) -> dict[str, Any]:
    colour, dash = (axes.ERROR, "solid") if severity == "error" else (axes.WARNING, "dot")
    place = {"x0": step, "x1": step, "y0": 0, "y1": 1, "yref": "paper"}
    return place | {"type": "line", "line": {"color": colour, "width": 2, "dash": dash}}


def _heat_map(samples: list[Sample], chosen: str, last: int) -> Figure:
    """Each cell lasts from its sample's step to the next one's."""
    read, write = MAPS[chosen]
    columns = list(map(read, samples))
    layers = list(dict.fromkeys(layer for column in columns for layer in column))
    cells = [[column.get(layer) for column in columns] for layer in layers]
    logs = [[math.log10(v) if v and v < math.inf else None for v in row] for row in cells]
    known = [value for row in logs for value in row if value is not None]
    low = math.floor(min(known, default=-1))
    high = max(math.ceil(max(known, default=0)), low + 1)
    tens = list(range(high, low - 1, -math.ceil((high - low) / 3)))
    names = [words.for_plotly(layer or "(model)") for layer in layers]
    grid = {
        "type": "heatmap",
        "x": [*(sample.step for sample in samples), 1.01 * last],
        "y": list(range(len(layers))),
        "ygap": int(len(layers) <= _MOST_LABELS),
        "hoverongaps": False,
        "hoverinfo": "text",
        "hovertext": [
            [
                f"{name}, step {s.step:,}: {'–' if v is None else write(v)}"
                for s, v in zip(samples, row, strict=True)
            ]
            for name, row in zip(names, cells, strict=True)
        ],
    }
    bar = {
        "thickness": 10,
        "outlinewidth": 0,
        "tickvals": tens,
        "ticktext": [write(10.0**ten) for ten in tens],
    }
    sizes = {
        "z": logs,
        "zmin": low,
        "zmax": high,
        "colorscale": [[0, axes.GRID], [1, axes.OWN]],
        "colorbar": bar,
    }
    broken = [[None if v is None or math.isfinite(v) else 1 for v in row] for row in cells]
    faults = {"z": broken, "colorscale": [[0, axes.ERROR], [1, axes.ERROR]], "showscale": False}
    shown = list(range(0, len(layers), math.ceil(len(layers) / _MOST_LABELS) or 1))
    labels = [layers[n] or "(model)" for n in shown]
    labels = [label if len(label) <= 32 else f"…{label[-31:]}" for label in labels]
    yaxis = {"tickvals": shown, "ticktext": list(map(words.for_plotly, labels)), "showgrid": False}
    yaxis |= {"range": [max(len(layers), 1) - 0.5, -0.5]} | axes.titled("Layer")
    margin = axes.MARGIN | {"l": max(axes.MARGIN["l"], 30 + round(6.2 * max(map(len, labels), default=0)))}
    traces = [grid | sizes, *[grid | faults] * any(map(any, broken))] * bool(layers)
    figure = axes.figure(traces, {"tickformat": ",d"} | axes.titled("Step"), yaxis, margin=margin)
    return figure | {"height": 60 + _ROW * max(len(shown), 4)}
