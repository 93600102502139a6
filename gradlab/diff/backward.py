"""Find the first layer whose input gradient differs, if the runs agree in forward."""

import math

import numpy as np

from gradlab.diff import likeness
from gradlab.diff.matching import Match, distance
from gradlab.diff.state import DiffState
from gradlab.diff.tracks import Node, Track
from gradlab.diff.weight_gradients import judge_weight_gradients
from gradlab.diff.weighting import take_out_factors
from gradlab.judge.thresholds import LIMIT


def judge_backward(state: DiffState) -> None:
    mine, theirs = state.mine.recording, state.theirs.recording
    if not (mine.gradients and theirs.gradients):
        if theirs.gradients and not mine.is_dump:
            state.unexamined.append(
                "The reference has gradients, but the tested run has none. Call `backward()` inside its "
                "`gl.record` block, or record the reference without it to compare only the forward pass."
            )
        elif mine.gradients or theirs.gradients:
            state.notes.append("Only one run has gradients, so the backward pass was not compared.")
        return
    diverged = state.has_error
    if not diverged:
        take_out_factors(state)
    rounding, distances, worst = state.forward_rounding, dict[Track, float](), state.rerouted
    noise = set[Track]()
    for track in reversed(state.mine.all):
        if not track.gradient:
            continue
        readers = [
            leaf
            for leaf in track.readers
            if not leaf.children and any(x.gradient for x in leaf.outputs.values())
        ] or track.readers[-1:]
        node = readers[0] if readers else track.maker and (track.maker.parent or track.maker)
        forward = state.matches.get(track)
        match = None if diverged or not forward else forward.of_gradients()
        if match and _is_a_branch(state, match, LIMIT * max(rounding, worst)):
            match = None
        if node is None or forward is None or match is None or not _is_comparable(state, match):
            reason = (
                "the runs already differ in the forward pass"
                if diverged
                else "the gradient has no counterpart in the reference"
            )
            if node:
                state.sheets["backward", node].unjudged = reason
            continue
        fed_noise = bool(node.outputs) and noise.issuperset(node.outputs.values())
        if LIMIT * rounding < match.distance < math.inf and (fed_noise or _is_noise(state, node, match)):
            noise.add(track)
            state.sheets["backward", node].unjudged = "a gradient is zero up to rounding error in both runs"
            distances[track] = match.distance
            continue
        if node.children or _may_flip(state, node, match, rounding):
            # An error of e in forward flips about e of the gradients at a kink.
            rounding = max(rounding, min(match.distance, 2 * math.sqrt(state.forward_rounding)) / 2)
            if _only_at_kinks(forward, match, LIMIT * rounding):
                rounding = max(rounding, match.distance)
        name = next((port for port, given in node.inputs.items() if given is track), None)
        name = name or (
            f"{track.maker.key[0]}:{track.name}" if track.maker and track.maker is not node else track.name
        )
        gap, rounding = state.judge("backward", node, name, "input_grad", match, worst, rounding)
        distances[track], worst = match.distance, max(worst, gap)
    judge_weight_gradients(state, distances, rounding)
    if state.weighting and state.gradient_error is None and not (state.rows_left_out or state.has_error):
        state.add(state.mine.root, state.weighting)


def _is_comparable(state: DiffState, gradients: Match) -> bool:
    """The gradient of a tensor that all samples share, such as positions, is a sum over each pass's own."""
    mine, theirs = map(len, gradients.rows())
    per_sample = all(
        track.shapes[0][:1] == track.recording.values[track.owner.first_inputs[0]].shape[:1]
        for track in gradients.tracks
        if track.owner.first_inputs
    )
    return per_sample if state.mine.ranks != state.theirs.ranks else mine == theirs


def _may_flip(state: DiffState, node: Node, gradients: Match, rounding: float) -> bool:
    """Whether the difference is one that kinks make, as a ReLU's or a pool's: large, in a few elements."""
    if state.mine.weights_of.get(node) and gradients.sketched:
        return False
    a, b = gradients.paired_rows()
    if gradients.sketched:
        return likeness.factor_between(a, b) is None
    wrong = abs(a - b) > LIMIT * rounding * np.maximum(abs(b), math.sqrt(float(np.square(b).mean())))
    return int(wrong.sum()) <= 2 + LIMIT * state.forward_rounding * wrong.size


def _is_a_branch(state: DiffState, gradients: Match, allowed: float) -> bool:
    """`x.float()` is `x` on one side and a copy on the other, with a share of the gradient."""
    if gradients.distance <= allowed:
        return False
    sources = (
        match.of_gradients()
        for match in state.matches.values()
        if match.theirs.place == gradients.theirs.place and match.mine.place < gradients.mine.place
    )
    return any(source and source.distance <= allowed for source in sources)


def _is_noise(state: DiffState, node: Node, gradients: Match) -> bool:
    """As for a weight that is divided by itself: each side has only its own rounding of what came in."""
    incoming = max(
        (output.gradient.values[0].rms for output in node.outputs.values() if output.gradient), default=0.0
    )
    sides = ((state.mine, gradients.mine), (state.theirs, gradients.theirs))
    return bool(node.children) and all(
        track.values[0].rms <= LIMIT * incoming * max(state.floor, side.roundoff) for side, track in sides
    )


def _only_at_kinks(forward: Match, gradients: Match, allowed: float) -> bool:
    """Whether the gradients differ only where rounding put the value on the other side of zero."""
    if gradients.distance <= allowed or forward.sketched or gradients.sketched or not forward.in_order:
        return False
    kept = np.equal(*(rows > 0 for rows in forward.rows()))
    return not kept.all() and distance(*(rows[kept] for rows in gradients.rows())) <= allowed
