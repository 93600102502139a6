"""What a difference looks like, in words."""

import itertools
import math

import numpy as np

from gradlab.backend.dtypes import limits
from gradlab.diff.matching import RECOGNISABLE, Match, distance, nearest_rows
from gradlab.diff.tracks import HEADS
from gradlab.report.text import percent
from gradlab.stats.arrays import number
from gradlab.trace import Recording
from gradlab.trace.summaries import sample_of

_PLACES = {
    "beside_padding": "all of them next to padding",
    "later_document": "all of them after a document boundary, so an op reads across that boundary",
    "padded_sample": "all of them in samples that have padding, so an op reads the padding",
}
_EXPLAINED = 1 / 8  # of the difference may be left over


def factor_between(a: np.ndarray, b: np.ndarray) -> float | None:
    """The factor that makes `b` into `a`, if one explains their difference."""
    if not (squares := float((b * b).sum())) or a.size < 2:
        return None
    factor = float((a * b).sum()) / squares
    least = min(2 * _EXPLAINED * np.linalg.norm(a - b), _EXPLAINED * np.linalg.norm(a))
    return factor if np.linalg.norm(a - factor * b) <= least and not np.array_equal(a, b) else None


def listed(factors: np.ndarray) -> str:
    *others, last = (f"{factor:.3g}" for factor in factors)
    return f"{', '.join(others)} and {last}" if others else last


def describe_difference(match: Match) -> str:
    a, b = match.paired_rows()
    error = a - b
    size = float(np.linalg.norm(error))

    def explains(rest: np.ndarray) -> bool:
        return float(np.linalg.norm(rest)) < _EXPLAINED * size

    if a.size == 1 or not size:
        return "" if match.sketched else f"It is {number(a.flat[0])} instead of {number(b.flat[0])}."
    if (factor := factor_between(a, b)) is not None:
        return f"Every value is {factor:.5g} times the reference value."
    if not match.sketched and explains(error - error.mean()):
        return f"It equals the reference plus a constant offset of {number(float(error.mean()))}."
    wrong = np.flatnonzero(np.linalg.norm(error, axis=1) > size / math.sqrt(len(a)) / 16)
    if len(wrong) < len(a) and (words := _by_layout(match, wrong)):
        return f"{len(wrong):,} of {len(a):,} positions differ, {words}."
    if words := _by_axis(match):
        return words
    if len(a) > 1 and explains(error - error.mean(0)):
        return "Each feature has a different constant offset, which suggests a different bias."
    if match.in_order and len(a) > 1:
        for shift in (1, -1, 2, -2):
            if len(a) > 2 * abs(shift) and np.median(
                np.linalg.norm(a - np.roll(b, shift, 0), axis=1)
            ) < _EXPLAINED * size / math.sqrt(len(a)):
                return f"Its rows equal those of the reference, shifted by {shift}."
        # Among many short rows, any row has a close neighbour.
        if a.shape[1] >= math.log2(len(a)) and explains(np.subtract(*nearest_rows(a, b))):
            return "Its rows equal those of the reference, in a different order."
    if not match.sketched and explains(np.sort(a, axis=1) - np.sort(b, axis=1)):
        return "Each row has the same values as in the reference, in a different order."
    if len(wrong) < len(a):
        return f"{len(wrong):,} of {len(a):,} positions differ, starting at row {wrong[0]:,}."
    columns = np.flatnonzero(np.linalg.norm(error, axis=0) > size / math.sqrt(a.shape[1]) / 16)
    if not match.sketched and 2 * len(columns) <= a.shape[1]:
        return f"{len(columns):,} of {a.shape[1]:,} features differ, starting at feature {columns[0]:,}."
    return ""


def _by_layout(match: Match, wrong: np.ndarray) -> str | None:
    """Where the wrong rows lie, in either run's batch."""
    for kind, words in _PLACES.items():
        for track, axis, places in zip(match.tracks, match.axes, match.places(), strict=True):
            flags = track.flags(kind, axis)
            if flags is not None and flags[places[wrong]].all():
                return words
    return None


def _by_axis(match: Match) -> str | None:
    """A shift along the axes of an image or a sequence, or a scale for each channel."""
    if not match.in_order or len(match.mine.shapes) > 1:
        return None
    shape, axis = match.mine.shapes[0], match.axes[0]
    if axis == HEADS or not shape:
        return None
    a, b = match.rows()
    if match.mine.bulk[0] != match.theirs.bulk[0]:
        return None
    leading = np.delete(shape, axis).tolist()
    a, b = (np.moveaxis(rows.reshape(*leading, -1), -1, axis) for rows in (a, b))
    axes = [other for other in range(a.ndim) if not (match.sketched and other == axis % a.ndim)]
    least = _EXPLAINED * distance(a, b)
    for along in axes[::-1] if a.ndim > 1 else ():
        others = tuple(other for other in range(a.ndim) if other != along)
        if along and a.size >= 4 * a.shape[along]:
            scales = np.nan_to_num(
                (a * b).sum(others, keepdims=True) / (b * b).sum(others, keepdims=True), nan=1
            )
            if (
                distance(a, scales * b) < least
                and (along == 1 or not match.sketched)
                and abs(scales).min() > least
            ):
                low, high = number(float(scales.min())), number(float(scales.max()))
                return (
                    f"Each channel along axis {along} is scaled by a different factor, from {low} to {high}."
                )
    spatial = [along for along in axes if along and a.shape[along] > 4] if a.ndim > 2 else []
    for moved in [*itertools.combinations(spatial, 1), *itertools.combinations(spatial, 2)]:
        inner = tuple(slice(2, -2) if other in moved else slice(None) for other in range(a.ndim))
        for shift in itertools.product((1, -1, 2, -2), repeat=len(moved)):
            if distance(a[inner], np.roll(b, shift, moved)[inner]) < least < distance(a[inner], b[inner]):
                moves = " and ".join(
                    f"{by} along axis {other}" for by, other in zip(shift, moved, strict=True)
                )
                return f"It equals the reference shifted by {moves}, which suggests different padding."
    return None


def describe_integers(a: np.ndarray, b: np.ndarray) -> str | None:
    if not (count := int((a != b).sum())):
        return None
    first = np.unravel_index((a != b).argmax(), a.shape)
    return (
        f"differs in {count:,} of {a.size:,} elements, first at {list(map(int, first))}: {a[first]} instead "
        f"of {b[first]}"
    )


def axes_between(mine: Recording, name: str, theirs: Recording, twin: str) -> tuple[int, ...] | None:
    """The order of a weight's axes that makes it its counterpart. None if that cannot be told."""
    own, other = mine.weights[name], theirs.weights[twin]
    a, b = mine.arrays[own].astype(np.float64), theirs.arrays[other].astype(np.float64)
    as_it_is = tuple(range(len(mine.values[own].shape)))
    if (gap := weight_distance(mine, own, theirs, other)) is not None and gap < RECOGNISABLE:
        return as_it_is
    if mine.values[own].kept == theirs.values[other].kept == "whole":
        fitting = (order for order in itertools.permutations(as_it_is) if a.transpose(order).shape == b.shape)
        return next((order for order in fitting if distance(a.transpose(order), b) < _EXPLAINED), None)
    return None


def weight_distance(mine: Recording, own: int, theirs: Recording, other: int) -> float | None:
    """Of two weights, or their gradients. Where only samples were kept, at least that of their sizes."""
    values, arrays = (mine.values[own], theirs.values[other]), (mine.arrays[own], theirs.arrays[other])
    if (
        values[0].shape != values[1].shape
        or any(x.dtype.kind in "biuc" for x in arrays)
        or not arrays[0].size
    ):
        return None
    whole = all(value.kept == "whole" for value in values)
    a, b = (
        array if whole or value.kept != "whole" else sample_of(array)
        for array, value in zip(arrays, values, strict=True)
    )
    sizes = abs(values[0].rms - values[1].rms) / (max(values[0].rms, values[1].rms) or 1.0)
    return max(
        distance(*(np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in (a, b))),
        sizes if sizes < math.inf else 0.0,
    )


def describe_weight(mine: Recording, name: str, theirs: Recording, twin: str) -> str | None:
    """How a weight differs from its namesake, by more than rounding."""
    if twin not in theirs.weights:
        return None
    own, other = mine.weights[name], theirs.weights[twin]
    a, b = mine.values[own], theirs.values[other]
    x, y = mine.arrays[own], theirs.arrays[other]
    if x.dtype.kind in "biu" and x.shape == y.shape:
        words = describe_integers(x, y)
        return words and f"An integer buffer differs: `{name}` {words}."
    if (gap := weight_distance(mine, own, theirs, other)) is None:
        return None
    if gap <= (rounding := 4 * max(limits(dtype).roundoff for dtype in (a.dtype, b.dtype, "float32"))):
        return None
    if (
        x.shape == y.shape
        and (factor := factor_between(x.astype(np.float64), y.astype(np.float64))) is not None
    ):
        return f"The weights differ: `{name}` is {factor:.5g} times the reference value."
    if axes_between(mine, name, theirs, twin) not in (None, tuple(range(len(a.shape)))):
        return f"`{name}` is the reference's weight, transposed."
    if abs(a.rms - b.rms) <= rounding * b.rms / 4 and gap > RECOGNISABLE:
        return (
            f"`{name}` has the same norm as in the reference but different values, so it may be transposed."
        )
    return f"The weights differ: `{name}` differs from the reference by {percent(gap)}."


def environment_notes(mine: Recording, theirs: Recording) -> list[str]:
    keys = [
        key
        for key in mine.environment
        if theirs.environment.get(key, mine.environment[key]) != mine.environment[key]
    ]
    changes = "; ".join(f"{key} {mine.environment[key]} against {theirs.environment[key]}" for key in keys)
    return [f"The environments differ: {changes}."] if keys else []
