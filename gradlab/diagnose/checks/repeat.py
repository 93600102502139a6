"""Results that vary from one run to the next."""

from collections.abc import Iterator
from dataclasses import replace

from gradlab.diagnose.alarm import Alarm, alarm, describe
from gradlab.diagnose.arrays import compare_arrays, has_nan, number
from gradlab.diagnose.budget import LIMIT, Score
from gradlab.diagnose.trial import PHASES, Trial
from gradlab.engines.protocol import Arrays
from gradlab.kernels.layout import differing
from gradlab.report.steps import Phase


def check(trial: Trial, explained: set[Phase]) -> Iterator[Alarm]:
    call, first = trial.call, trial.replayed
    if not trial.recorded or first.crash:
        return
    unfaithful = _difference(trial, "forward", first.outputs, trial.tested("forward"))
    poisoned = any(trial.values("backward", name).nans for name in trial.tested("backward"))
    trusted = (call.stock or first.pure) and not (unfaithful or poisoned)
    # Without the NaNs that the first replay wrote into fresh memory.
    second = first if trusted else trial.rerun(poison=0.0)
    for phase in () if trusted else PHASES:
        if phase in explained or not (found := _difference(trial, phase, first.of(phase), second.of(phase))):
            continue
        name, how = found
        if has_nan(first.of(phase)[name]) and not has_nan(second.of(phase)[name]):
            evidence = f"Memory that was allocated and never written reaches {describe(phase, name)}: {how}."
            fix = "Write every element of the result; check the kernel's grid and its last block."
        else:
            evidence = (
                f"Two runs from the same input and random state differ in {describe(phase, name)}: {how}."
            )
            fix = "Look for a race, uninitialised memory, or a random generator that is not seeded."
        yield alarm(trial, phase, "nondeterminism", evidence, fix, name, numeric=False)
        return
    if unfaithful and (child := next((it for it in call.children.values() if it.changed), None)):
        evidence = (
            f"It changes {describe('forward', child.changed[0])} in place, "
            "and its parent then uses the changed values."
        )
        fix = "Write the result into a new tensor, or copy the input first."
        raised = alarm(trial, "forward", "mutation", evidence, fix, numeric=False)
        yield replace(raised.but(layer=child.layer, call=child.index), time=child.ended)
    if unfaithful:
        trial.unjudged |= dict.fromkeys(
            PHASES, "a replay does not reproduce it: it depends on state outside the layer"
        )

    evaluating = not call.training or not (trial.sides.tested.training or call.is_loss)
    if evaluating and (call.random or call.counts):
        later = trial.rerun(again=True, backward=False)
        if found := _difference(trial, "forward", later.outputs, second.outputs):
            name, how = found
            why = "draws random numbers" if call.random else "keeps state between calls"
            evidence = (
                f"In eval mode the layer {why}, so two runs differ in {describe('forward', name)}: {how}."
            )
            fix = "Make it depend on `self.training`, and see that `.eval()` reaches it."
            yield alarm(trial, "forward", "nondeterminism", evidence, fix, name, numeric=False)


def _difference(trial: Trial, phase: Phase, first: Arrays, second: Arrays) -> tuple[str, str] | None:
    """The first tensor that differs by more than rounding: atomic sums differ by less, and are no fault."""
    names = [name for name in trial.tested(phase) if name in first and name in second]
    for name in differing({name: (first[name], second[name]) for name in names}):
        if first[name].shape != second[name].shape:
            return name, f"its shape is {first[name].shape} and then {second[name].shape}"
        pair = compare_arrays(first[name], second[name])
        change = trial.change(trial.shaken, phase, name)
        # If the exact result varies too, a shake measures only that.
        if trial.oracle and trial.change(trial.oracle(trial.feed), phase, name) > change / 10:
            change = 0.0
        if Score(pair, trial.budget(phase, name, pair.rms, change)).budgets > LIMIT:
            count = f"{pair.disagreements:,} of {first[name].size:,} elements"
            return name, count if pair.disagreements else f"by up to {number(pair.largest_error)}"
    return None
