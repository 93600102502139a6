"""Results that vary from one run to the next."""

from collections.abc import Iterator
from dataclasses import replace

from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.budget import Score
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.replays import PHASES
from gradlab.judge.thresholds import LIMIT
from gradlab.kernels.layout import differing
from gradlab.report.steps import Phase
from gradlab.stats.arrays import compare_arrays, has_nan, number
from gradlab.trace.call import Arrays


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    call = facts.call
    evaluating = not call.training or not (facts.sides.tested.training or call.is_loss)
    may_vary = evaluating and (call.random or call.counts) and not call.is_hook
    if not facts.recorded or state.varies or call.differentiates or not (may_vary or facts.needs_replay):
        return
    if (first := facts.replayed).crash:
        return
    unfaithful = difference(facts, "forward", first.outputs, facts.tested("forward"))
    trusted = (call.builtin or facts.op_summary.pure) and not (
        unfaithful or any(map(has_nan, first.grads.values()))
    )
    # Without the NaNs that the first replay wrote into fresh memory.
    second = first if trusted else facts.rerun(poison=0.0)
    for phase in () if trusted else PHASES:
        if phase in state.explained or not (
            found := difference(facts, phase, first.of(phase), second.of(phase))
        ):
            continue
        name, how = found
        if has_nan(first.of(phase)[name]) and not has_nan(second.of(phase)[name]):
            evidence = f"Uninitialised memory reaches {describe(facts.call, phase, name)}: {how}."
            fix = "Write every element of the result; check the kernel's grid and its last block."
        else:
            evidence = (
                "Two runs from the same input and random state differ in "
                f"{describe(facts.call, phase, name)}: {how}."
            )
            fix = "Look for a race, uninitialised memory, or a random generator that is not seeded."
        yield alarm(facts, phase, "nondeterminism", evidence, fix, name, numeric=False)
        return
    if unfaithful and (child := next((child for child in call.children.values() if child.changed), None)):
        evidence = (
            f"It changes {describe(facts.call, 'forward', child.changed[0])} in place, "
            "and its parent then uses the changed values."
        )
        fix = "Write the result into a new tensor, or copy the input first."
        raised = alarm(facts, "forward", "mutation", evidence, fix, numeric=False)
        yield replace(raised.but(layer=child.layer, call=child.index), time=child.ended)
    if unfaithful:
        state.unjudged |= dict.fromkeys(
            PHASES, "the layer depends on outside state, so rerunning it gives a different result"
        )

    if may_vary:
        later = facts.rerun(again=True, backward=False)
        if found := difference(facts, "forward", later.outputs, second.outputs):
            name, how = found
            why = "draws random numbers" if call.random else "keeps state between calls"
            evidence = (
                f"In eval mode the layer {why}, so two runs differ in "
                f"{describe(facts.call, 'forward', name)}: {how}."
            )
            fix = "Make it depend on `self.training`, and make sure that `.eval()` reaches it."
            yield alarm(facts, "forward", "nondeterminism", evidence, fix, name, numeric=False)


def difference(facts: Measurement, phase: Phase, first: Arrays, second: Arrays) -> tuple[str, str] | None:
    """The first tensor that differs by more than rounding: atomic sums differ by less, and are no fault."""
    names = [name for name in facts.tested(phase) if name in first and name in second]
    for name in differing({name: (first[name], second[name]) for name in names}):
        if first[name].shape != second[name].shape:
            return name, f"its shape is {first[name].shape} and then {second[name].shape}"
        pair = compare_arrays(first[name], second[name])
        change = facts.change(facts.perturbed, phase, name)
        # If the exact result varies too, a perturbation measures only that.
        if facts.oracle and facts.change(facts.oracle(facts.feed), phase, name) > thresholds.VARIES * change:
            change = 0.0
        if Score(pair, facts.budget(phase, name, pair.rms, change)).budgets > LIMIT:
            count = f"{pair.disagreements:,} of {first[name].size:,} elements"
            return name, count if pair.disagreements else f"by up to {number(pair.largest_error)}"
    return None
