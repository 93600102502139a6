"""Which rows of two runs belong together. Only their inputs can give a reason to take them out of order."""

import math
from dataclasses import replace

import numpy as np

from gradlab.diff.matching import Match, Places, distance, nearest_places
from gradlab.diff.tracks import Track, Tracks
from gradlab.judge.thresholds import LIMIT
from gradlab.trace import Recording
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


def unshuffled(mine: Recording, theirs: Recording) -> Recording | None:
    """The tested recording with its samples in the reference's order, if it has the same ones in another."""
    roots = [[call for call in side.calls if call.parent is None] for side in (mine, theirs)]
    if any(len(calls) != 1 or not calls[0].inputs for calls in roots):
        return None
    numbers = [next(iter(calls[0].inputs.values())) for calls in roots]
    shape, a, b = mine.values[numbers[0]].shape, _samples(mine, numbers[:1]), _samples(theirs, numbers[1:])
    if len(shape) < 2 or shape != theirs.values[numbers[1]].shape or a is None or b is None:
        return None
    found, order = _nearest_samples(b, a), np.arange(shape[0])
    is_shuffled = (np.sort(found) == order).all() and (found != order).any()
    if not is_shuffled or distance(a[found], b) > distance(a, b) / (8 * LIMIT):
        return None
    activations = {n for call in mine.calls for n in (*call.inputs.values(), *call.outputs.values())}
    activations |= {mine.gradients[number] for number in activations if number in mine.gradients}
    arrays = {
        number: array.reshape(shape[0], -1)[found].reshape(array.shape)
        for number, array in mine.arrays.items()
        if number in activations and mine.values[number].shape[:1] == shape[:1] and array.size
    }
    return replace(mine, arrays=mine.arrays | arrays)


def aligned_places(match: Match) -> Places:
    """Each row of the side that has fewer, with the nearest of those that had the same input."""
    rows = match.rows()
    a, b = (_inputs_by_row(track, len(side)) for track, side in zip(match.tracks, rows, strict=True))
    if a is None or b is None or a.shape[1] != b.shape[1]:
        return replace(match, in_order=False).places()
    real, inputs = match.real_rows(), (a, b)
    many = int(len(real[0]) <= len(real[1]))
    offered, found = inputs[many][real[many]], []
    own_place = _places_by_sample(match.tracks[1 - many], match.tracks[many], rows[1 - many], rows[many])
    rounding = LIMIT * max(track.owner.roundoff for track in match.tracks)
    for place in real[1 - many]:
        gaps = np.square(offered - inputs[1 - many][place]).sum(1)
        options, row = real[many][~(gaps > gaps.min())], rows[1 - many][place]
        errors = np.linalg.norm(rows[many][options] - row, axis=1)
        # A repeated token may give equal rows in several samples, which still have different gradients.
        tied = options[errors <= 2 * errors.min() + rounding * np.linalg.norm(row)]
        found.append(own_place[place] if own_place[place] in tied else options[errors.argmin()])
    return (real[0], np.array(found)) if many else (np.array(found), real[1])


def _places_by_sample(few: Track, many: Track, few_rows: np.ndarray, many_rows: np.ndarray) -> np.ndarray:
    """For each row of `few`, the same position in the same sample of `many`, or −1 if that is not known."""
    a, b = (_samples(track.recording, track.owner.first_inputs) for track in (few, many))
    if a is None or b is None or len(few_rows) % len(a) or len(many_rows) * len(a) != len(few_rows) * len(b):
        return np.full(len(few_rows), -1)
    found, each = _nearest_samples(a, b)[:, None], len(few_rows) // len(a)
    return np.where(found < 0, -1, found * each + np.arange(each)).ravel()


def _samples(recording: Recording, inputs: list[int]) -> np.ndarray | None:
    """One row for each sample of these inputs. None unless all samples have the same size."""
    parts = []
    for number in inputs:
        array, count = recording.arrays[number], math.prod(recording.values[number].shape[:1])
        if not array.size or array.size % count:
            return None
        parts.append(np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0).reshape(count, -1))
    return np.concatenate(parts) if len({part.shape[1] for part in parts}) == 1 else None


def _nearest_samples(wanted: np.ndarray, offered: np.ndarray) -> np.ndarray:
    """For each wanted sample, the place of the nearest that is offered, or −1 if that is not known."""
    found = np.full(len(wanted), -1)
    if wanted.shape[1] == offered.shape[1]:
        asked, nearest = nearest_places(wanted, offered)
        found[asked] = nearest
    return found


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
