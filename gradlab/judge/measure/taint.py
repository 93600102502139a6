"""The NaNs and infinities that a call received, other than masks, and the tensors that they can reach."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from gradlab.backend.devices import Array
from gradlab.report.steps import Phase
from gradlab.stats.arrays import compare_arrays, has_nan, wide
from gradlab.stats.masks import holds_mask, with_masks_alike
from gradlab.trace.call import Arrays, Call, CallInputs

Source = tuple[Phase, str]  # an argument, or in backward a cotangent


@dataclass(eq=False)
class Taint:
    call: Call
    feed: CallInputs
    arrays: dict[Source, Array]  # the parts of the feed that are not finite
    theirs: Callable[[], Arrays]  # the arguments of the same call in the reference run

    @cached_property
    def given_mask(self) -> bool:
        return any(
            holds_mask(array)
            and (name not in self.call.differentiable or holds_mask(self.theirs().get(name, array)))
            for name, array in self.feed.inputs.items()
        )

    def sources(self, phase: Phase, name: str = "") -> list[Source]:
        """Those that existed before a tensor did; without a name, before any of the phase."""
        times, end = self.call.times, self.call.ended

        def precedes(source_phase: Phase, source: str) -> bool:
            if phase == "forward":
                return source_phase == phase and times.get(source, 0) <= times.get(name, end)
            return source_phase == "forward" or times.get(source, end) >= times.get(name, 0)

        return [source for source in self.arrays if precedes(*source)]

    def spoiling(self, phase: Phase, name: str = "") -> list[Source]:
        """The sources that are not masks."""
        return [source for source in self.sources(phase, name) if source not in self._masks]

    def reaches(self, phase: Phase, name: str = "") -> bool:
        return bool(self.spoiling(phase, name))

    @cached_property
    def _masks(self) -> set[Source]:
        return {source for source, values in self.arrays.items() if self._is_mask(*source, values)}

    def _is_mask(self, phase: Phase, name: str, values: Array) -> bool:
        """An input with a −inf that the reference run has too, or where it has a mask of its own."""
        if (
            phase == "backward"
            or name in self.feed.params
            or has_nan(values)
            or (wide(values) == math.inf).any()
        ):
            return False
        theirs = self.theirs().get(name)
        if theirs is None or theirs.shape != values.shape:
            return True
        return not compare_arrays(values, with_masks_alike(values, theirs, holds_mask(theirs))).disagreements
