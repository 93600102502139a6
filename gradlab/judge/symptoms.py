"""What went wrong in one op, read from its values. Most functions return a sentence, or None.

Most also need the op's exact result, and return None if there is none.
"""

import math

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.backend.dtypes import float64, limits
from gradlab.judge import thresholds
from gradlab.judge.measure.tracing import TracedOp
from gradlab.judge.thresholds import LIMIT
from gradlab.kernels.layout import converted
from gradlab.stats.arrays import has_nan, in_place_of, is_finite, largest, number, position, rms, wide

SQUASHING = {"sigmoid", "tanh", "softmax", "erf"}
SUBTRACTING = {"sub", "add", "addcmul", "addcdiv", "lerp"}
_SUMMING = ("sum", "mean", "avg", "matmul", "mm", "dot", "embedding", "index_add", "scatter_add", "index_put")
_GROWING = {"exp", "exp2", "expm1", "mul", "add", "sub", "sum", "cosh", "sinh"}


def aligned(operand: Array, result: Array) -> Array | None:
    """An operand in the result's shape, if the op works element by element."""
    try:
        return namespace(result).broadcast_to(wide(operand, device_of(result)), result.shape)
    except ValueError:
        return None


def _worst(traced: TracedOp, weights: Array = 1.0) -> str:
    """The element with the largest weighted error, as "1.5 instead of 1.4"."""
    result, exact = wide(traced.result), traced.exact_result
    index = position(namespace(result).nan_to_num(abs(result - exact) * weights))
    return in_place_of(result[index], exact[index])


def makes_nonfinite(traced: TracedOp) -> bool:
    """Whether it makes Inf from finite operands, or NaN from operands without one."""
    operands, scalars = traced.operands, traced.op.scalars
    if is_finite(traced.result):
        return False
    if has_nan(traced.result):
        is_filled = traced.op.phase == "forward"  # with a NaN that marks missing values
        return not any(map(has_nan, operands)) and not (is_filled and any(map(math.isnan, scalars)))
    return bool(operands) and all(map(is_finite, operands)) and all(map(math.isfinite, scalars))


def overflow(traced: TracedOp) -> str | None:
    result, bounds = traced.result, limits(traced.result.dtype)
    ceiling, given = (
        f"the {result.dtype} maximum of {number(bounds.largest)}",
        max(map(largest, traced.operands), default=0),
    )
    if "clamp" in traced.op.name and given > largest(result) > bounds.largest / 2:
        return f"{traced.label} clamped {number(given)} to stay below {ceiling}"
    if is_finite(result) or not all(map(is_finite, traced.operands)):
        return None
    reached = 0.0 if (exact := traced.exact_result) is None else largest(exact)
    masked = reached > limits(float64).largest / 2  # the exact replay's own mask value
    if reached > bounds.largest * (1 - 2 * bounds.roundoff) and not masked:
        return f"{traced.label} reached {number(reached)}, above {ceiling}"
    grows = (traced.op.name in _GROWING or traced.op.is_product) and not has_nan(result)
    if traced.operands and (masked or grows):
        return f"{traced.label} received {number(given)}, and its result exceeded {ceiling}"
    return None


def overflow_of_saved(traced: TracedOp) -> str | None:
    """A library op may keep more than its result for backward, as a norm keeps its inverse deviation."""
    exacts = traced.exact.op.results if traced.exact and traced.op.phase == "forward" else []
    for saved, exact in zip(traced.op.results[1:], exacts[1:], strict=False):
        if not is_finite(saved) and is_finite(exact) and largest(exact) > limits(saved.dtype).largest:
            return (
                f"{traced.label} saves a statistic of {number(largest(exact))} for backward, "
                f"above the {saved.dtype} maximum of {number(limits(saved.dtype).largest)}"
            )
    return None


def underflow(traced: TracedOp) -> str | None:
    if (exact := traced.exact_result) is None:
        return None
    result, bounds = wide(traced.result), limits(traced.result.dtype)
    lost = (abs(exact) < bounds.smallest_normal) & (exact != 0)
    lost &= abs(result - exact) > thresholds.UNDERFLOWN * bounds.roundoff * abs(exact)
    if int(lost.sum()) < max(1, int(thresholds.STRAY_SHARE * lost.size)):
        return None
    flushed = lost & (result == 0)
    index = position(abs(exact) * (flushed if flushed.any() else lost))
    return (
        f"{traced.label} should be {number(float(exact[index]))}, below {traced.result.dtype}'s smallest "
        f"normal number, {number(bounds.smallest_normal)}, and became {number(float(result[index]))}"
    )


def saturation(traced: TracedOp, later: list[TracedOp]) -> str | None:
    if (exact := traced.exact_result) is None:
        return None
    result, gap = wide(traced.result), abs(1 - abs(exact))
    near = (gap > 0) & (gap < thresholds.NEAR_ONE * limits(traced.result.dtype).roundoff) & (result != exact)
    pinned = near & (abs(result) == 1)
    # A sigmoid that is written out by hand is recognised when 1 − p comes out as zero.
    by_hand = traced.op.name in ("add", "div", "reciprocal") and pinned.any()
    zeroed = by_hand and any(after.op.name == "sub" and (after.result == 0).any() for after in later)
    if not (zeroed or (traced.op.name in SQUASHING and near.any())):
        return None
    index = position(gap * (pinned if pinned.any() else near))
    bound = 1 if exact[index] > 0 else -1
    return (
        f"{traced.label} comes within {number(float(gap[index]))} of {bound}, and {traced.result.dtype} "
        f"rounds that to {float(result[index]):.8g}: the distance from {bound} is lost"
    )


def accumulation(traced: TracedOp, ops: list[TracedOp]) -> str | None:
    op, dtype = traced.op, traced.result.dtype
    same = [
        other
        for other in ops
        if (other.site, other.op.name, other.op.phase) == (traced.site, op.name, op.phase)
    ]
    if op.name in ("add", "accumulate", "addcmul") and len(same) >= thresholds.MANY_TERMS:
        how, last = f"adds {len(same):,} terms one by one", same[-1]
    elif any(word in op.name for word in _SUMMING) and not op.is_fused_attention:
        how, last = "adds up its terms", traced
        if traced.error < LIMIT * (limits(dtype).roundoff + traced.operand_error):
            return None
    else:
        return None
    return (
        None
        if last.exact_result is None
        else f"{traced.label} {how} in {dtype}, and the sum is {_worst(last)}"
    )


def cancellation(traced: TracedOp, roundoff: float) -> tuple[float, str] | None:
    """The share of a subtraction's elements that lose four bits or more, and the sentence."""
    if traced.op.name not in SUBTRACTING or not traced.operands or (exact := traced.exact_result) is None:
        return None
    if traced.operand_error > max(LIMIT * roundoff, traced.error / thresholds.CANCELLED):
        return None  # its operands were wrong already
    firsts = [traced.operands[0], *(traced.exact.operands[:1] if traced.exact else ())]
    first, exact_first = aligned(firsts[0], exact), aligned(firsts[-1], exact)
    if first is None or exact_first is None:
        return None
    xp, errors = namespace(exact), abs(wide(traced.result) - exact)
    cancels = xp.minimum(abs(first), abs(exact_first)) > thresholds.CANCELLED * abs(exact)
    if not (share := float((cancels & (errors > roundoff * abs(exact))).mean())):
        return None
    weights = cancels / (abs(exact) + 1e-3 * rms(exact))
    size = number(abs(float(first[position(xp.nan_to_num(errors * weights))])))
    left = f"in {traced.result.dtype} the difference is {_worst(traced, weights)}"
    return share, f"{traced.label} subtracts nearly equal numbers of about {size}: {left}"


def precision_loss(traced: TracedOp) -> str | None:
    if (exact := traced.exact_result) is None:
        return None
    result, dtype = wide(traced.result), traced.result.dtype
    rounded = namespace(result).nan_to_num(abs(result - exact)) * (
        wide(converted(exact, None, dtype)) == result
    )
    if not rounded.any():  # its operands were rounded already
        return f"{traced.label} gives {_worst(traced)} in {dtype}"
    index = position(rounded)
    return f"{traced.label} rounds {float(exact[index]):.9g} to {float(result[index]):.9g} in {dtype}"


def picks_others(traced: TracedOp) -> str | None:
    """An op that selects, such as a pool or a sort, also returns the indices of what it took."""
    exacts = traced.exact.op.results if traced.exact and traced.operands else []
    for indices, exact in zip(traced.op.results, exacts, strict=False):
        comparable = indices.dtype.kind == "i" and indices.shape == exact.shape
        if comparable and (others := int((converted(exact, device_of(indices), None) != indices).sum())):
            return (
                f"in {traced.operands[0].dtype}, {traced.label} selects different elements than in float64, "
                f"at {others:,} of {indices.size:,} positions"
            )
    return None
