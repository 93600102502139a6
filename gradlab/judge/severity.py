"""Error or warning: decided by the measured effect on the model's outputs and parameter gradients."""

import math
from dataclasses import replace
from functools import cached_property

from gradlab.backend.dtypes import limits
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm
from gradlab.judge.causes import BY_ROUNDING
from gradlab.judge.checks import underflow
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.sides import Sides
from gradlab.report.steps import Step, TensorStats
from gradlab.report.text import percent
from gradlab.stats.arrays import rms
from gradlab.trace.call import Call


def tolerance_for(facts: Measurement, name: str) -> float:
    """An output within a few roundings of zero, as an adapter's is at first, matters only if it spreads."""
    inputs = [rms(array) for key, array in facts.feed.inputs.items() if key in facts.call.differentiable]
    noise = thresholds.LIMIT * facts.roundoff("forward") * max(inputs, default=0)
    return thresholds.LARGE_SHARE / 2 if facts.examined("forward", name).pair.rms <= noise else 0.0


class Effects:
    """What arrived at the ends of the tested run."""

    def __init__(self, steps: list[Step], sides: Sides, gradient_norm: float) -> None:
        self.steps, self.sides, self.gradient_norm = steps, sides, gradient_norm
        self.param_grads = [tensor for step in steps for tensor in step.param_grads.values()]

    def weigh(self, alarm: Alarm) -> Alarm:
        """The alarm with the severity that its effect calls for, and with that effect in its evidence."""
        finding = alarm.finding
        if alarm.is_cut and (weight := self._left_without_gradient(alarm)):
            evidence = (
                f"{finding.evidence} As a result, the trainable parameter `{weight}` receives no gradient."
            )
            fix = (
                "Keep that value in the autograd graph. If the parameter should not be trained, set "
                "`requires_grad=False`."
            )
            return replace(alarm.but(severity="error", evidence=evidence, fix=fix), group=None)
        if alarm.group == underflow.GROUPS["backward"]:
            return self._weigh_lost_gradients(alarm)
        if finding.severity == "error" and (effect := self._harmless_effect(alarm)):
            softened = alarm.but(severity="warning", evidence=f"{finding.evidence} {effect}")
            return replace(softened, group=alarm.group or f"harmless {finding.cause}")
        return alarm

    def _harmless_effect(self, alarm: Alarm) -> str | None:
        finding, key = alarm.finding, (alarm.finding.layer, alarm.finding.call, "backward")
        if finding.phase == "forward":
            harmless = alarm.tolerance and self._output_error < alarm.tolerance
            return f"The model's output differs by only {percent(self._output_error)}." if harmless else None
        if not (
            step := next((step for step in self.steps if (step.layer, step.call, step.phase) == key), None)
        ):
            return None
        if (
            finding.cause == "overflow"
            and self.param_grads
            and any(grad.tested.infs for grad in step.tensors)
        ):
            ends = filter(None, [*self.param_grads, self._input_grad])
            spreads = any(tensor.tested.nans or tensor.tested.infs for tensor in ends)
            spreads |= self.sides.ends.gradients == math.inf
            return None if spreads else "The overflow does not reach any parameter's gradient."
        tensor = step.param_grads.get(alarm.tensor)
        if finding.cause not in BY_ROUNDING or not (
            tensor and tensor.own and tensor.own < thresholds.USELESS
        ):
            return None
        error = tensor.own * tensor.tested.rms * math.sqrt(math.prod(tensor.shape))
        spreads = any(
            (grad.score or 0) > thresholds.LIMIT for grad in step.tensors if grad.role == "input_grad"
        )
        if spreads or error >= thresholds.HARMLESS_GRADIENT * self.gradient_norm:
            return None
        return f"That error is {percent(error / self.gradient_norm)} of the norm of all gradients."

    @cached_property
    def _output_error(self) -> float:
        """The largest among the model's outputs and the loss."""
        return max(self.sides.outputs.outputs.values(), default=math.inf)

    @cached_property
    def _input_grad(self) -> TensorStats | None:
        """The model's own: that of the outermost layer around the last step."""
        backward, last = (step for step in self.steps if step.phase == "backward"), self.steps[-1]
        around = (
            step for step in backward if not step.layer or f"{last.layer}.".startswith(f"{step.layer}.")
        )
        return next(around, last).input_grad

    def _weigh_lost_gradients(self, alarm: Alarm) -> Alarm:
        """A side branch may have almost no gradient. A loss on the main path reaches the first layer."""
        weights, final = self.param_grads, self._input_grad
        harmful = bool(final and _is_lost(final) and not (weights and final.tested.largest))
        if lost := sum(map(_is_lost, weights)):
            alarm = alarm.but(
                evidence=f"{alarm.finding.evidence} {lost} of {len(weights)} parameter gradients are lost."
            )
            first = [step.param_grads for step in self.steps if step.param_grads][-1]
            harmful |= lost >= thresholds.MANY_GRADIENTS * len(weights) or any(map(_is_lost, first.values()))
        return alarm if harmful else alarm.but(severity="warning")

    def _left_without_gradient(self, alarm: Alarm) -> str | None:
        """The nearest trainable weight before a cut that got no gradient."""
        run, judged = self.sides.tested, {(step.layer, step.call) for step in self.steps}
        reached = {
            id(call.feed.params.get(name))
            for step in self.steps
            for name in step.param_grads
            if (call := run.find((step.layer, step.call)))
        }
        cutting = run.find((alarm.finding.layer, alarm.finding.call))
        assert cutting is not None
        for call in _upstream(run.calls, cutting):
            for name, weight in reversed(call.feed.params.items()):
                trainable = call.key in judged and call.tracked and name in call.differentiable
                if trainable and id(weight) not in reached and not call.children:
                    return f"{call.layer}.{name}".lstrip(".")
        return None


def _upstream(calls: list[Call], last: Call) -> list[Call]:
    """A call, and then those whose results lead to it."""
    needed, found = {id(array) for array in last.feed.inputs.values()}, [last]
    for call in reversed(calls):
        if call is not last and any(id(call.outputs[name]) in needed for name in call.made):
            found.append(call)
            needed |= {id(x) for name, x in call.feed.inputs.items() if call.times.get(name, 0) < last.ended}
    return found


def _is_lost(gradient: TensorStats) -> bool:
    true_size = gradient.reference.rms if gradient.reference and gradient.tested.zeros else 0.0
    subnormal = thresholds.FLOAT64_NOISE < true_size < limits(gradient.tested.dtype).smallest_normal
    return subnormal and (gradient.total or 0.0) >= thresholds.MOSTLY_LOST**0.5
