"""A layer against its namesake in the reference model, both in float64, so that rounding hides nothing."""

import math
from collections.abc import Iterator

from gradlab.backend.devices import to_numpy
from gradlab.backend.dtypes import float32, is_float, limits
from gradlab.judge import thresholds
from gradlab.judge.alarm import ADVICE, Alarm, alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.evidence import constant_factor
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.replays import PHASES
from gradlab.judge.thresholds import LIMIT
from gradlab.report.steps import Phase
from gradlab.report.text import off
from gradlab.stats.arrays import compare_arrays, largest, number, position, relative_error, wide
from gradlab.trace.call import CallInputs, Outcome, Port


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    if not facts.sides.separate_models:
        return
    if not facts.trusted:
        state.remarks.append("the reference model has no matching layer")
        return
    yield from _weights(facts, state)
    yield from _other_state(facts)
    if not (isinstance(facts.own, tuple) and facts.own[0].precise and facts.trusted[0].precise):
        return
    for phase in PHASES:
        for name in facts.tested(phase):
            if raised := _difference(facts, facts.own[1], phase, name):
                yield raised
                return


def _weights(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    assert facts.twin is not None
    theirs = facts.twin.feed.params | facts.twin.feed.buffers
    for name, mine in (facts.feed.params | facts.feed.buffers).items():
        if (
            not facts.recorded
            or name not in theirs
            or mine.shape != theirs[name].shape
            or mine.dtype.kind in "biu"
        ):
            continue
        pair = compare_arrays(mine, theirs[name])
        bounds = max(
            limits(mine.dtype),
            limits(theirs[name].dtype),
            limits(float32),
            key=lambda bounds: bounds.roundoff,
        )
        step = facts.call.packed.get(name, facts.twin.packed.get(name, 0.0)) * largest(theirs[name])
        if 0 < pair.largest_error <= step:
            state.allow("forward", "a weight is quantised")
            state.remarks.append(
                f"`{name}` is quantised, and differs from the reference model's by up to "
                f"{number(pair.largest_error)}, within the quantisation step of {number(step)}"
            )
            continue
        # Buffers drift apart after a layer's first call.
        if (
            not facts.call.index
            and pair.error_rms > 2 * bounds.roundoff * pair.rms + bounds.smallest_subnormal
        ):
            evidence = f"`{name}` differs from the reference model's by up to {number(pair.largest_error)}"
            evidence += f", more than the quantisation step of {number(step)}." if step else "."
            fix = "Give both models the same weights: model.load_state_dict(reference_model.state_dict())."
            yield alarm(facts, "forward", "mismatch", evidence, fix, numeric=False)


def _other_state(facts: Measurement) -> Iterator[Alarm]:
    """Tensors in plain attributes, and integer buffers.

    They may be counters or leftovers, so their effect decides.
    """
    assert facts.twin and facts.trusted
    (oracle, exact), feed, theirs = facts.trusted, facts.feed, facts.twin.feed.arguments
    held = {
        name: a
        for name, a in feed.inputs.items()
        if name not in facts.call.arguments and not isinstance(name, Port)
    }
    held |= {name: a for name, a in (feed.params | feed.buffers).items() if not is_float(a.dtype)}
    for name, mine in held.items() if facts.recorded and not facts.call.index else ():
        if name not in theirs or theirs[name].shape != mine.shape:
            continue
        if not (count := int((to_numpy(mine).astype(float) != to_numpy(theirs[name]).astype(float)).sum())):
            continue
        swapped = CallInputs(*({name: theirs[name]},) * 3)
        other = oracle(feed.updated(swapped), backward=False).outputs
        effects = [
            relative_error(exact.outputs[key].astype(float), value.astype(float))
            if value.shape == exact.outputs[key].shape
            else math.inf
            for key, value in other.items()
            if key in exact.outputs
        ]
        if (effect := max(effects, default=0.0)) > LIMIT * max(
            limits(float32).roundoff, limits(mine.dtype).roundoff if is_float(mine.dtype) else 0
        ):
            evidence = (
                f"`{name}` differs from the reference model's in {count:,} of {mine.size:,} elements, "
                f"and that leaves this layer's output {off(effect)}."
            )
            fix = "Give both models the same values."
            if name in feed.inputs:
                fix += (
                    " A plain attribute is not in the state dict: register it as a buffer, so that it is "
                    "saved."
                )
            yield alarm(facts, "forward", "mismatch", evidence, fix, numeric=False).but(error=effect)


def _difference(facts: Measurement, own: Outcome, phase: Phase, name: str) -> Alarm | None:
    mine, theirs = facts.counterpart(own, phase, name), facts.counterpart(facts.exact, phase, name)
    what = describe(facts.call, phase, name)
    if mine is not None and theirs is None and (other := facts.exact.of(phase).get(name)) is not None:
        evidence = f"The shape of {what} is {mine.shape}, and the reference model's is {other.shape}."
        return alarm(facts, phase, "mismatch", evidence, ADVICE["mismatch"], name)
    if mine is None or theirs is None:
        return None
    pair = compare_arrays(mine, theirs)
    # Constants are often written to float32's precision.
    scale = limits(float32).roundoff / facts.roundoff(phase)
    allowed = LIMIT * (
        limits(float32).roundoff * pair.rms + min(scale, 1) * facts.change(facts.perturbed, phase, name)
    )
    score = facts.score(phase, name)
    # A NaN is another check's; and at a kink two correct rules may differ.
    if pair.error_rms <= allowed or (
        phase == "backward" and (score is None or not _differs_off_kinks(facts, name, pair.error_rms))
    ):
        return None
    if pair.error_rms < thresholds.EXACT_NOISE * max(
        (compare_arrays(a, a).rms for a in facts.exact.of(phase).values()), default=0.0
    ):
        return None  # zero in exact arithmetic
    mine, theirs = wide(mine, "cpu"), wide(theirs, "cpu")
    gaps = abs(mine - theirs)
    gaps[gaps != gaps] = 0
    index = position(gaps)
    evidence = (
        f"Even in float64, {what} at {list(index)} is {mine[index]:.7g}, while the reference model's layer "
        f"gives {theirs[index]:.7g}"
    )
    x = facts.feed.inputs.get("input")
    evidence += (
        f", for an input of {number(float(wide(x, 'cpu')[index]))}."
        if x is not None and x.shape == mine.shape
        else "."
    )
    if factor := constant_factor(pair):
        evidence += f" Every value is {factor.value:.6g} times the reference value."
    cause = "mismatch" if phase == "forward" else "wrong_backward"
    raised = alarm(facts, phase, cause, evidence, ADVICE[cause], name)  # type: ignore[arg-type, index]
    error = relative_error(mine, theirs)
    raised = raised.but(error=error)
    return (
        raised.but(severity="warning")
        if math.isfinite(error) and error < thresholds.HARMLESS_FORMULA * facts.roundoff(phase)
        else raised
    )


def _differs_off_kinks(facts: Measurement, name: str, error: float) -> bool:
    assert isinstance(facts.own, tuple) and facts.trusted
    feed = facts.nudged_feed
    mine, theirs = facts.own[0](feed).grads.get(name), facts.trusted[0](feed).grads.get(name)
    return (
        mine is not None
        and theirs is not None
        and compare_arrays(mine, theirs).error_rms > thresholds.OFF_KINKS * error
    )
