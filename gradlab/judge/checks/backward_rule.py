"""A backward rule that is wrong on both sides, caught by finite differences in float64."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from gradlab.backend.devices import namespace
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.probe import Probe, Slopes, outputs_to_test
from gradlab.judge.rules import Proof, wrong_backward
from gradlab.stats.arrays import finite_part, noise, number, position, rms


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    call = facts.call
    if call.builtin or "backward" in state.explained or state.varies or facts.taint.reaches("forward"):
        return
    if not (call.tracked and call.made and isinstance(facts.own, tuple)) or facts.own[1].crash:
        return
    if not (call.differentiable - facts.op_summary.rewrites and outputs_to_test(facts)):
        return
    # Autograd's own rules are right, but at kinks they may not add up to the gradient of the whole.
    if facts.op_summary.pure and not facts.op_summary.has_kinks:
        return
    if facts.op_summary.differentiates_draws:  # a replay holds them still
        state.unjudged["backward"] = (
            "finite differences cannot check a gradient that passes through random sampling"
        )
        return
    if call.unhooked:  # a hook is there to change the gradient
        facts = facts.with_feed(facts.feed, **call.unhooked)
    probe = Probe(facts, facts.nudged_feed)
    if probe.centre.crash:
        return
    proof = None if facts.op_summary.pure else _away_from_kinks(facts, probe)
    if not proof and probe.oracle.precise:
        here = Probe(facts, facts.feed)
        # At a pole, rules clamp the gradient on purpose.
        if not (here.centre.crash or here.steepness > thresholds.POLE * probe.steepness > 0):
            proof = _at_the_input(here)
        # A difference that also shows away from ties is the library's convention, as in its CTC loss.
        if proof and facts.op_summary.pure and _away_from_kinks(facts, probe):
            return
    if (
        proof
        and facts.op_summary.own_rules
        and any(child.drift or not child.tracked for child in call.children.values())
    ):
        # As an ODE solver's adjoint does. A replay holds its children's results still.
        state.unjudged["backward"] = (
            "finite differences cannot check a custom backward that also covers child layers"
        )
    elif proof:
        yield wrong_backward(facts, proof)


class Attempt(NamedTuple):
    disproof: Slopes | None = None
    doubtful: bool = False


def _attempt(slopes_at: Callable[[float], Slopes], precise: bool) -> Attempt:
    """Slopes prove the rule wrong if two step sizes agree with each other, and not with the rule."""

    def steady(tries: list[Slopes]) -> Slopes | None:
        pairs = itertools.pairwise(tries)
        return next((b for a, b in pairs if abs(a.measured - b.measured) < thresholds.STEADY * b.gap), None)

    fine: list[Slopes] = []
    for step in thresholds.FINE_STEPS if precise else ():
        fine.append(slopes_at(step))
        if not fine[-1].gap > thresholds.FINE_TOLERANCE * fine[-1].scale and math.isfinite(fine[-1].measured):
            return Attempt()
    if (found := steady(fine)) and found.measured:
        return Attempt(found)
    coarse = [slopes_at(step) for step in thresholds.COARSE_STEPS]
    if any(slopes.gap <= thresholds.COARSE_TOLERANCE * slopes.scale for slopes in coarse):
        return Attempt(doubtful=all(slopes.gap > thresholds.DOUBTFUL * slopes.scale for slopes in coarse))
    return Attempt(found or steady(coarse))


def _disproof(attempts: Iterator[Attempt]) -> Slopes | None:
    """Two directions, because a kink next to the point can fool one.

    A direction may also be nearly orthogonal to the error. After a doubt, half of several must prove it.
    """
    tried: list[Attempt] = []
    for attempt in itertools.islice(attempts, thresholds.DIRECTIONS):
        tried.append(attempt)
        proofs = [earlier.disproof for earlier in tried if earlier.disproof]
        if len(proofs) == len(tried) == 2 or 2 * len(proofs) >= thresholds.DIRECTIONS:
            return proofs[0]
        if not (attempt.disproof or any(earlier.doubtful for earlier in tried)):
            break
    return None


def _away_from_kinks(facts: Measurement, probe: Probe) -> Proof | None:
    def attempt(names: list[str]) -> Attempt:
        direction = probe.random_direction(names, facts.feed)
        return _attempt(lambda step: probe.slopes(direction, step, step), probe.oracle.precise)

    if not (found := _disproof(attempt(probe.names) for _ in itertools.count())):
        return None
    wrong = next(((name, slopes) for name in probe.names[:16] if (slopes := attempt([name]).disproof)), None)
    name, found = wrong or ("", found)
    proof = partial(Proof, claimed=found.claimed, measured=found.measured)
    what = describe(facts.call, "backward", name) if name else "its gradient"
    if name and name not in probe.centre.grads:
        return proof(
            f"{what} is missing, though the output depends on it: "
            f"finite differences give a slope of {number(found.measured)}."
        )
    again = attempt([name] if name else probe.names).disproof
    ratios = [slopes.claimed / slopes.measured for slopes in (found, again) if slopes and slopes.measured]
    if len(ratios) == 2 and ratios[0] and abs(ratios[0] - ratios[1]) < abs(ratios[0] - 1) / 1000:
        dtype = probe.oracle.options.dtype
        return proof(
            f"{what} is {ratios[0]:.5g} times the numerical gradient (finite differences in {dtype})."
        )
    return proof(
        f"{what} does not match the numerical gradient. Along a random direction, backward gives a "
        f"slope of {found.claimed:.6g}, but finite differences in {probe.oracle.options.dtype} give "
        f"{found.measured:.6g}."
    )


def _at_the_input(probe: Probe) -> Proof | None:
    """Ties, zeros and bounds, which the nudge stepped over."""
    kinked = False
    for zeros_move in (True, False):
        for attempt in range(2):
            direction, step = probe.tie_keeping_direction(zeros_move), thresholds.FINE_STEPS[1] / 3**attempt
            ahead = probe.slopes(direction, 0, step)
            if ahead.gap <= thresholds.ONE_SIDED_TOLERANCE * ahead.scale and not kinked:
                return None
            behind = probe.slopes(direction, step, 0)
            smooth = abs(ahead.measured - behind.measured) < thresholds.BOTH_SIDES * ahead.gap
            if not (smooth and ahead.measured and ahead.gap > thresholds.KINK_TOLERANCE * ahead.scale):
                kinked = True
                break
        else:
            return Proof(
                "the gradient is wrong where this input has ties or non-differentiable points: "
                f"backward gives a slope of {ahead.claimed:.6g}, but finite differences from both sides "
                f"give {ahead.measured:.6g}. Tied elements must share the gradient between them.",
                ahead.claimed,
                ahead.measured,
            )
    return _beyond_both_sides(probe)


def _beyond_both_sides(probe: Probe) -> Proof | None:
    """At a kink of an elementwise function, any blend of the two sides is right, and nothing else."""
    name = probe.names[0]
    x, claimed = probe.feed.arguments[name], probe.centre.grads.get(name)
    if claimed is None or any(array.shape != x.shape for array in probe.feed.cotangents.values()):
        return None
    xp, bounds, steps = namespace(x), [], (-thresholds.KINK_STEP, thresholds.KINK_STEP)
    for _ in range(4):
        direction = {name: noise(x, probe.generator) * (abs(finite_part(x)) + (x == 0))}
        sides = [probe.oracle(probe.moved(direction, step)).grads.get(name) for step in steps]
        if sides[0] is None or sides[1] is None:
            return None
        bounds.append(xp.stack([xp.minimum(*sides), xp.maximum(*sides)]))
    slack = thresholds.KINK_TOLERANCE * (abs(bounds[0]).max(axis=0) + rms(claimed))
    if not all(bool((abs(other - bounds[0]) <= slack).all()) for other in bounds):
        return None  # not elementwise: each direction has other sides
    low, high = bounds[0]
    excess = finite_part(xp.maximum(low - claimed, claimed - high) - slack)
    if float(excess.max()) <= 0:
        return None
    index = position(excess)
    return Proof(
        f"at an input of {number(float(x[index]))} the gradient is {number(float(claimed[index]))}, "
        f"but it must lie between the one-sided derivatives, {number(float(low[index]))} and "
        f"{number(float(high[index]))}.",
        float(claimed[index]),
        float(claimed[index].clip(low[index], high[index])),
    )
