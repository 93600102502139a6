"""Find the layer behind a NaN where forward takes a gradient, as a force field or a gradient penalty does.

The ops of such a gradient run in the code that asked for it, but they belong to the layers that it goes
through.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field

from gradlab.judge.alarm import ADVICE, Alarm, alarm
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.sides import Sides
from gradlab.judge.measure.tracing import OpTrace
from gradlab.replay.run import Run
from gradlab.stats.arrays import has_nan
from gradlab.trace.call import Call, Listener, Op


@dataclass
class _Search:
    """A listener that looks for the first graph node that returns a NaN of its own making."""

    forward: dict[int, tuple[Call, str]] = field(default_factory=dict)  # the op of each node
    made_from: list[int] = field(default_factory=list)  # the first node that a derivative's op made...
    sources: list[int] = field(default_factory=list)  # ...and the node whose derivative that op is
    node: int = -1
    makes: bool = False  # one of the running node's ops made a NaN
    returns: bool = False  # its latest op has one
    found: int | None = None

    def __call__(self, op: Op) -> None:
        if op.call is not None and op.number < 0 and isinstance(op.node, int) and not op.view:
            self.forward.setdefault(op.node, (op.call, op.name))
        if op.number != self.node:
            self.finish()
            self.node, self.makes, self.returns = op.number, False, False
        if op.number >= 0 and op.phase == "forward":
            self.made_from.append(op.latest)
            self.sources.append(op.number)
        if op.number >= 0 and op.results and not op.view:
            self.returns = any(map(has_nan, op.results))
            self.makes |= self.returns and not any(map(has_nan, op.operands))

    def finish(self) -> None:
        if self.found is None and self.makes and self.returns:
            self.found = self.node

    def origin(self) -> tuple[Call, str, bool] | None:
        """The call and the op, and whether the NaN is in its second derivative."""
        self.finish()
        node, second = self.found, False
        while node is not None and node not in self.forward:
            index = bisect.bisect_left(self.made_from, node)
            node, second = (
                (self.sources[index] if index < len(self.sources) and self.sources[index] < node else None),
                True,
            )
        return None if node is None else (*self.forward[node], second)


def nan_origin(sides: Sides, record: Callable[[Listener], Run]) -> Alarm | None:
    record(search := _Search())
    if (origin := search.origin()) is None or (call := sides.tested.find(origin[0].key)) is None:
        return None
    facts, (_, name, second) = Measurement.of(sides, call), origin
    trace = OpTrace(facts, "forward")
    guilty = next((traced for traced in trace.ops if traced.op.name == name), None)
    both = not all(error < float("inf") for error in sides.ends_of(sides.reference.run).errors.values())
    evidence = (
        "The model takes a gradient through this layer in its forward pass. The "
        f"{'second' if second else 'first'} "
        f"derivative of {guilty.label if guilty else f'`{name}`'} is NaN at this input"
        f"{', in the reference run too' if both else ''}."
    )
    return alarm(facts, "backward", "singularity", evidence, ADVICE["singularity"], numeric=False).at(
        trace, guilty
    )
