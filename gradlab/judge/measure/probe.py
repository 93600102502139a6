"""A layer as one function of its feed, whose slopes can be measured by finite differences."""

import math
from dataclasses import replace
from typing import NamedTuple

from gradlab.backend.devices import Array, namespace
from gradlab.backend.dtypes import float64, is_float
from gradlab.backend.seeds import private_generator
from gradlab.judge import thresholds
from gradlab.judge.measure.measurement import Measurement
from gradlab.kernels.layout import converted, laid_out_as
from gradlab.stats.arrays import finite_part, is_finite, largest, noise, rms, wide
from gradlab.stats.sketch import MASK_VALUE, mask_level
from gradlab.trace.call import Arrays, CallInputs, Op, Port


class Slopes(NamedTuple):
    claimed: float  # by the backward rule
    measured: float
    scale: float

    @property
    def gap(self) -> float:
        return abs(self.claimed - self.measured)


class Probe:
    """The function `sum(cotangent * output)` of a layer, around one point."""

    def __init__(self, facts: Measurement, feed: CallInputs) -> None:
        assert isinstance(facts.own, tuple)
        self.oracle, self.generator = facts.own[0], private_generator(facts.sides.seed)
        self.device = self.oracle.options.device
        movable = facts.call.differentiable - facts.op_summary.rewrites
        self.names = [name for name, array in feed.arguments.items() if name in movable and array.size]
        # Not the run's own cotangents, which may be zero or NaN; but laid out like them.
        cotangents = {}
        for name in outputs_to_test(facts):
            values = noise(converted(facts.call.outputs[name], self.device, None), self.generator)
            cotangents[name] = laid_out_as(feed.cotangents.get(name, values), values)
        feed = feed.map(lambda _, array: _weaken_masks(wide(array, self.device)), cotangents=False)
        if min(facts.op_summary.scalars, default=0) <= mask_level(facts.dtype("forward")):
            self.oracle = replace(
                self.oracle, options=replace(self.oracle.options, listener=_weaken_result_masks)
            )
        self.feed = replace(feed, cotangents=cotangents)
        self.centre = self.oracle(self.feed)
        # An output that is masked with −inf does not move, whatever its gradient says.
        outputs = self.centre.outputs
        if masked := [name for name in cotangents if name in outputs and not is_finite(outputs[name])]:
            for name in masked:
                cotangents[name] = cotangents[name] * namespace(outputs[name]).isfinite(wide(outputs[name]))
            self.centre = self.oracle(self.feed)

    @property
    def steepness(self) -> float:
        return max(map(largest, self.centre.grads.values()), default=0.0)

    def moved(self, direction: Arrays, step: float) -> CallInputs:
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
            floor += thresholds.EXACT_NOISE * rms(start) * math.sqrt(start.size) if rms(start) < 1e30 else 0.0
        for name in direction.keys() & self.centre.grads.keys():
            # The step as it was really taken, after rounding.
            terms = finite_part(feeds[1].arguments[name] - feeds[0].arguments[name]) * self.centre.grads[name]
            claimed, squares = claimed + float(terms.sum()), squares + float((terms * terms).sum())
        width = back + ahead
        scale = max(math.sqrt(squares), abs(measured), floor)
        return Slopes(claimed / width, measured / width, scale / width)

    def random_direction(self, names: list[str], origin: CallInputs) -> Arrays:
        """Relative steps, so that tiny and huge values both stay where they are."""
        direction = {}
        for name in names:
            array, was_zero = (
                self.feed.arguments[name],
                converted(origin.arguments[name], self.device, None) == 0,
            )
            direction[name] = noise(array, self.generator) * finite_part(array) * (1 + 50 * was_zero)
        return direction

    def tie_keeping_direction(self, zeros_move: bool) -> Arrays:
        """Equal values move alike, so ties stay ties, and any fair sharing of a gradient is right."""
        turn, direction = self.generator.uniform(1, 2) * 1e3, {}
        for name in self.names:
            values = finite_part(self.feed.arguments[name])
            xp = namespace(values)
            size = abs(values) + 1e-2 * zeros_move * (values == 0)
            direction[name] = size * xp.sin(turn * xp.arcsinh(values) + turn)
        return direction


def _weaken_masks(array: Array) -> Array:
    """Adding −3e38 swallows a score, even in float64. Adding −10,000 masks it just as well."""
    masks = (array <= MASK_VALUE) & (array > -math.inf)
    return laid_out_as(array, namespace(array).where(masks, -1e4, array)) if masks.any() else array


def _weaken_result_masks(op: Op) -> None:
    for array in () if op.view or op.phase == "backward" else op.results:
        if array.dtype == float64:
            array[...] = _weaken_masks(array)


def outputs_to_test(facts: Measurement) -> list[str]:
    """Those with a gradient, and those that should have one. A detached extra result is the user's choice."""
    call, connected = facts.call, facts.actual.connected
    results = [name for name in call.outputs if not isinstance(name, Port)]
    cut = call.made if trips_through_host(facts) else [] if connected & set(results) else results
    names = [name for name in call.outputs if name in connected or (name in cut and name in call.made)]
    floats = (name for name in names if is_float(call.outputs[name].dtype) and call.outputs[name].size)
    return [name for name in floats if name in facts.actual.outputs]


def trips_through_host(facts: Measurement) -> bool:
    names = {op.name for op in facts.op_summary.ops if op.phase == "forward"}
    return bool(names & {"detach", "numpy"}) and bool(names & {"lift_fresh", "tensor"})
