"""Find the first tensor that is much further from its counterpart than those that it was made from."""

from collections import defaultdict

from gradlab.diff.ends import compare
from gradlab.diff.pairing import rounding_of
from gradlab.diff.state import GIVEN, DiffState
from gradlab.diff.tracks import Node, Track
from gradlab.judge.alarm import describe_tensor
from gradlab.judge.thresholds import LIMIT
from gradlab.report import Finding
from gradlab.report.steps import LARGE_SHARE
from gradlab.report.text import percent


def judge_forward(state: DiffState) -> None:
    rounding, inherited = 0.0, dict[Track, float]()
    made_in = defaultdict[Node | None, float](float)  # the largest distance inside each parent so far
    for track in state.mine.all:
        node, match = track.maker, state.matches.get(track)
        # A leaf reads only its inputs. Other code may have read anything that came before it.
        is_leaf = node is not None and node.inputs and not node.children
        received = 0.0 if is_leaf else made_in[node if node and node.children else None]
        received = max([received, *(inherited.get(x, 0.0) for x in (node.inputs.values() if node else ()))])
        inherited[track] = received
        if match:
            rounding = max(rounding, rounding_of(match, state.floor))
            # After a fault, the error can vanish in one layer and reappear in the next.
            hidden = received if state.findings and match.distance > LIMIT * rounding else 0.0
            # A large error elsewhere does not excuse a leaf whose inputs are close.
            local = min(rounding, max(received, LARGE_SHARE / LIMIT)) if is_leaf else rounding
            gap, local = state.judge("forward", node or GIVEN, track.name, "output", match, received, local)
            inherited[track], rounding = max(gap, hidden), max(rounding, local)
            if node and received < gap < LARGE_SHARE:
                state.growth[node.key[0]] += gap * gap - received * received
        elif node and not _is_constant(track):
            what = describe_tensor("forward", track.name)
            state.sheets["forward", node].unjudged = f"{what} has no counterpart in the reference"
        while True:
            made_in[node] = max(made_in[node], inherited[track])
            if node is None:
                break
            node = node.parent
    state.forward_rounding = rounding
    if not any(finding.op == GIVEN.kind for finding in state.findings):
        state.sheets.pop(("forward", GIVEN), None)
    _blame_unpaired_layer(state)


def _blame_unpaired_layer(state: DiffState) -> None:
    """A layer that returns its input, or another shape, has no tensor to pair.

    A later one was blamed for it.
    """
    first = state.findings[0] if state.findings else None
    for node in state.mine.returned if first and first.op != GIVEN.kind else ():
        if first and node.key == (first.layer, first.call):
            return
        if evidence := _unlike_its_namesake(state, node):
            state.withdraw(0)
            fix = "Use the same layer in both models, with the same settings."
            state.add(node, Finding("", "forward", "error", "mismatch", evidence, fix), place=0)
            return


def _unlike_its_namesake(state: DiffState, node: Node) -> str | None:
    twin = state.theirs.nodes.get((state.matcher.twin_name(node.key[0]), node.key[1]))
    if node.children or not (twin and node.outputs and twin.outputs):
        return None
    mine, theirs = (next(iter(side.outputs.values())) for side in (node, twin))
    if node.is_idle and not twin.is_idle:
        match = compare(state, mine, theirs)
        if match and match.distance > state.tolerance:
            return (
                f"This layer returns its input unchanged, but the reference's {twin.kind} does not. Their "
                f"outputs differ by {percent(match.distance)}."
            )
    given = [[track.shapes for track in side.inputs.values()] for side in (node, twin)]
    if (
        state.same_batches
        and node.kind == twin.kind
        and given[0] == given[1]
        and mine.shapes != theirs.shapes
    ):
        return f"Its output has the shape {mine.shapes[0]}, and the reference's has {theirs.shapes[0]}."
    return None


def _is_constant(track: Track) -> bool:
    """A mask or the like, which each model may represent differently."""
    return track.is_whole and not any(track.rows(axis, False).any() for axis in list(track.widths)[:1])
