"""A backward rule that is wrong on both sides, caught by finite differences in float64."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gradlab.backend.devices import namespace
from gradlab.diagnose.decide.alarm import ADVICE, Alarm, alarm, describe
from gradlab.diagnose.decide.ruling import Ruling
from gradlab.diagnose.measure.arrays import (
    finite_part,
    noise,
    number,
    position,
    rms,
)
from gradlab.diagnose.measure.facts import Facts
from gradlab.diagnose.measure.probe import Probe, Slopes, outputs_to_test, trips_through_host
from gradlab.diagnose.measure.tracing import OpTrace

_TOLERANCE = 1e-5  # of the slope's usual size; well above constants that are written to eight digits
_FINE_STEPS = (1e-6, 1e-7, 1e-8)
_COARSE_STEPS = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)  # for layers that round to float32 where it cannot be lifted
_COARSE_TOLERANCE = 1e-2
_DOUBTFUL = 1e-4  # a gap too small to prove anything, and too large for float32's rounding
_DIRECTIONS = 8


def check(facts: Facts, ruling: Ruling) -> Iterator[Alarm]:
    call = facts.call
    if (
        call.builtin
        or "backward" in ruling.explained
        or not (call.tracked and call.made and isinstance(facts.own, tuple))
    ):
        return
    if (
        ruling.varies
        or facts.taint.reaches("forward")
        or facts.own[1].crash
        or not call.differentiable
        or not outputs_to_test(facts)
    ):
        return
    # Autograd's own rules are right, but at kinks they may not add up to the gradient of the whole.
    if facts.replayed.pure and not facts.survey.has_kinks:
        return
    probe = Probe(facts, facts.nudged_feed)
    if probe.centre.crash:
        return
    evidence = _away_from_kinks(facts, probe)
    if not evidence and probe.oracle.precise:
        nearby, probe = probe.steepness, Probe(facts, facts.feed)
        # At a pole, rules clamp the gradient on purpose.
        evidence = None if probe.centre.crash or probe.steepness > 1e3 * nearby > 0 else _at_the_input(probe)
    if evidence:
        yield _wrong_backward(facts, evidence)


class Attempt(NamedTuple):
    disproof: Slopes | None = None
    doubtful: bool = False


def _attempt(slopes_at: Callable[[float], Slopes], precise: bool) -> Attempt:
    """Slopes prove the rule wrong if two step sizes agree with each other, and not with the rule."""

    def steady(tries: list[Slopes]) -> Slopes | None:
        return next(
            (b for a, b in itertools.pairwise(tries) if abs(a.measured - b.measured) < b.gap / 20), None
        )

    fine: list[Slopes] = []
    for step in _FINE_STEPS if precise else ():
        fine.append(slopes_at(step))
        if not fine[-1].gap > _TOLERANCE * fine[-1].scale and math.isfinite(fine[-1].measured):
            return Attempt()
    if (found := steady(fine)) and found.measured:
        return Attempt(found)
    coarse = [slopes_at(step) for step in _COARSE_STEPS]
    if any(it.gap <= _COARSE_TOLERANCE * it.scale for it in coarse):
        return Attempt(doubtful=all(it.gap > _DOUBTFUL * it.scale for it in coarse))
    return Attempt(found or steady(coarse))


def _disproof(attempts: Iterator[Attempt]) -> Slopes | None:
    """Two directions, because a kink next to the point can fool one.

    A direction may also lie nearly square to the rule's error. After a doubt, half of several must prove it.
    """
    tried: list[Attempt] = []
    for attempt in itertools.islice(attempts, _DIRECTIONS):
        tried.append(attempt)
        proofs = [it.disproof for it in tried if it.disproof]
        if len(proofs) == len(tried) == 2 or 2 * len(proofs) >= _DIRECTIONS:
            return proofs[0]
        if not (attempt.disproof or any(it.doubtful for it in tried)):
            break
    return None


def _away_from_kinks(facts: Facts, probe: Probe) -> str | None:
    def attempt(names: list[str]) -> Attempt:
        direction = probe.random_direction(names, facts.feed)
        return _attempt(lambda step: probe.slopes(direction, step, step), probe.oracle.precise)

    if not (found := _disproof(attempt(probe.names) for _ in itertools.count())):
        return None
    wrong = next(((name, it) for name in probe.names[:16] if (it := attempt([name]).disproof)), None)
    name, found = wrong or ("", found)
    what = describe("backward", name) if name else "its gradients"
    if name and name not in probe.centre.grads:
        return (
            f"{what} is missing, though the output depends on it: "
            f"finite differences give a slope of {number(found.measured)}."
        )
    return (
        f"along a random direction {what} gives a slope of {found.claimed:.6g}, "
        f"and finite differences in {probe.oracle.setting.dtype} give {found.measured:.6g}."
    )


def _at_the_input(probe: Probe) -> str | None:
    """Ties, zeros and bounds, which the nudge stepped over."""
    kinked = False
    for zeros_move in (True, False):
        for attempt in range(2):
            direction, step = probe.tie_keeping_direction(zeros_move), 1e-7 / 3**attempt
            ahead = probe.slopes(direction, 0, step)
            if ahead.gap <= 10 * _TOLERANCE * ahead.scale and kinked is False:
                return None
            behind = probe.slopes(direction, step, 0)
            smooth = (
                abs(ahead.measured - behind.measured) < ahead.gap / 100 and ahead.gap > 1e-3 * ahead.scale
            )
            if not (smooth and ahead.measured):
                kinked = True
                break
        else:
            return (
                f"at ties or kinks of this very input, the rule gives a slope of {ahead.claimed:.6g} where "
                "both sides give "
                f"{ahead.measured:.6g}. Tied elements must share a gradient, not each get all of it."
            )
    return _beyond_both_sides(probe)


def _beyond_both_sides(probe: Probe) -> str | None:
    """At a kink of an elementwise function, any blend of the two sides is right, and nothing else."""
    name = probe.names[0]
    x, claimed = probe.feed.arguments[name], probe.centre.grads.get(name)
    if claimed is None or any(array.shape != x.shape for array in probe.feed.cotangents.values()):
        return None
    xp, bounds = namespace(x), []
    for _ in range(4):
        direction = {name: noise(x, probe.generator) * (abs(finite_part(x)) + (x == 0))}
        sides = [probe.oracle(probe.moved(direction, step)).grads.get(name) for step in (-1e-9, 1e-9)]
        if sides[0] is None or sides[1] is None:
            return None
        bounds.append(xp.stack([xp.minimum(*sides), xp.maximum(*sides)]))
    slack = 1e-3 * (abs(bounds[0]).max(axis=0) + rms(claimed))
    if not all(bool((abs(other - bounds[0]) <= slack).all()) for other in bounds):
        return None  # not elementwise: each direction has other sides
    low, high = bounds[0]
    excess = finite_part(xp.maximum(low - claimed, claimed - high) - slack)
    if float(excess.max()) <= 0:
        return None
    index = position(excess)
    return (
        f"at an input of {number(float(x[index]))} the gradient is {number(float(claimed[index]))}, "
        f"but between {number(float(low[index]))} and {number(float(high[index]))} on its two sides."
    )


def _wrong_backward(facts: Facts, evidence: str) -> Alarm:
    trace = OpTrace(facts, "backward")
    hints = (
        lambda it: it.op.phase == "backward" and (it.written or not it.op.builtin),
        # PyTorch detaches what it saves for backward, too.
        lambda it: (
            it.op.name in ("detach", "numpy") and any(cut in it.code for cut in ("detach", ".data", "numpy"))
        ),
    )
    guilty = next((it for hint in hints for it in trace.all_ops if hint(it)), None)
    evidence, fix = evidence[0].upper() + evidence[1:], ADVICE["wrong_backward"]
    if guilty and guilty.op.phase == "forward":
        trip = " on a trip through the host" if trips_through_host(facts) else ""
        evidence += f" {guilty.label} cuts the gradient{trip}."
        fix = (
            "Compute it with tensor ops, or wrap it in a Function with a backward rule. "
            "If the cut is meant, accept this finding."
        )
    elif guilty and not guilty.op.builtin:
        evidence += f" The rule is {guilty.label}."
    raised = alarm(facts, "backward", "wrong_backward", evidence, fix, numeric=False)
    return raised.at(trace, guilty)
