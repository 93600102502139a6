"""All statistics of a tensor, alone or against another. On a GPU they all come from one launch."""

import math
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from gradlab.backend.devices import Array, to_numpy
from gradlab.kernels.gpu import on_gpu
from gradlab.stats import statistics_gpu
from gradlab.stats.error_map import Worst, grid_of, worst_on_cpu
from gradlab.stats.sketch import Sketch, mask_level, sketch_on_cpu
from gradlab.stats.statistics import PairStatistics, ValueStatistics, pair_statistics, value_statistics


class ArrayStats(Protocol):
    """The last three need a second tensor."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def values(self) -> ValueStatistics: ...

    @property
    def sketch(self) -> Sketch: ...

    @property
    def pair(self) -> PairStatistics: ...

    @property
    def other_sketch(self) -> Sketch: ...

    @property
    def worst(self) -> Worst: ...


def examine(a: Array, b: Array | None = None, *, at_once: bool = False) -> ArrayStats:
    """Compute statistics of arrays with the same shape and device.

    With `at_once`, `a` may be modified or freed after this call.
    """
    if on_gpu(a) and a.size:
        return _Launched(a, b)
    examination = _Computed(to_numpy(a), None if b is None else to_numpy(b))
    if at_once:
        _ = examination.values, examination.sketch
        del examination.a
    return examination


class _Computed:
    """Computes each statistic on first use, because each costs the CPU a pass over the data."""

    def __init__(self, a: np.ndarray, b: Any) -> None:
        self.a, self.b, self.shape, self.dtype = a, b, a.shape, a.dtype

    @cached_property
    def values(self) -> ValueStatistics:
        return value_statistics(self.a)

    @cached_property
    def sketch(self) -> Sketch:
        return sketch_on_cpu(self.a, mask_level(self.a.dtype))

    @cached_property
    def pair(self) -> PairStatistics:
        return pair_statistics(self.a, self.b)

    @cached_property
    def other_sketch(self) -> Sketch:
        return sketch_on_cpu(self.b, mask_level(self.a.dtype))

    @cached_property
    def worst(self) -> Worst:
        return worst_on_cpu(self.a, self.b)


class _Launched:
    """The host waits for the kernel only when a statistic is read."""

    def __init__(self, a: Array, b: Array | None) -> None:
        self.shape, self.dtype, self._read = a.shape, a.dtype, statistics_gpu.queue_figures(a, b)

    @cached_property
    def _figures(self) -> statistics_gpu.Figures:
        figures = self._read()
        del self._read
        return figures

    @cached_property
    def values(self) -> ValueStatistics:
        return ValueStatistics(*self._figures.values)

    @cached_property
    def sketch(self) -> Sketch:
        return self._figures.sketch

    @cached_property
    def pair(self) -> PairStatistics:
        return PairStatistics(*self._figures.pair)

    @cached_property
    def other_sketch(self) -> Sketch:
        return self._figures.other_sketch

    @property
    def worst(self) -> Worst:
        return self._figures.worst(math.prod(grid_of(self.shape)[0]))
