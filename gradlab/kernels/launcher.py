"""Launch a routine on bare addresses, in a few microseconds. The caller has checked its operands."""

import struct
from functools import partial
from itertools import accumulate
from threading import Lock
from typing import Any

import numpy as np

from gradlab.backend import cuda
from gradlab.backend.devices import namespace_of
from gradlab.kernels.routines import BLANK, Routine

_SCRATCH_ALIGNMENT = 256


class Launcher:
    """The driver reads each argument from a slot, so a call only writes the slots that change."""

    def __init__(self, routine: Routine, addresses: str, doubles: str = "") -> None:
        """For the current GPU. The two strings name, in order, the values that each call gives."""
        self._cuda = api = namespace_of("cuda").cuda
        self.device = api.runtime.getDevice()
        api.runtime.setDevice(self.device)  # which gives this thread its context
        self._current_context, self._lock = api.driver.ctxGetCurrent, Lock()
        self._context = self._current_context()

        sizes = [buffer.size + -buffer.size % _SCRATCH_ALIGNMENT for buffer in routine.scratch]
        *self._offsets, self.scratch_bytes = accumulate(sizes, initial=0)
        self._blanks = [
            (at, buffer.size)
            for at, buffer in zip(self._offsets, routine.scratch, strict=True)
            if buffer.blank
        ]
        names = [*(buffer.name for buffer in routine.scratch), *addresses.split()]
        layout = struct.Struct(f"{len(names)}Q{len(doubles.split())}d")
        names += doubles.split()
        slots = np.zeros(len(names), np.uint64)
        self._write, self._held = partial(layout.pack_into, slots.data, 0), list[Any]()

        def slot(value: Any) -> int:
            if type(value) is str:
                return slots.ctypes.data + 8 * names.index(value)
            self._held.append(np.array(0 if value is None else value))
            return self._held[-1].ctypes.data

        self._launches = []
        for kernel, blocks, threads, arguments, shared, together in routine.launches:
            function = cuda.loaded(kernel, self.device, blocks, threads, shared, together)
            self._held.append(table := np.array([slot(argument) for argument in arguments], np.uint64))
            launch = api.driver.launchCooperativeKernel if together else api.driver.launchKernel
            shape = partial(launch, function.ptr, blocks, 1, 1, threads, 1, 1, shared)
            self._launches.append((shape, (table.ctypes.data, 0)[: 2 - together]))

    def __call__(self, stream: int, scratch: int, *given: float) -> None:
        if self._current_context() != self._context:  # another GPU's, or in a new thread none
            with self._cuda.Device(self.device):
                self._cuda.runtime.setDevice(self.device)
                self._context = self._current_context()
                return self(stream, scratch, *given)
        if self._offsets:
            given = *map(scratch.__add__, self._offsets), *given
        with self._lock:
            self._write(*given)
            for offset, size in self._blanks:
                self._cuda.runtime.memsetAsync(scratch + offset, BLANK, size, stream)
            for launch, arguments in self._launches:
                launch(stream, *arguments)
        return None
