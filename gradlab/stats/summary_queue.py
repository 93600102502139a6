"""Summarise a live run's tensors on a GPU: one launch for each, and one read for many."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gradlab.backend import cuda
from gradlab.backend.devices import Array, namespace_of
from gradlab.backend.dtypes import limits, widened
from gradlab.kernels.gpu import C_TYPES, ceil_div, kernel_named, packed
from gradlab.kernels.launcher import Launcher
from gradlab.kernels.routines import Launch, Routine
from gradlab.stats.readback import ReadbackBuffer, Slot
from gradlab.stats.sketch import mask_level

# Each chunk of neighbours gives a fixed number of signed sums, so a slice of a fused row maps to a slice of
# its sketch.
CHUNK, SUMS = 64, 2
_BITS = (
    np.frombuffer(bytes.fromhex("9e3779b97f4a7c15f39cc0605cedc834"), np.uint8)[:, None] >> np.arange(8) & 1
)
SIGNS = np.where(_BITS, 1.0, -1.0).reshape(CHUNK, SUMS)
SETTINGS: dict[str, Any] = {"THREADS": 256} | {
    f"SIGNS_{k}": f"{sum(1 << i for i in range(CHUNK) if SIGNS[i, k] > 0)}ull" for k in range(SUMS)
}
_TRAY = 1 << 24  # bytes of summaries that wait to be read
_ALIGNMENT = 64


class Figures(NamedTuple):
    squares: float  # of the finite values, like the largest and the last two
    largest: float
    nans: float
    infs: float
    masks: float  # the negative ones among the infinities
    nonzero: float
    subnormal: float


class GpuMemory(NamedTuple):
    """Contiguous, aligned floats. Making an array for them would take longer than the launch."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    size: int
    device: int


Receive = Callable[[Figures, np.ndarray], None]


class _Plan(NamedTuple):
    launcher: Launcher
    blocks: int  # each block writes its own statistics
    shape: tuple[int, ...]  # of the kept array, as is the dtype
    dtype: np.dtype
    figures_at: int  # the offset in bytes, after the kept array
    size: int


class SummaryQueue:
    def __init__(self) -> None:
        self._tray, self._bytes = ReadbackBuffer(_TRAY), 0
        self._waiting: list[tuple[_Plan, Slot, Receive]] = []

    def add(self, array: Array, receive: Receive, picks: range | None = range(0)) -> None:
        """Queue a non-empty float array.

        By the time `finish` returns, the callback has received the statistics, and either the picked elements
        or, if none were picked, the sketches of the rows.
        """
        with array.device as device:
            array = packed(array)
            self.add_memory(
                GpuMemory(array.data.ptr, array.shape, array.dtype, array.size, device.id), receive, picks
            )

    def add_memory(self, memory: GpuMemory, receive: Receive, picks: range | None) -> None:
        """As `add`. The memory is on the current GPU, and its values are ready on the current stream."""
        stream = namespace_of("cuda").cuda.get_current_stream()
        plan = _plan(memory.shape, memory.dtype, picks, memory.device)
        if self._bytes + plan.size > _TRAY:
            self.finish()
        slot = self._tray.take(plan.size, memory.device, stream)
        plan.launcher(stream.ptr, 0, slot.address + plan.figures_at, slot.address, memory.address)
        self._waiting.append((plan, slot, receive))
        self._bytes += plan.size

    def finish(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._tray, self._bytes = ReadbackBuffer(_TRAY), 0
        for plan, slot, receive in waiting:
            contents = slot.read()
            rows = np.ndarray((plan.blocks, len(Figures._fields)), float, contents, plan.figures_at)
            squares, _, *counts = (np.ones(plan.blocks) @ rows).tolist()
            figures = Figures(squares, float(rows[:, 1].max()), *counts)
            receive(figures, np.ndarray(plan.shape, plan.dtype, contents))


@lru_cache(1024)
def _plan(shape: tuple[int, ...], dtype: np.dtype, picks: range | None, device: int) -> _Plan:
    size, threads = math.prod(shape), SETTINGS["THREADS"]
    rows, width = (size // shape[-1], shape[-1]) if picks is None else (1, size)
    blocks = min(6 * cuda.current_card().processors, ceil_div(size, 32 * threads))
    kernel = kernel_named("summarise", **SETTINGS, STORED=C_TYPES[dtype], ALIGNED=rows == 1 or width % 8 == 0)
    outputs = ("kept", None, 0, 0) if picks is None else (None, "kept", len(picks), picks.step)
    bounds = float(mask_level(dtype)), float(limits(dtype).smallest_normal)
    arguments = "figures", *outputs[:2], "x", rows, width, *outputs[2:], *bounds
    launcher = Launcher(Routine((Launch(kernel, blocks, threads, arguments),)), "figures kept x")
    kept, kind = (
        ((rows, SUMS * ceil_div(width, CHUNK)), widened(dtype)) if picks is None else ((len(picks),), dtype)
    )
    figures_at = _ALIGNMENT * ceil_div(math.prod(kept) * kind.itemsize, _ALIGNMENT)
    return _Plan(launcher, blocks, kept, kind, figures_at, figures_at + _ALIGNMENT * blocks)
