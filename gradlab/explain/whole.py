"""How far the runs end up apart, why, and which layers cause it."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from gradlab.backend import Config
from gradlab.backend.dtypes import as_dtype
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm
from gradlab.judge.ends import headline_output
from gradlab.judge.measure.shares import Share
from gradlab.judge.measure.sides import Sides
from gradlab.judge.measure.zero import ZERO
from gradlab.replay.run import Run
from gradlab.report.findings import Whole
from gradlab.report.steps import Step

_NAMED = 3
_SHARED_FAULT = "The reference runs the same faulty code, so it cannot show how far off the gradients are."


def sum_up(sides: Sides, shares: list[Share], steps: list[Step], alarms: list[Alarm]) -> Whole:
    if sides.crashes and not sides.ends.outputs:
        return Whole()
    output, gradients = headline_output(sides.ends, sides), None if sides.crashes else sides.ends.gradients
    errors = [alarm for alarm in alarms if alarm.finding.severity == "error"]
    # A fault that is not one of precision is in the reference run too.
    shared = any(
        not alarm.numeric and alarm.finding.cause in ("wrong_backward", "mutation") for alarm in errors
    )
    if shared and not sides.separate_models and gradients is not None and math.isfinite(gradients):
        return Whole(output, None, reason=_SHARED_FAULT)
    return Whole(output, gradients, reason=None if errors else _reason(output, gradients, shares, steps))


def _reason(
    output: float | None, gradients: float | None, shares: list[Share], steps: list[Step]
) -> str | None:
    """Why correct layers add up to results that are far off."""
    if gradients and thresholds.LARGE_SHARE <= gradients < math.inf:
        if gradients * thresholds.NEXT_TO_ZERO > 1 and (output or 0.0) < thresholds.LARGE_SHARE:
            return (
                "The reference's are next to zero, so that figure compares rounding noise alone. "
                "Does the loss depend on the weights? The sum of a softmax or of a norm does not."
            )
        if (
            sum(share.backward for share in shares if share.switches)
            > sum(s.forward + s.backward for s in shares) / 2
        ):
            return (
                "Rounding flips ReLUs and max pools whose inputs are near a tie, "
                "and each flip sends a gradient another way."
            )
        if output and output > gradients / 3:
            return "The model magnifies each layer's rounding on its way forward."
    forward = [step for step in steps if step.phase == "forward" and step.layer != "loss"]
    if output and forward and ZERO in forward[-1].allowances and 1 <= output < math.inf:
        return "The output is zero in exact arithmetic, so that figure compares rounding noise alone."
    return None


def with_sources(whole: Whole, sides: Sides, shares: list[Share], run: Callable[[Config], Run]) -> Whole:
    """Name the layers that seem to add most of the error, if running them in a wider type really halves
    it.
    """
    on, growth = sides.tested.config, defaultdict[str, float](float)
    for share in shares:
        growth[share.layer] += share.forward + share.backward
    total = sum(growth.values())
    # To widen a parent would widen all the layers inside it.
    unfit = {call.layer for call in sides.tested.calls if call.children or call.random}
    unfit |= {call.layer for call in sides.tested.hook_calls} - {call.layer for call in sides.tested.calls}
    ranked = sorted(growth.keys() - unfit, key=lambda layer: (-growth[layer], layer))[:_NAMED]
    layers = {layer: growth[layer] / total for layer in ranked if growth[layer] > total / 100}
    before = max(whole.output or 0.0, whole.gradients or 0.0)
    wider = {2: "float32", 4: "float64"}.get(as_dtype(on.autocast or on.dtype).itemsize)
    if not (wider and 0 < before < math.inf and sum(layers.values()) > 0.5):
        return whole
    if (widened := run(replace(on, layers={**on.layers, **dict.fromkeys(layers, wider)}))).crash:
        return whole
    ends = sides.ends_of(widened)
    after = max(headline_output(ends, sides) or 0.0, ends.gradients or 0.0)
    # Independent errors add up as squares.
    return replace(whole, layers=layers) if after * after < before * before / 2 else whole
