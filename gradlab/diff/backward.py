"""Where the gradients of two runs part, if their values do not."""

import math
import re

import numpy as np

from gradlab.diff import likeness
from gradlab.diff.figures import stats_of
from gradlab.diff.matching import Match, distance
from gradlab.diff.state import DiffState, Sheet
from gradlab.diff.tracks import Node, Track
from gradlab.judge.thresholds import LIMIT
from gradlab.report import Finding
from gradlab.report.steps import LARGE_SHARE
from gradlab.report.text import percent

# An error of e in forward flips about e of their gradients.
_FLIPPING = re.compile("relu|pool", re.IGNORECASE)


def judge_backward(state: DiffState) -> None:
    mine, theirs = state.mine.recording, state.theirs.recording
    if not (mine.gradients and theirs.gradients):
        state.notes += ["Only one run has gradients, so backward was not compared."] * bool(
            mine.gradients or theirs.gradients
        )
        return
    parted = bool(state.findings)
    rounding, distances, worst = state.forward_rounding, dict[Track, float](), state.rerouted
    noise = set[Track]()
    for track in reversed(state.mine.all):
        if not track.gradient:
            continue
        readers = [it for it in track.readers if not it.children] or track.readers[-1:]
        node = readers[0] if readers else track.maker and (track.maker.parent or track.maker)
        forward = state.matches.get(track)
        match = None if parted or not forward else forward.of_gradients()
        if match and _is_a_branch(state, match, LIMIT * max(rounding, worst)):
            match = None
        if node is None or forward is None or match is None or len(set(map(len, match.rows()))) > 1:
            reason = (
                "the runs part in forward already"
                if parted
                else "its gradient has no counterpart in the reference"
            )
            if node:
                state.sheets["backward", node].unjudged = reason
            continue
        fed_noise = bool(node.outputs) and noise.issuperset(node.outputs.values())
        if LIMIT * rounding < match.distance < math.inf and (fed_noise or _is_noise(state, node, match)):
            noise.add(track)
            state.sheets[
                "backward", node
            ].unjudged = "a gradient in it is zero but for rounding, on both sides"
            distances[track] = match.distance
            continue
        if node.children or _FLIPPING.search(node.kind):
            rounding = max(rounding, min(match.distance, 2 * math.sqrt(state.forward_rounding)) / 2)
            if _only_at_kinks(forward, match, LIMIT * rounding):
                rounding = max(rounding, match.distance)
        name = next((port for port, it in node.inputs.items() if it is track), None)
        name = name or (
            f"{track.maker.key[0]}:{track.name}" if track.maker and track.maker is not node else track.name
        )
        gap, rounding = state.judge("backward", node, name, "input_grad", match, worst, rounding)
        distances[track], worst = match.distance, max(worst, gap)
    _weight_gradients(state, distances, rounding, parted)


def _is_a_branch(state: DiffState, gradients: Match, allowed: float) -> bool:
    """`x.float()` is `x` on one side and a copy on the other, with a share of the gradient."""
    if gradients.distance <= allowed:
        return False
    sources = (
        it.of_gradients()
        for it in state.matches.values()
        if it.theirs.place == gradients.theirs.place and it.mine.place < gradients.mine.place
    )
    return any(it and it.distance <= allowed for it in sources)


def _is_noise(state: DiffState, node: Node, gradients: Match) -> bool:
    """As for a weight that is divided by itself: each side has only its own rounding of what came in."""
    incoming = max((it.gradient.values[0].rms for it in node.outputs.values() if it.gradient), default=0.0)
    sides = ((state.mine, gradients.mine), (state.theirs, gradients.theirs))
    return bool(node.children) and all(
        track.values[0].rms <= LIMIT * incoming * max(state.floor, side.roundoff) for side, track in sides
    )


def _weight_gradients(state: DiffState, distances: dict[Track, float], rounding: float, parted: bool) -> None:
    mine, theirs = state.mine.recording, state.theirs.recording
    largest = max(
        (mine.values[mine.gradients[n]].rms for n in mine.weights.values() if n in mine.gradients),
        default=0.0,
    )
    for name, number in reversed(mine.weights.items()):
        layer, _, key = name.rpartition(".")
        node, own = state.mine.nodes.get((layer, 0)), mine.gradients.get(number)
        if node is None or own is None:
            continue
        sheet, twin = state.sheets["backward", node], state.sheets.get(("forward", node), Sheet()).twin
        other = theirs.gradients.get(theirs.weights.get(f"{twin}.{key}".lstrip("."), -1))
        same = (
            other is not None
            and likeness.describe_weight(mine, name, theirs, f"{twin}.{key}".lstrip(".")) is None
        )
        gap = likeness.weight_distance(mine, own, theirs, other) if other is not None and same else None
        handed = [distances[it] for it in node.outputs.values() if it in distances]
        if parted or gap is None or other is None or not handed:
            sheet.unjudged = sheet.unjudged or (
                "the runs part in forward already"
                if parted
                else f"the gradient of `{key}` has no counterpart in the reference"
            )
            continue
        value = mine.values[own]
        # A gradient that is a sum of terms which cancel is mostly rounding.
        terms = _bias_terms(node, value.shape) if key == "bias" else 0.0
        size = max(value.rms, theirs.values[other].rms)
        limit = LIMIT * max(1.0, largest / (value.rms or math.inf) / 16, terms / (size or math.inf))
        earlier = distances.values() if state.findings else ()
        allowed = limit * max(rounding, state.rerouted, *handed, *earlier)
        sheet.tensors.append(
            stats_of(key, "param_grad", (mine, own), (theirs, other), gap, gap, max(handed), allowed)
        )
        block = state.routing.block_round(node) if gap > min(allowed, LARGE_SHARE) else None
        if block and block.rerouted.any():
            sheet.unjudged = block.reason
        elif limit * rounding < gap <= allowed:
            sheet.unjudged = sheet.unjudged or "it is handed values that differ already"
        elif gap > allowed and not any((it.layer, it.phase) == (layer, "backward") for it in state.findings):
            how = f"is {percent(gap)} off the reference's, where rounding allows {percent(allowed)}"
            how = "holds NaN, and the reference's does not" if value.nans > theirs.values[other].nans else how
            evidence = f"The runs part here: the gradient of `{key}` {how}."
            fix = "Compare this layer's backward rule on the two sides."
            state.findings.append(Finding(layer, "backward", "error", "wrong_backward", evidence, fix))


def _bias_terms(node: Node, shape: tuple[int, ...]) -> float:
    """A bias's gradient sums the incoming one. This is the size that it has if nothing cancels."""
    norms = (it.gradient.bulk[1] for it in node.outputs.values() if it.gradient)
    return max(norms, default=0.0) / math.sqrt(math.prod(shape))


def _only_at_kinks(forward: Match, gradients: Match, allowed: float) -> bool:
    """Whether the gradients differ only where rounding put the value on the other side of zero."""
    if gradients.distance <= allowed or forward.sketched or gradients.sketched or not forward.in_order:
        return False
    kept = np.equal(*(it > 0 for it in forward.rows()))
    return not kept.all() and distance(*(it[kept] for it in gradients.rows())) <= allowed
