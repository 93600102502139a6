"""Two runs of `generate` can be compared only until they pick other tokens."""

from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from gradlab.trace import RecordedCall, Recording


@dataclass(frozen=True)
class Fork:
    run: int  # the first pass that is given other tokens
    near_tie: bool = False  # each side took the token that its own scores put ahead
    same_scores: bool = False  # to the bit, so the model had no part in it

    def before(self, recording: Recording) -> Recording:
        return replace(recording, calls=[call for call in recording.calls if call.run < self.run])


def fork_of(mine: Recording, theirs: Recording) -> Fork | None:
    if mine.gradients or theirs.gradients:
        return None
    last: tuple[list[RecordedCall], ...] = ()
    for passes in zip(_passes(mine), _passes(theirs), strict=False):
        a, b = map(_tokens, (mine, theirs), passes)
        if a is not None and b is not None and not np.array_equal(a, b):
            if not (last and a.shape == b.shape and np.array_equal(a[..., :-1], b[..., :-1])):
                return None
            tokens = np.stack([a[..., -1].ravel(), b[..., -1].ravel()])
            scores = _scores(mine, last[0][0], tokens), _scores(theirs, last[1][0], tokens)
            return _explain(passes[0][0].run, *scores, tokens)
        last = passes
    return None


def _passes(recording: Recording) -> list[list[RecordedCall]]:
    return [list(calls) for _, calls in groupby(recording.calls, lambda call: call.run)]


def _tokens(recording: Recording, calls: list[RecordedCall]) -> np.ndarray | None:
    """What the pass's first leaf looks up. Positions and masks are the model's business, and are compared."""
    pairs = zip(calls, [*calls[1:], None], strict=True)
    leaf = next(
        before
        for before, after in pairs
        if not after or after.parent is None or recording.calls[after.parent] is not before
    )
    arrays = (recording.arrays[number] for number in leaf.inputs.values())
    return next((array for array in arrays if array.dtype.kind in "iu" and array.ndim), None)


def _scores(recording: Recording, call: RecordedCall, tokens: np.ndarray) -> np.ndarray | None:
    """Of each next token, if they were kept whole."""
    for number in call.outputs.values():
        value = recording.values[number]
        if value.kept == "whole" and value.shape[:-2] == tokens.shape[1:] and value.shape[-1] > tokens.max():
            return recording.arrays[number][:, -1]
    return None


def _explain(run: int, mine: np.ndarray | None, theirs: np.ndarray | None, tokens: np.ndarray) -> Fork:
    if mine is None or theirs is None:
        return Fork(run)
    if np.array_equal(mine, theirs):
        return Fork(run, same_scores=True)
    # Beam search and sampling can turn on rounding too, but the last scores alone do not show it.
    rows, (a, b) = np.arange(len(mine)), tokens
    return Fork(
        run, near_tie=bool(((mine[rows, a] >= mine[rows, b]) & (theirs[rows, b] >= theirs[rows, a])).all())
    )
