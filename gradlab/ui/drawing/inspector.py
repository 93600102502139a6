"""The step under the cursor: its figures, values, error map, worst elements and ops."""

import math
from typing import Any

import numpy as np

from gradlab.backend.dtypes import as_dtype, is_float, limits
from gradlab.report import Finding, Report, Step, notation, plot, text
from gradlab.report.steps import Element, OpStats, Summary, TensorStats
from gradlab.ui.drawing import axes, marks, words
from gradlab.ui.drawing.axes import Figure
from gradlab.ui.state.cursor import Cursor

_NEAR = 16  # binades: a limit further than this from the values would squeeze them out of sight
_MOST_OPS = 200
_NOTABLE_GAIN = 4
_DECADE = math.log10(2)


def inspect(cursor: Cursor, selected: str | None = None) -> dict[str, Any] | None:
    if (step := cursor.step) is None:
        return None
    report, tensor = cursor.report, cursor.tensor
    first = max(0, (cursor.op or 0) - _MOST_OPS // 2)
    drawn = {
        "index": cursor.index,
        "title": words.title(step),
        "phase": step.phase,
        "dtype": step.dtype,
        "twin": None if step.twin in (None, step.layer) else step.twin or "(model)",
        "status": marks.status(report, step),
        "remark": _remark(report, step, selected),
        "findings": [_finding(finding, finding is report.culprit) for finding in report.findings_at(step)],
        "tensors": [[tensor.name, words.tensor(tensor)] for tensor in step.tensors],
        "ops": [_op(index, op) for index, op in list(enumerate(cursor.ops))[first : first + _MOST_OPS]],
        "op": cursor.op,
    }
    if tensor is None:
        return drawn
    return drawn | {
        "tensor": tensor.name,
        "compared": not report.checked,
        "facts": _facts(report, step, tensor),
        "sides": words.sides(report),
        "counts": _counts(tensor),
        "histogram": histogram(tensor),
        "map": error_map(tensor, cursor.axes),
        "worst": [
            _element(element)
            for element in tensor.worst
            if element.tested != (element.reference if element.exact is None else element.exact)
        ],
    }


def without_a_step(layer: str) -> dict[str, Any]:
    return {
        "title": layer or "(model)",
        "status": "idle",
        "remark": "There is nothing to show: this layer did not run, changed nothing, or was left out.",
        "findings": [],
        "tensors": [],
        "ops": [],
    }


def _remark(report: Report, step: Step, selected: str | None) -> str | None:
    remarks = []
    if selected and selected != step.layer:
        remarks.append(f"`{selected}` only passes values along, so this is its layer `{step.layer}`.")
    if step.unjudged:
        remarks.append(f"This layer could not be judged, because {step.unjudged}.")
    elif marks.status(report, step) == "affected":
        remarks.append(
            f"This layer is correct, but its results are {text.off(marks.harm(step))}, as its inputs are."
        )
    return " ".join(remarks) or None


def _finding(finding: Finding, in_verdict: bool) -> dict[str, Any]:
    return {
        "severity": finding.severity,
        "cause": finding.cause.replace("_", " ") + (" (accepted)" if finding.accepted else ""),
        "text": "" if in_verdict else f"{finding.evidence} {finding.fix}",
        "source": finding.source,
        "traceback": finding.traceback,
    }


def _facts(report: Report, step: Step, tensor: TensorStats) -> list[list[str]]:
    """A label, a value, and what it means."""
    fault = plot.fault_of(report, step)
    point = plot.point(tensor, fault is not None)
    facts = [["shape", notation.shape(tensor.shape), ""]]
    if report.checked:
        return [*facts, ["size", notation.number(tensor.tested.rms), "root mean square"]]
    if fault is None:
        facts += [
            ["own error", notation.error(point.own), "what this layer adds"],
            ["allowed by rounding", notation.error(point.allowed), ""],
        ]
    elif 0 < fault < math.inf:
        facts.append(["fault", notation.error(fault), "the error that the finding describes"])
    first = step.phase == "forward" and step is report.steps[0]
    source = "from rounding the input and weights" if first else "from the layers before, and rounded weights"
    facts.append(["inherited error", notation.error(point.inherited), source])
    if _NOTABLE_GAIN <= (tensor.gain or 0) < math.inf:
        facts.append(["magnified", f"×{notation.number(tensor.gain, 2)}", "by this layer"])
    return facts


def _counts(tensor: TensorStats) -> list[list[str]]:
    """What a histogram of magnitudes cannot show."""
    size = math.prod(tensor.shape) or 1

    def described(summary: Summary) -> str:
        parts = [
            f"{count:,} {label}" for count, label in ((summary.nans, "NaN"), (summary.infs, "Inf")) if count
        ]
        parts += [f"{notation.number(100 * summary.zeros / size)}% zero"] * bool(summary.zeros)
        return ", ".join([f"max {notation.number(summary.largest)}"] * bool(summary.largest) + parts)

    sides = (("own", "tested", tensor.tested), ("inherited", "reference", tensor.reference))
    return [[color, f"{label}: {described(summary)}"] for color, label, summary in sides if summary]


def histogram(tensor: TensorStats) -> Figure | str:
    """Both sides' magnitudes, with the ranges that the tested dtype cannot hold shaded."""
    sides = [
        (side, color)
        for side, color in ((tensor.reference, axes.INHERITED), (tensor.tested, axes.OWN))
        if side and side.histogram
    ]
    if not sides:
        return (
            "This report keeps no histogram." if tensor.tested.largest else "No finite value other than zero."
        )
    low = min(side.lowest_exponent for side, _ in sides) - 1.0
    high = max(side.lowest_exponent + len(side.histogram) for side, _ in sides) + 1.0
    traces: list[dict[str, Any]] = []
    for summary, color in sides:
        start = summary.lowest_exponent
        # Square roots, so that a lone outlier shows beside the bulk. A diff's sides may differ in size.
        scale = math.prod(tensor.shape) / (
            sum(summary.histogram) + summary.zeros + summary.nans + summary.infs
        )
        heights = [0, *(round(math.sqrt(count * scale), 2) for count in summary.histogram), 0]
        style = {"fill": "tozeroy", "fillcolor": "--gl-own-wash"} if color == axes.OWN else {}
        line = {"shape": "hv", "color": color, "width": 1.5 if style else 3}
        x = [start, *range(start, start + len(summary.histogram) + 1)]
        traces.append(
            {"type": "scatter", "mode": "lines", "x": x, "y": heights, "line": line, "hoverinfo": "skip"}
            | style
        )

    shapes, notes = [], []
    if is_float(as_dtype(tensor.tested.dtype)):
        edge = limits(tensor.tested.dtype)
        tiny, normal, top = map(math.log2, (edge.smallest_subnormal, edge.smallest_normal, edge.largest))
        always = tensor.tested.dtype == "float16"
        zones = []
        if always or low - normal < _NEAR:
            low = min(low, tiny - 4)
            zones += [
                (low, tiny, "--gl-error-wash", "→ 0", "left"),
                (tiny, normal, "--gl-warning-wash", "", ""),
            ]
        if always or top - high < _NEAR:
            high = max(high, top + 4)
            zones.append((top, high, "--gl-error-wash", "→ Inf", "right"))
        for x0, x1, color, label, side in zones:
            box = {"x0": x0, "x1": x1, "y0": 0, "y1": 1, "yref": "paper", "layer": "below"}
            shapes.append(box | {"type": "rect", "fillcolor": color, "line": {"width": 0}})
            place = {"x": int(side == "right"), "y": 1, "xref": "paper", "yref": "paper", "xanchor": side}
            notes += [place | {"text": label, "showarrow": False, "yanchor": "top"}] * bool(label)
    xaxis = {"range": [low, high], "tickangle": 0} | _ticks(low, high)
    margin = {"l": 12, "r": 14, "t": 2, "b": 18, "autoexpand": False}
    yaxis = {
        "visible": False,
        "range": [0, (1.25 if notes else 1.05) * max(max(trace["y"]) for trace in traces)],
    }
    return axes.figure(traces, xaxis, yaxis, shapes=shapes, annotations=notes, margin=margin, hovermode=False)


def _ticks(low: float, high: float) -> dict[str, Any]:
    """Between two powers of two: powers of ten, or of two where those would be too few."""
    first, last = math.ceil(low * _DECADE), math.floor(high * _DECADE)
    if last - first < 2:
        twos = range(math.ceil(low), math.floor(high) + 1, math.ceil((high - low) / 3))
        return {
            "tickvals": list(twos),
            "ticktext": [notation.number(2.0 ** min(two, 1023), 2) for two in twos],
        }
    tens = range(last, first - 1, -math.ceil((last - first) / 4))
    return {"tickvals": [ten / _DECADE for ten in tens], "ticktext": list(map(notation.power, tens))}


def error_map(tensor: TensorStats, chosen: tuple[int, int] | None) -> Figure | str:
    """The largest error in each cell, over all the axes that are not shown."""
    found = tensor.error_map
    if found is None or not found.shape:
        return "One number." if found else "This report has no map of this tensor."
    grid = np.reshape(found.values, found.shape)
    if not grid.any():
        return "No element differs from the replay."
    rank = grid.ndim
    if chosen is None or chosen[0] == chosen[1] or not all(0 <= axis < rank for axis in chosen):
        longest = sorted(np.argsort(grid.shape, kind="stable")[-2:].tolist())
        chosen = longest[0], longest[-1]
    rows, columns = chosen
    plane = np.moveaxis(grid, chosen, (0, 1)) if rank > 1 else grid[None]
    plane = plane.reshape(*plane.shape[:2], -1).max(axis=2)
    broken = ~np.isfinite(plane)

    largest = float(plane[~broken].max(initial=0))

    def axis_of(axis: int) -> dict[str, Any]:
        length = tensor.shape[axis]
        return {
            "tickvals": sorted({0, length // 2, length - 1}),
            "ticks": "",
            "ticklabeloverflow": "allow",
            "showgrid": False,
            "showline": False,
        }

    def cells(values: np.ndarray, hidden: np.ndarray, colors: list[str], hover: str) -> dict[str, Any]:
        height, width = found.cell[rows] if rank > 1 else 1, found.cell[columns]
        place = {
            "x0": (width - 1) / 2,
            "dx": width,
            "y0": (height - 1) / 2,
            "dy": height,
            "xgap": 1,
            "ygap": 1,
        }
        return place | {
            "type": "heatmap",
            "z": np.ma.masked_array(values, hidden).tolist(),
            "zmin": 0,
            "zmax": largest or 1,
            "colorscale": list(enumerate(colors)),
            "showscale": False,
            "hoverongaps": False,
            "hovertemplate": f"{hover}<extra></extra>",
        }

    traces = [cells(plane, broken, [axes.GRID, axes.OWN], "%{z:.2p}")]
    caption = [["own", f"own error up to {notation.error(largest)}"]] if largest else []
    if broken.any():
        crosses = {
            "text": np.where(broken, "×", "").tolist(),
            "texttemplate": "%{text}",
            "textfont": {"color": "--gl-paper", "size": 10},
        }
        traces.append(cells(np.ones(plane.shape), ~broken, [axes.ERROR] * 2, "NaN or Inf") | crosses)
        caption.append(["error", "× NaN or Inf"])
    margin = {"l": 32, "r": 12, "t": 6, "b": 18, "autoexpand": False}
    yaxis = axis_of(rows) | {"autorange": "reversed", "visible": rank > 1}
    drawn = axes.figure(traces, axis_of(columns), yaxis, margin=margin)
    return drawn | {"axes": [rows, columns], "shape": list(tensor.shape), "caption": caption}


def _element(element: Element) -> list[str]:
    """With enough digits to show where the values differ."""
    exact = element.reference if element.exact is None else element.exact
    differ = (
        digits
        for digits in range(4, 17)
        if notation.number(element.tested, digits) != notation.number(exact, digits)
    )
    digits = next(differ, 4)
    values = (element.tested, element.exact, element.reference)
    return [
        str(list(element.index)) if element.index else "–",
        *(notation.number(value, digits) for value in values),
    ]


def _op(index: int, op: OpStats) -> dict[str, Any]:
    sizes = [
        notation.number(op.largest),
        notation.number(op.exact_largest),
        f"{op.nonfinite:,}" if op.nonfinite else "",
    ]
    cells = [
        op.name,
        op.code,
        op.dtype,
        notation.shape(op.shape),
        *sizes,
        notation.error(op.error),
        op.source,
    ]
    return {"index": index, "guilty": op.guilty, "cells": cells}
