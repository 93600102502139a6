"""A dump is a bare list of tensors from another engine. It has no graph, and may have no order."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gradlab.backend.dtypes import is_float
from gradlab.diff.matching import RECOGNISABLE, Match, Matches
from gradlab.diff.tracks import Track, Tracks
from gradlab.trace import Recording
from gradlab.trace.dump import Dump
from gradlab.trace.summaries import rows_of, sketch_rows

_UNRELATED = 4.0  # the distance of tensors that cannot be compared. Any others are at most 2 apart
_NAMESAKE = 0.01  # at most, so that only an all but equal tensor outweighs a name
_SAMPLE = 2048  # elements of a tensor that are compared to find its place


def in_running_order(
    tested: Recording, reference: Recording, names: Mapping[str, str]
) -> tuple[Recording, Recording]:
    """Sort a dump's tensors as the other side ran them. The side that knows its order less well gives way."""
    mine, theirs = (
        ["guessed", "saved", "ran"].index(side.order if isinstance(side, Dump) else "ran")
        for side in (tested, reference)
    )
    if theirs < mine:
        return tested, _sorted_like(reference, tested, {twin: layer for layer, twin in names.items()})
    if isinstance(tested, Dump) and tested.order != "ran":
        return _sorted_like(tested, reference, names), reference
    return tested, reference


def _sorted_like(dump: Recording, other: Recording, names: Mapping[str, str]) -> Recording:
    from scipy.optimize import linear_sum_assignment

    # Values are numbered in the order in which they appeared.
    theirs = sorted({n for call in other.calls for n in (*call.inputs.values(), *call.outputs.values())})
    if not theirs:
        return dump
    distances = _distances(dump, [call.outputs["output"] for call in dump.calls], other, theirs)
    results = {
        call.layer: next(iter(call.outputs.values())) for call in reversed(other.calls) if call.outputs
    }
    for row, call in enumerate(dump.calls):
        if (number := results.get(names.get(call.layer, call.layer.removesuffix("[0]")))) is not None:
            column = theirs.index(number)
            distances[row, column] = min(distances[row, column], _NAMESAKE)
    # One for one, because a wrong tensor may be nearer to its input than to its counterpart.
    # The root makes one exact pair count for more than two fair ones.
    rows, columns = linear_sum_assignment(np.sqrt(distances))
    recognised = columns[distances[rows, columns] < RECOGNISABLE]
    if (np.diff(recognised) > 0).all():
        return dump
    # A tensor that is left over goes beside its nearest, and one that is like nothing goes first.
    places = np.where(distances.min(axis=1) < RECOGNISABLE, distances.argmin(axis=1) - 0.5, -1)
    comparable = distances[rows, columns] < _UNRELATED
    places[rows[comparable]] = columns[comparable]
    ordered = replace(dump, calls=[], values=[], arrays={})
    for row in np.argsort(places, kind="stable"):
        number = dump.calls[row].outputs["output"]
        outputs = {"output": ordered.add(dump.values[number], dump.arrays[number])}
        ordered.calls.append(replace(dump.calls[row], outputs=outputs))
    return ordered


def _distances(dump: Recording, mine: list[int], other: Recording, theirs: list[int]) -> np.ndarray:
    """Between each tensor of one side and each of the other that can be cut into the same rows."""
    from scipy.spatial.distance import cdist

    distances = np.full((len(mine), len(theirs)), _UNRELATED)
    my_layouts, their_layouts = _by_layout(dump, mine), _by_layout(other, theirs)
    for layout in my_layouts.keys() & their_layouts.keys():
        (rows, mine_here), (columns, theirs_here) = (
            zip(*side[layout], strict=True) for side in (my_layouts, their_layouts)
        )
        sketched = any(other.values[theirs[column]].kept == "rows" for column in columns)
        a, b = (np.stack([sample(sketched) for sample in side]) for side in (mine_here, theirs_here))
        sizes = np.maximum.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
        np.minimum.at(distances, np.ix_(rows, columns), np.nan_to_num(cdist(a, b) / sizes))
    return distances


def _by_layout(
    recording: Recording, numbers: list[int]
) -> Mapping[tuple[int, int], Sequence[tuple[int, Callable[[bool], np.ndarray]]]]:
    """By size and width of row: each tensor's place in `numbers`, and a function that samples it."""
    layouts = defaultdict(list)
    for place, number in enumerate(numbers):
        value = recording.values[number]
        shape = value.shape or (1,)
        # An image has its channels first or last.
        axes = [value.axis] if value.kept == "rows" else [-1, 1] if len(shape) > 3 else [-1]
        if value.kept != "sample" and "complex" not in value.dtype and 0 not in shape:
            for axis in axes:
                layouts[math.prod(shape), shape[axis]].append(
                    (place, partial(_sample, recording, number, axis))
                )
    return layouts


def _sample(recording: Recording, number: int, axis: int, sketched: bool) -> np.ndarray:
    rows = recording.arrays[number]
    if recording.values[number].kept == "whole":
        rows = rows_of(rows if is_float(rows.dtype) else rows.astype(np.float64), axis)
        rows = sketch_rows(rows) if sketched else rows
    return np.nan_to_num(rows.flat[:: rows.size // _SAMPLE | 1].astype(np.float64))


def wrong_in_a_dump(mine: Tracks, theirs: Tracks, good: Matches, doubtful: Matches) -> set[Track]:
    """A dump has no graph, and may hold every op's result. So ask which of the reference's it lacks."""
    if not mine.recording.is_dump:
        return _wrong_against_a_dump(mine, theirs, good, doubtful)
    found = {match.theirs: track.place for track, match in reversed(good.items())}
    if theirs.recording.is_dump:
        end = len(theirs.all) if theirs.all[-1] in found else -1
        lacking = [track for track in theirs.all if track not in found and track.place > end]
    else:
        lacking = [
            track
            for track in theirs.all
            if track.maker and track not in found and found.keys().isdisjoint(track.consequences)
        ]
    candidates: dict[Track, list[Match]] = defaultdict(list)
    for match in doubtful.values():
        candidates[match.theirs] += [match] * (match.distance < RECOGNISABLE)
    wrong, start = set(), -1
    for track in lacking:
        # A result comes after what it was made from.
        inputs = track.maker.inputs.values() if track.maker else ()
        start = max([start, *(found[source] for source in inputs if source in found)])
        if later := [match for match in candidates[track] if match.mine.place > start]:
            wrong.add(nearest := min(later, key=lambda match: match.distance).mine)
            start = nearest.place
        elif track is lacking[0]:  # so wrong that it is like nothing
            last_good = max(paired.place for paired in good)
            wrong |= {suspect for suspect in doubtful if suspect.place > last_good}
    return wrong


def _wrong_against_a_dump(mine: Tracks, theirs: Tracks, good: Matches, doubtful: Matches) -> set[Track]:
    """A dump may leave any tensor out. So only the nearest to one that it holds can be called wrong."""
    found = {match.theirs for match in good.values()}
    # One that has a namesake is judged against that.
    lacking = [
        track
        for track in theirs.all
        if track not in found and track.maker and track.maker.key not in mine.nodes
    ]
    suspects = [track for track in doubtful if good.keys().isdisjoint(track.consequences)]
    if not suspects:
        return set()
    their_numbers, my_numbers = ([track.numbers[0] for track in side] for side in (lacking, suspects))
    distances = _distances(theirs.recording, their_numbers, mine.recording, my_numbers)
    last_found, wrong = max(track.place for track in found), set()
    for track, row in zip(lacking, distances, strict=True):
        # A suspect's own match may be a part of the tensor, or have other rows.
        gaps = [
            min(gap, doubtful[suspect].distance) if doubtful[suspect].theirs is track else gap
            for suspect, gap in zip(suspects, row, strict=True)
        ]
        # After the last good pair, the runs may be too far apart to recognise each other.
        if min(gaps) < (_UNRELATED if track.place > last_found else RECOGNISABLE):
            wrong.add(suspects[np.argmin(gaps)])
    return wrong
