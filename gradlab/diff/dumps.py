"""A dump is a bare list of tensors from another engine. It has no graph, and may have no order."""

from collections import defaultdict

from gradlab.diff.matching import RECOGNISABLE, Match, Matches
from gradlab.diff.tracks import Track, Tracks


def wrong_in_a_dump(mine: Tracks, theirs: Tracks, good: Matches, doubtful: Matches) -> set[Track]:
    """A dump has no graph, and may hold every op's result. So ask which of the reference's it lacks."""
    found = {it.theirs: track.place for track, it in reversed(good.items())}
    if theirs.recording.is_dump:
        end = len(theirs.all) if theirs.all[-1] in found else -1
        lacking = [it for it in theirs.all if it not in found and it.place > end]
    else:
        lacking = [
            it
            for it in theirs.all
            if it.maker and it not in found and found.keys().isdisjoint(it.consequences)
        ]
    candidates: dict[Track, list[Match]] = defaultdict(list)
    for match in doubtful.values():
        candidates[match.theirs] += [match] * (match.distance < RECOGNISABLE)
    wrong, start = set(), -1
    for track in lacking:
        # A result comes after what it was made from.
        inputs = track.maker.inputs.values() if track.maker else ()
        start = max([start, *(found[it] for it in inputs if it in found)])
        if later := [it for it in candidates[track] if it.mine.place > start]:
            wrong.add(nearest := min(later, key=lambda it: it.distance).mine)
            start = nearest.place
        elif track is lacking[0]:  # so wrong that it is like nothing
            last_good = max(it.place for it in good)
            wrong |= {it for it in doubtful if it.place > last_good}
    return wrong
