"""Two runs, lined up, and what is found of each step. Forward and backward judge their tensors here."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from gradlab.backend.dtypes import limits
from gradlab.backend.tf32 import TF32_ROUNDOFF
from gradlab.diff import likeness
from gradlab.diff.alignment import same_batches, unshuffled
from gradlab.diff.figures import located, stats_of
from gradlab.diff.matching import RECOGNISABLE, Match, Matcher, relative, worst_row
from gradlab.diff.pairing import pair_up, rounding_of, within
from gradlab.diff.routing import Routing
from gradlab.diff.tracks import Node, Track, Tracks
from gradlab.judge.alarm import capitalised, describe_tensor
from gradlab.judge.thresholds import LIMIT
from gradlab.report import Finding
from gradlab.report.notation import number
from gradlab.report.steps import LARGE_SHARE, Phase, Role, TensorStats
from gradlab.report.text import percent
from gradlab.stats.sketch import MASK_VALUE
from gradlab.trace import Recording

_LEAST_ROUNDING = 2.0**-20  # two float32 libraries add a long sum in different orders
_MOST_MAGNIFIED = 2.0**-10  # the largest error that is attributed to a layer's large values
_MAGNIFIED = "large values in the layer amplify rounding error"
# Rounding does not scale many values by the same factor, so such an error gets a tighter tolerance.
SCALED, MANY_VALUES = 4, 64
GIVEN = Node(("", 0), "input", None)


@dataclass
class Sheet:
    """The results for one forward or backward pass of a layer."""

    tensors: list[TensorStats] = field(default_factory=list)
    unjudged: str | None = None
    twin: str | None = None
    allowances: tuple[str, ...] = ()


class DiffState:
    def __init__(self, tested: Recording, reference: Recording, names: dict[str, str]) -> None:
        reordered = unshuffled(tested, reference)
        self.mine, self.theirs = Tracks(reordered or tested), Tracks(reference)
        for side, layers in ((self.mine, names), (self.theirs, names.values())):
            for layer in layers:
                if not any(f"{key[0]}.".startswith(f"{layer}.") for key in side.nodes):
                    raise ValueError(f"`names` has {layer!r}, but {side.recording.model} ran no such layer.")
        # The big batch may have been recorded on one rank of the same job, without the wrapper.
        smaller, larger = sorted((self.mine, self.theirs), key=_count_samples)
        wrapped = ["data_parallel" in side.recording.environment for side in (smaller, larger)]
        if wrapped == [True, False] and _count_samples(larger) == _count_samples(smaller) * smaller.ranks:
            larger.ranks = 1
        self.matcher = Matcher(self.theirs, names)
        tf32 = any(recording.environment.get("tf32") == "True" for recording in (tested, reference))
        self.floor = TF32_ROUNDOFF if tf32 else _LEAST_ROUNDING
        self.same_batches = same_batches(self.mine, self.theirs)
        self.matches = pair_up(
            self.mine, self.theirs, self.matcher, self.floor, self.same_batches and not reordered
        )
        self.routing = Routing(self.theirs, self.matcher, self.matches, self.floor)
        self.forward_rounding = 0.0
        self.rerouted = 0.0  # the largest error that near ties in a router have let out of its block
        self.sheets: dict[tuple[Phase, Node], Sheet] = defaultdict(Sheet)
        self.findings: list[Finding] = []
        self.notes = likeness.environment_notes(tested, reference)
        self.notes += ["The runs have the same samples in another order."] * bool(reordered)
        self.unexamined: list[str] = []  # why the outputs or the weights' gradients could not be examined
        self.doubtful: set[Track] = set()  # far off, though no layer was blamed for that
        self.near_ties: set[Track] = set()  # those of them that a router explains
        self.growth: dict[str, float] = defaultdict(float)  # of the squared error, in each layer
        self.output_errors: dict[str, float] = {}
        self.gradient_error: float | None = None
        self.rows_left_out = False
        self.weighting: Finding | None = None  # how the passes' losses are weighted, if wrongly
        self._blamed: set[tuple[Phase, Node]] = set()
        self._noted: set[str] = set()
        self._worst_row = 0.0

    @property
    def tolerance(self) -> float:
        """The distance that rounding can explain at the end of the forward pass."""
        return within(max(self.forward_rounding, self.floor))

    @property
    def has_error(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    def differs_in(self, phase: Phase) -> bool:
        return any((finding.severity, finding.phase) == ("error", phase) for finding in self.findings)

    def is_blamed(self, node: Node, phase: Phase) -> bool:
        return (phase, node) in self._blamed

    def add(self, node: Node, finding: Finding, place: int | None = None) -> None:
        """File a finding at a layer, unless it has an error in that phase already."""
        if not self.is_blamed(node, finding.phase):
            self._blamed |= {(finding.phase, node)} if finding.severity == "error" else set()
            self.sheets[finding.phase, node].unjudged = None
            finding = replace(finding, layer=node.key[0], call=node.key[1])
            self.findings.insert(len(self.findings) if place is None else place, finding)

    def withdraw(self, place: int) -> None:
        """Take back a finding that only follows from another."""
        finding = self.findings.pop(place)
        key = finding.phase, self.mine.nodes[finding.layer, finding.call]
        self._blamed.discard(key)
        self.sheets[key].unjudged = "the inputs already differ"

    def note_once(self, topic: str, note: str) -> None:
        self.notes += [note] * (topic not in self._noted)
        self._noted.add(topic)

    def twin_of(self, node: Node) -> Node | None:
        """The reference's layer that made the counterpart of its result, or else its namesake."""
        namesake = self.theirs.nodes.get((self.matcher.twin_name(node.key[0]), node.key[1]))
        result = next(iter(node.outputs.values()), None)
        match = self.matches.get(result) if result and result.maker is node else None
        found = match.theirs.maker if match and (match.by_name or match.distance < RECOGNISABLE) else None
        return namesake if namesake and (not match or match.by_name or not found) else found

    def weights_differ(self, node: Node, twin: Node) -> str | None:
        """How the tensors that the two layers hold differ, in words."""
        for name in self.mine.weights_of.get(node, ()):
            other = f"{twin.key[0]}.{name.removeprefix(f'{node.key[0]}.')}".lstrip(".")
            if words := likeness.describe_weight(self.mine.recording, name, self.theirs.recording, other):
                return words
        return None

    def row_stands_out(self, error: float, rounding: float) -> bool:
        """One wrong position among thousands hardly moves the distance of the whole tensor."""
        least = max(LARGE_SHARE, 2 * LIMIT * rounding, LIMIT * self._worst_row)
        return error > least and not self.rerouted

    def judge(
        self, phase: Phase, node: Node, name: str, role: Role, match: Match, received: float, rounding: float
    ) -> tuple[float, float]:
        """Return the error that the tensor passes on, and the rounding error accumulated so far."""
        sheet, allowed, gap = self.sheets[phase, node], LIMIT * max(rounding, received), match.distance
        if role == "output" and match.theirs.maker and match.distance < RECOGNISABLE:
            # A parent also makes what it passes to its children. Its own result says more.
            twin = match.theirs.maker.key[0]
            sheet.twin = twin if sheet.twin is None or name == "output" else sheet.twin
        least = SCALED * max(received, rounding_of(match, self.floor))
        is_scaled = (
            match.by_name
            and least < gap < allowed
            and match.mine.bulk[0] >= MANY_VALUES
            and not self.rerouted
        )
        if is_scaled and likeness.factor_between(*match.paired_rows()) is not None:
            allowed, rounding = least, min(rounding, least / LIMIT)
        row = worst_row(match) if match.in_order and 0 < gap < math.inf else 0.0
        stands_out = not self.findings and match.by_name and self.row_stands_out(row, rounding)
        # In backward, a kink that flips can change a whole row. A layer with weights seldom has one.
        stands_out &= phase == "forward" or (not node.children and bool(self.mine.weights_of.get(node)))
        block = self.routing.block_round(node) if (rounding < gap or stands_out) and gap < math.inf else None
        self._worst_row = max(self._worst_row, row)
        if block and phase == "forward" and match.mine.place < block.start:
            block = None
        rest = min(gap, block.rest(match, phase == "backward")) if block else gap
        own = gap if rest > allowed or (received <= LIMIT * rounding and gap <= allowed) else None
        numbers = [(track.recording, track.numbers[0]) for track in match.tracks]
        stats = stats_of(name, role, numbers[0], numbers[1], gap, own, received, allowed)
        sheet.tensors.append(located(stats, match) if gap > allowed or stands_out else stats)
        if block and rest <= allowed:
            if gap > within(rounding):
                sheet.unjudged = block.reason
            self.doubtful.add(match.mine)
            self.near_ties.add(match.mine)
            if not block.is_edge(match):
                return max(rest, min(gap, received)), rounding
            self.rerouted = max(self.rerouted, gap if gap > LIMIT * rounding else 0.0)
            return gap, rounding
        if gap <= within(rounding) and not stands_out:
            return gap, max(rounding, gap)
        if not self.findings and self._is_magnified(node, match, rounding):
            sheet.allowances = (_MAGNIFIED,)
            return gap, gap
        unknown = not match.by_name and gap > RECOGNISABLE  # it may only have no counterpart
        if stands_out and gap <= allowed:
            self.add(node, self._finding(phase, node, name, match, None))
        elif gap <= LIMIT * rounding and not self.findings:
            sheet.unjudged = "the accumulated rounding error is large enough to hide a fault"
        elif gap <= allowed or (self.findings and (unknown or received > RECOGNISABLE / LIMIT)):
            sheet.unjudged = "the inputs already differ"
        else:
            self.add(node, _underflow(phase, name, match) or self._finding(phase, node, name, match, allowed))
        self.doubtful.add(match.mine)
        self.near_ties |= {match.mine} if self.rerouted else set()
        return gap, rounding

    def _is_magnified(self, node: Node, match: Match, rounding: float) -> bool:
        """A softmax or a sine turns the absolute rounding of large values into a relative error."""
        if match.distance > LARGE_SHARE or likeness.factor_between(*match.paired_rows()) is not None:
            return False
        recording = self.mine.recording
        tracks = [*node.inputs.values(), *(x for child in node.children for x in child.outputs.values())]
        weights = [recording.values[recording.weights[name]] for name in self.mine.weights_of.get(node, ())]
        values = [track.values[0] for track in tracks] + weights
        size = max((value.rms for value in values if value.largest < -MASK_VALUE), default=0.0)
        size *= size if node.children else 1  # it may multiply two of them, as attention does
        if match.distance > _MOST_MAGNIFIED:  # in half precision, only for weights that the cast has rounded
            size = min(max((weight.rms for weight in weights), default=0.0), 2)
        twin = self.twin_of(node)
        alike = not (twin and (self.weights_differ(node, twin) or node.settings_unlike(twin)))
        return match.distance <= LIMIT * rounding * size and (alike or not self.same_batches)

    def _finding(self, phase: Phase, node: Node, name: str, match: Match, allowed: float | None) -> Finding:
        """`allowed` is None if only single rows are wrong."""
        what = capitalised(describe_tensor(phase, name))
        twin = match.theirs.maker.key[0] if match.theirs.maker else ""
        renamed = twin and twin != node.key[0] and phase == "forward"
        other = f"the reference (layer `{twin}`)" if renamed else "the reference"
        if kind := match.mine.nonfinite_unlike(match.theirs):
            evidence = f"{what} contains {kind}, but {other} does not."
        elif kind := match.theirs.nonfinite_unlike(match.mine):
            evidence = f"{what} contains no {kind}, but {other} does."
        elif allowed is None:
            evidence = f"{what} has a row that differs from {other} by {percent(worst_row(match))}."
        elif match.by_name or match.distance < RECOGNISABLE:
            evidence = (
                f"{what} differs from {other} by {percent(relative(*match.paired_rows()))}, while rounding "
                f"allows {percent(allowed)}."
            )
        else:
            evidence = f"{what} does not match any tensor of the reference."
        evidence = evidence if kind else f"{evidence} {likeness.describe_difference(match)}".strip()
        if node is GIVEN or self._has_other_tokens(node):
            evidence, fix = (
                f"{evidence} The two runs received different inputs.",
                "Give both runs the same inputs.",
            )
            return Finding("", phase, "error", "mismatch", evidence, fix, op=GIVEN.kind)
        results = (output.track for output in self.mine.outputs.values())
        if phase == "backward" and any(track and track.gradient is match.mine for track in results):
            evidence += " That gradient comes from outside the model."
            return Finding(
                "", phase, "error", "mismatch", evidence, "Compare the two losses and their targets."
            )
        if phase == "backward":
            fix = "Compare this layer's backward formula in the two models."
            return Finding("", phase, "error", "wrong_backward", evidence, fix)
        return Finding(
            "", phase, "error", "mismatch", evidence, "Compare this layer's code in the two models."
        )

    def _has_other_tokens(self, node: Node) -> bool:
        """Whether it reads the model's first input, and the two runs' differ there."""
        a, b = (
            [tracks.recording.arrays[n] for n in tracks.first_inputs] for tracks in (self.mine, self.theirs)
        )
        if self.same_batches or node.children or [x.shape for x in a] != [x.shape for x in b]:
            return False
        given = (self.mine.recording.arrays[index] for index in node.calls[0].inputs.values())
        return any(x.dtype.kind in "iu" and np.array_equal(x.ravel(), a[0].ravel()) for x in given)


def _underflow(phase: Phase, name: str, match: Match) -> Finding | None:
    """A tensor so small that the gaps between its type's subnormal numbers explain its error."""
    sides = (match.mine.values[0], match.theirs.values[0])
    dtype = max((value.dtype for value in sides), key=lambda dtype: limits(dtype).smallest_subnormal)
    size = max(value.rms for value in sides)
    if not 0 < match.distance * size <= LIMIT * limits(dtype).smallest_subnormal:
        return None
    evidence = (
        f"{capitalised(describe_tensor(phase, name))} differs from the reference by "
        f"{percent(match.distance)}. Its values are about {number(size, 1)}, too small for {dtype} to "
        "represent accurately."
    )
    if phase == "forward":
        return Finding("", phase, "error", "underflow", evidence, "Use bfloat16 or float32 for this layer.")
    return Finding("", phase, "warning", "underflow", evidence, "Use loss scaling.")


def _count_samples(tracks: Tracks) -> int:
    return sum(math.prod(tracks.recording.values[number].shape[:1]) for number in tracks.first_inputs)
