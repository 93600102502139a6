"""What a diff's report keeps of a pair of tensors."""

from dataclasses import replace

import numpy as np

from gradlab.diff.matching import Match
from gradlab.judge.measure.summaries import map_of, summary_of
from gradlab.judge.thresholds import LIMIT
from gradlab.report.steps import Element, Role, Summary, TensorStats
from gradlab.stats.array_stats import examine
from gradlab.stats.statistics import value_statistics
from gradlab.trace import Recording

Place = tuple[Recording, int]


def stats_of(
    name: str,
    role: Role,
    mine: Place,
    theirs: Place,
    gap: float,
    own: float | None,
    handed: float,
    allowed: float,
) -> TensorStats:
    shape = mine[0].values[mine[1]].shape
    budget = None if own is None else allowed / LIMIT  # None once the runs have diverged
    return TensorStats(name, role, shape, _summary(*mine), _summary(*theirs), gap, own, handed, budget)


def _summary(recording: Recording, number: int) -> Summary:
    value, array = recording.values[number], recording.arrays[number]
    if value.kept == "whole":
        return summary_of(array.size, value.dtype, value_statistics(array))
    return Summary(value.dtype, value.rms, value.largest, value.nans, value.infs, 0, 0, ())


def located(stats: TensorStats, match: Match) -> TensorStats:
    """With a map and the worst elements, where the two were kept whole and are laid out alike."""
    a, b = (track.recording.arrays[track.numbers[0]] for track in (match.mine, match.theirs))
    if match.sketched or not match.in_order or a.shape != b.shape or len(set(match.axes)) > 1:
        return stats
    worst = examine(a, b).worst
    error_map, chosen = map_of(worst, a.shape)
    indices = (tuple(map(int, np.unravel_index(worst.places[rank], a.shape))) for rank in chosen)
    elements = (Element(index, float(a[index]), None, float(b[index])) for index in indices)
    return replace(stats, error_map=error_map, worst=tuple(elements))
