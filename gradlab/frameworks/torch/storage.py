"""Layers that save memory with `storage.resize_(0)`, as reversible blocks and hand-written sharding do.

A comparison holds arrays that point into a layer's tensors, and reading one after its memory was freed would
crash the process. So in a run a storage keeps its memory when it is asked to shrink. When it is asked to grow
again, the part that PyTorch would leave uninitialised is filled with NaN.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch

from gradlab.backend.torch_bridge import lazy_copy
from gradlab.frameworks.redirect import original, redirected

_REQUESTED_SIZE = "_gradlab_requested_size"
_EARLIER = "_gradlab_earlier_allocations"
_NAN_BYTE = 0xFF  # repeated, it is a NaN in every float type


def keeping_memory() -> AbstractContextManager[Any]:
    return redirected({(torch.UntypedStorage, "resize_"): _resize})


def keep_allocation(storage: torch.UntypedStorage) -> None:
    """Call before a storage grows, so that arrays into its present memory stay valid."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    vars(storage).setdefault(_EARLIER, []).append(lazy_copy(whole))
    storage.data_ptr()  # the storage takes a new allocation, and leaves the present one to the lazy copy


def _resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    previous = vars(storage).get(_REQUESTED_SIZE, storage.nbytes())
    if size > storage.nbytes():
        keep_allocation(storage)
        original(torch.UntypedStorage, "resize_")(storage, size)
    if size > previous:
        with torch._C._DisableTorchDispatch():
            storage[previous:size].fill_(_NAN_BYTE)
    vars(storage)[_REQUESTED_SIZE] = size
    return storage
