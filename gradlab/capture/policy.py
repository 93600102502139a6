"""How much a recording keeps of each tensor: a copy, its statistics, or only its shape and dtype."""

from dataclasses import dataclass

import numpy as np

from gradlab.backend.devices import Array, namespace
from gradlab.backend.dtypes import float64, is_float
from gradlab.kernels.layout import converted, copy_of, place_in_memory, same_bits
from gradlab.stats.array_stats import examine
from gradlab.trace.call import Call, CallKey, Value

# The most that a run keeps in full. Beyond that, only statistics of large gradients are kept.
WEIGHT_GRADIENT_BYTES = 1 << 28
_SMALL = 1 << 16  # bytes. The statistics alone take this much


@dataclass(eq=False)
class Outline:
    shape: tuple[int, ...]
    dtype: np.dtype


class CapturePolicy:
    """Keeps every tensor whole, so that each call can be replayed."""

    replayable = keeps_inputs = True

    def __init__(self, scale: float = 1.0) -> None:
        """`scale` multiplies the gradients, to bring two runs to one loss scale."""
        self._scale, self._room = scale, WEIGHT_GRADIENT_BYTES
        self._last: tuple[Array, Array] | None = None  # the latest gradient, and its copy

    def wants(self, call: Call, parent: Call | None) -> bool:
        return True

    def value(self, array: Array, wanted: bool) -> Value:
        return copy_of(array)

    def is_current(self, value: Value, array: Array, wanted: bool) -> bool:
        """Whether the kept value still matches the tensor.

        A kernel may have written to it without autograd knowing.
        """
        return same_bits(value, array)

    def buffer(self, array: Array) -> Value:
        """Keep a buffer's value from before a call."""
        return copy_of(array)

    def gradient(self, array: Array) -> Value:
        if self._scale != 1:
            return self._scaled(array)
        # A sum gives the same gradient to each of its terms. Holding it keeps its memory from being reused.
        if not (
            self._last
            and place_in_memory(self._last[0]) == place_in_memory(array)
            and same_bits(self._last[1], array)
        ):
            self._last = array, copy_of(array)
        return self._last[1]

    def weight_gradient(self, array: Array) -> Value:
        if array.nbytes > max(self._room, _SMALL):
            return examine(self._scaled(array), at_once=True)
        self._room -= array.nbytes
        return copy_of(self._scaled(array))

    def _scaled(self, array: Array) -> Array:
        return (
            array
            if self._scale == 1
            else namespace(array).asarray(converted(array, None, float64) * self._scale)
        )


class StatsOnly(CapturePolicy):
    """Keeps the statistics and the sketch of each float tensor.

    They stay on the device until they are read.
    """

    replayable = keeps_inputs = False

    def value(self, array: Array, wanted: bool) -> Value:
        kept = wanted and is_float(array.dtype)
        return examine(array, at_once=True) if kept else Outline(array.shape, array.dtype)

    def is_current(self, value: Value, array: Array, wanted: bool) -> bool:
        return not (wanted and isinstance(value, Outline) and is_float(value.dtype))

    def buffer(self, array: Array) -> Value:
        return Outline(array.shape, array.dtype)

    def gradient(self, array: Array) -> Value:
        return examine(self._scaled(array), at_once=True)

    weight_gradient = gradient


class Window(StatsOnly):
    """Keeps the activations of some calls whole, with those that pass between a parent and its children."""

    keeps_inputs = True

    def __init__(self, keys: set[CallKey], scale: float) -> None:
        super().__init__(scale)
        self._keys = keys

    def wants(self, call: Call, parent: Call | None) -> bool:
        return call.key in self._keys or (parent is not None and parent.key in self._keys)

    def value(self, array: Array, wanted: bool) -> Value:
        return copy_of(array) if wanted else Outline(array.shape, array.dtype)

    def is_current(self, value: Value, array: Array, wanted: bool) -> bool:
        return not (wanted and isinstance(value, Outline))

    def buffer(self, array: Array) -> Value:
        return copy_of(array)

    def gradient(self, array: Array) -> Value:
        return copy_of(self._scaled(array))
