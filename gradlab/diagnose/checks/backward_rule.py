"""A backward rule that is wrong on both sides, caught by finite differences in float64."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from gradlab.backend.devices import Array, namespace, to_device
from gradlab.backend.dtypes import float64, is_float
from gradlab.diagnose.alarm import Alarm, alarm, describe
from gradlab.diagnose.arrays import (
    finite_part,
    is_finite,
    largest,
    noise,
    number,
    position,
    rms,
    wide,
)
from gradlab.diagnose.fixes import ADVICE
from gradlab.diagnose.tracing import Opening
from gradlab.diagnose.trial import Trial
from gradlab.engines.layout import laid_out_as
from gradlab.engines.protocol import Arrays, Feed, Op
from gradlab.engines.randomness import private_generator
from gradlab.kernels.sketch import MASK_VALUE, mask_level
from gradlab.trace.steps import Phase

_TOLERANCE = 1e-5  # of the slope's usual size; well above constants that are written to eight digits
_FINE_STEPS = (1e-6, 1e-7, 1e-8)
_COARSE_STEPS = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)  # for layers that round to float32 where it cannot be lifted
_KINKED = ("where", "relu", "clamp", "abs", "sign", "maximum", "minimum", "masked_scatter", "index_put")
_COARSE_TOLERANCE = 1e-2
_DOUBTFUL = 1e-4  # a gap too small to prove anything, and too large for float32's rounding
_DIRECTIONS = 8


class Slopes(NamedTuple):
    claimed: float  # by the backward rule
    measured: float
    scale: float

    @property
    def gap(self) -> float:
        return abs(self.claimed - self.measured)


class Probe:
    """The function `sum(cotangent * output)` of a layer, around one point."""

    def __init__(self, trial: Trial, feed: Feed) -> None:
        assert isinstance(trial.own, tuple)
        self.oracle, self.generator = trial.own[0], private_generator(trial.sides.seed)
        self.device = self.oracle.setting.device
        self.names = [n for n, a in feed.arguments.items() if n in trial.call.differentiable and a.size]
        # Not the run's own cotangents, which may be zero or NaN; but laid out like them.
        cotangents = {}
        for name in _outputs_to_test(trial):
            values = noise(to_device(trial.call.outputs[name], str(self.device)), self.generator)
            cotangents[name] = laid_out_as(feed.cotangents.get(name, values), values)
        feed = feed.map(lambda _, array: _soften(wide(array, self.device)), cotangents=False)
        if min(trial.survey.scalars, default=0) <= mask_level(trial.dtype("forward")):
            self.oracle = replace(self.oracle, setting=replace(self.oracle.setting, listener=_soften_results))
        self.feed = replace(feed, cotangents=cotangents)
        self.centre = self.oracle(self.feed)
        # An output that is masked with −inf does not move, whatever its gradient says.
        if masked := {n: a for n, a in self.centre.outputs.items() if n in cotangents and not is_finite(a)}:
            for name, array in masked.items():
                cotangents[name] = cotangents[name] * namespace(array).isfinite(wide(array))
            self.centre = self.oracle(self.feed)

    @property
    def steepness(self) -> float:
        return max(map(largest, self.centre.grads.values()), default=0.0)

    def moved(self, direction: Arrays, step: float) -> Feed:
        def move(name: str, array: Array) -> Array:
            return laid_out_as(array, array + step * direction[name]) if name in direction else array

        return self.feed.map(move, cotangents=False)

    def slopes(self, direction: Arrays, back: float, ahead: float) -> Slopes:
        feeds = [self.moved(direction, step) if step else self.feed for step in (-back, ahead)]
        low, high = (
            self.centre if feed is self.feed else self.oracle(feed, backward=False) for feed in feeds
        )
        if low.crash or high.crash:
            return Slopes(0.0, math.nan, 0.0)
        measured = claimed = squares = floor = 0.0
        for name, cotangent in self.feed.cotangents.items():
            if low.outputs[name].shape != cotangent.shape or high.outputs[name].shape != cotangent.shape:
                return Slopes(0.0, math.nan, 0.0)
            start, cotangent = wide(low.outputs[name], self.device), wide(cotangent, self.device)
            measured += float((finite_part(wide(high.outputs[name], self.device) - start) * cotangent).sum())
            floor += 1e-9 * rms(start) * math.sqrt(start.size) if rms(start) < 1e30 else 0.0
        for name in direction.keys() & self.centre.grads.keys():
            # The step as it was really taken, after rounding.
            terms = finite_part(feeds[1].arguments[name] - feeds[0].arguments[name]) * self.centre.grads[name]
            claimed, squares = claimed + float(terms.sum()), squares + float((terms * terms).sum())
        width = back + ahead
        return Slopes(
            claimed / width, measured / width, max(math.sqrt(squares), abs(measured), floor) / width
        )

    def random_direction(self, names: list[str], origin: Feed) -> Arrays:
        """Relative steps, so that tiny and huge values both stay where they are."""
        direction = {}
        for name in names:
            array, was_zero = (
                self.feed.arguments[name],
                to_device(origin.arguments[name], str(self.device)) == 0,
            )
            direction[name] = noise(array, self.generator) * finite_part(array) * (1 + 50 * was_zero)
        return direction

    def tie_keeping_direction(self, zeros_move: bool) -> Arrays:
        """Equal values move alike, so ties stay ties, and any fair sharing of a gradient is right."""
        turn, direction = self.generator.uniform(1, 2) * 1e3, {}
        for name in self.names:
            values = finite_part(self.feed.arguments[name])
            xp = namespace(values)
            direction[name] = xp.sin(turn * xp.arcsinh(values) + turn) * (
                abs(values) + 1e-2 * zeros_move * (values == 0)
            )
        return direction


def _soften(array: Array) -> Array:
    """Adding −3e38 swallows a score, even in float64. Adding −10,000 masks it just as well."""
    masks = (array <= MASK_VALUE) & (array > -math.inf)
    return laid_out_as(array, namespace(array).where(masks, -1e4, array)) if masks.any() else array


def _soften_results(op: Op) -> None:
    for array in () if op.view or op.phase == "backward" else op.results:
        if array.dtype == float64:
            array[...] = _soften(array)


def check(trial: Trial, explained: set[Phase]) -> Iterator[Alarm]:
    call = trial.call
    if (
        call.stock
        or "backward" in explained
        or not (call.tracked and call.made and isinstance(trial.own, tuple))
    ):
        return
    if (
        trial.varies
        or trial.taint.reaches("forward")
        or trial.own[1].crash
        or not call.differentiable
        or not _outputs_to_test(trial)
    ):
        return
    # Autograd's own rules are right, but at kinks they may not add up to the gradient of the whole.
    if trial.replayed.pure and not any(word in op.name for op in trial.survey.ops for word in _KINKED):
        return
    probe = Probe(trial, trial.nudged_feed)
    if probe.centre.crash:
        return
    evidence = _away_from_kinks(trial, probe)
    if not evidence and probe.oracle.precise:
        nearby, probe = probe.steepness, Probe(trial, trial.feed)
        # At a pole, rules clamp the gradient on purpose.
        evidence = None if probe.centre.crash or probe.steepness > 1e3 * nearby > 0 else _at_the_input(probe)
    if evidence:
        yield _wrong_backward(trial, evidence)


def _outputs_to_test(trial: Trial) -> list[str]:
    """Those with a gradient, and those that should have one. A detached extra result is the user's choice."""
    call, connected = trial.call, trial.replayed.connected
    results = [name for name in call.outputs if ":" not in name]
    cut = call.made if _trip_through_host(trial) else [] if connected & set(results) else results
    names = [name for name in call.outputs if name in connected or (name in cut and name in call.made)]
    return [
        name
        for name in names
        if name in trial.replayed.outputs and is_float(call.outputs[name].dtype) and call.outputs[name].size
    ]


def _trip_through_host(trial: Trial) -> bool:
    names = {op.name for op in trial.survey.ops if op.phase == "forward"}
    return bool(names & {"detach", "numpy"}) and bool(names & {"lift_fresh", "tensor"})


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


def _away_from_kinks(trial: Trial, probe: Probe) -> str | None:
    def attempt(names: list[str]) -> Attempt:
        direction = probe.random_direction(names, trial.feed)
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


def _wrong_backward(trial: Trial, evidence: str) -> Alarm:
    opening = Opening(trial, "backward")
    hints = (
        lambda it: it.op.phase == "backward" and (it.written or not it.op.builtin),
        # PyTorch detaches what it saves for backward, too.
        lambda it: (
            it.op.name in ("detach", "numpy") and any(cut in it.code for cut in ("detach", ".data", "numpy"))
        ),
    )
    guilty = next((it for hint in hints for it in opening.all_ops if hint(it)), None)
    trial.ops["backward"] = opening.statistics("backward", guilty)
    evidence, fix = evidence[0].upper() + evidence[1:], ADVICE["wrong_backward"]
    if guilty and guilty.op.phase == "forward":
        trip = " on a trip through the host" if _trip_through_host(trial) else ""
        evidence += f" {guilty.label} cuts the gradient{trip}."
        fix = (
            "Compute it with tensor ops, or wrap it in a Function with a backward rule. "
            "If the cut is meant, accept this finding."
        )
    elif guilty and not guilty.op.builtin:
        evidence += f" The rule is {guilty.label}."
    raised = alarm(trial, "backward", "wrong_backward", evidence, fix, numeric=False)
    return raised.but(op=guilty.op.name, source=guilty.source or None) if guilty else raised
