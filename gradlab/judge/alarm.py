"""What a check reports: a finding, and what it takes to weigh it against those of other layers."""

from dataclasses import dataclass, replace
from typing import Any

from gradlab.judge.causes import Explanation
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.tracing import OpTrace, TracedOp
from gradlab.report import Finding
from gradlab.report.findings import Cause
from gradlab.report.steps import Phase
from gradlab.trace.call import LOSS, Call, Port

IF_INTENDED = "If the difference is intended, silence this finding with `accept=`."
ADVICE: dict[Cause, str] = {
    "overflow": "Scale the values down before that op, or rewrite it so that they stay small.",
    "underflow": "Scale the values up before that op, or compute it in a dtype with a wider range.",
    "cancellation": "Avoid subtracting nearly equal numbers. For a variance, subtract the mean, then square.",
    "accumulation": "Accumulate the sum in float32, and cast the result once at the end.",
    "saturation": "Compute the loss from the logits, for example with `binary_cross_entropy_with_logits`.",
    "singularity": "Keep the input of that op away from its singular point: add an epsilon, or clamp it.",
    "precision_loss": "Keep that value in a higher precision, such as float32.",
    "wrong_backward": f"Correct the layer's backward formula. {IF_INTENDED}",
    "mismatch": f"Make the two implementations compute the same function. {IF_INTENDED}",
    "unknown": "Open this layer with `gl.Lab` to see which elements are wrong and which ops it runs.",
}
_ORDINALS = {"input1": "second", "input2": "third", "input3": "fourth"}


@dataclass(frozen=True)
class Alarm:
    finding: Finding
    time: int  # when it happened in forward; backward runs the other way
    may_be_inherited: bool = False  # it is dropped if an error came before it
    numeric: bool = True  # a wrong value, which a fault earlier in the same layer would explain
    group: str | None = None  # a report shows only the first of a group
    is_cut: bool = False  # a gradient is cut, apparently on purpose
    tolerance: float = 0.0  # it is only a warning if the model's output is off by less than this
    tensor: str = ""  # the one that has the error
    epsilon: str | None = None  # the name of the layer's epsilon attribute
    # For the explanation, which drops them: they hold tensors.
    trace: OpTrace | None = None
    guilty: TracedOp | None = None
    fixable: bool = False  # fixes are worth trying

    @property
    def order(self) -> tuple[bool, int]:
        backward = self.finding.phase == "backward"
        return backward, -self.time if backward else self.time

    def but(self, **changes: Any) -> "Alarm":
        """This alarm with changes to its finding."""
        return replace(self, finding=replace(self.finding, **changes))

    def at(self, trace: OpTrace, guilty: TracedOp | None) -> "Alarm":
        """This alarm, pointing at one of the layer's ops."""
        named = self.but(op=guilty.op.name, source=guilty.site.source or None) if guilty else self
        return replace(named, trace=trace, guilty=guilty)


def alarm(
    facts: Measurement, phase: Phase, cause: Cause, evidence: str, fix: str, name: str = "", **weight: Any
) -> Alarm:
    """An error at the call's layer; `name` is the tensor in which it shows."""
    call = facts.call
    finding = Finding(call.layer, phase, "error", cause, evidence, fix, call.index)
    time = call.times.get(name, call.ended) if call.children else call.ended
    return Alarm(finding, time, tensor=name, **weight)


def warning(
    facts: Measurement, phase: Phase, cause: Cause, evidence: str, fix: str, name: str = "", **weight: Any
) -> Alarm:
    return alarm(facts, phase, cause, evidence, fix, name, **weight).but(severity="warning")


def explained_alarm(trace: OpTrace, name: str, why: Explanation, effect: str, **weight: Any) -> Alarm:
    """An error whose cause was found inside the layer."""
    evidence, fix = f"{capitalised(why.sentence)}. {effect}", why.fix or ADVICE[why.cause]
    return alarm(trace.facts, trace.phase, why.cause, evidence, fix, name, fixable=True, **weight).at(
        trace, why.op
    )


def capitalised(sentence: str) -> str:
    return sentence[0].upper() + sentence[1:]


def describe(call: Call, phase: Phase, name: str) -> str:
    """A tensor of a call, or in backward its gradient, in words."""
    if call.is_hook and (phase, name) == ("backward", "input"):
        return "the hook's result"
    if call.layer == LOSS and name in ("input", "output"):
        what = "the model's output" if name == "input" else "the loss"
        return what if phase == "forward" else f"the gradient of {what}"
    return describe_tensor(phase, name)


def describe_tensor(phase: Phase, name: str) -> str:
    what = f"{_argument(name.name)} of `{name.child}`" if isinstance(name, Port) else _argument(name)
    return what if phase == "forward" else f"the gradient of {what}"


def _argument(name: str) -> str:
    if name in _ORDINALS:
        return f"the {_ORDINALS[name]} input"
    return f"the {name}" if name in ("input", "output") else f"`{name}`"
