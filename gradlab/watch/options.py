"""The settings of a watch. `gl.watch` documents them."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    folder: Path
    every: int
    spike: float | None
    stop: bool
    stop_on_spike: bool
    keep: int
    check: bool
    summary: bool
