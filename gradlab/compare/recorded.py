"""Compare a live model with a recording, or with a reference model whose layers have other names."""

from collections.abc import Iterator
from dataclasses import replace

from gradlab.backend import Config
from gradlab.backend.devices import device_of
from gradlab.backend.dtypes import is_float, limits
from gradlab.capture.api import record
from gradlab.compare.comparer import Comparer
from gradlab.diff.api import diff
from gradlab.diff.state import GIVEN
from gradlab.judge.alarm import describe_tensor
from gradlab.judge.evidence import constant_factor, largest_gap
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.sides import Sides
from gradlab.judge.thresholds import LIMIT
from gradlab.kernels.layout import converted
from gradlab.replay.engine import Engine
from gradlab.report import Finding, Report
from gradlab.report.text import percent
from gradlab.stats.arrays import compare_arrays, relative
from gradlab.stats.masks import with_masks_alike
from gradlab.trace import RecordedCall, Recording
from gradlab.trace.call import LOSS, Arrays, Call, CallKey, Port


def recording_of(
    engine: Engine, config: Config, backward: bool, cotangents: Arrays | None = None
) -> Recording:
    return engine.run_inside(config, record, backward, cotangents)


def _incoming_gradients(recording: Recording) -> Arrays:
    """What backward gave the recorded model's outputs. Empty unless one pass has them all whole."""
    roots = [call for call in recording.calls if call.parent is None]
    read = {number for call in recording.calls for number in call.inputs.values()}
    found = {
        name: recording.gradients[number]
        for name, number in (roots[0].outputs.items() if len(roots) == 1 else ())
        if number in recording.gradients and number not in read
    }
    # The gradient of the other outputs came through the model's own loss.
    found = {name: number for name, number in found.items() if not recording.values[number].shape} or found
    whole = all(recording.values[number].kept == "whole" for number in found.values())
    return {name: recording.arrays[number] for name, number in found.items() if whole}


def against_recording(comparer: Comparer, report: Report, recording: Recording) -> Report:
    """Add to a comparison how its layers differ from the recording's, on the recorded input if possible."""
    backward = bool(recording.gradients) and any(step.param_grads for step in report.steps)
    cotangents = None if LOSS in comparer.engine.layer_names() else _incoming_gradients(recording)
    if backward and cotangents == {}:
        note = "Backward was not compared with the recording. Pass its `loss`, or record with whole=True."
        backward, report = False, replace(report, notes=[*report.notes, note])
    diverged = diff(recording_of(comparer.engine, report.on, backward, cotangents), recording)
    sides = comparer.sides(report.on, report.against)
    twins = _by_key(recording)
    replayed = {
        call.key: found
        for call in sides.tested.calls
        if call.made and comparer.selection.judges(call.layer)
        if (found := _replayed(sides, call, recording, twins)) is not None
    }
    return merged(comparer, report, diverged, replayed)


def against_other_names(comparer: Comparer, report: Report) -> Report:
    """The usual comparison could only set the two models side by side as wholes."""
    tested, reference = (
        recording_of(engine, config, backward=True)
        for engine, config in ((comparer.engine, report.on), (comparer.reference_engine, report.against))
    )
    return merged(comparer, report, diff(tested, reference), {})


def merged(
    comparer: Comparer, report: Report, diverged: Report, replayed: dict[CallKey, list[Finding]]
) -> Report:
    """A replay settles a layer's forward. The diff speaks for the rest."""
    own = {
        (finding.layer, finding.call, finding.phase)
        for finding in report.findings
        if finding.severity == "error"
    }
    explained = {(f.layer, f.call): f for f in diverged.findings if f.phase == "forward"}  # these say why
    found = [explained.get(key, finding) for key, findings in replayed.items() for finding in findings]
    found += [
        finding
        for finding in diverged.findings
        if finding.phase == "backward"
        or (finding.layer, finding.call) not in replayed
        or finding.op == GIVEN.kind
    ]
    found = [
        comparer.selection.mark(finding)
        for finding in found
        if comparer.selection.judges(finding.layer)
        and (finding.layer, finding.call, finding.phase) not in own
    ]
    theirs = {(step.layer, step.call, step.phase): step for step in diverged.steps}
    steps = []
    for step in report.steps:
        other = theirs.pop((step.layer, step.call, step.phase), None)
        settled = step.phase == "forward" and (step.layer, step.call) in replayed
        reason = None if settled or other is None else other.unjudged
        steps.append(replace(step, unjudged=step.unjudged or reason, twin=other.twin if other else None))
    steps += [step for key, step in theirs.items() if key in {(f.layer, f.call, f.phase) for f in found}]
    steps.sort(key=lambda step: step.phase == "backward")
    places = {(step.layer, step.call, step.phase): place for place, step in enumerate(steps)}
    findings = sorted(
        [*report.findings, *found],
        key=lambda finding: places.get((finding.layer, finding.call, finding.phase), 0),
    )
    return replace(
        report,
        steps=steps,
        findings=findings,
        notes=report.notes + diverged.notes,
        whole=diverged.whole,
        unexamined=report.unexamined or diverged.unexamined,
        against=diverged.against,
    )


def _by_key(recording: Recording) -> dict[CallKey, RecordedCall]:
    twins: dict[CallKey, RecordedCall] = {}
    counts: dict[str, int] = {}
    for call in recording.calls:
        counts[call.layer] = counts.get(call.layer, -1) + 1
        twins[call.layer, counts[call.layer]] = call
    return twins


def _recorded(call: Call, recording: Recording, twins: dict[CallKey, RecordedCall]) -> Iterator[Arrays]:
    """What the call's twin took in, and what it gave out, as far as they were kept whole."""
    twin = twins[call.key]
    taken, given = dict(twin.inputs), dict(twin.outputs)
    for tag, child in call.children.items():
        if other := twins.get(child.key):
            taken |= {Port(tag, name): number for name, number in other.outputs.items()}
            given |= {Port(tag, name): number for name, number in other.inputs.items()}
    for numbers in (taken, given):
        yield {
            name: recording.arrays[n] for name, n in numbers.items() if recording.values[n].kept == "whole"
        }


def _replayed(
    sides: Sides, call: Call, recording: Recording, twins: dict[CallKey, RecordedCall]
) -> list[Finding] | None:
    """None if the recording does not have all that the call needs."""
    if call.key not in twins or call.random:
        return None
    (inputs, outputs), mine = _recorded(call, recording, twins), call.feed.inputs
    # What objects such as caches hold is not recorded, and stays as the live run had it.
    needed = [
        name
        for name in mine
        if name in inputs or (name in call.differentiable and "." not in getattr(name, "name", name))
    ]
    if not all(
        name in inputs
        and inputs[name].shape == mine[name].shape
        and is_float(inputs[name].dtype) == is_float(mine[name].dtype)
        for name in needed
    ):
        return None
    if not all(name in outputs and outputs[name].shape == call.outputs[name].shape for name in call.made):
        return None
    given = {name: converted(inputs[name], device_of(mine[name]), mine[name].dtype) for name in needed}
    facts = Measurement.of(sides, call)
    facts = facts.with_feed(replace(facts.feed, inputs=mine | given, cotangents={}))
    for name in call.made:
        if (exact := facts.exact.outputs.get(name)) is None:
            return None
        pair = compare_arrays(outputs[name], exact := with_masks_alike(outputs[name], exact, True))
        roundoff = max(
            facts.roundoff("forward"),
            limits(outputs[name].dtype).roundoff,
            2.0**-11 * (recording.environment.get("tf32") == "True"),
        )
        change = facts.change(facts.perturb(roundoff, 0, backward=False), "forward", name)
        allowed = LIMIT * (
            (roundoff + facts.summing("forward")) * pair.rms
            + change
            + limits(outputs[name].dtype).smallest_subnormal
        )
        if pair.disagreements or pair.error_rms > allowed:
            gap = largest_gap(describe_tensor("forward", name), exact, outputs[name])
            evidence = f"On the recorded input, {gap} (the recorded value)."
            if not pair.disagreements and pair.rms:
                error, limit = percent(relative(pair)), percent(allowed / pair.rms)
                evidence += f" The tensor's relative error is {error}, while rounding allows {limit}."
            if factor := constant_factor(pair):
                evidence += f" Every value is {1 / factor.value:.5g} times the recorded value."
            fix = "Compare this layer's code with that of the recorded run."
            return [Finding(call.layer, "forward", "error", "mismatch", evidence, fix, call.index)]
    return []
