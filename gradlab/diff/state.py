"""Two runs, lined up, and what is found of each step. Forward and backward judge their tensors here."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from gradlab.backend.dtypes import limits
from gradlab.backend.tf32 import TF32_ROUNDOFF
from gradlab.diff import likeness
from gradlab.diff.figures import located, stats_of
from gradlab.diff.matching import RECOGNISABLE, Match, Matcher
from gradlab.diff.pairing import pair_up, within
from gradlab.diff.routing import Routing
from gradlab.diff.tracks import Node, Tracks
from gradlab.judge.alarm import describe
from gradlab.judge.thresholds import LIMIT
from gradlab.report import Finding
from gradlab.report.findings import Cause
from gradlab.report.steps import Phase, Role, TensorStats
from gradlab.report.text import percent
from gradlab.trace import Recording

_LEAST_ROUNDING = 2.0**-20  # two float32 libraries add a long sum in different orders
GIVEN = Node(("", 0), "input", None)


@dataclass
class Sheet:
    """What is found of one step."""

    tensors: list[TensorStats] = field(default_factory=list)
    unjudged: str | None = None
    twin: str | None = None


class DiffState:
    def __init__(self, tested: Recording, reference: Recording, names: dict[str, str]) -> None:
        self.mine, self.theirs = Tracks(tested), Tracks(reference)
        for side, layers in ((self.mine, names), (self.theirs, names.values())):
            for layer in layers:
                if not any(f"{key[0]}.".startswith(f"{layer}.") for key in side.nodes):
                    raise ValueError(f"`names` has {layer!r}, but {side.recording.model} ran no such layer.")
        self.matcher = Matcher(self.theirs, names)
        tf32 = any(it.environment.get("tf32") == "True" for it in (tested, reference))
        self.floor = TF32_ROUNDOFF if tf32 else _LEAST_ROUNDING
        self.matches = pair_up(self.mine, self.theirs, self.matcher, self.floor)
        self.routing = Routing(self.theirs, self.matcher, self.matches, self.floor)
        self.forward_rounding = 0.0
        self.rerouted = 0.0  # the largest error that near ties in a router have let out of its block
        self.sheets: dict[tuple[Phase, Node], Sheet] = defaultdict(Sheet)
        self.findings: list[Finding] = []
        self.notes = likeness.environment_notes(tested, reference)

    def judge(
        self, phase: Phase, node: Node, name: str, role: Role, match: Match, handed: float, rounding: float
    ) -> tuple[float, float]:
        """Returns the error that the tensor hands on, and the error that rounding has now come to."""
        sheet, allowed, gap = self.sheets[phase, node], LIMIT * max(rounding, handed), match.distance
        if role == "output" and match.theirs.maker and match.distance < RECOGNISABLE:
            # A parent also makes what it hands to its children. Its own result says more.
            twin = match.theirs.maker.key[0]
            sheet.twin = twin if sheet.twin is None or name == "output" else sheet.twin
        block = self.routing.block_round(node) if rounding < gap < math.inf else None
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
                return max(rest, min(gap, handed)), rounding
            self.rerouted = max(self.rerouted, gap if gap > LIMIT * rounding else 0.0)
            return gap, rounding
        if gap <= within(rounding):
            return gap, max(rounding, gap)
        unknown = not match.by_name and gap > RECOGNISABLE  # it may only have no counterpart
        if gap <= LIMIT * rounding and not self.findings:
            sheet.unjudged = "rounding has moved the runs too far apart to tell a fault from it"
        elif gap <= allowed or (self.findings and (unknown or handed > RECOGNISABLE / LIMIT)):
            sheet.unjudged = "it is handed values that differ already"
        elif not any((it.layer, it.call, it.phase) == (*node.key, phase) for it in self.findings):
            lost = _underflow(phase, node, name, match)
            self.findings.append(lost or self._finding(phase, node, name, match, allowed))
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
        elif match.theirs.has_nans and not match.mine.has_nans:
            evidence = f"The runs part here: {what} holds no NaN, and {other} does."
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
        if node is GIVEN or self._has_other_indices(node):
            evidence, fix = (
                f"{evidence.strip()} The two runs were given other inputs.",
                "Give both runs the same inputs.",
            )
        return Finding(node.key[0], phase, "error", cause, evidence.strip(), fix, node.key[1])

    def _has_other_indices(self, node: Node) -> bool:
        """Whether its namesake was given other integers, such as tokens or positions."""
        sides = []
        for recording, layer in (
            (self.mine.recording, node.key[0]),
            (self.theirs.recording, self.matcher.twin_name(node.key[0])),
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


def _underflow(phase: Phase, node: Node, name: str, match: Match) -> Finding | None:
    """A tensor so small that the gaps between its type's subnormal numbers explain its error."""
    sides = (match.mine.values[0], match.theirs.values[0])
    dtype = max((it.dtype for it in sides), key=lambda it: limits(it).smallest_subnormal)
    size = max(it.rms for it in sides)
    if match.distance * size > LIMIT * limits(dtype).smallest_subnormal:
        return None
    evidence = (
        f"The runs part here: {describe(phase, name)} is {percent(match.distance)} off the reference's. "
        f"Its values are about {size:.1g}, too small for {dtype} to hold well."
    )
    if phase == "forward":
        return Finding(node.key[0], phase, "error", "underflow", evidence, "Use a wider dtype.", node.key[1])
    return Finding(node.key[0], phase, "warning", "underflow", evidence, "Scale the loss.", node.key[1])
