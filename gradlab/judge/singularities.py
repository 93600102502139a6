"""Why an op gives NaN or Inf at any precision, and the fix that suits that reason."""

import math

from gradlab.backend.devices import namespace
from gradlab.judge.measure.tracing import TracedOp
from gradlab.judge.symptoms import aligned
from gradlab.stats.arrays import has_nan, is_finite, number, position, wide

_NEED_POSITIVE = {"sqrt", "rsqrt", "log", "log2", "log10", "pow"}
_DOMAINS = {"acos": "[-1, 1]", "asin": "[-1, 1]", "atanh": "(-1, 1)", "log1p": "(-1, Inf)", "logit": "(0, 1)"}
_BEFORE = "Masking the result afterwards can still leave NaN in the gradient."


def explain(traced: TracedOp) -> tuple[str, str]:
    """The evidence, without a full stop, and the fix."""
    result, xp = wide(traced.result), namespace(traced.result)
    index = position(xp.isnan(result) if has_nan(result) else xp.isinf(result))
    operands = (aligned(operand, result) for operand in traced.operands[traced.op.phase == "backward" :])
    given = [float(operand[index]) for operand in operands if operand is not None]
    seen = f"{traced.label} is {number(float(result[index]))}" + f" at {list(index)}" * bool(index)
    values = list(dict.fromkeys(map(number, given)))
    where = f", where its input{'s are' if values[1:] else ' is'} {' and '.join(values)}" * bool(values)
    name = traced.op.name if traced.op.phase == "forward" else ""
    if _ignores_every_target(traced):
        return (
            f"{seen}, because every target is ignored or has zero weight, so the mean is 0 / 0",
            "Check the labels and `ignore_index`. If such batches are expected, skip them, or use "
            '`reduction="sum"` and divide by `max(count, 1)`.',
        )
    if name and has_nan(result) and _has_masked_row(traced):
        return (
            f"{seen}, because every score in that row is -Inf: the row is completely masked",
            "Leave at least one position of each row unmasked, such as the diagonal, or mask with "
            "`torch.finfo(dtype).min` instead of -Inf.",
        )
    if name in _NEED_POSITIVE and given and given[0] < 0:
        return (
            f"{seen}, because its input there is negative ({number(given[0])})",
            "Find out why the input is negative. If negative values are expected, clamp them to a small "
            f"positive number before this op. {_BEFORE}",
        )
    if name in _DOMAINS:
        return seen + where, f"Clamp the input of this op to lie strictly inside {_DOMAINS[name]}."
    if name in ("mean", "var", "std", "var_mean", "std_mean") and all(map(is_finite, traced.operands)):
        return (
            f"{seen}, because it reduces over too few elements",
            "Handle this case separately. A mean needs one element, and an unbiased variance needs two.",
        )
    if not all(map(math.isfinite, given)):
        return seen + where, f"Replace the infinite values before this op. {_BEFORE}"
    if 0 in given:
        return seen + where, (
            "Keep that value away from 0: clamp it, or add an epsilon. Put the epsilon inside a square root "
            f"or logarithm, as in `(x + eps).sqrt()`. {_BEFORE}"
        )
    return seen + where, f"Clamp or replace the inputs at which this op has no finite result. {_BEFORE}"


def _ignores_every_target(traced: TracedOp) -> bool:
    """PyTorch's `nll_loss` also returns the total weight of its targets."""
    op = traced.op
    is_loss = op.name.startswith("nll_loss") and op.phase == "forward"
    return is_loss and len(op.results) == 2 and not wide(op.results[1]).any()


def _has_masked_row(traced: TracedOp) -> bool:
    """Whether a softmax is NaN in a row whose scores, or whose attention mask, are all −Inf."""
    if traced.op.is_fused_attention:
        return any(bool((wide(mask) == -math.inf).all(-1).any()) for mask in traced.operands[3:4])
    if "softmax" not in traced.op.name or not traced.operands:
        return False
    scores, result = wide(traced.operands[0]), wide(traced.result)
    return scores.shape == result.shape and bool((scores[result != result] == -math.inf).all())
