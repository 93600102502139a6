"""Where two runs part: at a tensor that is much further from its counterpart than what it was made from."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from gradlab.backend import Config
from gradlab.backend.dtypes import FLOATS
from gradlab.backend.tf32 import TF32_ROUNDOFF
from gradlab.diagnose.decide.alarm import describe
from gradlab.diagnose.thresholds import LIMIT
from gradlab.diff import likeness
from gradlab.diff.figures import located, stats_of
from gradlab.diff.matching import RECOGNISABLE, Match, Matcher, distance, forget_rows
from gradlab.diff.pairing import pair_up, rounding_of, within
from gradlab.diff.routing import Routing
from gradlab.diff.tokens import fork_of
from gradlab.diff.tracks import Node, Track, Tracks
from gradlab.recording import Recording
from gradlab.report import Finding, Report, Step
from gradlab.report.findings import Cause, Whole
from gradlab.report.steps import LARGE_SHARE, Phase, Role, TensorStats
from gradlab.report.text import percent

_LEAST_ROUNDING = 2.0**-20  # two float32 libraries add a long sum in different orders
_FLIPPING = re.compile(
    "relu|pool", re.IGNORECASE
)  # an error of e in forward flips about e of their gradients
_GIVEN = Node(("", 0), "input", None)


@dataclass
class _Sheet:
    """What is found of one step."""

    tensors: list[TensorStats] = field(default_factory=list)
    unjudged: str | None = None
    twin: str | None = None


class Parting:
    def __init__(self, tested: Recording, reference: Recording, names: dict[str, str]) -> None:
        if fork := fork_of(tested, reference):
            tested, reference = fork.before(tested), fork.before(reference)
        self._fork, self._mine, self._theirs = fork, Tracks(tested), Tracks(reference)
        for side, layers in ((self._mine, names), (self._theirs, names.values())):
            for layer in layers:
                if not any(f"{key[0]}.".startswith(f"{layer}.") for key in side.nodes):
                    raise ValueError(f"`names` has {layer!r}, but {side.recording.model} ran no such layer.")
        self._matcher = Matcher(self._theirs, names)
        tf32 = any(it.environment.get("tf32") == "True" for it in (tested, reference))
        self._floor = TF32_ROUNDOFF if tf32 else _LEAST_ROUNDING
        self._matches: dict[Track, Match] = {}
        self._rerouted = 0.0  # the largest error that near ties in a router have let out of its block
        self._sheets: dict[tuple[Phase, Node], _Sheet] = defaultdict(_Sheet)
        self._findings: list[Finding] = []
        self._notes = likeness.environment_notes(tested, reference)

    def report(self) -> Report:
        try:
            self._matches = pair_up(self._mine, self._theirs, self._matcher, self._floor)
            self._routing = Routing(self._theirs, self._matcher, self._matches, self._floor)
            self._forward()
            self._weights()
            self._tokens()
            self._backward()
        finally:
            forget_rows()
        mine, theirs = self._mine.recording, self._theirs.recording
        used = {match.theirs for match in self._matches.values()}
        if rest := [it.maker.key[0] or "the model" for it in self._theirs.all if it.maker and it not in used]:
            self._notes.append(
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
            for (phase, node), it in self._sheets.items()
        ]
        last = max(self._matches, key=lambda it: (math.prod(it.values[0].shape) > 1, it.place), default=None)
        # Of the model's result, and not of some tensor on the way to it.
        ends = last and (
            last.place >= len(self._mine.all) - 2 or self._matches[last].theirs is self._theirs.all[-1]
        )
        whole = Whole(self._matches[last].distance if last and ends else None)
        return Report(
            mine.model,
            _config(mine),
            _config(theirs),
            steps,
            self._findings,
            0,
            self._notes,
            dict(mine.environment),
            whole=whole,
        )

    # Forward

    def _forward(self) -> None:
        rounding, inherited = 0.0, dict[Track, float]()
        made_in: dict[Node | None, float] = defaultdict(
            float
        )  # the largest distance inside each parent so far
        for track in self._mine.all:
            node, match = track.maker, self._matches.get(track)
            # A leaf is handed its inputs. Other code may have read anything that came before it.
            is_leaf = node is not None and node.inputs and not node.children
            handed = 0.0 if is_leaf else made_in[node if node and node.children else None]
            handed = max([handed, *(inherited.get(it, 0.0) for it in (node.inputs.values() if node else ()))])
            inherited[track] = handed
            if match:
                rounding = max(rounding, rounding_of(match, self._floor))
                # Behind a fault, a layer may hide the error for the next to show again.
                hidden = handed if self._findings and match.distance > LIMIT * rounding else 0.0
                maker = node or _GIVEN
                gap, rounding = self._judge("forward", maker, track.name, "output", match, handed, rounding)
                inherited[track] = max(gap, hidden)
            elif node and not _is_constant(track):
                self._sheets[
                    "forward", node
                ].unjudged = f"{describe('forward', track.name)} has no counterpart in the reference"
            while True:
                made_in[node] = max(made_in[node], inherited[track])
                if node is None:
                    break
                node = node.parent
        self._forward_rounding = rounding
        if ("forward", _GIVEN) in self._sheets and not any(
            it.cause and not it.layer for it in self._findings
        ):
            del self._sheets["forward", _GIVEN]

    def _judge(
        self, phase: Phase, node: Node, name: str, role: Role, match: Match, handed: float, rounding: float
    ) -> tuple[float, float]:
        """Returns the error that the tensor hands on, and the error that rounding has now come to."""
        sheet, allowed, gap = self._sheets[phase, node], LIMIT * max(rounding, handed), match.distance
        if role == "output" and match.theirs.maker and match.distance < RECOGNISABLE:
            # A parent also makes what it hands to its children. Its own result says more.
            twin = match.theirs.maker.key[0]
            sheet.twin = twin if sheet.twin is None or name == "output" else sheet.twin
        block = self._routing.block_round(node) if rounding < gap < math.inf else None
        if block and phase == "forward" and match.mine.place < block.start:
            block = None
        rest = min(gap, block.rest(match, phase == "backward")) if block else gap
        own = gap if rest > allowed or (handed <= LIMIT * rounding and gap <= allowed) else None
        numbers = (
            (match.mine.recording, match.mine.numbers[0]),
            (match.theirs.recording, match.theirs.numbers[0]),
        )
        stats = stats_of(name, role, *numbers, gap, own, handed, allowed)
        sheet.tensors.append(located(stats, match) if gap > allowed else stats)
        if block and rest <= allowed:
            if gap > within(rounding):
                sheet.unjudged = block.reason
            if not block.is_edge(match):
                return rest, rounding
            self._rerouted = max(self._rerouted, gap if gap > LIMIT * rounding else 0.0)
            return gap, rounding
        if gap <= within(rounding):
            return gap, max(rounding, gap)
        unknown = not match.by_name and gap > RECOGNISABLE  # it may only have no counterpart
        if gap <= LIMIT * rounding and not self._findings:
            sheet.unjudged = "rounding has moved the runs too far apart to tell a fault from it"
        elif gap <= allowed or (self._findings and (unknown or handed > RECOGNISABLE / LIMIT)):
            sheet.unjudged = "it is handed values that differ already"
        elif not any((it.layer, it.call, it.phase) == (*node.key, phase) for it in self._findings):
            self._findings.append(self._finding(phase, node, name, match, allowed))
        return gap, rounding

    def _finding(self, phase: Phase, node: Node, name: str, match: Match, allowed: float) -> Finding:
        what = describe(phase, name)
        twin = match.theirs.maker.key[0] if match.theirs.maker else ""
        known = match.by_name or match.distance < RECOGNISABLE
        other = (
            f"that of the reference's `{twin}`"
            if twin and twin != node.key[0] and phase == "forward"
            else "the reference's"
        )
        if math.isinf(match.distance):
            evidence = f"The runs part here: {what} holds NaN, and {other} does not."
        elif known:
            evidence = (
                f"The runs part here: {what} is {percent(match.distance)} off {other}, "
                f"where rounding allows {percent(allowed)}. {likeness.describe_difference(match)}"
            )
        else:
            hint = likeness.describe_difference(match)
            evidence = f"The runs part here: {what} is like no tensor of the reference. {hint}"
        cause: Cause = "mismatch" if phase == "forward" else "wrong_backward"
        fix = "Compare this layer's weights, arguments and code on the two sides."
        if node is _GIVEN or self._has_other_indices(node):
            evidence, fix = (
                f"{evidence.strip()} The two runs were given other inputs.",
                "Give both runs the same inputs.",
            )
        return Finding(node.key[0], phase, "error", cause, evidence.strip(), fix, node.key[1])

    def _has_other_indices(self, node: Node) -> bool:
        """Whether its namesake was given other integers, such as tokens or positions."""
        sides = []
        for recording, layer in (
            (self._mine.recording, node.key[0]),
            (self._theirs.recording, self._matcher.twin_name(node.key[0])),
        ):
            arrays = [
                recording.arrays[n]
                for call in recording.calls
                if call.layer == layer
                for n in call.inputs.values()
            ]
            sides.append([it for it in arrays if it.dtype.kind in "iu"])
        alike = [it.shape for it in sides[0]] == [it.shape for it in sides[1]]
        return not node.children and alike and not all(map(np.array_equal, *sides))

    def _weights(self) -> None:
        """Other weights explain a parting, and show a second fault behind the first."""
        mine, theirs = self._mine.recording, self._theirs.recording
        parted = bool(self._findings)
        for name in mine.weights if parted else ():
            layer, _, key = name.rpartition(".")
            twin = f"{self._matcher.twin_name(layer)}.{key}".lstrip(".")
            node, their_node = (
                self._mine.nodes.get((layer, 0)),
                self._theirs.nodes.get((self._matcher.twin_name(layer), 0)),
            )
            if not (node and their_node and (words := likeness.describe_weight(mine, name, theirs, twin))):
                continue
            place = next((i for i, it in enumerate(self._findings) if it.layer == layer), None)
            fix = "Load the same weights on both sides."
            if place is not None and self._findings[place].fix != fix:
                self._findings[place] = replace(
                    self._findings[place], evidence=f"{self._findings[place].evidence} {words}", fix=fix
                )
            elif (
                place is None
                and self._sheets.get(("forward", node), _Sheet()).unjudged
                and node.kind == their_node.kind
            ):
                self._findings.append(Finding(layer, "forward", "error", "mismatch", words, fix))

    def _tokens(self) -> None:
        if not (fork := self._fork):
            return
        root = self._mine.nodes[
            next(it.layer for it in self._mine.recording.calls if it.run == fork.run - 1), 0
        ]
        given = f"pass {fork.run + 1} is given other tokens in the two runs"
        if fork.by_scores is False and not self._findings:
            evidence = f"The runs part outside the model: {given}, though the scores before it agree."
            fix = "Pick tokens alike on both sides: the same seed, sampling and logits processors."
            self._findings.append(Finding(root.key[0], "forward", "error", "mismatch", evidence, fix))
        tie = ", picked from scores that nearly tie" * bool(fork.by_scores and not self._findings)
        self._sheets["forward", root].unjudged = f"{given}{tie}, so only the passes before it are compared"

    # Backward

    def _backward(self) -> None:
        mine, theirs = self._mine.recording, self._theirs.recording
        if not (mine.gradients and theirs.gradients):
            self._notes += ["Only one run has gradients, so backward was not compared."] * bool(
                mine.gradients or theirs.gradients
            )
            return
        parted = bool(self._findings)
        rounding, distances, worst = self._forward_rounding, dict[Track, float](), self._rerouted
        for track in reversed(self._mine.all):
            if not track.gradient:
                continue
            readers = [it for it in track.readers if not it.children] or track.readers[-1:]
            node = readers[0] if readers else track.maker and (track.maker.parent or track.maker)
            forward = self._matches.get(track)
            match = None if parted or not forward else forward.of_gradients()
            if match and self._is_a_branch(match, LIMIT * max(rounding, worst)):
                match = None
            if node is None or forward is None or match is None or len(set(map(len, match.rows()))) > 1:
                reason = (
                    "the runs part in forward already"
                    if parted
                    else "its gradient has no counterpart in the reference"
                )
                if node:
                    self._sheets["backward", node].unjudged = reason
                continue
            if node.children or _FLIPPING.search(node.kind):
                rounding = max(rounding, min(match.distance, 2 * math.sqrt(self._forward_rounding)) / 2)
                if _only_at_kinks(forward, match, LIMIT * rounding):
                    rounding = max(rounding, match.distance)
            name = next((port for port, it in node.inputs.items() if it is track), None)
            name = name or (
                f"{track.maker.key[0]}:{track.name}"
                if track.maker and track.maker is not node
                else track.name
            )
            gap, rounding = self._judge("backward", node, name, "input_grad", match, worst, rounding)
            distances[track], worst = match.distance, max(worst, gap)
        self._weight_gradients(distances, rounding, parted)

    def _is_a_branch(self, gradients: Match, allowed: float) -> bool:
        """`x.float()` is `x` on one side and a copy on the other, with a share of the gradient."""
        if gradients.distance <= allowed:
            return False
        sources = (
            it.of_gradients()
            for it in self._matches.values()
            if it.theirs.place == gradients.theirs.place and it.mine.place < gradients.mine.place
        )
        return any(it and it.distance <= allowed for it in sources)

    def _weight_gradients(self, distances: dict[Track, float], rounding: float, parted: bool) -> None:
        mine, theirs = self._mine.recording, self._theirs.recording
        largest = max(
            (mine.values[mine.gradients[n]].rms for n in mine.weights.values() if n in mine.gradients),
            default=0.0,
        )
        for name, number in reversed(mine.weights.items()):
            layer, _, key = name.rpartition(".")
            node, own = self._mine.nodes.get((layer, 0)), mine.gradients.get(number)
            if node is None or own is None:
                continue
            sheet, twin = self._sheets["backward", node], self._sheets.get(("forward", node), _Sheet()).twin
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
            allowed = (
                LIMIT
                * max(rounding, self._rerouted, *handed, *(distances.values() if self._findings else ()))
                * max(1.0, largest / (value.rms or math.inf) / 16)
            )
            sheet.tensors.append(
                stats_of(key, "param_grad", (mine, own), (theirs, other), gap, gap, max(handed), allowed)
            )
            block = self._routing.block_round(node) if gap > min(allowed, LARGE_SHARE) else None
            if block and block.rerouted.any():
                sheet.unjudged = block.reason
            elif self._rerouted and LIMIT * rounding < gap <= allowed:
                sheet.unjudged = "it is handed values that differ already"
            elif gap > allowed and not any(
                (it.layer, it.phase) == (layer, "backward") for it in self._findings
            ):
                evidence = (
                    f"The runs part here: the gradient of `{key}` is {percent(gap)} off the reference's, "
                    f"where rounding allows {percent(allowed)}."
                )
                self._findings.append(
                    Finding(
                        layer,
                        "backward",
                        "error",
                        "wrong_backward",
                        evidence,
                        "Compare this layer's backward rule on the two sides.",
                    )
                )


def _only_at_kinks(forward: Match, gradients: Match, allowed: float) -> bool:
    """Whether the gradients differ only where rounding put the value on the other side of zero."""
    if gradients.distance <= allowed or forward.sketched or gradients.sketched or not forward.in_order:
        return False
    kept = np.equal(*(it > 0 for it in forward.rows()))
    return not kept.all() and distance(*(it[kept] for it in gradients.rows())) <= allowed


def _is_constant(track: Track) -> bool:
    """A mask or the like, which each side may spell in its own way."""
    return track.is_whole and not any(track.rows(axis, False).any() for axis in list(track.widths)[:1])


def _config(recording: Recording) -> Config:
    dtypes = Counter(it.dtype for it in recording.values if it.dtype in map(str, FLOATS))
    device = recording.environment.get("device", "cpu")
    return Config(
        device if device != "tpu" else "xla", max(dtypes, key=dtypes.__getitem__, default="float32")
    )
