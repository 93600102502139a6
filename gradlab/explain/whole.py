"""What all the layers' errors come to, and which layers cause most of it."""

import math
from collections import defaultdict

from gradlab.judge import thresholds
from gradlab.judge.measure.shares import Share
from gradlab.judge.measure.zero import ZERO
from gradlab.report.findings import Whole
from gradlab.report.steps import Step

_NAMED = 3


def gradient_norm(shares: list[Share]) -> float:
    return math.sqrt(sum(it.gradient_squares for it in shares))


def _made_of_noise(output: float, steps: list[Step]) -> bool:
    """Whether the model ends in a result that is zero in exact arithmetic."""
    forward = [it for it in steps if it.phase == "forward" and it.layer != "loss"]
    return (
        bool(forward) and ZERO in forward[-1].allowances and 1 < output * thresholds.NEXT_TO_ZERO < math.inf
    )


def sum_up(output: float | None, shares: list[Share], steps: list[Step]) -> Whole:
    norm, error = gradient_norm(shares), math.sqrt(sum(it.gradient_error_squares for it in shares))
    gradients = error / norm if norm else math.inf if math.isinf(error) else None
    by_layer: dict[str, float] = defaultdict(float)
    for it in shares:
        by_layer[it.layer] += it.forward + it.backward
    total = sum(by_layer.values())
    worst = sorted(by_layer, key=lambda layer: -by_layer[layer])[:_NAMED]
    layers = {layer: by_layer[layer] / total for layer in worst if by_layer[layer] > total / 100}
    reason = None
    if gradients and thresholds.LARGE_SHARE <= gradients < math.inf:
        if gradients * thresholds.NEXT_TO_ZERO > 1 and (output or 0.0) < thresholds.LARGE_SHARE:
            reason = (
                "The reference's are next to zero, so that figure compares rounding noise alone. "
                "Does the loss depend on the weights? The sum of a softmax or of a norm does not."
            )
        elif sum(it.backward for it in shares if it.switches) > total / 2:
            reason = (
                "Rounding flips ReLUs and max pools whose inputs are near a tie, "
                "and each flip sends a gradient another way."
            )
        elif output and output > gradients / 3:
            reason = "The model magnifies each layer's rounding on its way forward."
    elif output and _made_of_noise(output, steps):
        reason = "The output is zero in exact arithmetic, so that figure compares rounding noise alone."
    return Whole(output, gradients, layers, reason)
