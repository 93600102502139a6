"""What went wrong in one op, read from its values. Each function returns a sentence, or None."""

import math

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.backend.dtypes import float64, is_float, limits
from gradlab.judge import thresholds
from gradlab.judge.measure.tracing import TracedOp
from gradlab.judge.thresholds import LIMIT
from gradlab.kernels.layout import converted
from gradlab.stats.arrays import (
    compare_arrays,
    has_nan,
    in_place_of,
    is_finite,
    largest,
    number,
    position,
    relative_error,
    rms,
    wide,
)

SQUASHING = {"sigmoid", "tanh", "softmax", "erf"}
SUBTRACTING = {"sub", "add", "addcmul", "addcdiv", "lerp"}
_SUMMING = ("sum", "mean", "avg", "matmul", "mm", "dot", "embedding", "index_add", "scatter_add", "index_put")
_GROWING = {
    "exp",
    "exp2",
    "expm1",
    "mul",
    "add",
    "sub",
    "sum",
    "cosh",
    "sinh",
    "matmul",
    "mm",
    "bmm",
    "addmm",
}


def _at(array: Array, index: tuple[int, ...], shape: tuple[int, ...]) -> float | None:
    """An operand's element behind a result's, if the op works element by element."""
    try:
        return float(namespace(array).broadcast_to(wide(array), shape)[index])
    except ValueError:
        return None


def _values(traced: TracedOp) -> tuple[Array, Array] | None:
    result, exact = traced.result, traced.exact_result
    return None if result is None or exact is None or exact.shape != result.shape else (wide(result), exact)


def makes_nonfinite(traced: TracedOp) -> bool:
    """Inf from finite operands, or NaN from operands without one."""
    result = traced.result
    if result is None or is_finite(result):
        return False
    if has_nan(result):
        return not any(map(has_nan, traced.operands)) and not any(map(math.isnan, traced.op.scalars))
    return (
        bool(traced.operands)
        and all(map(is_finite, traced.operands))
        and all(map(math.isfinite, traced.op.scalars))
    )


def overflow(traced: TracedOp) -> str | None:
    result = traced.result
    if result is None:
        return None
    ceiling, dtype = limits(result.dtype).largest, result.dtype.name
    exact = traced.exact_result
    reached = 0.0 if exact is None else largest(exact)
    if (
        "clamp" in traced.op.name
        and traced.operands
        and largest(traced.operands[0]) > largest(result) > ceiling / 2
    ):
        return (
            f"{traced.label} cut {number(largest(traced.operands[0]))} down to fit {dtype}'s "
            f"{number(ceiling)}"
        )
    if is_finite(result) or not all(map(is_finite, traced.operands)):
        return None
    masked = reached > limits(float64).largest / 2  # the exact replay's own spelling of a mask
    if reached > ceiling * (1 - 2 * limits(result.dtype).roundoff) and not masked:
        return f"{traced.label} reached {number(reached)}, above {dtype}'s {number(ceiling)}"
    if (masked or (traced.op.name in _GROWING and not has_nan(result))) and traced.operands:
        operand = max(map(largest, traced.operands))
        return (
            f"{traced.label} was given {number(operand)}, and its result passed {dtype}'s {number(ceiling)}"
        )
    return None


def overflow_of_saved(traced: TracedOp) -> str | None:
    """A library op may keep more than its result for backward, as a norm keeps its inverse deviation."""
    exacts = traced.exact.op.results if traced.exact and traced.op.phase == "forward" else []
    for saved, exact in zip(traced.op.results[1:], exacts[1:], strict=False):
        if not is_finite(saved) and is_finite(exact) and largest(exact) > limits(saved.dtype).largest:
            return (
                f"{traced.label} keeps a statistic of {number(largest(exact))} for backward, "
                f"above {saved.dtype.name}'s {number(limits(saved.dtype).largest)}"
            )
    return None


def chooses_other_signs(traced: TracedOp) -> bool:
    """Eigenvectors and singular vectors are fixed only up to their signs."""
    exacts = traced.exact.op.results if traced.exact and traced.op.is_decomposition else []
    return any(
        relative_error(abs(wide(mine)), abs(wide(exact))) * LIMIT < relative_error(mine, exact)
        for mine, exact in zip(traced.op.results, exacts, strict=False)
        if is_float(mine.dtype) and mine.shape == exact.shape
    )


def singularity(traced: TracedOp) -> str:
    assert traced.result is not None
    result = wide(traced.result)
    xp = namespace(result)
    index = position(xp.isnan(result) if has_nan(result) else xp.isinf(result))
    given = (
        _at(operand, index, result.shape) for operand in traced.operands[traced.op.phase == "backward" :]
    )
    operands = " and ".join(dict.fromkeys(number(value) for value in given if value is not None))
    where = (f" at {list(index)}" if index else "") + (f", where it is given {operands}" if operands else "")
    return f"{traced.label} is {number(float(result[index]))}{where}"


def underflow(traced: TracedOp) -> str | None:
    if traced.result is None or (values := _values(traced)) is None:
        return None
    (result, exact), bounds = values, limits(traced.result.dtype)
    lost = (abs(exact) < bounds.smallest_normal) & (
        abs(result - exact) > thresholds.UNDERFLOWN * bounds.roundoff * abs(exact)
    )
    lost &= exact != 0
    if int(lost.sum()) < max(1, int(thresholds.STRAY_SHARE * lost.size)):
        return None
    index = position(abs(exact) * (lost & (result == 0) if bool((lost & (result == 0)).any()) else lost))
    return (
        f"{traced.label} should be {number(float(exact[index]))}, "
        f"below {traced.result.dtype.name}'s smallest normal "
        f"number, {number(bounds.smallest_normal)}, and became {number(float(result[index]))}"
    )


def saturation(traced: TracedOp, later: list[TracedOp]) -> str | None:
    if traced.result is None or (values := _values(traced)) is None:
        return None
    (result, exact), roundoff = values, limits(traced.result.dtype).roundoff
    gap = abs(1 - abs(exact))
    near = (gap > 0) & (gap < thresholds.NEAR_ONE * roundoff) & (result != exact)
    pinned = near & (abs(result) == 1)
    # Written by hand, a sigmoid shows itself when 1 − p comes out as zero.
    zeroed = traced.op.name in ("add", "div", "reciprocal") and any(
        it.op.name == "sub" and it.result is not None and bool((it.result == 0).any()) for it in later
    )
    if not (bool(near.any()) if traced.op.name in SQUASHING else bool(pinned.any()) and zeroed):
        return None
    index = position(gap * (pinned if bool(pinned.any()) else near))
    bound = 1 if exact[index] > 0 else -1
    return (
        f"{traced.label} comes within {number(float(gap[index]))} of {bound}, "
        f"and {traced.result.dtype.name} rounds that "
        f"to {float(result[index]):.8g}: the distance from {bound} is lost"
    )


def accumulation(traced: TracedOp, ops: list[TracedOp]) -> str | None:
    if traced.result is None:
        return None
    same = [
        it
        for it in ops
        if (it.site, it.op.name, it.op.phase) == (traced.site, traced.op.name, traced.op.phase)
    ]
    repeated = traced.op.name in ("add", "accumulate", "addcmul") and len(same) >= thresholds.MANY_TERMS
    last = same[-1] if repeated else traced
    summing = any(word in traced.op.name for word in _SUMMING) and traced.op.builtin
    summing &= not traced.op.is_fused_attention  # whose name has "dot" in it
    if not (repeated or summing) or (values := _values(last)) is None:
        return None
    result, exact = values
    roundoff = limits(traced.result.dtype).roundoff
    handed = max((relative_error(a, b) for a, b in _operand_pairs(traced)), default=0.0)
    if not repeated and relative_error(result, exact) < LIMIT * (roundoff + handed):
        return None
    index = position(namespace(result).nan_to_num(abs(result - exact)))
    how = f"adds {len(same):,} terms one by one" if repeated else "adds up its terms"
    return (
        f"{traced.label} {how} in {traced.result.dtype.name}, "
        f"and reaches {in_place_of(result[index], exact[index])}"
    )


def _operand_pairs(traced: TracedOp) -> list[tuple[Array, Array]]:
    exact = traced.exact.operands if traced.exact else []
    return [(a, b) for a, b in zip(traced.operands, exact, strict=False) if a.shape == b.shape]


def _cancelling(traced: TracedOp) -> Array | None:
    """The elements of a subtraction in which at least four bits cancel, in exact arithmetic too."""
    if traced.op.name not in SUBTRACTING or not traced.operands or (values := _values(traced)) is None:
        return None
    exact = values[1]
    firsts = [traced.operands[0], *(traced.exact.operands[:1] if traced.exact else ())]
    sizes = [abs(wide(it, device_of(exact))) for it in firsts]
    if any(_at(size, (0,) * exact.ndim, exact.shape) is None for size in sizes):
        return None
    return namespace(exact).minimum(sizes[0], sizes[-1]) > thresholds.CANCELLED * abs(exact)


def cancelled_share(traced: TracedOp, roundoff: float) -> float:
    """The share of its elements that cancel, and are left with an error."""
    if (cancelling := _cancelling(traced)) is None or (values := _values(traced)) is None:
        return 0.0
    result, exact = values
    return float((cancelling & (abs(result - exact) > roundoff * abs(exact))).mean())


def shrinks(traced: TracedOp) -> bool:
    return (
        traced.result is not None
        and bool(traced.operands)
        and thresholds.CANCELLED * rms(traced.result) < rms(traced.operands[0])
    )


def cancellation(traced: TracedOp) -> str:
    values = _values(traced)
    assert values is not None and traced.result is not None
    result, exact = values
    xp, size = namespace(result), abs(wide(traced.operands[0], device_of(result)))
    errors = xp.nan_to_num(abs(result - exact) / (abs(exact) + 1e-3 * rms(exact)))
    index = position(errors * _cancelling(traced))
    return (
        f"{traced.label} subtracts nearly equal numbers of about "
        f"{number(_at(size, index, result.shape) or 0.0)}: "
        f"{traced.result.dtype.name} leaves {in_place_of(result[index], exact[index])}"
    )


def precision_loss(traced: TracedOp) -> str | None:
    if traced.result is None or (values := _values(traced)) is None:
        return None
    result, exact = values
    errors = namespace(result).nan_to_num(abs(result - exact))
    rounded = errors * (wide(converted(exact, None, traced.result.dtype)) == result)
    if not bool(rounded.any()):  # its operands were rounded already
        index = position(errors)
        return (
            f"{traced.label} gives {in_place_of(result[index], exact[index])} in {traced.result.dtype.name}"
        )
    index = position(rounded)
    return (
        f"{traced.label} stores {float(exact[index]):.9g} in {traced.result.dtype.name}, "
        f"as {float(result[index]):.9g}"
    )


def only_vanishes(traced: TracedOp, roundoff: float) -> bool:
    """A library op whose result is tiny beside its operands, and wrong only by their rounding.

    The loss of a confident classifier is one, and so is a gradient that is zero in exact arithmetic.
    """
    if not traced.op.builtin or not traced.exact or (traced.written and traced.op.name in SUBTRACTING):
        return False
    scale = max(map(rms, traced.operands), default=0.0)
    pairs = [
        compare_arrays(result, exact)
        for result, exact in zip(traced.op.results, traced.exact.op.results, strict=False)
        if is_float(result.dtype) and result.shape == exact.shape
    ]
    return all(
        not pair.disagreements and pair.error_rms <= LIMIT * roundoff * max(scale, pair.rms) for pair in pairs
    )


def picks_others(traced: TracedOp) -> str | None:
    """An op that selects, such as a pool or a sort, gives the places of what it took."""
    exacts = traced.exact.op.results if traced.exact and traced.op.builtin and traced.operands else []
    for mine, exact in zip(traced.op.results, exacts, strict=False):
        places = mine.dtype.kind == "i" and mine.shape == exact.shape
        if places and (others := int((converted(exact, device_of(mine), None) != mine).sum())):
            return (
                f"in {traced.operands[0].dtype.name}, {traced.label} picks other elements than in "
                f"float64, for {others:,} of {mine.size:,} places"
            )
    return None
