"""How far apart two recorded tensors are: exactly if both were kept whole, and otherwise by their
sketches.
"""

from typing import Any

from gradlab.backend.devices import is_array
from gradlab.stats.array_stats import ArrayStats, examine
from gradlab.stats.arrays import compare_arrays
from gradlab.stats.sketch import Estimate, Sketch, estimate
from gradlab.stats.statistics import PairStatistics

Distance = PairStatistics | Estimate


class Distances:
    """Caches distances, because one call's output is another's input.

    The tensors must outlive this object.
    """

    def __init__(self) -> None:
        self.sketches: dict[int, Sketch | ArrayStats] = {}  # by the id of an array
        self._known: dict[tuple[int, int], Distance | None] = {}

    def prepare(self, array: Any) -> None:
        """Start on an array's sketch, without waiting for a GPU."""
        if id(array) not in self.sketches:
            self.sketches[id(array)] = examine(array)

    def sketch(self, value: Any) -> Sketch:
        if not is_array(value):
            return value.sketch
        self.prepare(value)
        if not isinstance(known := self.sketches[id(value)], Sketch):
            known = self.sketches[id(value)] = known.sketch
        return known

    def between(self, mine: Any, theirs: Any) -> Distance | None:
        """The distance, or None if the two sketches exclude different elements, such as masks, NaN and
        Inf.
        """
        if (key := (id(mine), id(theirs))) not in self._known:
            whole = is_array(mine) and is_array(theirs)
            self._known[key] = (
                compare_arrays(mine, theirs) if whole else estimate(self.sketch(mine), self.sketch(theirs))
            )
        return self._known[key]
