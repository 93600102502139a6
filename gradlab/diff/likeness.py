"""What a difference looks like, in words."""

import math

import numpy as np

from gradlab.backend.dtypes import limits
from gradlab.diff.matching import Match, distance, nearest_rows
from gradlab.stats.arrays import number
from gradlab.trace import Recording
from gradlab.trace.summaries import sample_of

_EXPLAINED = 1 / 8  # of the difference may be left over


def describe_difference(match: Match) -> str:
    a, b = match.paired_rows()
    error = a - b
    size = float(np.linalg.norm(error))

    def explains(rest: np.ndarray) -> bool:
        return float(np.linalg.norm(rest)) < _EXPLAINED * size

    if a.size == 1 or not size:
        return "" if match.sketched else f"It is {number(a.flat[0])} in place of {number(b.flat[0])}."
    if (squares := float((b * b).sum())) and explains(a - (factor := float((a * b).sum()) / squares) * b):
        return f"It is {factor:.5g} times the reference's throughout."
    if not match.sketched and explains(error - error.mean()):
        return f"It is the reference's, shifted by {number(float(error.mean()))}."
    wrong = np.flatnonzero(np.linalg.norm(error, axis=1) > size / math.sqrt(len(a)) / 16)
    if len(a) > 1 and explains(error - error.mean(0)):
        return "Each feature is shifted by a constant of its own, as by another bias."
    if match.in_order and len(a) > 1:
        for shift in (1, -1, 2, -2):
            if len(a) > 2 * abs(shift) and np.median(
                np.linalg.norm(a - np.roll(b, shift, 0), axis=1)
            ) < _EXPLAINED * size / math.sqrt(len(a)):
                return f"It has the reference's rows, shifted by {shift}."
        if explains(np.subtract(*nearest_rows(a, b))):
            return "It has the reference's rows, in another order."
    if not match.sketched and explains(np.sort(a, axis=1) - np.sort(b, axis=1)):
        return "Each row has the reference's values, in another order."
    if len(wrong) < len(a):
        return f"Only {len(wrong):,} of {len(a):,} positions differ, from row {wrong[0]:,} on."
    columns = np.flatnonzero(np.linalg.norm(error, axis=0) > size / math.sqrt(a.shape[1]) / 16)
    if not match.sketched and 2 * len(columns) <= a.shape[1]:
        return f"Only {len(columns):,} of {a.shape[1]:,} features differ, from feature {columns[0]:,} on."
    return ""


def weight_distance(mine: Recording, own: int, theirs: Recording, other: int) -> float | None:
    """Of two weights, or their gradients. Where only samples were kept, at least that of their sizes."""
    values, arrays = (mine.values[own], theirs.values[other]), (mine.arrays[own], theirs.arrays[other])
    if values[0].shape != values[1].shape or arrays[0].dtype.kind in "biu" or not arrays[0].size:
        return None
    whole = all(it.kept == "whole" for it in values)
    a, b = (
        it if whole or value.kept != "whole" else sample_of(it)
        for it, value in zip(arrays, values, strict=True)
    )
    sizes = abs(values[0].rms - values[1].rms) / (max(values[0].rms, values[1].rms) or 1.0)
    return max(
        distance(*(np.nan_to_num(it.astype(np.float64), posinf=0, neginf=0) for it in (a, b))),
        sizes if sizes < math.inf else 0.0,
    )


def describe_weight(mine: Recording, name: str, theirs: Recording, twin: str) -> str | None:
    """How a weight differs from its namesake, by more than rounding."""
    if twin not in theirs.weights:
        return None
    own, other = mine.weights[name], theirs.weights[twin]
    if (gap := weight_distance(mine, own, theirs, other)) is None:
        return None
    a, b = mine.values[own], theirs.values[other]
    if gap <= (rounding := 4 * max(limits(it).roundoff for it in (a.dtype, b.dtype, "float32"))):
        return None
    if abs(a.rms - b.rms) <= rounding * b.rms / 4 and gap > 0.5:
        return f"`{name}` has the reference's size but other values in each place, as if transposed."
    return f"It has other weights: `{name}` differs from the reference's."


def environment_notes(mine: Recording, theirs: Recording) -> list[str]:
    keys = [
        key
        for key in mine.environment
        if theirs.environment.get(key, mine.environment[key]) != mine.environment[key]
    ]
    changes = "; ".join(f"{key} {mine.environment[key]} against {theirs.environment[key]}" for key in keys)
    return [f"The environments differ: {changes}."] if keys else []
