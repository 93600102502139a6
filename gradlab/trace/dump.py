"""A bare list of tensors from another engine, as a recording."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradlab.backend.dtypes import bfloat16, float16, float32, is_float
from gradlab.trace.recording import RecordedCall, Recording
from gradlab.trace.summaries import summarised

# How far the order of the tensors can be trusted: guessed from names, as they were saved, or as they ran.
Order = Literal["guessed", "saved", "ran"]


@dataclass(repr=False)
class Dump(Recording):
    is_dump: bool = True
    order: Order = "saved"

    def append(self, name: str, array: np.ndarray, kind: str = "tensor", run: int = 0) -> None:
        """Add a tensor as a call's output, unless it is empty or holds no real numbers."""
        if array.size and (is_float(array.dtype) or array.dtype.kind in "iub"):
            number = self.add(*summarised(array, True, -1))
            self.calls.append(RecordedCall(name, kind, run, outputs={"output": number}))


def from_arrays(arrays: Mapping[str, np.ndarray], name: str, order: Order = "saved") -> Dump:
    native = {
        key: array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        for key, array in arrays.items()
    }
    floats = {key: array for key, array in native.items() if is_float(array.dtype) and array.size}
    if not floats:
        raise ValueError("It contains no floating-point tensor. Save the outputs of the model's layers.")
    dump = Dump(name, order=order)
    for key, array in (native | _before_upcast(floats)).items():
        dump.append(key, array)
    return dump


@np.errstate(all="ignore")
def _before_upcast(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The tensors that were upcast for saving, as by `.float()`, in the dtype that they were computed in.

    Most of the dump must fit that dtype. One tensor proves nothing: a float32 model's embeddings fit
    bfloat16 if its checkpoint was stored so. Nor need all fit: the inputs and the loss often stay float32.
    """
    telling = {name for name, array in arrays.items() if _shows_its_precision(array)}
    for dtype in (bfloat16, float16, float32):
        fitting = {
            name: narrow
            for name, array in arrays.items()
            if np.array_equal((narrow := array.astype(dtype)).astype(array.dtype), array, equal_nan=True)
        }
        if 2 * len(telling & fitting.keys()) > len(telling):
            return {
                name: narrow for name, narrow in fitting.items() if narrow.itemsize < arrays[name].itemsize
            }
    return {}


def _shows_its_precision(array: np.ndarray) -> bool:
    """Whether the values reveal their dtype. Masks, small integers and numbers such as 0.75 fit any dtype."""
    values = np.unique(array.flat[:: array.size // 4096 | 1].astype(np.float64))
    values = values[np.isfinite(values) & ((values % 1 != 0) | (abs(values) > 2048))]
    return int(np.count_nonzero(np.frexp(values)[0] * 32 % 1)) >= 3  # they need more than five bits
