"""What the list, the plots and the inspector say of a step. They must agree with the verdict."""

import math

from gradlab.report import Report, Step, text
from gradlab.report.steps import LARGE_SHARE


def harm(step: Step) -> float:
    """How far the step's results are from the reference's, whoever caused that."""
    # A small gradient beside a large one may be zero in exact arithmetic, as a bias before a norm has.
    weights = max(step.param_grads.values(), key=lambda it: (it.reference or it.tested).rms, default=None)
    return max((it.total or 0.0 for it in (step.output, step.input_grad, weights) if it), default=0.0)


def status(report: Report, step: Step) -> str:
    """As the report's, but a sound step whose values are far off is "affected"."""
    said = report.status(step)
    troubled = report.findings or text.adds_up(report)
    return "affected" if said == "clean" and troubled and harm(step) >= LARGE_SHARE else said


def is_convicted_otherwise(report: Report, step: Step) -> bool:
    """Whether the step has an error that its own error does not show, such as a wrong backward rule."""
    shown = any((tensor.own or 0.0) > (tensor.allowed or 0.0) for tensor in step.tensors)
    return report.status(step) == "error" and not shown


def conviction(report: Report, step: Step) -> float | None:
    """The figure behind such an error. A crash or a write into an input has none."""
    errors = [finding.error for finding in report.findings_at(step)]
    errors += [
        math.inf for tensor in step.tensors if tensor.tested.nans or tensor.tested.infs
    ]  # in float64 too
    return next((error for error in errors if error is not None), None)
