"""A layer that writes into what it was given, behind autograd's back."""

from collections.abc import Iterator
from dataclasses import replace

from gradlab.diagnose.alarm import Alarm, alarm, describe
from gradlab.diagnose.arrays import number, relative_error
from gradlab.diagnose.trial import Trial
from gradlab.kernels.layout import differing, same_bits
from gradlab.report.steps import Phase


def check(trial: Trial, explained: set[Phase]) -> Iterator[Alarm]:
    for name, (phase, change) in trial.replayed.overwritten.items():
        incoming = name.startswith("gradient of ")
        what = "its incoming gradient" if incoming else describe("forward", name)
        others = "a skip path" if incoming else "another layer"
        evidence = (
            f"Its {phase} overwrites {what}, changing values by up to {number(change)}. "
            f"Whatever else uses that tensor, such as {others}, gets the changed values."
        )
        fix = "Write the result into a new array, or copy the tensor first."
        yield alarm(trial, phase, "mutation", evidence, fix, numeric=False)

    before, after = trial.feed.buffers, trial.replayed.buffers
    changed = differing({name: (before[name], after[name]) for name in after})
    if trial.call.training or not changed:
        return
    # A cache fills once. Running statistics keep moving.
    again = trial.with_feed(replace(trial.feed, buffers=before | after)).replayed.buffers
    for name in changed:
        if name in again and name in trial.tested("forward") and not same_bits(after[name], again[name]):
            size = (
                relative_error(after[name], before[name]) if after[name].shape == before[name].shape else 1.0
            )
            evidence = f"In eval mode every call changes the buffer `{name}`, this one by {size:.2%}."
            fix = "Update buffers only while `self.training` is true."
            yield alarm(trial, "forward", "mutation", evidence, fix, numeric=False)
