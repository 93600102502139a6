"""What a recording keeps of a tensor: a copy, a few figures, or only its outline."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import float64, is_float
from gradlab.kernels.layout import converted, copy_of, place_in_memory, same_bits
from gradlab.stats.array_stats import examine
from gradlab.trace.call import Call, CallKey

Value = Any  # has a shape and a dtype


@dataclass(eq=False)
class Outline:
    shape: tuple[int, ...]
    dtype: np.dtype


class CapturePolicy(Protocol):
    replayable: bool

    def wants(self, call: Call, parent: Call | None) -> bool: ...

    def value(self, array: Array, wanted: bool) -> Value: ...

    def is_current(self, value: Value, array: Array, wanted: bool) -> bool:
        """Whether what was kept of a tensor still stands for it. Autograd knows of no change to it."""

    def buffer(self, array: Array) -> Value:
        """As it is before a call. Only a replay has use for that."""

    def gradient(self, array: Array) -> Value: ...


class Copies:
    """Every tensor, whole."""

    replayable = True

    def __init__(self) -> None:
        self._gradients: dict[object, Array] = {}

    def wants(self, call: Call, parent: Call | None) -> bool:
        return True

    def value(self, array: Array, wanted: bool) -> Value:
        return copy_of(array)

    def is_current(self, value: Value, array: Array, wanted: bool) -> bool:
        return same_bits(value, array)

    def buffer(self, array: Array) -> Value:
        return copy_of(array)

    def gradient(self, array: Array) -> Value:
        place = place_in_memory(array)  # a sum hands the same gradient to each of its terms
        if place not in self._gradients or not same_bits(self._gradients[place], array):
            self._gradients[place] = copy_of(array)
        return self._gradients[place]


@dataclass
class Summaries:
    """The figures of every float tensor. They stay on the device until they are read."""

    scale: float  # multiplies the gradients
    replayable = False

    def wants(self, call: Call, parent: Call | None) -> bool:
        return True

    def value(self, array: Array, wanted: bool) -> Value:
        return (
            examine(array, at_once=True)
            if wanted and is_float(array.dtype)
            else Outline(array.shape, array.dtype)
        )

    def is_current(self, value: Value, array: Array, wanted: bool) -> bool:
        return not (wanted and isinstance(value, Outline) and is_float(value.dtype))

    def buffer(self, array: Array) -> Value:
        return Outline(array.shape, array.dtype)

    def gradient(self, array: Array) -> Value:
        return examine(scaled(array, self.scale), at_once=True)


@dataclass
class Window:
    """The tensors of some calls, whole. A parent's include those that pass between it and its children."""

    keys: set[CallKey]
    scale: float
    replayable = False

    def wants(self, call: Call, parent: Call | None) -> bool:
        return call.key in self.keys or (parent is not None and parent.key in self.keys)

    def value(self, array: Array, wanted: bool) -> Value:
        return copy_of(array) if wanted else Outline(array.shape, array.dtype)

    def is_current(self, value: Value, array: Array, wanted: bool) -> bool:
        return not (wanted and isinstance(value, Outline))

    def buffer(self, array: Array) -> Value:
        return copy_of(array)

    def gradient(self, array: Array) -> Value:
        return copy_of(array) if self.scale == 1 else scaled(array, self.scale)


def scaled(array: Array, factor: float) -> Array:
    return array if factor == 1 else converted(array, None, float64) * factor
