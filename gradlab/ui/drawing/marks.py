"""What the list, the plots and the inspector say of a step. They must agree with the verdict."""

from gradlab.report import Report, Step, text
from gradlab.report.steps import LARGE_SHARE


def harm(step: Step) -> float:
    """How far the step's results are from the reference's, whoever caused that."""
    # A small gradient beside a large one may be zero in exact arithmetic, as a bias before a norm has.
    weights = max(
        step.param_grads.values(), key=lambda tensor: (tensor.reference or tensor.tested).rms, default=None
    )
    return max(
        (tensor.total or 0.0 for tensor in (step.output, step.input_grad, weights) if tensor), default=0.0
    )


def status(report: Report, step: Step) -> str:
    """As the report's, but a sound step whose values are far off is "affected"."""
    said = report.status(step)
    troubled = report.findings or text.adds_up(report)
    return "affected" if said == "clean" and troubled and harm(step) >= LARGE_SHARE else said
