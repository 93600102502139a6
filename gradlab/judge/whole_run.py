"""What shows only in the runs as a whole: crashes, paths that part, and the harm done by underflow."""

import itertools
import math
import traceback
from collections.abc import Iterator
from dataclasses import replace

from gradlab.backend.devices import device_of
from gradlab.backend.dtypes import is_float, limits
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm
from gradlab.judge.causes import BY_ROUNDING
from gradlab.judge.checks import gain, recomputation, underflow
from gradlab.judge.measure.shares import Share
from gradlab.judge.measure.sides import Sides
from gradlab.judge.measure.tracing import is_users, source_label
from gradlab.replay.reference import Reference
from gradlab.replay.run import Run
from gradlab.report import Finding, Step
from gradlab.report.steps import TensorStats
from gradlab.report.text import percent
from gradlab.trace.call import Call, Crash


def judge_run(
    alarms: list[Alarm], steps: list[Step], shares: list[Share], sides: Sides
) -> tuple[list[Alarm], list[str]]:
    """Turn the alarms of all calls into the report's final alarms, and notes on the run.

    `steps` holds the forward steps, then the backward steps, in running order. A step is inserted for each
    finding that has none.
    """
    located = any(alarm.finding.cause == "crash" for alarm in alarms)
    alarms = [*alarms, *crashes(sides, located)]
    notes = list(fallback_notes(sides))
    if divergence := parting(sides):
        alarms.append(divergence)
        notes.append(divergence.finding.evidence)
    norm = math.sqrt(sum(share.gradient_squares for share in shares))
    alarms = [weigh_cut(weigh_underflow(alarm, steps), steps, sides) for alarm in alarms]
    alarms = [weigh_small_gradient(weigh_faint(alarm, steps, sides), steps, norm) for alarm in alarms]
    alarms = [replace(alarm, finding=weigh_overflow(alarm.finding, steps)) for alarm in weigh(alarms)]
    add_missing_steps(steps, [alarm.finding for alarm in alarms], sides)
    return alarms, notes


def crash_alarm(crash: Crash, where: str) -> Alarm:
    call = crash.call
    assert call is not None
    evidence, fix = (
        f"{where[0].upper()}{where[1:]}, it raised {crash.summary.rstrip('.')}.",
        "See the traceback.",
    )
    floats = {name: array for name, array in call.feed.inputs.items() if is_float(array.dtype)}
    places = {name: f"{device_of(array)} in {array.dtype}" for name, array in floats.items()}
    usual = next(iter(places.values()), None)
    if stray := next((it for it in places if it.startswith("self.") and places[it] != usual), None):
        evidence += f" `{stray}` is on {places[stray]}: a plain attribute does not move with the model."
        fix = "Register that tensor as a buffer, so that `.to()` moves it."
    sources = [
        source_label(frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(crash.error.__traceback__)
        if is_users(frame.f_globals.get("__name__", ""))
    ]
    finding = Finding(call.layer, crash.phase, "error", "crash", evidence, fix, call.index)
    text = "".join(traceback.format_exception(crash.error))
    finding = replace(finding, source=sources[-1] if sources else None, traceback=text)
    return Alarm(finding, call.ended or 2**62, numeric=False)


def crashes(sides: Sides, located: bool) -> Iterator[Alarm]:
    """`located` says that a layer's replay has shown the tested run's crash already."""
    tested, reference = sides.tested, sides.reference
    layers = []
    runs: list[Run | Reference] = [tested, reference]
    for run in runs:
        if run.crash and run.crash.call is None:
            raise run.crash.error
        layers.append(run.crash and run.crash.call and run.crash.call.layer)
    if tested.crash and not located:
        yield crash_alarm(
            tested.crash, "on both sides" if layers[0] == layers[1] else f"on {tested.config} only"
        )
    if reference.crash and layers[0] != layers[1]:
        yield crash_alarm(reference.crash, f"on the reference side, {reference.config}")


def fallback_notes(sides: Sides) -> Iterator[str]:
    reference = sides.reference
    if refusal := sides.tested.refusal:
        yield (
            f"The model's inputs cannot take gradients ({refusal.rstrip('.')}), "
            "so backward is not examined before its first trainable weight."
        )
    for name, (crash, place) in reference.fallbacks.items():
        yield (
            f"{name or 'The model'} cannot run on {reference.config} ({crash.summary}); "
            f"the reference ran it on {place}."
        )


def parting(sides: Sides) -> Alarm | None:
    mine = sorted(sides.tested.calls, key=lambda call: call.started)
    paths = [call.key for call in mine], sides.reference.order
    if paths[0] == paths[1] or sides.crashes:
        return None
    fork = next(i for i, (a, b) in enumerate(itertools.zip_longest(*paths)) if a != b)
    a, b = (f"`{path[fork][0]}`" if fork < len(path) else "nothing more" for path in paths)
    call, last = mine[min(fork, len(mine) - 1)], mine[fork - 1].layer or "the start"
    evidence = f"The two runs part after `{last}`: the tested run calls {a}, and the reference calls {b}."
    fix = "Look for a branch on a value or a dtype. The layers that line up are still compared."
    return Alarm(
        Finding(call.layer, "forward", "warning", "mismatch", evidence, fix, call.index), call.started, True
    )


def weigh_underflow(alarm: Alarm, steps: list[Step]) -> Alarm:
    """Lost values are an error if the result shows it, and lost gradients if many parameters go without."""
    phase = alarm.finding.phase
    if alarm.group != underflow.GROUPS[phase]:
        return alarm
    tensors = [tensor for step in steps if step.phase == phase for tensor in step.tensors]
    if phase == "forward":
        results = [
            step.output for step in steps if step.phase == phase and step.layer != "loss" and step.output
        ]
        harmful = bool(results) and (results[-1].total or 0.0) >= thresholds.USELESS
        return alarm if harmful else alarm.but(severity="warning")
    weights = [tensor for tensor in tensors if tensor.role == "param_grad"]
    if lost := sum(map(_is_lost, weights)):
        alarm = alarm.but(
            evidence=f"{alarm.finding.evidence} {lost} of {len(weights)} parameter gradients are lost."
        )
        # A side branch may have next to no gradient. The trunk reaches the first layer.
        first = [step.param_grads for step in steps if step.param_grads][-1]
        if lost >= thresholds.MANY_GRADIENTS * len(weights) or any(map(_is_lost, first.values())):
            return alarm
    final = _input_gradient(steps)
    grave = final and _is_lost(final) and not (weights and final.tested.largest)
    return alarm if grave else alarm.but(severity="warning")


def _input_gradient(steps: list[Step]) -> TensorStats | None:
    """The model's own: that of the outermost layer round the last step."""
    last = f"{steps[-1].layer}."
    around = (
        it for it in steps if it.phase == "backward" and (not it.layer or last.startswith(f"{it.layer}."))
    )
    return next(around, steps[-1]).input_grad


def weigh_cut(alarm: Alarm, steps: list[Step], sides: Sides) -> Alarm:
    """A cut that looks meant is an error all the same if a trainable weight before it gets no gradient."""
    if not alarm.is_cut:
        return alarm
    reached = {
        id(call.feed.params.get(name))
        for step in steps
        for name in step.param_grads
        if (call := sides.tested.find((step.layer, step.call)))
    }
    cutting = sides.tested.find((alarm.finding.layer, alarm.finding.call))
    assert cutting is not None
    judged = {(step.layer, step.call) for step in steps}
    starved = [
        f"{call.layer}.{name}".lstrip(".")
        for call in _upstream(sides, cutting)
        for name, weight in call.feed.params.items()
        if call.key in judged
        and call.tracked
        and name in call.differentiable
        and id(weight) not in reached
        and not call.children
    ]
    if not starved:
        return alarm
    evidence = f"{alarm.finding.evidence} So `{starved[-1]}` is trainable, and gets no gradient at all."
    fix = "Let the gradient through. If that weight is meant to stay as it is, freeze it."
    return replace(alarm.but(severity="error", evidence=evidence, fix=fix), group=None)


def _upstream(sides: Sides, last: Call) -> list[Call]:
    """The calls whose results lead to this one, and itself."""
    needed, found = {id(array) for array in last.feed.inputs.values()}, [last]
    for call in reversed(sides.tested.calls):
        made = {id(call.outputs[name]) for name in call.made}
        if call is not last and made & needed:
            found.append(call)
            needed |= {
                id(array) for name, array in call.feed.inputs.items() if call.times.get(name, 0) < last.ended
            }
    return found[::-1]


def weigh_small_gradient(alarm: Alarm, steps: list[Step], all_gradients: float) -> Alarm:
    """Rounding in one weight's gradient harms nothing if that is a trifle among all of them."""
    finding = alarm.finding
    if (finding.phase, finding.severity) != ("backward", "error") or finding.cause not in BY_ROUNDING:
        return alarm
    key = finding.layer, finding.call, "backward"
    step = next((it for it in steps if (it.layer, it.call, it.phase) == key), None)
    tensor = step and step.param_grads.get(alarm.tensor)
    if not (step and tensor and tensor.own and tensor.own < thresholds.USELESS):
        return alarm
    error = tensor.own * tensor.tested.rms * math.sqrt(math.prod(tensor.shape))
    others = (it for it in step.tensors if it.role == "input_grad")
    if error > thresholds.HARMLESS_GRADIENT * all_gradients or any(
        (it.score or 0) > thresholds.LIMIT for it in others
    ):
        return alarm
    evidence = f"{finding.evidence} That error is {percent(error / all_gradients)} of all gradients together."
    return alarm.but(severity="warning", evidence=evidence)


def weigh_faint(alarm: Alarm, steps: list[Step], sides: Sides) -> Alarm:
    """An adapter's correction starts at zero. Its error harms nothing if its parent only adds it on."""
    call = sides.tested.find((alarm.finding.layer, alarm.finding.call)) if alarm.is_faint else None
    parent = call and next((it for it in sides.tested.calls if call in it.children.values()), None)
    # A value that goes on to another layer may be magnified there.
    if not (call and parent) or any(it is call.outputs[alarm.tensor] for it in parent.outputs.values()):
        return alarm
    step = next((it for it in steps if (it.layer, it.call, it.phase) == (*parent.key, "forward")), None)
    later = [it for it in step.tensors if parent.times.get(it.name, 0) > call.ended] if step else []
    errors = [math.inf if it.total is None else it.total for it in later]
    if not errors or max(errors) > thresholds.LARGE_SHARE / 2:
        return alarm
    evidence = (
        f"{alarm.finding.evidence} That value is next to zero, "
        f"and what its parent makes of it is only {percent(max(errors))} off."
    )
    return replace(alarm.but(severity="warning", evidence=evidence), group="faint")


def weigh_overflow(finding: Finding, steps: list[Step]) -> Finding:
    """A gradient that overflows where a ReLU then discards it harms nothing."""
    if (finding.phase, finding.cause, finding.severity) != ("backward", "overflow", "error"):
        return finding
    own = next(
        (it for it in steps if (it.layer, it.call, it.phase) == (finding.layer, finding.call, "backward")),
        None,
    )
    weights = [tensor for step in steps for tensor in step.param_grads.values()]
    ends = [*weights, *filter(None, [_input_gradient(steps)])]
    spilled = own is not None and any(tensor.tested.infs for tensor in own.tensors)
    if not (spilled and weights) or any(tensor.tested.nans or tensor.tested.infs for tensor in ends):
        return finding
    return replace(
        finding, severity="warning", evidence=f"{finding.evidence} None of it reaches a parameter."
    )


def _is_lost(gradient: TensorStats) -> bool:
    if not (
        gradient.reference
        and gradient.tested.zeros
        and (gradient.total or 0.0) >= thresholds.MOSTLY_LOST**0.5
    ):
        return False
    return thresholds.FLOAT64_NOISE < gradient.reference.rms < limits(gradient.tested.dtype).smallest_normal


def add_missing_steps(steps: list[Step], findings: list[Finding], sides: Sides) -> None:
    """A layer that crashed never returned, but a finding needs a step to stand at."""
    crashed = [crash.call for crash in sides.crashes if crash.call]
    kinds = {call.key: call.kind for call in [*sides.tested.calls, *crashed]}
    known = {(step.layer, step.call, step.phase) for step in steps}
    for layer, call, phase in dict.fromkeys((it.layer, it.call, it.phase) for it in findings):
        if (layer, call, phase) not in known:
            place = len(steps) if phase == "backward" else sum(step.phase == "forward" for step in steps)
            steps.insert(place, Step(layer, phase, kinds[layer, call], call))


def weigh(alarms: list[Alarm]) -> Iterator[Alarm]:
    """In running order, without those that only inherit, and with one for each group."""
    causes = {alarm.finding.cause for alarm in alarms if alarm.finding.severity == "error"}
    errors_so_far, seen = False, set()
    groups: dict[str | None, list[Alarm]] = {}
    for alarm in alarms:
        groups.setdefault(alarm.group, []).append(alarm)
    for alarm in sorted(alarms, key=lambda alarm: alarm.order):
        finding = alarm.finding
        follows = finding.cause == "crash" and bool(
            causes & ({"dtype_leak"} if finding.phase == "forward" else {"mutation"})
        )
        if (
            follows
            or (alarm.may_be_inherited and errors_so_far)
            or (alarm.group == gain.GROUP and "saturation" in causes)
            or (alarm.group == recomputation.DRIFTED and recomputation.REDRAWN in groups)
        ):
            continue
        if (key := (finding.layer, finding.call, finding.phase, finding.cause)) in seen:
            continue
        if alarm.group:
            group = groups[alarm.group]
            if alarm is not min(group, key=lambda it: (it.finding.severity, it.order)):
                continue
            if others := len({it.finding.layer for it in group}) - 1:
                alarm = alarm.but(evidence=f"{finding.evidence} The same goes for {others} more layer(s).")
        errors_so_far |= finding.severity == "error" and finding.cause != "host_transfer"
        seen.add(key)
        yield alarm
