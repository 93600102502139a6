"""Run the checks on one call."""

import math
from dataclasses import replace

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.backend.seeds import private_generator
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.checks import CHECKS, OF_THE_GRADIENT, Check, backward_rule
from gradlab.judge.control_flow import crash_alarm
from gradlab.judge.measure import distances
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.replays import PHASES
from gradlab.kernels.layout import converted, is_broadcast, laid_out_as
from gradlab.report.steps import Phase
from gradlab.stats.arrays import is_finite, noise, rms, wide

_ANY_INPUT = {"wrong_backward", "mismatch", "mutation"}
_WRONG_RULE = {("backward", "wrong_backward"), ("backward", "unknown")}
_NOT_FINITE = "the inputs already contain NaN or Inf"
_HIDDEN = (
    "This was found with a random incoming gradient, because the gradient of this batch hides the fault."
)


def run_checks(facts: Measurement) -> tuple[list[Alarm], CheckState]:
    state = CheckState(unjudged=dict(facts.obstacles))
    if facts.call.differentiates:
        return [], state
    crash, run_crash = facts.actual.crash, facts.sides.tested.crash
    if crash and run_crash and run_crash.phase == crash.phase == "backward":
        del state.unjudged["backward"]
        return [crash_alarm(crash, f"on {facts.sides.tested.config}"), *_each_check(facts, state)], state
    alarms = _behind_faults_too(facts, state) + _with_another_gradient(facts, state)
    if facts.call.unhooked:
        alarms = [_mentioning_hooks(alarm) for alarm in alarms]
    _note_unexamined(
        facts, state, {alarm.finding.phase for alarm in alarms if alarm.finding.severity == "error"}
    )
    return alarms, state


def _mentioning_hooks(alarm: Alarm) -> Alarm:
    if alarm.finding.phase != "backward" or alarm.finding.cause == "wrong_backward":
        return alarm
    return alarm.but(
        evidence=f"{alarm.finding.evidence} The gradient includes the effect of the layer's backward hooks."
    )


def _with_another_gradient(facts: Measurement, state: CheckState) -> list[Alarm]:
    """Also check a custom backward with a random gradient, since the real one may hide a wrong term.

    The real gradient can be zero, or a later norm can have removed the component that the term acts on.
    The gradient of a sum is one broadcast value, so in that case finite differences are repeated too.
    """
    cotangents = facts.feed.cotangents
    if (
        facts.call.builtin
        or facts.op_summary.pure
        or state.is_settled("backward")
        or "backward" in state.unjudged
    ):
        return []
    if not cotangents or not all(map(is_finite, cotangents.values())):
        return []
    generator = private_generator(facts.sides.seed)
    invented = {
        name: converted(noise(cotangent, generator) / 16, None, cotangent.dtype)
        for name, cotangent in cotangents.items()
    }
    whole = {name: cotangent for name, cotangent in cotangents.items() if not is_broadcast(cotangent)}
    invented |= {name: laid_out_as(original, invented[name]) for name, original in whole.items()}
    checks = [backward_rule.check] * (len(whole) < len(cotangents)) + OF_THE_GRADIENT
    second = facts.with_feed(replace(facts.feed, cotangents=invented))
    alarms = [] if second.obstacles else _each_check(second, CheckState(), checks)
    return [
        alarm.but(evidence=f"{alarm.finding.evidence} {_HIDDEN}")
        for alarm in alarms
        if (alarm.finding.phase, alarm.finding.cause) in _WRONG_RULE and alarm.finding.severity == "error"
    ]


def _note_unexamined(facts: Measurement, state: CheckState, at_fault: set[Phase]) -> None:
    is_spoiled = "forward" not in at_fault and _is_spoiled_by_a_mask(facts)
    for phase in PHASES:
        reasons = [
            f"{kind}, which cannot be examined" for kind in filter(None, [facts.call.unseen.get(phase)])
        ]
        reasons += [_NOT_FINITE] * (is_spoiled and phase not in at_fault)
        for name in facts.tested(phase):
            values = facts.values(phase, name)
            if (values.nans or values.infs) and facts.taint.reaches(phase, name):
                reasons.append(_NOT_FINITE)
            elif phase not in at_fault and facts.score(phase, name) is None:
                reasons.append(f"{describe(facts.call, phase, name)} has no exact value to compare with")
        if phase == "backward" and facts.feed.cotangents:
            reasons += filter(None, [facts.call.unread])
            missing = facts.exact.grads.keys() - facts.tested(phase).keys()
            reasons += [
                f"{describe(facts.call, phase, name)} could not be captured during the backward pass"
                for name in sorted(missing)
                if name in facts.call.differentiable and rms(facts.exact.grads[name])
            ]
        if reasons:
            state.unjudged.setdefault(phase, reasons[0])


def _is_spoiled_by_a_mask(facts: Measurement) -> bool:
    """A −Inf among the inputs passes for a mask, but not if it makes a loss infinite, or turns into +Inf."""
    return any(
        facts.call.is_loss or bool((wide(array) == math.inf).any())
        for name, array in facts.tested("forward").items()
        if facts.values("forward", name).infs and facts.taint.sources("forward", name)
    )


def _behind_faults_too(facts: Measurement, state: CheckState) -> list[Alarm]:
    """Check a layer that follows a fault on the reference run's inputs too, to reveal a second fault."""
    alarms = _each_check(facts, state)
    received_nan = facts.taint.reaches("forward")
    own = [
        alarm.finding
        for alarm in alarms
        if alarm.numeric and not (alarm.may_be_inherited and (received_nan or alarm.group))
    ]
    if any((finding.phase, finding.severity) == ("forward", "error") for finding in own):
        state.unjudged.setdefault(
            "backward", "the forward pass is already wrong, so the backward pass was not judged"
        )
    errors = [alarm for alarm in alarms if alarm.finding.severity == "error" and alarm.numeric]
    forward, backward = (distances.input_error(facts, phase) for phase in PHASES)
    spoiled = forward > thresholds.USELESS or (
        backward > thresholds.USELESS and (bool(errors) or backward >= 1)
    )
    # A large model's reference would have to run again for every few layers, so it needs more of a reason.
    spoiled &= (
        facts.sides.reference.run.replayable or bool(errors)
    ) and not facts.sides.outputs.broken_reference
    if not (spoiled or any(facts.taint.reaches(phase) for phase in PHASES)) or state.varies:
        return alarms

    alarms = [
        replace(alarm, may_be_inherited=True) if any(alarm is error for error in errors) else alarm
        for alarm in alarms
    ]
    second = _on_reference_feed(facts)
    invented = second.taint.reaches("forward")
    if invented:
        second = _with_finite_inputs(second)
        for phase in PHASES if not facts.call.children else ():
            state.unjudged.setdefault(phase, _NOT_FINITE)
    invented |= (
        distances.input_error(second, "forward") > thresholds.USELESS
    )  # the tested type cannot hold the true input
    solid = [] if second.actual.crash else _each_check(second, CheckState(unjudged=dict(second.obstacles)))
    # Invented values can show a wrong rule, but say nothing of range or rounding.
    solid = [
        alarm
        for alarm in solid
        if alarm.finding.severity == "error" and (not invented or alarm.finding.cause in _ANY_INPUT)
    ]
    phases = {alarm.finding.phase for alarm in solid}
    return solid + [alarm for alarm in alarms if not alarm.numeric or alarm.finding.phase not in phases]


def _each_check(facts: Measurement, state: CheckState, checks: list[Check] = CHECKS) -> list[Alarm]:
    alarms: list[Alarm] = []
    for check in checks:
        for alarm in check(facts, state):
            finding = alarm.finding
            # Keep one numerical error per phase. Host transfers and dtype leaks are reported besides.
            incidental = finding.severity == "warning" or finding.cause in ("host_transfer", "dtype_leak")
            if incidental or finding.phase not in state.explained:
                alarms.append(alarm)
            if not incidental:
                state.explained.add(finding.phase)
            state.varies |= finding.cause == "nondeterminism"
    return alarms


def _on_reference_feed(facts: Measurement) -> Measurement:
    theirs, generator = facts.reference_feed, private_generator(facts.sides.seed)

    def rounded(value: Array | None, like: Array) -> Array:
        if value is None or value.shape != like.shape:
            return like
        return laid_out_as(like, converted(value, device_of(like), like.dtype))

    inputs = {name: rounded(theirs.inputs.get(name), array) for name, array in facts.feed.inputs.items()}
    cotangents = {}
    for name, array in facts.feed.cotangents.items():
        value = rounded(theirs.cotangents.get(name), array)
        cotangents[name] = value if is_finite(value) else rounded(noise(array, generator) / 16, array)
    return facts.with_feed(replace(facts.feed, inputs=inputs, cotangents=cotangents))


def _with_finite_inputs(facts: Measurement) -> Measurement:
    generator, inputs = private_generator(facts.sides.seed), dict(facts.feed.inputs)
    for _, name in facts.taint.spoiling("forward"):
        if name in inputs:
            array, values = inputs[name], wide(inputs[name])
            # Between 0 and 1, where nearly every function is defined.
            values = namespace(array).where(
                namespace(array).isfinite(values), values, 0.5 + noise(array, generator) / 4
            )
            inputs[name] = laid_out_as(array, converted(values, None, array.dtype))
    return facts.with_feed(replace(facts.feed, inputs=inputs))
