"""Find out why a step went wrong, by running it again."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.devices import as_device
from gradlab.backend.dtypes import float32, float64, is_float
from gradlab.frameworks.modules import main_dtype
from gradlab.frameworks.protocols import Framework, Tensor
from gradlab.frameworks.tree import leaves, named_arguments
from gradlab.kernels.layout import converted
from gradlab.report import Finding, Report
from gradlab.report.builder import build_report
from gradlab.report.text import percent
from gradlab.trace.call import LOSS
from gradlab.watch.fault import reason_of
from gradlab.watch.models import Models
from gradlab.watch.rerun import Rerun, Reruns

_OUTLYING = 10  # times the median row


@dataclass
class Diagnosis:
    report: Report | None = None
    rerun: Rerun | None = None
    saved: Rerun | None = None  # a file holds the call of one module
    is_reproduced: bool = False
    failure: str = ""  # why the step could not be run again


def diagnose(reruns: Reruns, nonfinite: bool) -> Diagnosis:
    """With `nonfinite`, each way to run the step is tried until one makes a NaN or Inf too."""
    best = Diagnosis()
    for rerun in reruns:
        try:
            report = rerun.compare()
            crash = next((finding for finding in report.findings if finding.cause == "crash"), None)
            failure = reason_of(crash.evidence) if crash else ""
        except Exception as error:
            failure = reason_of(error)
        if failure:
            best.failure = best.failure or failure
            continue
        saved = rerun if rerun.is_one_call else reruns.around(report.culprit)
        if not nonfinite or (report.culprit and _has_nonfinite(report)):
            return Diagnosis(_blaming_data(report, rerun), rerun, saved, is_reproduced=True)
        best = best if best.report else Diagnosis(report, rerun, saved)
    return best


def _has_nonfinite(report: Report) -> bool:
    """An infinite output alone may be a mask."""
    return any(
        tensor.tested.nans or (tensor.tested.infs and (step.phase == "backward" or not tensor.shape))
        for step in report.steps
        for tensor in step.tensors
    ) or (report.culprit is not None and report.culprit.cause == "overflow")


def _blaming_data(report: Report, rerun: Rerun) -> Report:
    """Where a layer is blamed only for receiving a NaN, say which tensor brought it."""
    culprit, framework = report.culprit, rerun.framework
    if culprit is None or culprit.cause not in ("unknown", "invalid_data"):
        return report
    inputs = leaves(named_arguments(*rerun.arguments), framework.tensor_type)
    suspects = [(f"The batch's `{name}`", tensor, rerun.first.site) for name, tensor in inputs.items()]
    if culprit.layer == LOSS:
        suspects += [("The target", *pair) for pair in rerun.targets]
    for what, tensor, site in suspects:
        if count := _count_invalid(framework, tensor):
            where = f" It is used in `{site.code}`." if site.code else ""
            evidence = f"{what} already holds {count} NaN or Inf among {math.prod(tensor.shape):,} values."
            fix = "Find where the data, or the code that prepares it, makes them. Drop or fill those samples."
            better = replace(
                culprit, cause="invalid_data", evidence=evidence + where, fix=fix, source=site.source or None
            )
            return replace(report, findings=[better if f is culprit else f for f in report.findings])
    return report


def _on_host(framework: Framework, tensor: Tensor) -> np.ndarray | None:
    array = framework.array(tensor)
    return converted(array, "cpu", float64) if array is not None and is_float(array.dtype) else None


def _count_invalid(framework: Framework, tensor: Tensor) -> int:
    values = _on_host(framework, tensor)
    is_mask = values is not None and ((values == 0) | (values == -math.inf)).all()
    return 0 if values is None or is_mask else int((~np.isfinite(values)).sum())


def bare_report(framework: Framework, models: Models, findings: list[Finding], **fields: Any) -> Report:
    """One with no layers in it."""
    model = next(iter(models.named_roots().values()), None)
    weights = [] if model is None else models.parts(model).weights
    device = as_device(weights[0].device) if weights else "cpu"
    dtype = (main_dtype(framework, model) if weights else None) or float32
    kinds = " and ".join(models.kinds) or "No model"
    return build_report(kinds, Config(device, dtype.name), Config("cpu", "float64"), [], findings, **fields)


def describe_spike(shares: dict[str, float], diagnosis: Diagnosis) -> str:
    """`shares` has each gradient's sum of squares."""
    largest = sorted(shares, key=lambda name: -shares[name])[:2]
    parts = [
        f"`{name}` accounts for {percent(shares[name] / (sum(shares.values()) or 1))}" for name in largest
    ]
    sentences = [f"{' and '.join(parts)} of the squared norm."]
    report, rerun = diagnosis.report, diagnosis.saved
    if report and report.ok and (report.whole.gradients or 0.0) < 0.5:
        sentences.append(
            "Float64 gives the same gradients, so the data or the weights cause it, not rounding."
        )
    if rerun:
        given = leaves(named_arguments(*rerun.arguments), rerun.framework.tensor_type)
        for what, tensors in (("the input", given), ("the output's gradient", rerun.cotangents)):
            rows = (_outlying_row(_on_host(rerun.framework, tensor)) for tensor in tensors.values())
            if row := next(filter(None, rows), None):
                return " ".join([*sentences, f"In {what}, {row}."])
    return " ".join(sentences)


def _outlying_row(values: np.ndarray | None) -> str | None:
    if values is None or values.ndim < 2 or not values.size:
        return None
    norms = np.sqrt((values**2).sum(-1 if values.ndim < 4 else tuple(range(1, values.ndim))))
    index, usual = np.unravel_index(norms.argmax(), norms.shape), float(np.median(norms))
    if not norms[index] > _OUTLYING * usual > 0:
        return None
    where = f"row {index[0]}" + (f", token {index[1]}," if len(index) > 1 else "")
    return f"{where} is {norms[index] / usual:,.0f} times the usual size"
