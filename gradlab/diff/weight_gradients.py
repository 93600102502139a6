"""Compare each parameter's final gradient, after hooks, accumulation and all-reduce."""

import math

import numpy as np

from gradlab.backend.dtypes import limits
from gradlab.diff import likeness
from gradlab.diff.figures import stats_of
from gradlab.diff.matching import RECOGNISABLE, distance
from gradlab.diff.state import MANY_VALUES, SCALED, DiffState
from gradlab.diff.tracks import Node, Track, Tracks
from gradlab.diff.weighting import uneven_ranks
from gradlab.diff.weights import Gradient, has_gradient, twins_of
from gradlab.judge.thresholds import LIMIT
from gradlab.report import Finding
from gradlab.report.findings import Cause
from gradlab.report.steps import LARGE_SHARE
from gradlab.report.text import percent

_MOST_FAULTS = 8  # findings at single weights


def judge_weight_gradients(state: DiffState, distances: dict[Track, float], rounding: float) -> None:
    mine, theirs = state.mine.recording, state.theirs.recording
    trained = [{name for name in side.weights if has_gradient(side, name)} for side in (mine, theirs)]
    for side, names in zip((state.mine, state.theirs), trained, strict=True):
        if side.recording.final_gradients is None and not (names and len(side.first_inputs) < 2):
            state.notes += [
                "One recording lacks the weights' final gradients, so they were not compared."
            ] * any(trained)
            return
    for run, whose in ((mine, "tested run"), (theirs, "reference")):
        if any(run.values[number].largest for number in run.earlier_gradients.values()):
            state.notes.append(
                f"`.grad` was not zero when the {whose} began. Only what the recorded passes added to it was "
                "compared. If that is not intended, call `zero_grad()` first."
            )
    twins = twins_of(state)
    judge = _Judge(state, distances, rounding)
    for name in reversed(mine.weights):
        if (twin := twins.get(name)) and (name in trained[0] or twin in trained[1]):
            final = name in (mine.final_gradients or ()) and twin in (theirs.final_gradients or ())
            judge.weight(name, twin, Gradient.of(mine, name, final), Gradient.of(theirs, twin, final))
    judge.remainder(sorted(trained[0] - twins.keys()), sorted(trained[1] - set(twins.values())))
    judge.finish()


class _Judge:
    def __init__(self, state: DiffState, distances: dict[Track, float], rounding: float) -> None:
        self._state, self._distances, self._rounding = state, distances, rounding
        self._behind_a_fault, self._forward_differs = state.has_error, state.differs_in("forward")
        gradients = (
            Gradient.of(state.theirs.recording, name, False) for name in state.theirs.recording.weights
        )
        self._largest = max((gradient.rms for gradient in gradients if gradient), default=0.0)
        self._errors = self._squares = 0.0
        self._count = 0  # of the weights that were compared
        self._factors: list[float] = []  # of those that are scaled
        self._added: set[Node] = set()
        self._faults: list[tuple[Node, Finding]] = []

    def weight(self, name: str, twin: str, own: Gradient | None, other: Gradient | None) -> None:
        state, node = self._state, self._state.mine.owner_of(name)
        sheet, key = state.sheets["backward", node], name.removeprefix(f"{node.key[0]}.")
        self._squares += other.squares if other else 0.0
        if own is None or other is None:
            self._one_sided(node, name, own or other, tested_has_it=other is None)
            return
        self._count += 1
        gap, factor = self._gap(name, twin, own, other)
        self._errors += gap * gap * max(own.squares, other.squares) if gap < math.inf else math.inf
        if self._forward_differs:
            sheet.unjudged = sheet.unjudged or "the runs already differ in the forward pass"
            return
        incoming = [self._distances.get(track) for track in node.outputs.values() if track.gradient]
        received = max((error or 0.0 for error in incoming), default=0.0)
        # All of a leaf's gradient comes from its results, unless another layer or call uses the weight too.
        is_alone = (
            not node.children
            and bool(incoming)
            and None not in incoming
            and (node.key[0], 1) not in state.mine.nodes
        )
        is_alone &= not (self._behind_a_fault and self._is_tied(own.shape))
        # A gradient that is a sum of terms which cancel is mostly rounding.
        size = max(own.rms, other.rms) or math.inf
        terms = _size_of_terms(node, own.shape) if is_alone else self._largest / 16
        limit = LIMIT * max(1.0, terms / size)
        earlier = self._distances.values() if self._behind_a_fault and not is_alone else ()
        roundoff = limits(own.recording.values[own.number].dtype).roundoff
        rounding = max(self._rounding, roundoff)
        allowed = limit * max(rounding, state.rerouted, received, *earlier)
        if factor and math.prod(own.shape) >= MANY_VALUES and is_alone:
            given = (state.matches[x].distance for x in node.inputs.values() if x in state.matches)
            allowed = min(allowed, SCALED * max(roundoff, state.floor, state.rerouted, received, *given))
        places = (own.recording, own.number), (other.recording, other.number)
        sheet.tensors.append(stats_of(key, "param_grad", *places, gap, gap, received, allowed))
        block = state.routing.block_round(node) if gap > min(allowed, LARGE_SHARE) else None
        if block and block.rerouted.any() and gap < math.inf:
            sheet.unjudged = block.reason
        elif limit * rounding < gap <= allowed:
            sheet.unjudged = sheet.unjudged or "the inputs already differ"
        elif gap > allowed:
            self._factors += [] if factor is None else [factor]
            how = (
                f"differs from the reference by {percent(min(gap, 2) * size / (other.rms or size))}, while "
                f"rounding allows {percent(allowed)}."
            )
            how = "contains NaN or Inf, but the reference does not." if math.isinf(gap) else how
            how += f" Every value is {factor:.4g} times the reference value." if factor is not None else ""
            evidence = f"The gradient of `{key}` {how} {self._passes(name, twin, other)}".strip()
            self._fault(
                node,
                "wrong_backward",
                evidence,
                "Compare this layer's backward formula and gradient hooks in the two models.",
            )

    def _is_tied(self, shape: tuple[int, ...]) -> bool:
        """A tied weight is listed under one layer only. An embedding that lists none may share it."""
        tracks = self._state.mine
        bare = (
            node
            for node in tracks.returned
            if not (node.children or node.inputs or tracks.weights_of.get(node))
        )
        return len(shape) == 2 and any(track.gradient for node in bare for track in node.outputs.values())

    def _gap(self, name: str, twin: str, own: Gradient, other: Gradient) -> tuple[float, float | None]:
        """Their distance, and the factor between them if one explains it."""
        if not own.is_finite or not other.is_finite:
            if own.is_finite or not other.is_finite:
                self._state.unexamined[:] = self._state.unexamined or [
                    f"The reference's gradient of `{twin}` contains NaN or Inf."
                ]
            return math.inf if other.is_finite else 0.0, None
        whole = own.is_whole and other.is_whole
        sizes = abs(own.rms - other.rms) / (max(own.rms, other.rms) or 1.0)
        order = likeness.axes_between(own.recording, name, other.recording, twin)
        if order is None or (not whole and order != tuple(range(len(order)))):
            self._state.note_once(
                "sizes",
                "Gradients of weights that are laid out differently were compared by their norms only.",
            )
            return sizes, None
        a, b = own.values(whole), other.values(whole)
        a = a.transpose(order) if whole else a
        return max(
            distance(a, b), sizes * (len(own.terms) == len(other.terms) == 1)
        ), likeness.factor_between(a, b)

    def _passes(self, name: str, twin: str, other: Gradient) -> str:
        """The factor that is wrong in each pass, if such factors explain the difference."""
        recording = self._state.mine.recording
        parts = [Gradient(recording, {number: 1}) for number in recording.pass_gradients.get(name, ())]
        if len(parts) < 2 or parts[0].shape != other.shape or not all(part.is_finite for part in parts):
            return ""
        whole = parts[0].is_whole and other.is_whole
        terms, wanted = (
            np.stack([part.values(whole).ravel() for part in parts], 1),
            other.values(whole).ravel(),
        )
        weights = np.linalg.lstsq(terms, wanted)[0]
        if (
            len(wanted) < 2 * len(parts)
            or distance(terms @ weights, wanted) > LIMIT * self._rounding
            or not weights.all()
        ):
            return ""
        return (
            f"Relative to the reference, its {len(parts)} micro-batches are scaled by "
            f"{likeness.listed(1 / weights)}."
        )

    def _one_sided(self, node: Node, name: str, gradient: Gradient | None, tested_has_it: bool) -> None:
        state = self._state
        if gradient is None or (gradient.is_finite and not gradient.rms):
            return
        self._errors += gradient.squares
        if self._forward_differs or state.routing.block_round(node):
            state.sheets["backward", node].unjudged = f"`{name}` has a gradient in one run only"
        elif tested_has_it:
            self._fault(
                node,
                "mismatch",
                f"`{name}` receives a gradient in the tested run, but none in the reference.",
                "Freeze the same weights in both models.",
            )
        else:
            fix = "Look for `detach`, `no_grad` or `requires_grad=False` at this layer or just after it."
            self._fault(
                node, "no_gradient", f"`{name}` receives no gradient, although it does in the reference.", fix
            )

    def remainder(self, mine: list[str], theirs: list[str]) -> None:
        """Weights that are split or fused in a port. Together, their gradients must have the same norm."""
        state = self._state
        sides = [_gradients(tracks, names) for tracks, names in ((state.mine, mine), (state.theirs, theirs))]
        if not (mine or theirs):
            return
        counts = [sum(math.prod(gradient.shape) for gradient in side) for side in sides]
        a, b = (math.sqrt(sum(gradient.squares for gradient in side)) for side in sides)
        for name in mine:
            sheet = state.sheets["backward", state.mine.owner_of(name)]
            sheet.unjudged = sheet.unjudged or f"`{name}` has no counterpart in the reference"
        finite = all(gradient.is_finite for gradient in sides[0])
        if finite and counts[0] != counts[1] and abs(a - b) > LIMIT * self._rounding * max(a, b):
            names = ", ".join(f"`{name}`" for name in [*mine, *theirs][:3])
            state.unexamined.append(
                f"Some weights have a gradient but no counterpart in the other run: {names}."
            )
        elif (not finite or abs(a - b) > LIMIT * self._rounding * max(a, b)) and not self._forward_differs:
            how = (
                f"have {a / (b or math.nan):.4g} times the reference's norm"
                if finite
                else "contain NaN or Inf"
            )
            evidence = (
                f"The gradients of the {len(mine)} weights that have no counterpart, such as `{mine[-1]}`, "
                f"{how}."
            )
            self._fault(
                state.mine.root, "wrong_backward", evidence, "Compare those weights' gradients by hand."
            )
        else:
            state.notes.append(
                f"{len(mine)} weights have no counterpart, so only the norm of their gradients was compared."
            )

    def _fault(self, node: Node, cause: Cause, evidence: str, fix: str) -> None:
        self._faults.append((node, Finding("", "backward", "error", cause, evidence, fix)))

    def _add(self, node: Node, finding: Finding) -> None:
        """A tensor that several layers read was blamed on the first of them.

        A weight's gradient says more.
        """
        state = self._state
        for place, other in enumerate(state.findings):
            blamed = state.mine.nodes.get((other.layer, other.call))
            if (
                other.cause == finding.cause == "wrong_backward"
                and blamed
                and blamed is not node
                and blamed not in self._added
            ):
                shares = set(blamed.inputs.values()) & set(node.inputs.values())
                if not (
                    shares or state.mine.order[blamed] < state.mine.order[node] or node in blamed.children
                ):
                    continue
                state.withdraw(place)
                state.add(node, finding, place)
                break
        state.add(node, finding)
        self._added.add(node)

    def _is_after_backward(self) -> bool:
        layers = {node for node, finding in self._faults if finding.cause == "wrong_backward"}
        return not self._behind_a_fault and len(layers) > 1 and 4 * len(self._faults) >= 3 * self._count

    def finish(self) -> None:
        state = self._state
        if self._squares:
            state.gradient_error = math.sqrt(self._errors / self._squares)
        if not self._faults:
            if (state.gradient_error or 0.0) > RECOGNISABLE and not (state.findings or state.unexamined):
                state.unexamined.append(
                    "The rounding error in the weights' gradients is large enough to hide a fault. "
                    "Record both runs in float32."
                )
            return
        if state.rows_left_out and state.mine.ranks == state.theirs.ranks:
            state.gradient_error = None
            state.unexamined.append(
                "The runs trained on different samples, so their weights' gradients cannot be compared."
            )
            skipped = self._faults
        elif state.weighting:
            # One rank's recording shows one factor. If no factor fits the average, the other ranks' differ.
            uneven = state.mine.ranks > 1 and 2 * len(self._factors) < len(self._faults)
            state.add(state.mine.root, uneven_ranks(state.weighting) if uneven else state.weighting)
            skipped = self._faults
        elif self._is_after_backward():
            scale = ""
            if len(self._factors) == len(self._faults) and np.ptp(self._factors) < abs(self._factors[0]) / 64:
                scale = f" Each is {self._factors[0]:.4g} times the reference's."
            evidence = (
                "The gradients that pass between the layers agree, but the final gradients of "
                f"{len(self._faults)} of {self._count} weights differ.{scale}"
            )
            fix = (
                "Compare what is done to `.grad` before the step: clipping, unscaling, all-reduce and "
                "`zero_grad`."
            )
            state.add(state.mine.root, Finding("", "backward", "error", "mismatch", evidence, fix))
            skipped = self._faults
        else:
            # A cut leaves every layer before it without a gradient. The last of them is next to the cut.
            self._faults.sort(key=lambda fault: -state.mine.order[fault[0]])
            lost = [fault for fault in self._faults if fault[1].cause == "no_gradient"]
            skipped = (
                lost[1:] if len(self._faults) - len(lost) <= _MOST_FAULTS else self._faults[_MOST_FAULTS:]
            )
            for fault in self._faults:
                if not any(fault is other for other in skipped):
                    self._add(*fault)
        for node, _ in skipped:
            if not state.is_blamed(node, "backward"):
                state.sheets["backward", node].unjudged = "the final gradients differ, as reported above"


def _gradients(tracks: Tracks, names: list[str]) -> list[Gradient]:
    recording = tracks.recording
    found = (Gradient.of(recording, name, name in (recording.final_gradients or ())) for name in names)
    return [gradient for gradient in found if gradient]


def _size_of_terms(node: Node, shape: tuple[int, ...]) -> float:
    """A weight's gradient sums the incoming one times an input. This is its size if nothing cancels."""
    gradient = max(
        (track.gradient for track in node.outputs.values() if track.gradient), key=lambda x: x.bulk[1]
    )
    factor = max((track.values[0].rms for track in node.inputs.values()), default=1.0)
    widths = [size for size in shape if size in gradient.widths.values() and node.inputs]
    return (
        gradient.bulk[1]
        * (factor if len(shape) > 1 else 1.0)
        / math.sqrt(min(widths, default=math.prod(shape)))
    )
