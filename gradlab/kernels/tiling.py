"""How the norm and softmax kernels divide a tensor among threads. planning.py chooses the numbers.

A *set* is the elements that are reduced together. It is made of contiguous *segments*, which are cut into
*strips* of a few neighbouring threads. Each thread holds a *tile* of some *packs*, and a pack is one load.
The threads that hold a set are its *team*, and a thread's number in the team is its *slot*.

Segments of an odd length would need narrow loads. In a *ragged* job they are read in full packs all the same,
from the boundary before each, and a neighbour's elements are masked. A batch norm may instead be *folded*:
seen as a matrix with several samples in each row, and so several columns for each set.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from gradlab.backend import cuda
from gradlab.backend.dtypes import widened
from gradlab.kernels.gpu import C_TYPES, ceil_div, kernel_named
from gradlab.kernels.routines import Launch, Routine, Scratch

WARP = 32
_STREAMED_BYTES = 32 << 20  # of a smaller result, the next layer may find much in L2


@dataclass(frozen=True)
class Sets:
    """Where the sets lie, in elements.

    ROWS: one segment, with a weight for each element. GROUPS: a weight for each segment. PLANES: one weight.
    COLUMNS: each of the `length` columns of `segments` rows is a set, and `count` is 1.
    """

    layout: Literal["ROWS", "GROUPS", "PLANES", "COLUMNS"]
    count: int
    length: int  # of a segment
    segments: int = 1
    interleaved: bool = False  # the first segments of all sets come first, as a batch norm's samples do
    groups: int = 1  # sets until the weights repeat
    positions: int = 0  # if folded: so many neighbouring columns are in one of the `groups` sets
    missing: int = 0  # if folded: the elements that the last row lacks

    def folded(self, multiple: int) -> "Sets":
        """A batch norm's sets, in rows whose length is such a multiple."""
        channels, positions = (self.length, 1) if self.layout == "COLUMNS" else (self.count, self.length)
        width = math.lcm(channels * positions, multiple)
        rows = ceil_div(size := self.segments * channels * positions, width)
        return Sets("COLUMNS", 1, width, rows, False, channels, positions, rows * width - size)


class Cut(NamedTuple):
    strip: int  # threads in one
    packs: int  # in a tile
    strips: int  # in a segment
    slots: int  # in a team
    whole: bool  # no tile lacks a pack


@dataclass(frozen=True)
class Job:
    sets: Sets
    dtype: np.dtype
    card: cuda.Card
    inputs: int  # tensors that are read
    accumulates: bool = False  # each thread keeps sums for its columns, so there should be few teams
    reduces: bool = True
    banded: bool = False  # few threads, with registers to spare
    ragged: bool = False

    @property
    def vec(self) -> int:
        """Elements in a pack."""
        most = 4 if self.sets.layout == "COLUMNS" and not self.banded else 8  # each column takes registers
        whole = most if self.ragged else self.sets.length & -self.sets.length
        return min(whole, cuda.ALIGNMENT // self.dtype.itemsize, most)

    @property
    def length(self) -> int:
        """Packs in a segment, at most."""
        skew = self.vec - math.gcd(self.sets.length, self.vec)
        return ceil_div(self.sets.length + skew, self.vec)

    def even_teams(self, teams: int) -> int:
        """A thread that keeps sums for its columns must find each of its rows skewed alike."""
        period = self.vec // math.gcd(self.sets.length, self.vec)
        return teams - teams % period if self.accumulates and teams < self.sets.count else teams

    @property
    def pack_bytes(self) -> int:
        return self.vec * self.dtype.itemsize

    @property
    def streamed(self) -> bool:
        """Whether the tensor only passes through L2, so that the kernel should say what to keep."""
        sets = self.sets
        return sets.count * sets.segments * sets.length * self.dtype.itemsize > _STREAMED_BYTES

    def packs_in(self, registers: int) -> int:
        """How many packs of each input fit in that many registers, once widened."""
        return max(1, 4 * registers // (self.inputs * self.vec * widened(self.dtype).itemsize))

    def mail(self, summaries: int) -> int:
        """The bytes in which blocks exchange that many. Backward has two sums; forward, up to four words."""
        return summaries * (2 if self.inputs == 2 else 4) * widened(self.dtype).itemsize

    def cut(self, strip: int, packs: int) -> Cut:
        sets = self.sets
        if sets.layout == "COLUMNS":  # a strip runs across the sets, and a tile down the rows
            whole = self.length % strip == sets.segments % packs == 0 and not self.ragged
            return Cut(strip, packs, 1, strip * ceil_div(sets.segments, packs), whole)
        strips = ceil_div(self.length, strip * packs)
        whole = self.length % (strip * packs) == 0 and not self.ragged
        return Cut(strip, packs, strips, sets.segments * strips * strip, whole)

    def tiling(self, cut: Cut, **launch: int) -> np.ndarray:
        """The struct of that name in tiles.cuh, field for field."""
        sets = self.sets
        fields = {
            "sets": sets.count,
            "set_stride": sets.length * (1 if sets.interleaved else sets.segments),
            "segments": sets.segments,
            "segment_stride": sets.length * (sets.count if sets.interleaved else 1),
            "length": self.length,
            "strips": cut.strips,
            "groups": sets.groups,
            "last": sets.length - sets.missing,
            "positions": sets.positions,
        }
        fields |= {"lanes": 0, "blocks": 0, "tiles": 0, "phase": 0} | launch
        return np.array([tuple(fields.values())], [(name, np.int64) for name in fields])

    def settings(self, method: str, cut: Cut, threads: int, resident: int, **others: int) -> dict[str, Any]:
        return {
            "METHOD": method,
            "T": C_TYPES[self.dtype],
            "LAYOUT": self.sets.layout,
            "VEC": self.vec,
            "STRIP": cut.strip,
            "PACKS": cut.packs,
            "THREADS": threads,
            "BLOCKS_PER_PROCESSOR": resident,
            "LANES": threads,
            "COURIERS": 0,
            "STREAMED": False,
            "RAGGED": self.ragged,
            "FOLDED": self.sets.positions > 0,
        } | others


@dataclass(frozen=True)
class Plan:
    settings: dict[str, Any]
    launches: list[tuple[int, np.ndarray]]  # the blocks and the tiling of each
    cut: Cut
    partial_rows: int  # that an accumulating job leaves
    mail: int = 0  # bytes
    shared: int = 0  # bytes

    def routine(self, name: str, *arguments: Any, **settings: Any) -> Routine:
        kernel = kernel_named(name, **self.settings, **settings)
        threads = self.settings["THREADS"] + WARP * self.settings["COURIERS"]
        together = self.settings["METHOD"] in ("RELAY", "BANDS")
        mail = "mail" if self.mail else None
        launches = tuple(  # as plain bytes: CuPy would go through a record's fields at every launch
            Launch(
                kernel,
                blocks,
                threads,
                (tiling.view(f"V{tiling.itemsize}"), mail, *arguments),
                self.shared,
                together,
            )
            for blocks, tiling in self.launches
        )
        return Routine(launches, (Scratch(mail, self.mail, blank=together),) if mail else ())
