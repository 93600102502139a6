"""Where two runs part: at a tensor that is much further from its counterpart than what it was made from."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

from gradlab.backend import Config
from gradlab.backend.dtypes import FLOATS
from gradlab.diff import likeness
from gradlab.diff.backward import judge_backward
from gradlab.diff.matching import forget_rows
from gradlab.diff.pairing import rounding_of
from gradlab.diff.state import GIVEN, DiffState, Sheet
from gradlab.diff.tokens import Fork, fork_of
from gradlab.diff.tracks import Node, Track
from gradlab.judge.alarm import describe
from gradlab.judge.thresholds import LIMIT
from gradlab.report import Finding, Report, Step
from gradlab.report.builder import build_report
from gradlab.report.findings import Whole
from gradlab.report.steps import LARGE_SHARE
from gradlab.trace import Recording


def diff_recordings(tested: Recording, reference: Recording, names: dict[str, str]) -> Report:
    if fork := fork_of(tested, reference):
        tested, reference = fork.before(tested), fork.before(reference)
    try:
        state = DiffState(tested, reference, names)
        _forward(state)
        _weights(state)
        if fork:
            _tokens(state, fork)
        judge_backward(state)
    finally:
        forget_rows()
    return _report(state)


def _forward(state: DiffState) -> None:
    rounding, inherited = 0.0, dict[Track, float]()
    made_in = defaultdict[Node | None, float](float)  # the largest distance inside each parent so far
    for track in state.mine.all:
        node, match = track.maker, state.matches.get(track)
        # A leaf is handed its inputs. Other code may have read anything that came before it.
        is_leaf = node is not None and node.inputs and not node.children
        handed = 0.0 if is_leaf else made_in[node if node and node.children else None]
        handed = max([handed, *(inherited.get(it, 0.0) for it in (node.inputs.values() if node else ()))])
        inherited[track] = handed
        if match:
            rounding = max(rounding, rounding_of(match, state.floor))
            # Behind a fault, a layer may hide the error for the next to show again.
            hidden = handed if state.findings and match.distance > LIMIT * rounding else 0.0
            maker = node or GIVEN
            # A large error elsewhere does not excuse a leaf whose inputs are close.
            local = min(rounding, max(handed, LARGE_SHARE / LIMIT)) if is_leaf else rounding
            gap, local = state.judge("forward", maker, track.name, "output", match, handed, local)
            inherited[track], rounding = max(gap, hidden), max(rounding, local)
        elif node and not _is_constant(track):
            what = describe("forward", track.name)
            state.sheets["forward", node].unjudged = f"{what} has no counterpart in the reference"
        while True:
            made_in[node] = max(made_in[node], inherited[track])
            if node is None:
                break
            node = node.parent
    state.forward_rounding = rounding
    if ("forward", GIVEN) in state.sheets and not any(it.cause and not it.layer for it in state.findings):
        del state.sheets["forward", GIVEN]


def _weights(state: DiffState) -> None:
    """Other weights explain a parting, and show a second fault behind the first."""
    mine, theirs = state.mine.recording, state.theirs.recording
    parted = bool(state.findings)
    for name in mine.weights if parted else ():
        layer, _, key = name.rpartition(".")
        twin = f"{state.matcher.twin_name(layer)}.{key}".lstrip(".")
        node, their_node = (
            state.mine.nodes.get((layer, 0)),
            state.theirs.nodes.get((state.matcher.twin_name(layer), 0)),
        )
        if not (node and their_node and (words := likeness.describe_weight(mine, name, theirs, twin))):
            continue
        place = next((i for i, it in enumerate(state.findings) if it.layer == layer), None)
        fix = "Load the same weights on both sides."
        if place is not None and state.findings[place].fix != fix:
            state.findings[place] = replace(
                state.findings[place], evidence=f"{state.findings[place].evidence} {words}", fix=fix
            )
        elif (
            place is None
            and state.sheets.get(("forward", node), Sheet()).unjudged
            and node.kind == their_node.kind
        ):
            state.findings.append(Finding(layer, "forward", "error", "mismatch", words, fix))


def _tokens(state: DiffState, fork: Fork) -> None:
    layer = next(it.layer for it in state.mine.recording.calls if it.run == fork.run - 1)
    root = state.mine.nodes[layer, 0]
    given = f"pass {fork.run + 1} is given other tokens in the two runs"
    if fork.same_scores and not state.findings:
        evidence = f"The runs part outside the model: {given}, though the scores before it are the same."
        fix = "Pick tokens alike on both sides: the same seed, sampling and logits processors."
        state.findings.append(Finding(root.key[0], "forward", "error", "mismatch", evidence, fix))
    tie = ", picked from scores that nearly tie" * bool(fork.near_tie and not state.findings)
    state.sheets["forward", root].unjudged = f"{given}{tie}, so only the passes before it are compared"


def _report(state: DiffState) -> Report:
    mine, theirs = state.mine.recording, state.theirs.recording
    used = {match.theirs for match in state.matches.values()}
    if rest := [it.maker.key[0] or "the model" for it in state.theirs.all if it.maker and it not in used]:
        state.notes.append(f"{len(rest)} tensor(s) of the reference were not lined up, first in `{rest[0]}`.")
    steps = [
        Step(
            node.key[0],
            phase,
            node.kind,
            node.key[1],
            next((t.tested.dtype for t in it.tensors), ""),
            tuple(it.tensors),
            unjudged=it.unjudged,
            twin=it.twin,
        )
        for (phase, node), it in state.sheets.items()
    ]
    last = max(state.matches, key=lambda it: (math.prod(it.values[0].shape) > 1, it.place), default=None)
    # Of the model's result, and not of some tensor on the way to it.
    ends = last and (
        last.place >= len(state.mine.all) - 2 or state.matches[last].theirs is state.theirs.all[-1]
    )
    whole = Whole(state.matches[last].distance if last and ends else None)
    return build_report(
        mine.model,
        _config(mine),
        _config(theirs),
        steps,
        state.findings,
        notes=state.notes,
        environment=dict(mine.environment),
        whole=whole,
    )


def _is_constant(track: Track) -> bool:
    """A mask or the like, which each side may spell in its own way."""
    return track.is_whole and not any(track.rows(axis, False).any() for axis in list(track.widths)[:1])


def _config(recording: Recording) -> Config:
    dtypes = Counter(it.dtype for it in recording.values if it.dtype in map(str, FLOATS))
    device = recording.environment.get("device", "cpu")
    return Config(
        device if device != "tpu" else "xla", max(dtypes, key=dtypes.__getitem__, default="float32")
    )
