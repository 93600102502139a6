"""Expand calls that were traced once into the calls that ran: many under `scan` or `jit`, none in a dead
branch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from gradlab.frameworks.modules import join
from gradlab.trace import Recording, Value
from gradlab.trace.recording import CallStack


@dataclass(eq=False)
class Result:
    """One computation of a traced array."""

    value: Value
    array: np.ndarray
    has_gradient: bool = False


Results = list[Result]  # of one traced array, in the order in which they were computed


@dataclass
class TracedCall:
    layer: str  # relative to the outermost call
    kind: str
    settings: dict[str, str]
    inputs: dict[str, Results] = field(default_factory=dict)
    outputs: dict[str, Results] = field(default_factory=dict)
    children: list["TracedCall"] = field(default_factory=list)

    @property
    def runs(self) -> int:
        counts = [len(results) for results in (*self.inputs.values(), *self.outputs.values())]
        if not counts:
            return min((runs for child in self.children if (runs := child.runs)), default=0)
        return max(counts) if all(counts) else 0


class Unroller:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._stack = recording, CallStack(recording)
        self.numbers: dict[Result, int] = {}

    def add(
        self,
        calls: list[TracedCall],
        prefix_of: Callable[[TracedCall, int], str | None],
        run: int = 0,
        runs: int = 1,
    ) -> None:
        """Add the calls that were made during one of their parent's `runs`.

        One with no prefix is left out.
        """
        # Neighbours that ran equally often are the body of one loop.
        for count, group in groupby((call for call in calls if call.runs), lambda call: call.runs):
            body = list(group)
            for index in range(run * count // runs, (run + 1) * count // runs):
                for call in body:
                    if (prefix := prefix_of(call, index)) is not None:
                        self._add_call(call, prefix, index, count)

    def _add_call(self, call: TracedCall, prefix: str, run: int, runs: int) -> None:
        with self._stack.call(join(prefix, call.layer), call.kind) as recorded:
            recorded.settings = dict(call.settings)
            recorded.inputs = self._numbers(call.inputs, run, runs)
            self.add(call.children, lambda *_: prefix, run, runs)
            recorded.outputs = self._numbers(call.outputs, run, runs)

    def _numbers(self, arrays: dict[str, Results], run: int, runs: int) -> dict[str, int]:
        # An array from outside a loop was computed less often than the call that reads it.
        chosen = {name: results[run * len(results) // runs] for name, results in arrays.items()}
        for result in chosen.values():
            if result not in self.numbers:
                self.numbers[result] = self._recording.add(result.value, result.array)
        return {name: self.numbers[result] for name, result in chosen.items()}
