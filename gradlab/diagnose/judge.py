"""Run the checks on one call, and weigh the alarms of all calls against each other."""

from collections.abc import Iterator
from dataclasses import replace

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.backend.seeds import private_generator
from gradlab.diagnose import distances
from gradlab.diagnose.alarm import Alarm
from gradlab.diagnose.arrays import is_finite, noise, wide
from gradlab.diagnose.checks import CHECKS, gain
from gradlab.diagnose.trial import PHASES, Trial
from gradlab.diagnose.whole_run import crash_alarm
from gradlab.kernels.layout import converted, laid_out_as
from gradlab.report.steps import Phase

_ANY_INPUT = {"wrong_backward", "mismatch", "mutation"}
_FAR = 0.5  # a feed this far from the reference run's shows an earlier fault, not this layer's usual work


def judge(trial: Trial) -> list[Alarm]:
    """A layer behind a fault is tried on the reference run's feed too, so that a second fault shows."""
    if crash := trial.replayed.crash:
        run_crash = trial.sides.tested.crash
        if run_crash and run_crash.phase == crash.phase == "backward":
            return [crash_alarm(crash, f"on {trial.sides.tested.config}"), *_run_checks(trial)]
        reason = f"a replay of it fails ({crash.summary})"
        trial.unjudged |= dict.fromkeys(PHASES if crash.phase == "forward" else PHASES[1:], reason)
    alarms = _run_checks(trial)
    handed_nan = trial.taint.reaches("forward")
    own = [
        it.finding for it in alarms if it.numeric and not (it.may_be_inherited and (handed_nan or it.group))
    ]
    if any((finding.phase, finding.severity) == ("forward", "error") for finding in own):
        trial.unjudged.setdefault("backward", "its forward is at fault")
    errors = [alarm for alarm in alarms if alarm.finding.severity == "error" and alarm.numeric]
    forward, backward = (distances.handed_error(trial, phase) for phase in PHASES)
    spoiled = forward > _FAR or any(trial.taint.reaches(phase) for phase in PHASES)
    spoiled |= backward > _FAR and (bool(errors) or backward >= 1)
    if not spoiled or trial.varies:
        return alarms

    alarms = [replace(alarm, may_be_inherited=True) if alarm in errors else alarm for alarm in alarms]
    second = _on_reference_feed(trial)
    invented = second.taint.reaches("forward")
    if invented:
        second = _with_finite_inputs(second)
        for phase in PHASES if not trial.call.children else ():
            trial.unjudged.setdefault(phase, "it was handed NaN or Inf")
    invented |= distances.handed_error(second, "forward") > _FAR  # the tested type cannot hold the true input
    solid = [] if second.replayed.crash else _run_checks(second)
    # Invented values can show a wrong rule, but say nothing of range or rounding.
    solid = [
        it
        for it in solid
        if it.finding.severity == "error" and (not invented or it.finding.cause in _ANY_INPUT)
    ]
    trial.ops |= second.ops
    phases = {alarm.finding.phase for alarm in solid}
    return solid + [alarm for alarm in alarms if not alarm.numeric or alarm.finding.phase not in phases]


def _run_checks(trial: Trial) -> list[Alarm]:
    alarms: list[Alarm] = []
    explained: set[Phase] = set()
    for check in CHECKS:
        for alarm in check(trial, explained):
            finding = alarm.finding
            # Wrong values need one explanation a phase. A slow or leaky layer may be wrong as well.
            incidental = finding.severity == "warning" or finding.cause in ("host_transfer", "dtype_leak")
            if incidental or finding.phase not in explained:
                alarms.append(alarm)
            if not incidental:
                explained.add(finding.phase)
            trial.varies |= finding.cause == "nondeterminism"
    return alarms


def _on_reference_feed(trial: Trial) -> Trial:
    theirs, generator = trial.reference_feed, private_generator(trial.sides.seed)

    def rounded(value: Array | None, like: Array) -> Array:
        if value is None or value.shape != like.shape:
            return like
        return laid_out_as(like, converted(value, device_of(like), like.dtype))

    inputs = {name: rounded(theirs.inputs.get(name), array) for name, array in trial.feed.inputs.items()}
    cotangents = {}
    for name, array in trial.feed.cotangents.items():
        value = rounded(theirs.cotangents.get(name), array)
        cotangents[name] = value if is_finite(value) else rounded(noise(array, generator) / 16, array)
    return trial.with_feed(replace(trial.feed, inputs=inputs, cotangents=cotangents))


def _with_finite_inputs(trial: Trial) -> Trial:
    generator, inputs = private_generator(trial.sides.seed), dict(trial.feed.inputs)
    for _, name in trial.taint.spoiling("forward"):
        if name in inputs:
            array, values = inputs[name], wide(inputs[name])
            # Between 0 and 1, where nearly every function is defined.
            values = namespace(array).where(
                namespace(array).isfinite(values), values, 0.5 + noise(array, generator) / 4
            )
            inputs[name] = laid_out_as(array, converted(values, None, array.dtype))
    return trial.with_feed(replace(trial.feed, inputs=inputs))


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
