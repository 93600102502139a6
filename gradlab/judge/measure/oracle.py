"""The exact result of a layer: a replay in the widest type that some implementation of it accepts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradlab.backend.dtypes import float32, float64
from gradlab.replay.run import Run
from gradlab.trace.call import Call, CallInputs, Crash, Outcome, ReplayOptions


@dataclass(frozen=True)
class Oracle:
    run: Run
    call: Call
    options: ReplayOptions
    foreign: bool  # the reference model's layer, not the tested model's

    @property
    def precise(self) -> bool:
        return self.options.lifted

    def __call__(self, feed: CallInputs, **changes: Any) -> Outcome:
        feed = self.call.feed.updated(feed) if self.foreign else feed
        return self.run.replay(self.call, feed, replace(self.options, **changes))


def candidates(
    run: Run, call: Call, base: ReplayOptions, devices: list[str], at_least: np.dtype | None
) -> Iterator[Oracle]:
    """The best first. Without `at_least` the layer is the tested one, whose own type would prove nothing."""
    foreign = at_least is not None
    narrow = any(array.itemsize < 4 for array in call.outputs.values() if array.dtype.kind not in "biu")
    dtypes = [float64] + [float32] * (foreign or narrow) + [at_least] * foreign
    for dtype in dict.fromkeys(dtypes):
        for device in dict.fromkeys(devices):
            options = replace(base, device=device, dtype=dtype, lifted=dtype == float64, tf32=False)
            yield Oracle(run, call, options, foreign)


def first_working(
    oracles: Iterator[Oracle], feed: CallInputs, audit: bool
) -> tuple[Oracle, Outcome] | Crash | None:
    """The first oracle that gets through both phases, or else through forward, or else the first crash."""
    crash, partly = None, None
    for oracle in oracles:
        outcome = oracle(feed, audit=audit)
        if outcome.crash is None:
            return oracle, outcome
        crash = crash or outcome.crash
        if outcome.crash.phase == "backward":
            partly = partly or (oracle, outcome)
    return partly or crash


def lines_up(call: Call, twin: Call) -> bool:
    """Whether the reference model's call can be given the tested call's feed."""
    shapes = {name: array.shape for name, array in call.feed.inputs.items()}
    needed = {name: array.shape for name, array in twin.feed.inputs.items() if name in twin.differentiable}
    return list(call.children) == list(twin.children) and needed.items() <= shapes.items()
