"""Ask a GPU whether pairs of arrays have the same bits."""

from collections.abc import Sequence

import numpy as np

from gradlab.backend import cuda
from gradlab.backend.devices import Array, device_of, memory_order, namespace, on_device
from gradlab.kernels.gpu import ceil_div, kernel_named, packed

THREADS = 512


def bits_differ(pairs: Sequence[tuple[Array, Array]]) -> list[bool]:
    """For pairs of one shape and dtype each, all on one GPU. The kernel answers into the host's memory."""
    first = pairs[0][0]
    driver = namespace(first).cuda
    with on_device(device_of(first)):
        pairs = [packed_alike(a, b) for a, b in pairs]
        memory = driver.alloc_pinned_memory(32 * len(pairs))
        table = np.frombuffer(memory, np.uint64, 4 * len(pairs)).reshape(-1, 4)
        table[:] = [(a.data.ptr, b.data.ptr, a.nbytes, 0) for a, b in pairs]
        most = ceil_div(4 * cuda.current_card().processors, len(pairs))
        team = min(most, max(a.nbytes for a, _ in pairs) // (16 * THREADS) + 1)
        kernel = kernel_named("differ", THREADS=THREADS)
        cuda.launch(kernel, team * len(pairs), THREADS, np.uint64(memory.ptr), np.int32(team))
        driver.get_current_stream().synchronize()
    return [bool(flag) for flag in table[:, 3].tolist()]


def packed_alike(a: Array, b: Array) -> tuple[Array, Array]:
    """In the order in which `b` lies, which seldom needs a copy."""
    if not b.flags.c_contiguous:
        order = memory_order(b)
        a, b = a.transpose(order), b.transpose(order)
    return packed(a), packed(b)
