"""Where a router's scores nearly tie, rounding picks the expert. Such positions differ with no fault."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradlab.backend.dtypes import limits
from gradlab.diff.matching import (
    RECOGNISABLE,
    Match,
    Matcher,
    Matches,
    Places,
    distance,
    nearest_places,
    nearest_rows,
)
from gradlab.diff.pairing import rounding_of
from gradlab.diff.tracks import Node, Track, Tracks
from gradlab.judge.thresholds import LIMIT

_MOST_PICKS = 16  # experts for one position
_CHANCE = 1 / 20  # that rows which differ for another reason all have a near tie too


@dataclass(frozen=True)
class Block:
    """A layer in which the two runs routed some positions differently."""

    node: Node
    entry: Match
    result: Match
    start: int  # the place of the first track that is made after the scores
    picks: int
    places: Places
    rerouted: np.ndarray  # for each of those. Other positions may list the same experts in another order.

    @property
    def reason(self) -> str:
        layer = f"`{self.node.key[0]}`" if self.node.key[0] else "the model"
        if count := int(self.rerouted.sum()):
            return (
                f"near ties in {layer} send {count:,} of {len(self.rerouted):,} positions to different "
                "experts"
            )
        return f"{layer} lists the same experts in a different order"

    def is_edge(self, match: Match) -> bool:
        return match.mine.place in (self.entry.mine.place, self.result.mine.place)

    def rest(self, match: Match, backward: bool) -> float:
        """A tensor's distance, without the positions that went another way."""
        aligned = _counts(match) == _counts(self.entry)
        gaps = [self._elsewhere(match) if aligned else math.inf]
        if self.is_edge(match) or (aligned and not match.has_telling_rows):
            return gaps[0]
        if _counts(match) == (1, 1) and _width(match) == len(self.rerouted) * self.picks:
            return distance(*map(np.sort, match.rows()))  # a weight for each pick, sorted by expert
        # Rows that were gathered for experts are found again wherever they lie, but for the rerouted.
        a, b = nearest_rows(*match.rows())
        errors = np.linalg.norm(a - b, axis=1)
        share = 1 - int(self.rerouted.sum()) * self.picks / min(_counts(match))
        if len(kept := np.argsort(errors)[: max(round(share * len(a)), 0)]):
            gaps.append(distance(a[kept], b[kept]))
        # An idle expert puts the calls out of step. The block's result speaks for rows that are not found.
        if not aligned and (whole := self.entry.of_gradients() if backward else self.result):
            known = kept[errors[kept] < RECOGNISABLE * np.linalg.norm(b[kept], axis=1)]
            gaps.append(max(distance(a[known], b[known]), self._elsewhere(whole)))
        return min(gaps)

    def stands_out(self) -> bool:
        """Any rows are ranked otherwise now and then. A router's are those that differ in the result."""
        given, errors = (_row_errors(match, self.places) for match in (self.entry, self.result))
        large = (errors > 4 * np.maximum(given, np.median(errors[~self.rerouted])))[self.rerouted]
        return bool(self.rerouted.mean() ** large.sum() <= _CHANCE)

    def _elsewhere(self, match: Match) -> float:
        a, b = (rows[~self.rerouted] for rows in _at(match, self.places))
        return distance(np.sort(a), np.sort(b)) if a.shape[1] == self.picks else distance(a, b)


class Routing:
    def __init__(self, theirs: Tracks, matcher: Matcher, matches: Matches, floor: float) -> None:
        self._theirs, self._matcher, self._matches, self._floor = theirs, matcher, matches, floor
        self._blocks: dict[Node, Block | None] = {}

    def block_round(self, node: Node | None) -> Block | None:
        while node:
            if node not in self._blocks:
                self._blocks[node] = self._block(node)
            if block := self._blocks[node]:
                return block
            node = node.parent
        return None

    def _block(self, node: Node) -> Block | None:
        if not (node.inputs and node.outputs and (node.children or node.indices or len(node.outputs) > 1)):
            return None
        entry, result = (
            self._matches.get(next(iter(ports.values()))) for ports in (node.inputs, node.outputs)
        )
        if not (entry and result and _counts(entry) == _counts(result)):
            return None
        order = np.arange(_counts(entry)[0])
        places = (order, order) if entry.in_order else nearest_places(*entry.rows())
        level = max(entry.distance, rounding_of(entry, self._floor))
        twin = self._theirs.nodes.get((self._matcher.twin_name(node.key[0]), node.key[1]))
        sides = map(_picks, (node, twin), (entry.mine, entry.theirs), _counts(entry))
        for (router, start, a), (_, _, b) in zip(*sides, strict=False):
            if a.shape[1] == b.shape[1]:
                a, b = a[places[0]], b[places[1]]
                lost = np.maximum(_lost(a, b), self._jumps(router, entry, places, (a, b), level))
                # Of E scores, the last one taken is about 1/E of their spread ahead of the next.
                expected = len(a) * (int(a.max()) + 1) * level
                if ((a == b).all() and not lost.any()) or lost.sum() > expected + LIMIT * math.sqrt(expected):
                    return None
                return Block(
                    node, entry, result, 0 if router is node else start, a.shape[1], places, lost > 0
                )
        # The picks stay inside the layer's own code, so they are worked out from the scores.
        scores = self._scores(node, entry)
        if scores is None or scores.distance > LIMIT * level:
            return None
        # What a router returns beside its scores is made from them, in whatever order it is listed.
        router = scores.mine.maker or node
        start = (
            0
            if router is node
            else min(track.place + (track is scores.mine) for track in router.outputs.values())
        )
        found = [
            Block(node, entry, result, start, count, places, rerouted)
            for count, rerouted in enumerate(_reranked(scores, places), 1)
            if 0 < rerouted.mean() <= 1 / 2
        ]
        found = found if _gathers(node) else list(filter(Block.stands_out, found))
        return min(
            found,
            key=lambda block: (max(block.rest(result, False), 2 * level), block.rerouted.sum()),
            default=None,
        )

    def _jumps(
        self, router: Node, entry: Match, places: Places, picks: Sequence[np.ndarray], level: float
    ) -> np.ndarray:
        """The rows whose weights leap, as where a threshold or a second choice goes the other way."""
        found = np.zeros(len(places[0]), bool)
        for match in map(self._twin, router.outputs.values()):
            if match and _counts(match) == _counts(entry) and _width(match) < _width(entry):
                a, b = map(_by_expert, _at(match, places), picks)
                errors = np.linalg.norm(a - b, axis=1)
                found |= errors > LIMIT * max(
                    level * np.linalg.norm(b) / math.sqrt(len(b)), np.median(errors)
                )
        return found

    def _twin(self, track: Track) -> Match | None:
        """Weights that leap in a few rows are far off, so the pairing may have left them out."""
        if match := self._matches.get(track):
            return match
        match = self._matcher.match_by_name(track, math.inf, ordered=True)
        return match if match and match.distance < RECOGNISABLE else None

    def _scores(self, node: Node, entry: Match) -> Match | None:
        """The shortest row for each position that a child, or the router itself, gives out."""
        count = _counts(entry)[0]
        if any(
            not _are_places(indices, count)
            for child in _inside(node)
            for _, indices in _indices(child, entry.mine)
        ):
            return None
        made = (
            track
            for child in _inside(node) or [node]
            for track in child.outputs.values()
            if not track.readers
        )
        inner = (track for track in made if track is not next(iter(node.outputs.values())))
        rows = (match for match in map(self._matches.get, inner) if match and not match.sketched)
        fitting = (match for match in rows if _counts(match) == _counts(entry) and _width(match) > 1)
        return min(fitting, key=lambda match: (_width(match), match.distance), default=None)


def _inside(node: Node) -> list[Node]:
    """A router may be a child, or have one of its own."""
    return [*node.children, *(grandchild for child in node.children for grandchild in child.children)]


def _gathers(node: Node) -> bool:
    """Whether its children receive only some of the positions, or sort them by expert."""
    whole = next(iter(node.inputs.values()))
    return any(child.indices for child in _inside(node)) or any(
        given.bulk[0] < whole.bulk[0] and given.widths.get(-1) == whole.widths.get(-1)
        for child in _inside(node)
        for given in child.inputs.values()
    )


def _indices(node: Node, entry: Track) -> Iterator[tuple[int, np.ndarray]]:
    for start, numbers in node.indices.values():
        yield start, np.concatenate([entry.recording.arrays[number].ravel() for number in numbers])


def _picks(node: Node | None, entry: Track, count: int) -> Iterator[tuple[Node, int, np.ndarray]]:
    """The indices that a layer or its children make, with a row of distinct ones for each position."""
    for maker in [node, *node.children] if node else ():
        for start, flat in _indices(maker, entry):
            if flat.size % count or _are_places(flat, count):
                continue
            picks = flat.reshape(count, -1)
            if picks.shape[1] > 2 and picks.max() == 1:  # as a mask
                picks = np.argsort(picks == 0, kind="stable")[:, : np.count_nonzero(picks, axis=1).max()]
            if picks.shape[1] <= _MOST_PICKS and np.diff(np.sort(picks)).all():
                yield maker, start, picks


def _are_places(indices: np.ndarray, count: int) -> bool:
    """Those that sort the picks by expert name each pick once, or each position equally often."""
    values, times = np.unique(indices, return_counts=True)
    complete = len(values) in (count, indices.size) and values[-1] == len(values) - 1
    return bool(count > _MOST_PICKS and complete and not np.ptp(times) and (np.diff(indices) < 0).any())


def _reranked(scores: Match, places: Places) -> Iterator[np.ndarray]:
    """For one pick, two and so on: the rows whose best scores are others on the two sides, or may be."""
    sides = _at(scores, places)
    a, b = (np.argsort(-scores)[:, : _MOST_PICKS + 1] for scores in sides)
    tied = np.zeros((len(a), _width(scores) - 1), bool)
    for rows, track in zip(sides, (scores.mine, scores.theirs), strict=True):
        # A softmax rounds scores this close to the same weight, and either may then be picked.
        tied |= np.diff(np.sort(-rows)) <= limits(track.values[0].dtype).roundoff
    for count in range(1, a.shape[1]):
        yield tied[:, count - 1] | (_lost(a[:, :count], b[:, :count]) > 0)


def _by_expert(weights: np.ndarray, picks: np.ndarray) -> np.ndarray:
    """Where a weight goes with the rank, two experts that swap ranks swap weights too."""
    return np.take_along_axis(weights, np.argsort(picks), 1) if weights.shape == picks.shape else weights


def _lost(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """How many of each row's picks the other side lacks."""
    return (a[:, :, None] != b[:, None, :]).all(2).sum(1)


def _at(match: Match, places: Places) -> list[np.ndarray]:
    return [rows[place] for rows, place in zip(match.rows(), places, strict=True)]


def _row_errors(match: Match, places: Places) -> np.ndarray:
    """Relative to a usual row."""
    a, b = _at(match, places)
    return np.linalg.norm(a - b, axis=1) / np.linalg.norm(b) * math.sqrt(len(b))


def _counts(match: Match) -> tuple[int, ...]:
    return tuple(
        track.bulk[0] // track.widths[axis]
        for track, axis in zip((match.mine, match.theirs), match.axes, strict=True)
    )


def _width(match: Match) -> int:
    return min(track.widths[axis] for track, axis in zip((match.mine, match.theirs), match.axes, strict=True))
