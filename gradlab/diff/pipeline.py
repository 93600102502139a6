"""From two recordings to a report: the layers in forward, the outputs, backward, and the reasons."""

import math

from gradlab.diff.backward import judge_backward
from gradlab.diff.ends import judge_outputs
from gradlab.diff.forward import judge_forward
from gradlab.diff.matching import forget_rows
from gradlab.diff.reasons import explain
from gradlab.diff.state import DiffState
from gradlab.diff.tokens import Fork, fork_of
from gradlab.diff.updates import before_updates, judge_updates
from gradlab.report import Finding, Report, Step
from gradlab.report.builder import build_report
from gradlab.report.findings import Whole
from gradlab.report.text import percent, plural
from gradlab.trace import Recording

_PHASES = ("forward", "backward", "update")
_NAMED = 3  # layers that add most rounding


def diff_recordings(tested: Recording, reference: Recording, names: dict[str, str]) -> Report:
    tested, reference = before_updates(tested), before_updates(reference)
    if fork := fork_of(tested, reference):
        tested, reference = fork.before(tested), fork.before(reference)
    try:
        state = DiffState(tested, reference, names)
        judge_forward(state)
        judge_outputs(state)
        if fork:
            _judge_tokens(state, fork)
        judge_backward(state)
        judge_updates(state)
        explain(state)
    finally:
        forget_rows()
    return _report(state)


def _judge_tokens(state: DiffState, fork: Fork) -> None:
    layer = next(call.layer for call in state.mine.recording.calls if call.run == fork.run - 1)
    root = state.mine.nodes[layer, 0]
    given = f"pass {fork.run + 1} receives different tokens in the two runs"
    if fork.same_scores and not state.findings:
        evidence = f"The runs differ outside the model: {given}, though the scores before it are the same."
        fix = "Select tokens the same way in both runs, with the same seed, sampling and logits processors."
        state.add(root, Finding("", "forward", "error", "mismatch", evidence, fix))
    tie = ", picked from scores that nearly tie" * bool(fork.near_tie and not state.findings)
    state.sheets["forward", root].unjudged = f"{given}{tie}, so only the passes before it are compared"


def _report(state: DiffState) -> Report:
    used = {match.theirs for match in state.matches.values()}
    if rest := [x.maker.key[0] or "the model" for x in state.theirs.all if x.maker and x not in used]:
        state.notes.append(
            f"No match was found for {plural(len(rest), 'tensor')} of the reference, starting in `{rest[0]}`."
        )
    steps = [
        Step(
            node.key[0],
            phase,
            node.kind,
            node.key[1],
            next((tensor.tested.dtype for tensor in sheet.tensors), ""),
            tuple(sheet.tensors),
            unjudged=sheet.unjudged,
            allowances=sheet.allowances,
            twin=sheet.twin,
        )
        for (phase, node), sheet in sorted(state.sheets.items(), key=lambda item: _PHASES.index(item[0][0]))
        if sheet.tensors or sheet.unjudged or state.is_blamed(node, phase) or node is state.mine.root
    ]
    whole, recording = _whole(state), state.mine.recording
    return build_report(
        recording.model,
        state.mine.config,
        state.theirs.config,
        steps,
        sorted(state.findings, key=lambda finding: _PHASES.index(finding.phase)),
        state.unexamined,
        notes=state.notes,
        environment=dict(recording.environment),
        whole=whole,
    )


def _whole(state: DiffState) -> Whole:
    """A scalar, such as a loss, counts only if there is no other output."""
    outputs = state.mine.outputs
    errors = {
        name: error
        for name, error in state.output_errors.items()
        if name not in outputs or math.prod(outputs[name].shapes[0]) > 1
    } or state.output_errors
    worst = max(errors, key=errors.__getitem__, default=None)
    layers, total = {}, sum(state.growth.values())
    if total and not state.has_error and worst and errors[worst] > state.floor:
        ranked = sorted(state.growth, key=state.growth.__getitem__, reverse=True)[:_NAMED]
        layers = {layer: state.growth[layer] / total for layer in ranked}
        listed = ", ".join(f"`{layer or '(model)'}` ({percent(share)})" for layer, share in layers.items())
        state.notes += [f"The difference grows most in {listed}."] * (sum(layers.values()) <= 0.5)
    name = worst if len(errors) > 1 else None
    return Whole(errors[worst] if worst else None, state.gradient_error, layers, output_name=name)
