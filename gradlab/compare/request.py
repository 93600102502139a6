"""What is to be compared, under whichever configurations."""

from dataclasses import dataclass
from typing import Any

from gradlab.compare.selection import Accept, Patterns
from gradlab.trace.call import Start


@dataclass(frozen=True)
class Request:
    """`compare` documents all but `start`."""

    model: Any
    inputs: Any
    loss: Any = None
    target: Any = None
    reference_model: Any = None
    seed: int = 0
    include: Patterns = None
    exclude: Patterns = None
    accept: Accept = None
    start: Start | None = None  # of a step from a training loop
