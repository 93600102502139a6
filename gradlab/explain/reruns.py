"""Try a fix on the whole model, by making the comparison again."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gradlab.backend import Config
from gradlab.backend.dtypes import limits
from gradlab.judge.alarm import Alarm
from gradlab.report import Finding, Report, Step
from gradlab.report.findings import Remedy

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
            fix = f"Use loss scaling: tried with loss_scale={scale:.0f}, and the gradients then survive."
            return replace(finding, fix=fix, remedies=(Remedy("loss_scale", scale, True),))
    fix = (
        f"Use bfloat16, which has float32's range. A loss scale of {largest:.0f} was tried, "
        "and does not help."
    )
    return replace(finding, fix=fix, remedies=(Remedy("loss_scale", largest, False),))


def confirm(alarm: Alarm, findings: list[Finding], on: Config, rerun: Rerun | None) -> Finding:
    """Keep as working only the fixes that make the whole comparison better, and put them all in words."""
    finding, working, others = alarm.finding, [], []
    remedies = []
    for remedy in finding.remedies:
        action, whole = _action(remedy, alarm.epsilon), remedy.kind != "builtin" and rerun is not None
        if not remedy.worked:
            others.append(f"To {action} was tried, and does not help.")
        elif not whole or rerun is None:
            working.append(f"{action}: tried on this layer's input, and it is then sound")
        elif _is_better(finding, findings, _with(remedy, alarm, on, rerun)):
            working.append(f"{action}: tried on the whole model, and the fault is then gone")
        else:
            remedy = replace(remedy, worked=False)
            more = " gl.plan_precision finds the other layers that must change with it." * (
                remedy.kind == "dtype"
            )
            others.append(f"To {action} mends this layer alone, but not the model.{more}")
        remedies.append(remedy)
    sentences = [f"Or {it}." if n else f"{it[0].upper()}{it[1:]}." for n, it in enumerate(working)]
    if not working or not alarm.fixable or finding.cause == "saturation":
        sentences = [finding.fix, *(f"Or {it}." for it in working)]
    ordered = sorted(remedies, key=lambda remedy: not remedy.worked)
    return replace(finding, fix=" ".join([*sentences, *others]), remedies=tuple(ordered))


def _action(remedy: Remedy, epsilon: str | None) -> str:
    if remedy.kind == "epsilon":
        return f"raise `{epsilon}` to {remedy.value:g}"
    if remedy.kind == "builtin":
        return f"use the built-in {remedy.value}, which is the same function"
    return f"run this layer in {remedy.value}"


def _with(remedy: Remedy, alarm: Alarm, on: Config, rerun: Rerun) -> list[Finding]:
    layer = alarm.finding.layer
    if remedy.kind == "epsilon":
        return rerun(on, {layer: {str(alarm.epsilon): remedy.value}}).findings
    return rerun(replace(on, layers={**on.layers, layer: str(remedy.value)}), {}).findings


def _is_better(fault: Finding, before: list[Finding], after: list[Finding]) -> bool:
    """The layer has no such finding any more, and no new error has come up."""

    def errors(findings: list[Finding]) -> set[tuple[str, str]]:
        return {(finding.layer, finding.phase) for finding in findings if finding.severity == "error"}

    stays = any(
        (it.layer, it.phase, it.severity) == (fault.layer, fault.phase, fault.severity) for it in after
    )
    return not stays and errors(after) <= errors(before)
