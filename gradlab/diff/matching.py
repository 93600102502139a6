"""Find a tensor's counterpart in another run. Names and shapes differ between ports; values do not."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from gradlab.diff.tracks import Node, Track, Tracks
from gradlab.trace.summaries import CHUNK

RECOGNISABLE = 0.5  # two unrelated tensors are about 1.4 apart
_NEAR = 48  # reference tensors on each side of the last match that are tried
_LONG_ROW = 8
_PROBES = 4  # rows that rank the candidates
_MOST_PAIRS = 1 << 26  # of rows, beyond which only a sample of one side's is looked up

Places = tuple[np.ndarray, np.ndarray]  # of the same rows on the two sides


@dataclass(frozen=True)
class Match:
    mine: Track
    theirs: Track
    axes: tuple[int, int]
    part: int = 0  # the column, in the wider of the two, at which the other starts
    distance: float = math.inf
    in_order: bool = False  # row for row, and not each with its nearest
    by_name: bool = False
    pairs: Places | None = field(default=None, compare=False)  # if the inputs say which rows go together

    @property
    def tracks(self) -> tuple[Track, Track]:
        return self.mine, self.theirs

    def real_rows(self) -> list[np.ndarray]:
        """The places of each side's rows that are no padding."""
        flags = (track.flags("padding", axis) for track, axis in zip(self.tracks, self.axes, strict=True))
        return [
            np.arange(len(rows)) if padding is None or padding.all() else np.flatnonzero(~padding)
            for rows, padding in zip(self.rows(), flags, strict=True)
        ]

    def places(self) -> Places:
        a, b = self.rows()
        if self.pairs or self.in_order:
            return self.pairs or (np.arange(len(a)), np.arange(len(b)))
        mine, theirs = self.real_rows()
        asked, found = nearest_places(a[mine], b[theirs])
        return mine[asked], theirs[found]

    @property
    def sketched(self) -> bool:
        return not (self.mine.is_whole and self.theirs.is_whole)

    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        a, b = _rows(self.mine, self.axes[0], self.sketched), _rows(self.theirs, self.axes[1], self.sketched)
        width, (mine, theirs) = min(a.shape[1], b.shape[1]), self._widths
        start = self.part * max(a.shape[1], b.shape[1]) // max(mine, theirs)
        return (a[:, start : start + width], b) if mine > theirs else (a, b[:, start : start + width])

    def paired_rows(self) -> tuple[np.ndarray, np.ndarray]:
        a, b = self.rows()
        if self.in_order:
            return a, b
        mine, theirs = self.places()
        return a[mine], b[theirs]

    @property
    def _widths(self) -> tuple[int, int]:
        return self.mine.widths[self.axes[0]], self.theirs.widths[self.axes[1]]

    @property
    def is_partial(self) -> bool:
        """Whether some of the tested tensor's columns are left over."""
        return self._widths[0] > self._widths[1]

    @property
    def has_telling_rows(self) -> bool:
        """Among many short rows, any row has a close neighbour. A lone row says little of many."""
        few, many = sorted(
            track.bulk[0] // width
            for track, width in zip((self.mine, self.theirs), self._widths, strict=True)
        )
        return min(self._widths) >= math.log2(many) and min(self._widths) * few >= 4

    def may_be_a_twin(self, tolerance: float) -> bool:
        (count, size), (their_count, their_size) = self.mine.bulk, self.theirs.bulk
        same = count == their_count and len(set(self._widths)) == 1
        return same and abs(size - their_size) <= tolerance * max(size, their_size)

    def of_gradients(self) -> "Match | None":
        mine, theirs = self.mine.gradient, self.theirs.gradient
        if not (mine and theirs and self.axes[0] in mine.widths and self.axes[1] in theirs.widths):
            return None
        other = replace(self, mine=mine, theirs=theirs)
        spoiled = mine.nonfinite_unlike(theirs)
        return replace(other, distance=math.inf if spoiled else distance(*other.paired_rows()))


Matches = dict[Track, Match]


@lru_cache(128)
def _rows(track: Track, axis: int, sketched: bool) -> np.ndarray:
    return track.rows(axis, sketched)


def forget_rows() -> None:
    _rows.cache_clear()


def distance(a: np.ndarray, b: np.ndarray) -> float:
    size = max(float(np.linalg.norm(a)), float(np.linalg.norm(b)))
    return float(np.linalg.norm(a - b)) / size if size else 0.0


def relative(a: np.ndarray, b: np.ndarray) -> float:
    """For a message: the error as a share of the reference, unless that is zero."""
    size = float(np.linalg.norm(b))
    return float(np.linalg.norm(a - b)) / size if size else distance(a, b)


def worst_row(match: Match) -> float:
    """The largest error of one row, relative to that row or a usual one. Short rows say too little."""
    if min(match._widths) < _LONG_ROW:
        return 0.0
    a, b = match.paired_rows()
    sizes, errors = np.einsum("ij,ij->i", b, b), np.einsum("ij,ij->i", a - b, a - b)
    usual = float(np.median(sizes[sizes > 0])) if sizes.any() else math.inf
    return math.sqrt(float((errors / np.maximum(sizes, usual)).max()))


def _rough_distance(match: Match) -> float:
    """By a few rows. A row of zeros, as after a ReLU, matches anywhere, so such rows are skipped."""
    a, b = match.rows()
    few, many = (a, b) if len(a) <= len(b) else (b, a)
    stride = -(-len(few) // (8 * _PROBES))
    if not match.has_telling_rows:
        return distance(a[::stride], b[::stride]) if len(a) == len(b) else math.inf
    filled = np.count_nonzero(few[::stride], axis=1)
    fullest = few[::stride][filled >= filled.mean()]
    return distance(*nearest_rows(fullest[:: -(-len(fullest) // _PROBES)], many))


def nearest_rows(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mine, theirs = nearest_places(a, b)
    return a[mine], b[theirs]


def nearest_places(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row of the side that has fewer, with the other side's nearest."""
    few, many = (a, b) if len(a) <= len(b) else (b, a)
    asked = np.arange(0, len(few), -(-len(few) // max(_MOST_PAIRS // len(many), 1)))
    found = np.argmin(np.einsum("ij,ij->i", many, many) - 2 * few[asked] @ many.T, axis=1)
    return (asked, found) if len(a) <= len(b) else (found, asked)


class Matcher:
    def __init__(self, reference: Tracks, names: dict[str, str]) -> None:
        self._names, self._last = names, 0
        self._readers: dict[Track | None, list[Node]] = defaultdict(
            list
        )  # leaves with weights, by their input
        for node in reference.nodes.values():
            if not node.children and node.outputs and (reference.weights_of.get(node) or not node.inputs):
                self._readers[next(iter(node.inputs.values()), None)].append(node)
        self._by_label = {label: track for track in reference.all for label in track.labels}
        self._by_width: dict[int, list[tuple[Track, int]]] = defaultdict(list)
        for track in reference.all:
            for axis, width in track.widths.items():
                self._by_width[width].append((track, axis))

    def twin_name(self, layer: str) -> str:
        """`names` may give a layer's twin, or that of a layer round it."""
        parts = layer.split(".")
        prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
        prefix = next((name for name in prefixes if name in self._names), None)
        return layer if prefix is None else self._names[prefix] + layer.removeprefix(prefix)

    def match_by_name(self, track: Track, tolerance: float, ordered: bool) -> Match | None:
        named = [
            _measured(Match(track, twin, (axis, other), by_name=True), tolerance, ordered)
            for twin in self._namesakes(track)
            for axis, width in track.widths.items()
            for other, theirs in twin.widths.items()
            if width == theirs and (axis == other or track.values[0].shape != twin.values[0].shape)
            if axis == next(iter(track.widths)) or track.values[0].shape != twin.values[0].shape
        ]
        # Rows along the last axis are positions, and are preferred. Of equal twins, the later is a copy.
        return min(
            named,
            key=lambda match: (match.distance * (1 if match.axes == (-1, -1) else 2), match.theirs.place),
            default=None,
        )

    def match(self, track: Track, tolerance: float, ordered: bool) -> Match | None:
        """`ordered` says that the runs' rows have lined up one for one so far."""
        best = self.match_by_name(track, tolerance, ordered)
        if best is None or best.distance > RECOGNISABLE:
            found = self._search(track, tolerance, ordered)
            # The same name may mean another layer in a port. But a layer that does nothing is a fault.
            idle = any(
                _same_values(given, track) for given in (track.maker.inputs.values() if track.maker else ())
            )
            if found and (
                best is None
                or (found.distance <= tolerance and not idle and found.theirs not in self._namesakes(track))
            ):
                best = found
        if best and best.distance < RECOGNISABLE:
            self._last = best.theirs.place
        return best

    def match_by_place(self, track: Track, matches: "Matches", taken: set[Track]) -> Match | None:
        """A layer whose result is like nothing still has a twin: one that reads the same, with such
        weights.
        """
        node, tracks = track.maker, track.owner
        if not node or node.children or not tracks.weights_of.get(node):
            return None
        source = next(iter(node.inputs.values()), None)
        if source and source not in matches:
            return None
        options = [
            Match(track, result, (axis, axis), in_order=True, by_name=True)
            for twin in self._readers[matches[source].theirs if source else None]
            if (result := next(iter(twin.outputs.values()))).shapes == track.shapes and result not in taken
            # A tied weight is listed under one of its layers only.
            if _weight_sizes(result.owner, twin) in ([], _weight_sizes(tracks, node))
            for axis in list(track.widths.keys() & result.widths.keys())[:1]
        ]
        best = min(options, key=lambda match: abs(match.theirs.bulk[1] - track.bulk[1]), default=None)
        return best and replace(best, distance=distance(*best.rows()))

    def _namesakes(self, track: Track) -> list[Track]:
        labels = sorted(((self.twin_name(key[0]), key[1]), port) for key, port in track.labels)
        return list(dict.fromkeys(self._by_label[label] for label in labels if label in self._by_label))

    def _search(self, track: Track, tolerance: float, ordered: bool) -> Match | None:
        candidates = list(self._candidates(track))
        # Most tensors have a plain twin, which its size gives away.
        alike = (match for match in candidates if match.may_be_a_twin(tolerance))
        for match in sorted(alike, key=lambda match: abs(match.theirs.place - self._last))[:_PROBES]:
            if (gap := distance(*match.rows())) <= tolerance:
                return replace(match, distance=gap, in_order=True)
        ranked = sorted(candidates, key=_rough_distance)
        measured = [_measured(match, tolerance, ordered) for match in ranked[:3]]
        best = min(
            measured,
            key=lambda match: (max(match.distance, tolerance / 8), abs(match.theirs.place - self._last)),
            default=None,
        )
        if (
            best and best.is_partial and best.distance < RECOGNISABLE
        ):  # a fused tensor is as bad as its worst part
            width, whole = best.theirs.widths[best.axes[1]], track.widths[best.axes[0]]
            for part in range(0, whole, width):
                others = [
                    match
                    for match in ranked
                    if match.is_partial and (match.part, match.axes[0]) == (part, best.axes[0])
                ]
                if others and part != best.part and others[0].theirs.widths[others[0].axes[1]] == width:
                    best = max(
                        best, _measured(others[0], tolerance, ordered), key=lambda match: match.distance
                    )
        return best

    def _candidates(self, track: Track) -> Iterator[Match]:
        for axis, width in track.widths.items():
            for other, entries in self._by_width.items():
                narrow, wide = sorted((width, other))
                # Parts of a fused tensor: q, k and v, the last two perhaps narrower; or a gate and its value.
                starts = (
                    {0}
                    if wide == narrow
                    else set()
                    if wide > 12 * narrow or narrow < 4
                    else {0, wide - narrow, wide - 2 * narrow}
                )
                if wide % narrow and wide > 2 * narrow:
                    continue
                middle = bisect.bisect(entries, self._last, key=lambda entry: entry[0].place)
                for theirs, their_axis in entries[max(middle - _NEAR, 0) : middle + _NEAR]:
                    if wide != narrow and not (
                        axis == their_axis == -1
                        and (narrow % CHUNK == 0 or (track.is_whole and theirs.is_whole))
                    ):
                        continue
                    yield from (
                        Match(track, theirs, (axis, their_axis), start) for start in starts if start >= 0
                    )


def _weight_sizes(tracks: Tracks, node: Node) -> list[int]:
    recording = tracks.recording
    return sorted(
        math.prod(recording.values[recording.weights[name]].shape) for name in tracks.weights_of[node]
    )


def _same_values(a: Track, b: Track) -> bool:
    return a is not b and np.array_equal(a.recording.arrays[a.numbers[0]], b.recording.arrays[b.numbers[0]])


def _measured(match: Match, tolerance: float, ordered: bool) -> Match:
    a, b = match.rows()
    direct = replace(match, distance=distance(a, b), in_order=True) if len(a) == len(b) else None
    shapes = [[value.shape[:-1] for value in track.values] for track in (match.mine, match.theirs)]
    if direct and (direct.distance <= tolerance or (ordered and shapes[0] == shapes[1])):
        return direct
    if not match.has_telling_rows:
        return direct if direct and (ordered or shapes[0] == shapes[1]) else match
    loose = replace(match, distance=distance(*match.paired_rows()))
    return direct if direct and direct.distance < 4 * loose.distance else loose
