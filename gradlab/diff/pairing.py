"""Pair each tested tensor with its counterpart, and tell a wrong tensor from one that has none."""

import math
from dataclasses import replace

from gradlab.backend.dtypes import limits
from gradlab.diff.dumps import wrong_in_a_dump
from gradlab.diff.matching import RECOGNISABLE, Match, Matcher, Matches
from gradlab.diff.tracks import Track, Tracks
from gradlab.judge.thresholds import LIMIT
from gradlab.report.steps import LARGE_SHARE


def rounding_of(match: Match, floor: float) -> float:
    return max(floor, *(limits(track.values[0].dtype).roundoff for track in (match.mine, match.theirs)))


def within(rounding: float) -> float:
    """The largest distance attributed to rounding. It is capped so that it cannot grow at each layer."""
    return min(LIMIT * rounding, LARGE_SHARE)


def pair_up(mine: Tracks, theirs: Tracks, matcher: Matcher, floor: float, same_batches: bool) -> Matches:
    matches: Matches = {}
    level, ordered = floor, same_batches and bool(mine.first_inputs and theirs.first_inputs)
    for track in mine.all:
        level = max(level, limits(track.values[0].dtype).roundoff)
        match = matcher.match(track, within(level), ordered)
        if match is None or math.isinf(match.distance):
            continue
        level = rounding_of(match, level)
        if match.distance <= within(level):
            level, ordered = max(level, match.distance), match.in_order and same_batches
        matches[track] = (
            replace(match, distance=math.inf)
            if track.nonfinite_unlike(match.theirs) in ("NaN", "Inf")
            else match
        )
    good = {track: match for track, match in matches.items() if match.distance <= within(level)}
    taken = {match.theirs for match in good.values()}
    for track in mine.all if same_batches else ():
        match = matches.get(track)
        is_lost = match is None or (not match.by_name and RECOGNISABLE < match.distance < math.inf)
        is_lost = is_lost and not any(later in good for later in track.consequences)
        if is_lost and (found := matcher.match_by_place(track, good, taken)):
            matches[track] = found
            taken.add(found.theirs)
    doubtful = {
        track: match
        for track, match in matches.items()
        if not (track in good or _is_sure(match) or math.isinf(match.distance))
    }
    wrong = wrong_in_a_dump if mine.recording.is_dump or theirs.recording.is_dump else _wrong_in_a_recording
    strangers = doubtful.keys() - (wrong(mine, theirs, good, doubtful) if good else set())
    # The reference may end earlier, as an export without its head does.
    ends = [
        match
        for match in matches.values()
        if match.theirs.bulk == theirs.all[-1].bulk and match.distance < RECOGNISABLE
    ]
    if end := min(ends, key=lambda match: match.distance, default=None):
        strangers |= {track for track in doubtful if track.place > end.mine.place}
    return {track: match for track, match in matches.items() if track not in strangers}


def _is_sure(match: Match) -> bool:
    """A layer's first result is its namesake's. What else it returns changes from version to version."""
    track = match.mine
    extras = list(track.maker.outputs.values())[1:] if track.maker else []
    return match.by_name and track not in extras and not _is_gathered(match)


def _is_gathered(match: Match) -> bool:
    """A layer that is called for each busy expert in turn: its third call need not be the same expert's."""
    track = match.mine
    repeated = any(
        sibling.key == (node.key[0], 1)
        for node in (track.maker, *track.readers)
        if node and node.parent and not node.children
        for sibling in node.parent.children
    )
    resized = [value.shape for value in track.values] != [value.shape for value in match.theirs.values]
    return repeated and (resized or match.distance > RECOGNISABLE)


def _wrong_in_a_recording(mine: Tracks, theirs: Tracks, good: Matches, doubtful: Matches) -> set[Track]:
    """A tensor that is far off, though what is made from it is not, only has no counterpart."""
    last_good, wrong = max(track.place for track in good), set()
    for track, match in doubtful.items():
        later = track.consequences
        # For the model's own arguments, and for results that nothing reads, only the order tells.
        is_loose = track.maker is None or (not (track.readers or later) and last_good == len(mine.all) - 2)
        passed_over = is_loose and match.distance > RECOGNISABLE and last_good > track.place
        # As where the reference folds a convolution and a norm into one.
        results = [
            result for reader in track.readers if not reader.children for result in reader.outputs.values()
        ]
        folded = match.distance > RECOGNISABLE and any(
            result in doubtful and doubtful[result].distance < RECOGNISABLE / LIMIT for result in results
        )
        if not (passed_over or folded or any(result in good for result in later)):
            wrong.add(track)
    return wrong
