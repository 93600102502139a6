"""Compare what the optimizer did to the weights inside the two blocks."""

from dataclasses import replace

import numpy as np

from gradlab.backend.dtypes import float32, limits
from gradlab.diff import likeness
from gradlab.diff.matching import relative
from gradlab.diff.state import DiffState
from gradlab.report import Finding
from gradlab.report.steps import LARGE_SHARE
from gradlab.report.text import off
from gradlab.trace import Recording
from gradlab.trace.summaries import sample_of

_LEAST_FACTOR = 0.01  # by which an update that is scaled as a whole must be off


def before_updates(recording: Recording) -> Recording:
    """Later passes run on other weights, so their differences say nothing of a layer's code."""
    return replace(recording, calls=recording.calls[: recording.calls_before_update])


def judge_updates(state: DiffState) -> None:
    mine, theirs = state.mine.recording, state.theirs.recording
    names = [name for name in mine.updated_weights if name in theirs.updated_weights]
    names = [n for n in names if mine.values[mine.weights[n]].shape == theirs.values[theirs.weights[n]].shape]
    if state.has_error or not (mine.updated_weights or theirs.updated_weights):
        return
    dtypes = {side.values[side.weights[name]].dtype for side in (mine, theirs) for name in names}
    if not names or max(limits(dtype).roundoff for dtype in dtypes) > limits(float32).roundoff:
        why = (
            "it is smaller than the rounding error of the weights"
            if names
            else "the runs have no updated weight in common"
        )
        state.notes.append(f"The optimizer's update was not compared, since {why}.")
        return
    a, b = (np.concatenate([_change(side, name) for name in names]) for side in (mine, theirs))
    error, factor = relative(a, b), likeness.factor_between(a, b)
    # Adam makes a full step of a gradient that is only rounding, so single weights may differ widely.
    if not error <= (LARGE_SHARE if factor is None else _LEAST_FACTOR):
        evidence = (
            f"The first step's gradients agree, but the change that the optimizer made is {off(error)}."
        )
        evidence += f" The update is {factor:.4g} times that of the reference." if factor is not None else ""
        fix = "Compare the optimizers' settings, the number of steps, and the calls of `zero_grad`."
        state.add(state.mine.root, Finding("", "update", "error", "mismatch", evidence, fix))


def _change(recording: Recording, name: str) -> np.ndarray:
    numbers = recording.weights[name], recording.updated_weights[name]
    before, after = (recording.arrays[number].astype(np.float64) for number in numbers)
    is_whole = recording.values[numbers[0]].kept == "whole"
    return sample_of(after - before) if is_whole else after - before
