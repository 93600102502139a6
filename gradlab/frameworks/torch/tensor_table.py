"""Read or copy many GPU tensors in one launch.

PyTorch's `_foreach` ops take the host about 3 µs for each tensor, which a short training step cannot spare.
"""

from functools import lru_cache
from itertools import filterfalse, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from gradlab.backend.devices import on_device
from gradlab.backend.torch_bridge import PLAIN, shares_memory
from gradlab.kernels.gpu import kernel_named
from gradlab.kernels.launcher import Launcher
from gradlab.kernels.routines import Launch, Routine

SETTINGS = {"THREADS": 256, "SPAN": 1 << 16}
_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float64: 3}  # as in tensor_table.cuh
_ARGUMENTS = {"sum_squares": "table count sums", "copy_unless": "table count flat back flag"}
_is_contiguous = torch.Tensor.is_contiguous
_form = attrgetter("nbytes", "dtype")


class _Layout:
    """Everything in the table except the addresses, which may change at every step."""

    def __init__(self, forms: tuple[Any, ...], index: int) -> None:
        self.device, sizes = torch.device("cuda", index), np.array([size for size, _ in forms], np.int64)
        self.offsets = np.cumsum([0, *(sizes + -sizes % 16)])
        self.blocks = np.cumsum([0, *-(-sizes // SETTINGS["SPAN"])])
        types = [_TYPES.get(dtype, len(_TYPES)) for _, dtype in forms]
        self.all_floats = max(types) < len(_TYPES)
        self._rows = np.stack([sizes, sizes, self.offsets[:-1], self.blocks[:-1], types], 1)
        self.rows_at, self.launcher = lru_cache(4)(self._rows_at), lru_cache(self._launcher)

    def _rows_at(self, addresses: tuple[int, ...], stream: int) -> torch.Tensor:
        self._rows[:, 0] = addresses
        return torch.from_numpy(self._rows).pin_memory().to(self.device, non_blocking=True)

    def _launcher(self, name: str) -> Launcher:
        arguments = tuple(_ARGUMENTS[name].split())
        launch = Launch(kernel_named(name, **SETTINGS), int(self.blocks[-1]), SETTINGS["THREADS"], arguments)
        with on_device(str(self.device)):
            return Launcher(Routine((launch,)), _ARGUMENTS[name])


_layout = lru_cache(64)(_Layout)


@lru_cache(1024)
def _is_dense(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    expected = 1
    for stride, size in sorted(pair for pair in zip(strides, shape, strict=True) if pair[1] > 1):
        if stride != expected:
            return False
        expected *= size
    return True


class TensorTable:
    """It holds addresses, so it must be used before any of its tensors is freed."""

    def __init__(self, layout: _Layout, addresses: tuple[int, ...]) -> None:
        self._layout, self._count = layout, len(addresses)
        self._stream = torch._C._cuda_getCurrentRawStream(layout.device.index)
        self._rows = layout.rows_at(addresses, self._stream)
        self.all_floats, self.offsets, self.blocks = layout.all_floats, layout.offsets, layout.blocks

    @classmethod
    def of(cls, tensors: list[torch.Tensor]) -> "TensorTable | None":
        """None unless all are plain, dense tensors on one GPU that gradlab's kernels can use."""
        if not (tensors and tensors[0].is_cuda and shares_memory(tensors[0])):
            return None
        if not set(map(type, tensors)).issubset(PLAIN):
            return None
        try:
            addresses = tuple(map(torch.Tensor.data_ptr, tensors))
        except RuntimeError:  # a sparse tensor
            return None
        indices, strided = set(map(torch.Tensor.get_device, tensors)), filterfalse(_is_contiguous, tensors)
        if len(indices) > 1 or not all(_is_dense(tensor.shape, tensor.stride()) for tensor in strided):
            return None
        layout = _layout(tuple(map(_form, tensors)), indices.pop())
        return cls(layout, addresses) if layout.blocks[-1] else None

    def _launch(self, name: str, *arguments: int) -> None:
        self._layout.launcher(name)(self._stream, 0, self._rows.data_ptr(), self._count, *arguments)

    def squares(self) -> torch.Tensor:
        """Return a sum of squares for each block. `blocks` gives each tensor's first block."""
        sums = self._rows.new_empty(int(self.blocks[-1]), dtype=torch.float64)
        self._launch("sum_squares", sums.data_ptr())
        return sums

    def save(self) -> torch.Tensor:
        """Return a copy of all the tensors' bytes. `offsets` gives each tensor's start."""
        flat = self._rows.new_empty(int(self.offsets[-1]), dtype=torch.uint8)
        self._launch("copy_unless", flat.data_ptr(), False, 0)
        return flat

    def unpack(self, flat: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
        """Unpack the first tensors from a result of `save`.

        One that has since been resized in place is skipped.
        """
        return [
            flat[start:end].view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).clone()
            if 0 <= end - start - tensor.nbytes < 16
            else tensor.detach()
            for tensor, (start, end) in zip(like, pairwise(self.offsets.tolist()), strict=False)
        ]

    def restore_unless_finite(self, flat: torch.Tensor, flag: torch.Tensor) -> None:
        """The GPU reads `flag`, a float64 scalar, so the host does not wait."""
        self._launch("copy_unless", flat.data_ptr(), True, flag.data_ptr())
