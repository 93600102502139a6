"""An operation's launches, worked out once for a shape and then run on the arrays of each call."""

from typing import Any, NamedTuple

import numpy as np

from gradlab.backend import cuda
from gradlab.backend.devices import namespace_of

BLANK = 0xFF  # every byte of an empty box in mail.cuh


class Launch(NamedTuple):
    kernel: cuda.Kernel
    blocks: int
    threads: int
    arguments: tuple[Any, ...]  # a string names one that each call gives
    shared: int = 0
    together: bool = False


class Scratch(NamedTuple):
    name: str
    size: int  # in bytes
    blank: bool = False


class Routine(NamedTuple):
    launches: tuple[Launch, ...]
    scratch: tuple[Scratch, ...] = ()

    def run(self, **given: Any) -> None:
        """On CuPy's arrays, with scratch memory from its allocator."""
        for name, size, blank in self.scratch:
            given[name] = namespace_of("cuda").empty(size, np.uint8)
            if blank:
                given[name].data.memset_async(BLANK, size)
        for kernel, blocks, threads, arguments, shared, together in self.launches:
            values = [given[value] if type(value) is str else value for value in arguments]
            cuda.launch(kernel, blocks, threads, *values, shared=shared, together=together)

    def then(self, other: "Routine") -> "Routine":
        return Routine(self.launches + other.launches, self.scratch + other.scratch)
