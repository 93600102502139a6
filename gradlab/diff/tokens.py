"""Two runs of `generate` can be compared only until they pick other tokens."""

from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from gradlab.recording import RecordedCall, Recording


@dataclass(frozen=True)
class Fork:
    run: int  # the first pass that is given other tokens
    # Whether each side took the token that its own scores put ahead. None if the scores were not kept.
    by_scores: bool | None

    def before(self, recording: Recording) -> Recording:
        return replace(recording, calls=[it for it in recording.calls if it.run < self.run])


def fork_of(mine: Recording, theirs: Recording) -> Fork | None:
    if mine.gradients or theirs.gradients:
        return None
    last: tuple[list[RecordedCall], ...] = ()
    for passes in zip(_passes(mine), _passes(theirs), strict=False):
        a, b = map(_tokens, (mine, theirs), passes)
        if a is not None and b is not None and not np.array_equal(a, b):
            if not (last and a.shape == b.shape and np.array_equal(a[..., :-1], b[..., :-1])):
                return None
            a, b = a[..., -1].ravel(), b[..., -1].ravel()
            ahead = [_is_ahead(mine, last[0][0], a, b), _is_ahead(theirs, last[1][0], b, a)]
            return Fork(passes[0][0].run, None if None in ahead else all(ahead))
        last = passes
    return None


def _passes(recording: Recording) -> list[list[RecordedCall]]:
    return [list(calls) for _, calls in groupby(recording.calls, lambda it: it.run)]


def _tokens(recording: Recording, calls: list[RecordedCall]) -> np.ndarray | None:
    """What the pass's first leaf looks up. Positions and masks are the model's business, and are compared."""
    pairs = zip(calls, [*calls[1:], None], strict=True)
    leaf = next(
        it
        for it, after in pairs
        if not after or after.parent is None or recording.calls[after.parent] is not it
    )
    arrays = (recording.arrays[number] for number in leaf.inputs.values())
    return next((it for it in arrays if it.dtype.kind in "iu" and it.ndim), None)


def _is_ahead(recording: Recording, call: RecordedCall, taken: np.ndarray, other: np.ndarray) -> bool | None:
    for number in call.outputs.values():
        value = recording.values[number]
        if (
            value.kept == "whole"
            and value.shape[:-2] == taken.shape
            and value.shape[-1] > max(*taken, *other)
        ):
            scores, rows = recording.arrays[number][:, -1], np.arange(len(taken))
            return bool((scores[rows, taken] >= scores[rows, other]).all())
    return None
