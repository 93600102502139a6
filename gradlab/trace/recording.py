"""The contents of a recording: calls, and numbered values that are kept in full or as summaries."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Value:
    """A tensor. One that passes from layer to layer is one value."""

    shape: tuple[int, ...]
    dtype: str
    rms: float = 0.0  # of the finite elements
    largest: float = 0.0
    nans: int = 0
    infs: int = 0
    # How the array represents the tensor: "whole"; "rows", a sketch of each row along `axis`; or "sample".
    kept: str = "whole"
    axis: int = -1
    negative_infs: int | None = None  # None in a file of version 1


@dataclass
class RecordedCall:
    layer: str
    kind: str
    run: int = 0  # counts the model's passes, as in `generate`
    parent: int | None = None  # the parent's index in `calls`
    inputs: dict[str, int] = field(default_factory=dict)  # indices into `values`
    outputs: dict[str, int] = field(default_factory=dict)
    # The repr of each non-tensor argument, such as "start", and of each layer setting, such as "self.eps".
    settings: dict[str, str] = field(default_factory=dict)


@dataclass
class Contents:
    """Everything in a recording except the arrays."""

    model: str
    environment: dict[str, str] = field(default_factory=dict)  # versions, the device, and switches
    calls: list[RecordedCall] = field(default_factory=list)  # in the order in which they began
    values: list[Value] = field(default_factory=list)  # in the order in which they appeared
    gradients: dict[int, int] = field(default_factory=dict)  # of values. A weight's is that of its first pass
    weights: dict[str, int] = field(default_factory=dict)  # with buffers, and tensors in plain attributes
    # By weight: what each backward pass in this process added to its gradient, and `.grad` before the first.
    pass_gradients: dict[str, list[int]] = field(default_factory=dict)
    earlier_gradients: dict[str, int] = field(default_factory=dict)
    # Each `.grad` after hooks, accumulation and all-reduce. None if the recorder could not see them.
    final_gradients: dict[str, int] | None = None
    # If an optimizer stepped: how many calls came before its first step, and the weights when the block
    # ended.
    calls_before_update: int | None = None
    updated_weights: dict[str, int] = field(default_factory=dict)
    caches: list[str] = field(default_factory=list)  # the paths of the cache objects that the model returned
    is_dump: bool = False  # a bare list of tensors, from another engine


@dataclass(repr=False)
class Recording(Contents):
    arrays: dict[int, np.ndarray] = field(default_factory=dict)  # by value

    def __repr__(self) -> str:
        size = sum(array.nbytes for array in self.arrays.values()) / 1e6
        gradients = ", with gradients" if self.gradients else ""
        return f"<Recording of {self.model}: {len(self.calls)} calls{gradients}, {size:,.1f} MB>"

    def add(self, value: Value, array: np.ndarray) -> int:
        self.arrays[len(self.values)] = array
        self.values.append(value)
        return len(self.values) - 1


class CallStack:
    """Records calls under their parents, and counts the model's passes."""

    def __init__(self, recording: Recording) -> None:
        self._calls, self._open, self._run, self._outermost = recording.calls, list[int](), 0, set[str]()

    @property
    def is_empty(self) -> bool:
        return not self._open

    @contextmanager
    def call(self, layer: str, kind: str) -> Iterator[RecordedCall]:
        if not self._open:
            if layer in self._outermost:
                self._run, self._outermost = self._run + 1, set()
            self._outermost.add(layer)
        self._calls.append(RecordedCall(layer, kind, self._run, self._open[-1] if self._open else None))
        self._open.append(len(self._calls) - 1)
        try:
            yield self._calls[-1]
        finally:
            self._open.pop()
