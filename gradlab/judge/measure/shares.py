"""How far the model's output and gradients are from the reference's, and each call's part in that."""

import math
from dataclasses import dataclass

from gradlab.backend.dtypes import is_float
from gradlab.judge.measure import distances
from gradlab.judge.measure.facts import Measurement
from gradlab.judge.measure.sides import Sides
from gradlab.report.steps import Step
from gradlab.stats.array_stats import examine
from gradlab.stats.arrays import compare_arrays, has_nan, relative, with_masks_alike
from gradlab.stats.sketch import estimate
from gradlab.trace.call import Port


@dataclass(frozen=True)
class Share:
    """Independent errors add up as squares."""

    layer: str
    forward: float  # how much the squared relative error grows in this call
    backward: float
    switches: bool  # as a ReLU or a max pool does
    gradient_squares: float  # of its parameters' gradients in the reference run
    gradient_error_squares: float


def share_of(facts: Measurement, steps: list[Step]) -> Share:
    growth = {"forward": 0.0, "backward": 0.0}
    for step in steps:
        # A parent is handed all its children's errors, so only its own can be told.
        handed = math.inf if facts.call.children else distances.handed_error(facts, step.phase)
        for tensor in step.tensors:
            sizable = tensor.reference and tensor.reference.rms > tensor.tested.rms / 16
            if tensor.role in ("output", "input_grad") and sizable:
                total, own = min(tensor.total or 0.0, 1.0), min(tensor.own or 0.0, 1.0)
                growth[step.phase] = max(growth[step.phase], total**2 - min(handed, 1.0) ** 2, own**2)
    squares = errors = 0.0
    for name, array in facts.actual.param_grads.items():
        if distance := distances.total(facts, "backward", name):
            spoiled = distance.disagreements or facts.values("backward", name).nans
            squares += distance.rms * distance.rms * array.size
            errors += math.inf if spoiled else distance.error_rms * distance.error_rms * array.size
    return Share(
        facts.call.layer, growth["forward"], growth["backward"], facts.survey.switches, squares, errors
    )


def output_error(sides: Sides) -> float | None:
    """Of the model's first result that is more than a number, or else of its first."""
    root = next((call for call in reversed(sides.tested.calls) if not call.layer and not call.is_loss), None)
    outputs = (
        {n: a for n, a in root.outputs.items() if not isinstance(n, Port) and is_float(a.dtype)}
        if root
        else {}
    )
    if root is None or not outputs:
        return None
    name = min(outputs, key=lambda it: outputs[it].size <= 1)
    mine, figures = outputs[name], sides.reference.figures(root.key)
    if has_nan(mine):
        return math.inf
    if figures:
        theirs = figures.forward.get(name)
        if theirs is None or theirs.shape != mine.shape:
            return None
        return relative(found) if (found := estimate(examine(mine).sketch, theirs.sketch)) else math.inf
    twin = sides.reference.run and sides.reference.run.find(root.key)
    other = twin.outputs.get(name) if twin else None
    if other is None or other.shape != mine.shape:
        return None
    return relative(compare_arrays(mine, with_masks_alike(mine, other, False)))
