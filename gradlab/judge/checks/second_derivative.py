"""A backward rule whose own derivative is wrong, where the loss takes a gradient through it."""

from collections.abc import Iterator

from gradlab.backend.devices import Array
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.probe import Probe, outputs_to_test
from gradlab.report.steps import Phase
from gradlab.report.text import percent
from gradlab.stats.arrays import compare_arrays, relative, relative_error, rms, wide


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    call = facts.call
    if not call.differentiated_twice or call.builtin or facts.op_summary.pure or state.is_settled("backward"):
        return
    if "backward" in state.unjudged or not (
        isinstance(facts.own, tuple) and call.made and outputs_to_test(facts)
    ):
        return
    probe = Probe(facts, facts.nudged_feed)
    names = [name for name in probe.names if name in probe.centre.grads]
    direction = probe.random_direction(names, facts.feed)
    second = probe.oracle(probe.feed, along=direction)
    if second.crash or not probe.oracle.precise:
        state.unjudged["backward"] = "the second derivative cannot be computed in float64"
        return
    # The Hessian is symmetric, so its product with a direction is how the gradient changes along that.
    steps = thresholds.COARSE_STEPS[0], thresholds.FINE_STEPS[0]
    sides = [[probe.oracle(probe.moved(direction, sign * step)) for sign in (1, -1)] for step in steps]
    claims: list[tuple[Phase, str, Array]] = [("backward", name, second.grads.get(name)) for name in names]
    claims += [("forward", name, second.cotangent_grads.get(name)) for name in probe.feed.cotangents]
    for phase, name, claimed in claims:
        pairs = [[side.of(phase).get(name) for side in pair] for pair in sides]
        if any(side is None for pair in pairs for side in pair):
            continue
        coarse, fine = ((wide(a) - wide(b)) / (2 * step) for (a, b), step in zip(pairs, steps, strict=True))
        error = relative(compare_arrays(0 * fine if claimed is None else claimed, fine))
        steady = relative_error(coarse, fine) < thresholds.STEADY * error
        curved = rms(fine) > thresholds.LEAST_CURVATURE * rms(pairs[0][0])
        if steady and curved and error > thresholds.SECOND_TOLERANCE:
            what = describe(facts.call, "forward", name) if phase == "backward" else "the incoming gradient"
            evidence = (
                "The first derivative is correct, but the loss also needs the second. With respect to "
                f"{what}, the second derivative differs from finite differences in float64 by "
                f"{percent(error)}."
            )
            fix = "Write the backward rule with differentiable ops, from saved inputs and outputs only."
            yield alarm(facts, "backward", "wrong_backward", evidence, fix, numeric=False)
            return
