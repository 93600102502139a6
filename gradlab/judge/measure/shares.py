"""How far the model's output and gradients are from the reference's, and each call's part in that."""

import math
from dataclasses import dataclass

from gradlab.judge.measure import distances
from gradlab.judge.measure.measurement import Measurement
from gradlab.report.steps import Step


@dataclass(frozen=True)
class Share:
    """Independent errors add up as squares."""

    layer: str
    forward: float  # how much the squared relative error grows in this call
    backward: float
    switches: bool  # as a ReLU or a max pool does
    roundoff: float


def share_of(facts: Measurement, steps: list[Step]) -> Share:
    growth = {"forward": 0.0, "backward": 0.0}
    for step in steps:
        # A parent receives all its children's errors, so only its own error can be measured.
        handed = math.inf if facts.call.children else distances.input_error(facts, step.phase)
        for tensor in step.tensors:
            sizable = tensor.reference and tensor.reference.rms > tensor.tested.rms / 16
            if tensor.role in ("output", "input_grad") and sizable:
                total, own = min(tensor.total or 0.0, 1.0), min(tensor.own or 0.0, 1.0)
                growth[step.phase] = max(growth[step.phase], total**2 - min(handed, 1.0) ** 2, own**2)
    return Share(
        facts.call.layer,
        growth["forward"],
        growth["backward"],
        facts.op_summary.switches,
        facts.roundoff("backward"),
    )
