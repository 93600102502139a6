"""Add a live run's tensors to a recording, without waiting for a GPU."""

import math
from functools import lru_cache, partial

import numpy as np

from gradlab.backend.devices import Array, namespace
from gradlab.backend.dtypes import is_float, widened
from gradlab.frameworks.protocols import Framework, Tensor
from gradlab.kernels.gpu import on_gpu
from gradlab.stats.summary_queue import Figures, GpuMemory, SummaryQueue
from gradlab.trace.recording import Recording
from gradlab.trace.summaries import blank_value, sampled, summarised

_PENDING = np.empty(0)


@lru_cache(1024)
def _picks(kept: str, size: int) -> range | None:
    return None if kept == "rows" else range(size) if kept == "whole" else sampled(size)


class Summariser:
    def __init__(self, recording: Recording, whole: bool) -> None:
        self._recording, self._whole, self._queue = recording, whole, SummaryQueue()
        self.finish = self._queue.finish

    def add(self, array: Array, axis: int | None) -> int:
        """Add a tensor and return its index. Its statistics and array may be missing until `finish`."""
        if not (on_gpu(array) and is_float(array.dtype) and array.size):
            return self._recording.add(*summarised(array, self._whole, axis))
        value = blank_value(array, self._whole, axis)
        number = self._recording.add(value, _PENDING)
        rows = array if value.axis == -1 else namespace(array).moveaxis(array, value.axis, -1)
        self._queue.add(rows, partial(self._receive, number), _picks(value.kept, array.size))
        return number

    def add_memory(self, memory: GpuMemory, axis: int | None) -> int:
        """As `add`, where `axis` is the last one or None."""
        value = blank_value(memory, self._whole, axis)
        number = self._recording.add(value, _PENDING)
        self._queue.add_memory(memory, partial(self._receive, number), _picks(value.kept, memory.size))
        return number

    def _receive(self, number: int, figures: Figures, kept: np.ndarray) -> None:
        value = self._recording.values[number]
        value.rms, value.largest = math.sqrt(figures.squares / math.prod(value.shape)), figures.largest
        value.nans, value.infs, value.negative_infs = int(figures.nans), int(figures.infs), int(figures.masks)
        whole = value.kept == "whole"
        self._recording.arrays[number] = (
            kept.reshape(value.shape) if whole else kept.astype(widened(kept.dtype), copy=False)
        )


class TensorSummariser:
    """A `Summariser` for a framework's tensors."""

    def __init__(self, framework: Framework, recording: Recording, whole: bool) -> None:
        self._framework, self._arrays = framework, Summariser(recording, whole)
        self.finish = self._arrays.finish

    def add(self, tensor: Tensor | Array, of_weight: bool) -> int | None:
        """Add a tensor and return its index, or None if its values cannot be read."""
        framework = self._framework
        is_tensor = isinstance(tensor, framework.tensor_type)
        memory = framework.gpu_memory(tensor) if is_tensor else None
        if memory is not None and (of_weight or len(memory.shape) <= 3):
            return self._arrays.add_memory(memory, None if of_weight else -1)
        if (array := framework.readable(tensor) if is_tensor else tensor) is None:
            return None
        axis = None if of_weight else 1 if array.ndim > 3 else -1  # images have their channels first
        number = self._arrays.add(array, axis)
        if is_tensor and not framework.shares_stream(tensor):  # it could be overwritten first
            self.finish()
        return number
