"""Try a fix on the whole model, by making the comparison again."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gradlab.backend import Config
from gradlab.backend.dtypes import limits
from gradlab.judge.alarm import Alarm, capitalised
from gradlab.report import Finding, Report, Step, notation
from gradlab.report.findings import Remedy
from gradlab.report.text import called

Rerun = Callable[[Config, dict[str, dict[str, Any]]], Report]  # with other attributes, by layer


def try_loss_scale(
    finding: Finding, steps: list[Step], on: Config, compare: Callable[[Config], Report]
) -> Finding:
    grads = [tensor.reference for step in steps if step.phase == "backward" for tensor in step.tensors]
    peak = max((summary.largest for summary in grads if summary), default=0.0)
    room = limits(on.autocast or on.dtype).largest / 16 / max(peak, 1e-30)
    largest = on.loss_scale * 2.0 ** min(max(math.floor(math.log2(room)), 1), 24)
    # One that float16 itself can hold is the easiest to use.
    for scale in dict.fromkeys([min(largest, max(2.0**15, 2 * on.loss_scale)), largest]):
        errors = [
            finding
            for finding in compare(replace(on, loss_scale=scale)).findings
            if finding.severity == "error"
        ]
        if not any(
            error.phase == "backward" and error.cause in ("underflow", "overflow") for error in errors
        ):
            fix = (
                f"Use loss scaling. In a rerun with loss_scale={scale:.0f}, the gradients no longer "
                "underflow."
            )
            return replace(finding, fix=fix, remedies=(Remedy("loss_scale", scale, True),))
    fix = (
        f"Use bfloat16, which has float32's range. A loss scale of {largest:.0f} was tried and did not help."
    )
    return replace(finding, fix=fix, remedies=(Remedy("loss_scale", largest, False),))


def confirm(alarm: Alarm, findings: list[Finding], on: Config, rerun: Rerun | None) -> Finding:
    """Keep as working only the fixes that make the whole comparison better, and put them all in words."""
    finding, working, others = alarm.finding, [], []
    remedies = []
    for remedy in finding.remedies:
        action, doing = _action(remedy, alarm.epsilon)
        if remedy.crash:
            others.append(f"{doing} could not be tried, because it raised {remedy.crash.rstrip('.')}.")
        elif not remedy.worked:
            others.append(f"{doing} was tried and did not help.")
        elif remedy.kind == "builtin" or rerun is None:
            working.append(f"{action}. Verified by rerunning this layer on the same input.")
        elif _is_better(finding, findings, after := _with(remedy, alarm, on, rerun)):
            working.append(f"{action}. Verified by rerunning the whole model.")
        elif crash := new_crash(findings, after):
            remedy = replace(remedy, worked=False, crash=crash.evidence)
            others.append(
                f"{doing} fixes it in isolation, but the whole model could not be run that way. "
                f"{why_not_run(crash)}"
            )
        else:
            remedy = replace(remedy, worked=False)
            more = " `gl.plan_precision` finds all the layers that need a higher precision." * (
                remedy.kind == "dtype"
            )
            others.append(f"{doing} fixes it in isolation, but the whole model still has an error.{more}")
        remedies.append(remedy)
    if not working or not alarm.fixable or finding.cause == "saturation":
        sentences = [finding.fix]
    else:
        sentences = [capitalised(working.pop(0))]
    sentences += [f"Alternatively, {sentence}" for sentence in working]
    ordered = sorted(remedies, key=lambda remedy: not remedy.worked)
    return replace(finding, fix=" ".join([*sentences, *others]), remedies=tuple(ordered))


def _action(remedy: Remedy, epsilon: str | None) -> tuple[str, str]:
    """A fix as an instruction, and as the subject of a sentence."""
    if remedy.kind == "epsilon":
        what = f"`{epsilon}` to {notation.number(float(remedy.value))}"
        return f"raise {what}", f"Raising {what}"
    if remedy.kind == "builtin":
        what = f"the built-in `{remedy.value}`"
        return f"use {what}, which computes the same function", f"Using {what}"
    return f"run this layer in {remedy.value}", f"Running this layer in {remedy.value}"


def _with(remedy: Remedy, alarm: Alarm, on: Config, rerun: Rerun) -> list[Finding]:
    layer = alarm.finding.layer
    if remedy.kind == "epsilon":
        return rerun(on, {layer: {str(alarm.epsilon): remedy.value}}).findings
    return rerun(replace(on, layers={**on.layers, layer: str(remedy.value)}), {}).findings


def new_crash(before: list[Finding], after: list[Finding]) -> Finding | None:
    """A crash that only the second comparison has."""
    known = {finding.position for finding in before if finding.cause == "crash"}
    return next((f for f in after if f.cause == "crash" and f.position not in known), None)


def why_not_run(crash: Finding) -> str:
    return f"It stopped in {called(crash.layer)}. {crash.evidence}"


def _is_better(fault: Finding, before: list[Finding], after: list[Finding]) -> bool:
    """The layer has no such finding any more, and no new error has come up."""

    def errors(findings: list[Finding]) -> set[tuple[str, str]]:
        return {(finding.layer, finding.phase) for finding in findings if finding.severity == "error"}

    stays = any(
        (finding.layer, finding.phase, finding.severity) == (fault.layer, fault.phase, fault.severity)
        for finding in after
    )
    return not stays and errors(after) <= errors(before)
