"""Give a run's random ops the numbers that another run drew, because they differ by device and dtype."""

from collections.abc import Iterator
from typing import Any

from gradlab.backend.devices import Array
from gradlab.frameworks.randomness import Randomness, impose
from gradlab.trace.ops import Op


class Imposer:
    def __init__(self, randomness: Randomness) -> None:
        self._randomness = randomness
        self._imposed: list[tuple[Any, Array]] = []  # each draw, by the random state that it left

    def next(self, draws: Iterator[Array], op: Op) -> bool:
        """Give the op the next recorded draw. Returns False if that does not fit."""
        if (draw := next(draws, None)) is None or not impose(iter([draw]), op):
            return False
        self._imposed.append((self._randomness.state(), draw))
        return True

    def again(self, op: Op) -> None:
        """Checkpointing repeats a draw from the same random state."""
        state = self._randomness.state()
        impose((draw for then, draw in self._imposed if then == state), op)
