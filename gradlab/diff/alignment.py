"""Which rows of two runs belong together. Only their inputs can give a reason to take them out of order."""

import math

import numpy as np

from gradlab.diff.matching import Match, Places, distance
from gradlab.diff.tracks import Track, Tracks
from gradlab.judge.thresholds import LIMIT
from gradlab.trace.summaries import rows_of, sketch_rows


def same_batches(mine: Tracks, theirs: Tracks) -> bool:
    """Whether both runs were given the same samples in the same order, or show no inputs at all."""
    ours, others = mine.first_inputs, theirs.first_inputs
    if not (ours and others):
        return True
    if len(ours) != len(others):
        return False
    for a, b in zip(ours, others, strict=True):
        x, y = mine.recording.arrays[a], theirs.recording.arrays[b]
        shapes = mine.recording.values[a].shape, theirs.recording.values[b].shape
        if sorted(shapes[0]) != sorted(shapes[1]):  # a port may have its channels last
            return False
        if shapes[0] == shapes[1] and x.shape == y.shape and x.size:
            exact = x.dtype.kind in "biu"
            gap = distance(*(np.nan_to_num(side.astype(np.float64), posinf=0, neginf=0) for side in (x, y)))
            if gap > (0 if exact else LIMIT * max(mine.roundoff, theirs.roundoff)):
                return False
    return True


def aligned_places(match: Match) -> Places:
    """Each row of the side that has fewer, with the nearest of those that had the same input."""
    rows = match.rows()
    a, b = (_inputs_by_row(track, len(side)) for track, side in zip(match.tracks, rows, strict=True))
    if a is None or b is None or a.shape[1] != b.shape[1]:
        return match.places()
    real, inputs = match.real_rows(), (a, b)
    many = int(len(real[0]) <= len(real[1]))
    offered, found = inputs[many][real[many]], []
    for place in real[1 - many]:
        gaps = np.square(offered - inputs[1 - many][place]).sum(1)
        options = real[many][~(gaps > gaps.min())]
        found.append(options[np.square(rows[many][options] - rows[1 - many][place]).sum(1).argmin()])
    return (real[0], np.array(found)) if many else (np.array(found), real[1])


def _inputs_by_row(track: Track, count: int) -> np.ndarray | None:
    """The part of the model's first input that each row comes from: a token, a position or a sample."""
    tracks, parts = track.owner, []
    if len(tracks.first_inputs) != len(track.numbers):
        return None
    for number, result in zip(tracks.first_inputs, track.values, strict=True):
        value, array = track.recording.values[number], track.recording.arrays[number]
        rows = math.prod(result.shape) * count // track.bulk[0]
        if rows not in np.cumprod(value.shape) or not array.size:
            return None
        if value.kept == "whole" and array.dtype.kind not in "biu":
            array = sketch_rows(rows_of(array, 1 if array.ndim > 3 else -1))
        if array.size % rows:
            return None
        parts.append(array.reshape(rows, -1).astype(np.float64))
    return np.concatenate(parts) if len({part.shape[1] for part in parts}) == 1 else None
