"""Where two runs part: at a tensor that is much further from its counterpart than what it was made from."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

from gradlab.backend import Config
from gradlab.backend.dtypes import FLOATS
from gradlab.diff import likeness
from gradlab.diff.backward import judge_backward
from gradlab.diff.ledger import GIVEN, DiffState, Sheet
from gradlab.diff.matching import forget_rows
from gradlab.diff.pairing import rounding_of
from gradlab.diff.tokens import Fork, fork_of
from gradlab.diff.tracks import Node, Track
from gradlab.judge.alarm import describe
from gradlab.judge.thresholds import LIMIT
from gradlab.report import Finding, Report, Step
from gradlab.report.builder import build_report
from gradlab.report.findings import Whole
from gradlab.report.steps import LARGE_SHARE
from gradlab.trace import Recording


def parting(tested: Recording, reference: Recording, names: dict[str, str]) -> Report:
    if fork := fork_of(tested, reference):
        tested, reference = fork.before(tested), fork.before(reference)
    try:
        ledger = DiffState(tested, reference, names)
        _forward(ledger)
        _weights(ledger)
        if fork:
            _tokens(ledger, fork)
        judge_backward(ledger)
    finally:
        forget_rows()
    return _report(ledger)


def _forward(ledger: DiffState) -> None:
    rounding, inherited = 0.0, dict[Track, float]()
    made_in = defaultdict[Node | None, float](float)  # the largest distance inside each parent so far
    for track in ledger.mine.all:
        node, match = track.maker, ledger.matches.get(track)
        # A leaf is handed its inputs. Other code may have read anything that came before it.
        is_leaf = node is not None and node.inputs and not node.children
        handed = 0.0 if is_leaf else made_in[node if node and node.children else None]
        handed = max([handed, *(inherited.get(it, 0.0) for it in (node.inputs.values() if node else ()))])
        inherited[track] = handed
        if match:
            rounding = max(rounding, rounding_of(match, ledger.floor))
            # Behind a fault, a layer may hide the error for the next to show again.
            hidden = handed if ledger.findings and match.distance > LIMIT * rounding else 0.0
            maker = node or GIVEN
            # A large error elsewhere does not excuse a leaf whose inputs are close.
            local = min(rounding, max(handed, LARGE_SHARE / LIMIT)) if is_leaf else rounding
            gap, local = ledger.judge("forward", maker, track.name, "output", match, handed, local)
            inherited[track], rounding = max(gap, hidden), max(rounding, local)
        elif node and not _is_constant(track):
            what = describe("forward", track.name)
            ledger.sheets["forward", node].unjudged = f"{what} has no counterpart in the reference"
        while True:
            made_in[node] = max(made_in[node], inherited[track])
            if node is None:
                break
            node = node.parent
    ledger.forward_rounding = rounding
    if ("forward", GIVEN) in ledger.sheets and not any(it.cause and not it.layer for it in ledger.findings):
        del ledger.sheets["forward", GIVEN]


def _weights(ledger: DiffState) -> None:
    """Other weights explain a parting, and show a second fault behind the first."""
    mine, theirs = ledger.mine.recording, ledger.theirs.recording
    parted = bool(ledger.findings)
    for name in mine.weights if parted else ():
        layer, _, key = name.rpartition(".")
        twin = f"{ledger.matcher.twin_name(layer)}.{key}".lstrip(".")
        node, their_node = (
            ledger.mine.nodes.get((layer, 0)),
            ledger.theirs.nodes.get((ledger.matcher.twin_name(layer), 0)),
        )
        if not (node and their_node and (words := likeness.describe_weight(mine, name, theirs, twin))):
            continue
        place = next((i for i, it in enumerate(ledger.findings) if it.layer == layer), None)
        fix = "Load the same weights on both sides."
        if place is not None and ledger.findings[place].fix != fix:
            ledger.findings[place] = replace(
                ledger.findings[place], evidence=f"{ledger.findings[place].evidence} {words}", fix=fix
            )
        elif (
            place is None
            and ledger.sheets.get(("forward", node), Sheet()).unjudged
            and node.kind == their_node.kind
        ):
            ledger.findings.append(Finding(layer, "forward", "error", "mismatch", words, fix))


def _tokens(ledger: DiffState, fork: Fork) -> None:
    layer = next(it.layer for it in ledger.mine.recording.calls if it.run == fork.run - 1)
    root = ledger.mine.nodes[layer, 0]
    given = f"pass {fork.run + 1} is given other tokens in the two runs"
    if fork.same_scores and not ledger.findings:
        evidence = f"The runs part outside the model: {given}, though the scores before it are the same."
        fix = "Pick tokens alike on both sides: the same seed, sampling and logits processors."
        ledger.findings.append(Finding(root.key[0], "forward", "error", "mismatch", evidence, fix))
    tie = ", picked from scores that nearly tie" * bool(fork.near_tie and not ledger.findings)
    ledger.sheets["forward", root].unjudged = f"{given}{tie}, so only the passes before it are compared"


def _report(ledger: DiffState) -> Report:
    mine, theirs = ledger.mine.recording, ledger.theirs.recording
    used = {match.theirs for match in ledger.matches.values()}
    if rest := [it.maker.key[0] or "the model" for it in ledger.theirs.all if it.maker and it not in used]:
        ledger.notes.append(
            f"{len(rest)} tensor(s) of the reference were not lined up, first in `{rest[0]}`."
        )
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
        for (phase, node), it in ledger.sheets.items()
    ]
    last = max(ledger.matches, key=lambda it: (math.prod(it.values[0].shape) > 1, it.place), default=None)
    # Of the model's result, and not of some tensor on the way to it.
    ends = last and (
        last.place >= len(ledger.mine.all) - 2 or ledger.matches[last].theirs is ledger.theirs.all[-1]
    )
    whole = Whole(ledger.matches[last].distance if last and ends else None)
    return build_report(
        mine.model,
        _config(mine),
        _config(theirs),
        steps,
        ledger.findings,
        notes=ledger.notes,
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
