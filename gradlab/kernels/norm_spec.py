"""Which elements a norm takes together, and the statistics that it leaves."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradlab.backend.devices import Array
from gradlab.kernels.activations import IDENTITY, Activation


class Layout(NamedTuple):
    """The input of any norm as four axes. Weights span the middle two; statistics, the last two."""

    samples: int
    groups: int
    channels: int  # in one group
    positions: int


@dataclass(frozen=True)
class Norm:
    """`size` is the number of groups (group), or of trailing axes that are normalised (layer, rms)."""

    kind: Literal["batch", "instance", "group", "layer", "rms"]
    eps: float
    size: int = 1
    activation: Activation = field(default_factory=lambda: IDENTITY)  # PyTorch 2.6 cannot trace a plain one

    def layout(self, shape: tuple[int, ...]) -> Layout:
        if self.kind in ("layer", "rms"):
            split = len(shape) - self.size
            if split < 0:
                raise ValueError(f"Cannot normalise the last {self.size} axes of shape {shape}.")
            return Layout(math.prod(shape[:split]), 1, math.prod(shape[split:]), 1)
        if len(shape) < 2:
            raise ValueError(f"A {self.kind} norm needs an input of shape (N, C, ...), not {shape}.")
        if self.kind != "group":
            return Layout(shape[0], shape[1], 1, math.prod(shape[2:]))
        if self.size < 1 or shape[1] % self.size:
            raise ValueError(f"Cannot split {shape[1]} channels into {self.size} equal groups.")
        return Layout(shape[0], self.size, shape[1] // self.size, math.prod(shape[2:]))


@dataclass(frozen=True)
class Stats:
    """In the widened dtype, of shape (groups,) for a batch norm or if fixed, and else (samples, groups)."""

    mean: Array  # zero for rms
    var: Array  # biased
    count: int  # the elements behind each mean
    fixed: bool = False  # given, not measured, so no gradient flows through them
