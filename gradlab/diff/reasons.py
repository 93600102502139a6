"""Say why a layer differs from its twin: its arguments, its settings, or the tensors that it holds."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradlab.diff import likeness
from gradlab.diff.state import GIVEN, DiffState
from gradlab.diff.tracks import Node
from gradlab.report import Finding

_MOST = 4  # settings that a finding names
_SAME_WEIGHTS = "Load the same weights in both models."


def explain(state: DiffState) -> None:
    for place, finding in enumerate(state.findings):
        node = state.mine.nodes.get((finding.layer, finding.call))
        if not node or finding.op == GIVEN.kind or finding.cause not in ("mismatch", "wrong_backward"):
            continue
        if (twin := state.twin_of(node)) and (reasons := list(_reasons(state, node, twin))):
            evidence = " ".join([finding.evidence, *(sentence for sentence, _ in reasons)])
            state.findings[place] = replace(finding, evidence=evidence, fix=reasons[0][1])
    _faults_behind(state)


def _reasons(state: DiffState, node: Node, twin: Node) -> Iterator[tuple[str, str]]:
    """Each sentence of evidence, with its fix."""
    if words := state.weights_differ(node, twin):
        yield words, _SAME_WEIGHTS
    if words := _integers(state, node, twin):
        yield words, "Find where those integers are computed, and make them the same in both models."
    if node.kind != twin.kind and state.mine.recording.model == state.theirs.recording.model:
        yield (
            f"It is a {node.kind}, and the reference's is a {twin.kind}.",
            "Use the same layer in both models.",
        )
    settings = node.settings_unlike(twin) or _settings_around(state, node)
    if settings:
        listed = "; ".join(
            f"`{name}` is {a} here and {b} in the reference"
            for name, (a, b) in list(settings.items())[:_MOST]
        )
        more = f"; and {len(settings) - _MOST} more" * (len(settings) > _MOST)
        yield (
            f"Its settings differ: {listed}{more}.",
            f"Make `{next(iter(settings))}` the same in both models.",
        )
    if len(node.calls) > len(twin.calls):
        first = node.calls[0].settings
        stuck = [
            name
            for name in first
            if not name.startswith("self.") and all(call.settings.get(name) == "0" for call in node.calls)
        ]
        if stuck:
            yield (
                f"It is called with `{stuck[0]}=0` in all {len(node.calls)} passes.",
                f"If `{stuck[0]}` is a position, advance it in each pass that continues the sequence.",
            )


def _settings_around(state: DiffState, node: Node) -> dict[str, tuple[str, str]]:
    """A layer may read its children's settings, or a config that it shares with the layers above it."""
    found: dict[str, tuple[str, str]] = {}
    for child in node.children:
        if twin := state.twin_of(child):
            found |= {
                f"{child.key[0]}.{name.removeprefix('self.')}": pair
                for name, pair in child.settings_unlike(twin).items()
            }
    above = node.parent
    while above:
        if twin := state.twin_of(above):
            found |= {
                name.removeprefix("self."): pair
                for name, pair in above.settings_unlike(twin).items()
                if name.count(".") > 1
            }
        above = above.parent
    return found


def _integers(state: DiffState, node: Node, twin: Node) -> str | None:
    """Such as positions. The passes of a decoding run are joined along their last axis."""
    for port in node.calls[0].inputs:
        sides = [
            [tracks.recording.arrays[call.inputs[port]] for call in side.calls if port in call.inputs]
            for tracks, side in ((state.mine, node), (state.theirs, twin))
        ]
        if not all(sides) or any(x.dtype.kind not in "iu" or not x.ndim for side in sides for x in side):
            continue
        leading = {x.shape[:-1] for side in sides for x in side}
        if len(leading) > 1 and any(math.prod(shape) == 1 for shape in leading):  # one row stands for all
            sides = [[x.reshape(-1, x.shape[-1])[:1] for x in side] for side in sides]
        elif len(leading) > 1:
            continue
        a, b = (np.concatenate(side, axis=-1) for side in sides)
        if a.shape == b.shape and (words := likeness.describe_integers(a, b)):
            return f"An integer input differs: `{port}` {words}."
    return None


def _faults_behind(state: DiffState) -> None:
    """After the first fault the values are uninformative, but different weights can still be found."""
    blamed = {finding.layer for finding in state.findings}
    for (phase, node), sheet in list(state.sheets.items()) if state.has_error else ():
        twin = state.twin_of(node) if phase == "forward" and sheet.unjudged else None
        is_open = twin and twin.kind == node.kind and node.key[0] not in blamed and not node.key[1]
        if twin and is_open and (words := state.weights_differ(node, twin)):
            state.add(node, Finding("", "forward", "error", "mismatch", words, _SAME_WEIGHTS))
