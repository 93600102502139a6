"""Note what a layer's ops do, without keeping their values."""

import math

from gradlab.backend.devices import device_of
from gradlab.backend.dtypes import float16, float64, is_float, limits
from gradlab.engines.layout import copy_of
from gradlab.engines.protocol import Op, OpNote, Survey

LOWEST_HALF = -limits(float16).largest
_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "linear"}


def note(survey: Survey, op: Op, keep_draws: bool) -> None:
    dtypes = tuple(result.dtype for result in op.results if is_float(result.dtype))
    read = _host_read(op)
    terms = op.operands[0].size if read else longest_sum(op)
    survey.ops.append(OpNote(op.name, op.phase, dtypes, terms, op.builtin, read))
    survey.scalars.update(op.scalars)
    if op.random and keep_draws:
        survey.draws += map(copy_of, op.results[:1])
        survey.hidden_draws |= not op.results


def stand_in_masks(survey: Survey) -> dict[float, float]:
    """Float16's lowest number is a weak mask in fused attention. An exact replay must use it too."""
    names = [op.name for op in survey.ops if "attention" in op.name] if LOWEST_HALF in survey.scalars else []
    masks = [-limits(float64).largest] if names else []
    if any("cudnn" in name for name in names):  # for which PyTorch turns boolean masks into that number
        masks.append(-math.inf)
    return dict.fromkeys(masks, LOWEST_HALF)


def sorts(survey: Survey) -> bool:
    return any(op.name in ("sort", "topk", "kthvalue", "median", "mode") for op in survey.ops)


def is_product(op: Op | OpNote) -> bool:
    """Whether the op is one that a GPU may run in TF32."""
    return op.name in _PRODUCTS or any(word in op.name for word in ("conv", "attention", "rnn"))


def longest_sum(op: Op) -> int:
    """How many terms the op may add up for one element, judged from the shapes."""
    operands = [array for array in op.operands if is_float(array.dtype) and array.size]
    results = [array for array in op.results if is_float(array.dtype) and array.size]
    if op.view or not operands or not results:
        return 1
    terms = max(array.size for array in operands) // min(array.size for array in results)
    if op.name == "cumsum" or "softmax" in op.name or "norm" in op.name:
        terms = max(terms, *operands[0].shape, 1)
    if is_product(op):
        terms = max(terms, *(length for array in operands for length in (*array.shape, 1)))
    if "conv" in op.name:
        kernels = [array for array in operands if array.ndim > 2]
        lengths = [math.prod(kernels[-1].shape[1:])] if kernels else []
        if op.phase == "backward":
            lengths += [array.size // array.shape[1] for array in kernels]
        terms = max([terms, *lengths])
    return max(terms, 1)


def _host_read(op: Op) -> str | None:
    if not op.operands:
        return None
    source = device_of(op.operands[0])
    leaves_gpu = op.name == "to_device" and source != "cpu" and any(device_of(r) == "cpu" for r in op.results)
    return source if leaves_gpu or op.name in ("item", "numpy") else None
