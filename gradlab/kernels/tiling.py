"""Launch shapes for the norm and softmax kernels, by rule.

A *set* is the elements that are reduced together. It is made of contiguous *segments*, which are cut into
*strips*: a few neighbouring threads, each holding some *packs* of one load each. The threads that hold a set
are its *team*: part of a warp, part of a block, or several blocks. A set that the whole card cannot hold
takes several *rounds*, and only then is anything read twice.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from gradlab.backend import cuda
from gradlab.backend.devices import Array
from gradlab.backend.dtypes import widened
from gradlab.kernels.gpu import C_TYPES, SOURCES, filled

WARP = 32
PACK_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # few, because each is compiled apart
SUMMARY_WORDS = 3  # in the largest summary that blocks exchange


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


@dataclass(frozen=True)
class Budget:
    """What a kernel can keep in its registers."""

    elements: int  # of each input, in one thread, in float32
    resident: int  # threads on one processor
    threads: int = 256  # in a block, unless a larger one would hold a whole set
    largest: int = 512  # threads in such a block
    persistent: bool = False  # whether blocks loop over sets even if one block holds a set
    prefetch: int = 1
    narrowest: int = 32
    column_bytes: int = 128
    column_vec: int = 4
    hint: int = 0
    most_packs: int = 16


@dataclass(frozen=True)
class Plan:
    settings: dict[str, Any]
    tiling: np.ndarray  # the struct of that name in team.cuh
    grid: int
    teams: int  # that have a set to work on
    strips: int  # in a segment
    shared: int  # bytes
    mail: int  # words that blocks exchange
    dtype: np.dtype

    def launch(self, name: str, out: Array, *arguments: Any, **settings: Any) -> None:
        kernel = cuda.kernel(SOURCES / f"{name}.cu", **self.settings, **settings)
        mail = filled(out, (self.mail,), widened(self.dtype), 0xFF) if self.mail else None
        arguments = (self.tiling, mail, out, *arguments)
        threads = self.settings["THREADS"]
        cuda.launch(kernel, self.grid, threads, *arguments, shared=self.shared, together=mail is not None)


def budget_for(sets: Sets, dtype: np.dtype, inputs: int, accumulates: bool) -> Budget:
    if accumulates:
        return Budget(16, 512, persistent=True)
    if sets.layout == "COLUMNS":
        return Budget(64 // inputs, 512, threads=512)
    if sets.layout == "ROWS":
        return Budget(32 // inputs, 1024, largest=1024)
    return Budget(64 // inputs, 512)


@lru_cache(maxsize=4096)
def plan(sets: Sets, dtype: np.dtype, card: cuda.Card, inputs: int, accumulates: bool = False) -> Plan:
    """`accumulates`: each thread keeps sums for its columns, so there should be few teams."""
    budget = budget_for(sets, dtype, inputs, accumulates)
    if dtype.itemsize == 8:
        budget = replace(budget, elements=budget.elements // 2, threads=256)
    columns = sets.layout == "COLUMNS"
    vec = min(
        sets.length & -sets.length, cuda.ALIGNMENT // dtype.itemsize, budget.column_vec if columns else 8
    )
    length, pack_bytes = sets.length // vec, vec * dtype.itemsize
    most_packs = min(budget.elements // vec, budget.most_packs)

    if columns:
        strip = min(_power_of_two(length), budget.column_bytes // pack_bytes, budget.threads // vec)
        packs = _pack_count(min(most_packs, _ceil(sets.segments, budget.threads // strip)))
        count, strips, slots = _ceil(length, strip), 1, strip * _ceil(sets.segments, packs)
        threads = lanes = budget.threads
    else:
        strip, strips, packs = _cut(length, sets.segments, most_packs, max(1, budget.narrowest // pack_bytes))
        count, slots = sets.count, sets.segments * strips * strip
        lanes = _power_of_two(slots) if slots <= budget.largest else budget.threads
        threads = max(lanes, budget.threads)

    resident = max(1, budget.resident // threads)
    capacity = resident * card.processors
    rounds = _ceil(slots, lanes * capacity)
    blocks = _ceil(slots, lanes * rounds)
    persistent = budget.persistent or blocks > 1
    grid = _ceil(count, threads // lanes)
    if persistent:
        grid = min(grid, capacity // blocks) * blocks
    teams = min(count, grid // blocks * (threads // lanes))

    staging = inputs * packs * pack_bytes * threads
    table = (vec + 1) * threads * SUMMARY_WORDS * widened(dtype).itemsize if columns else 0
    fits = resident * (staging + table + 4096) <= card.shared_memory
    prefetch = budget.prefetch if persistent else 0
    if prefetch == 1 and not (card.arch >= 80 and pack_bytes >= 4 and fits):
        prefetch = 0
    mail = count * (vec * strip * (blocks + 1) if columns else blocks) * SUMMARY_WORDS

    tiling = {
        "sets": count,
        "set_stride": sets.length * (1 if sets.interleaved else sets.segments),
        "segments": sets.segments,
        "segment_stride": sets.length * (sets.count if sets.interleaved else 1),
        "length": length,
        "strips": strips,
        "groups": sets.groups,
        "lane_bits": lanes.bit_length() - 1,
        "strip_bits": strip.bit_length() - 1,
        "blocks": blocks,
        "rounds": rounds,
    }
    settings = {"T": C_TYPES[dtype], "LAYOUT": sets.layout, "VEC": vec, "PACKS": packs, "THREADS": threads}
    settings |= {
        "RESIDENT": resident,
        "SPLIT": blocks > 1,
        "STREAMED": rounds > 1,
        "PREFETCH": prefetch,
        "HINT": budget.hint,
    }
    record = np.array([tuple(tiling.values())], [(name, np.int64) for name in tiling])
    return Plan(settings, record, grid, teams, strips, staging * (prefetch == 1), mail * (blocks > 1), dtype)


def _cut(length: int, segments: int, most_packs: int, narrowest: int) -> tuple[int, int, int]:
    """Threads in a strip, strips in a segment, and packs for a thread, leaving few threads idle."""
    narrowest = min(narrowest, _power_of_two(length))  # narrower strips would waste memory sectors
    widest = min(WARP, max(narrowest, _power_of_two(_ceil(length, most_packs))))
    widths = (
        [widest]
        if segments == 1
        else [w for w in (widest, 16, 8) if 4 * narrowest <= w <= widest or w == widest]
    )
    strip = min(widths, key=lambda width: width * _ceil(length, width * most_packs))
    strips = _ceil(length, strip * most_packs)
    if segments == 1 and strips <= 8:
        strips = _power_of_two(strips)  # as a team within a block is
    packs = _pack_count(_ceil(length, strip * strips))
    return strip, _ceil(length, strip * packs), packs


def _pack_count(least: int) -> int:
    return next(count for count in PACK_COUNTS if count >= least)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _ceil(total: int, part: int) -> int:
    return -(-total // part)
