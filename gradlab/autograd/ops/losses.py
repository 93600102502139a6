"""Losses, each as one op: an epsilon or a mean is applied in float32, however narrow the input."""

from typing import Any

from gradlab.autograd.checks import ShapeError, require_float, require_indices
from gradlab.autograd.function import Builtin
from gradlab.backend.devices import Array, namespace
from gradlab.backend.dtypes import is_float
from gradlab.kernels.activations import Activation, activate
from gradlab.kernels.cast import cast, widen
from gradlab.kernels.reductions import total

Gradients = tuple[Array | None, ...]
_SIGMOID, _SOFTPLUS = Activation("sigmoid"), Activation("softplus")


def _reduce(ctx: Any, losses: Array, reduction: str, count: Any) -> Array:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    ctx.divisor = count if reduction == "mean" else 1
    if reduction != "none":
        losses = total(losses, tuple(range(losses.ndim))).reshape(()) / ctx.divisor
    return namespace(losses).asarray(losses)


def _as_probabilities(op: str, p: Array) -> Array:
    """Reject logits, but allow values just outside [0, 1], which rounding and gradient checks produce."""
    xp = namespace(p)
    if (xp.abs(p - 0.5) > 0.625).any():
        raise ValueError(
            f"`{op}` needs probabilities, but got values from {float(p.min()):.3g} to {float(p.max()):.3g}. "
            "For logits, use nn.cross_entropy or nn.binary_cross_entropy_with_logits."
        )
    return xp.asarray(xp.clip(p, 0, 1))


class PairLoss(Builtin):
    """A loss for each element. `terms` and `slopes` take the upcast prediction and target."""

    terms: Any
    slopes: Any  # yields the derivative with respect to the prediction, and then to the target

    @classmethod
    def forward(
        cls,
        ctx: Any,
        x: Array,
        target: Array,
        weight: Array | None,
        *extras: Any,
        reduction: str,
        **options: Any,
    ) -> Array:
        require_float(cls.name, x)
        if target.shape != x.shape:
            raise ShapeError(
                f"`{cls.name}` got a prediction of shape {x.shape} and a target of shape {target.shape}. "
                "Give the target the prediction's shape."
            )
        wide = widen(x)
        target, ctx.weight, *rest = (
            a if a is None else cast(a, wide.dtype) for a in (target, weight, *extras)
        )
        ctx.save_for_backward(wide, target, *rest)
        ctx.options = options
        losses = cls.terms(namespace(x), *ctx.saved_tensors, **options)
        return cast(
            _reduce(ctx, losses if weight is None else losses * ctx.weight, reduction, x.size), x.dtype
        )

    @classmethod
    def backward(cls, ctx: Any, dy: Array) -> Gradients:
        scale = widen(dy) / ctx.divisor * (1 if ctx.weight is None else ctx.weight)
        slopes = cls.slopes(namespace(dy), *ctx.saved_tensors, **ctx.options)
        return tuple(scale * next(slopes) for _ in range(1 + ctx.needs_input_grad[1]))


class MSE(PairLoss):
    name = "mse_loss"

    @staticmethod
    def terms(xp: Any, x: Array, target: Array) -> Array:
        return xp.square(x - target)

    @staticmethod
    def slopes(xp: Any, x: Array, target: Array) -> Any:
        yield 2 * (x - target)
        yield 2 * (target - x)


class L1(PairLoss):
    name = "l1_loss"

    @staticmethod
    def terms(xp: Any, x: Array, target: Array) -> Array:
        return xp.abs(x - target)

    @staticmethod
    def slopes(xp: Any, x: Array, target: Array) -> Any:
        yield xp.sign(x - target)
        yield xp.sign(target - x)


class BinaryCrossEntropy(PairLoss):
    """With no epsilon it has PyTorch's guards: logarithms stop at -100, and p(1 - p) at 1e-12."""

    name = "binary_cross_entropy"

    @staticmethod
    def logs(xp: Any, p: Array, eps: float) -> tuple[Array, Array]:
        p = _as_probabilities("binary_cross_entropy", p)
        low = p < 0.5
        log_p = xp.where(low, xp.log(p + eps), xp.log1p((p - 1) + eps))
        log_q = xp.where(low, xp.log1p(eps - p), xp.log((1 - p) + eps))
        return xp.maximum(log_p, -100), xp.maximum(log_q, -100)

    @classmethod
    def terms(cls, xp: Any, p: Array, target: Array, eps: float) -> Array:
        log_p, log_q = cls.logs(xp, p, eps)
        return -target * log_p - (1 - target) * log_q

    @classmethod
    def slopes(cls, xp: Any, p: Array, target: Array, eps: float) -> Any:
        p = xp.clip(p, 0, 1)
        spread = (p + eps) * ((1 - p) + eps)
        yield ((p - target) + eps * (1 - 2 * target)) / (spread if eps else xp.maximum(spread, 1e-12))
        log_p, log_q = cls.logs(xp, p, eps)
        yield log_q - log_p


class BinaryCrossEntropyWithLogits(PairLoss):
    name = "binary_cross_entropy_with_logits"

    @staticmethod
    def both_ways(xp: Any, x: Array, activation: Activation, pos_weight: Array | None) -> tuple[Array, Array]:
        """Return the term for a target of 1, and the term for a target of 0."""
        positive = activate(xp.asarray(-x), activation)
        return positive if pos_weight is None else positive * pos_weight, activate(x, activation)

    @classmethod
    def terms(cls, xp: Any, x: Array, target: Array, pos_weight: Array | None) -> Array:
        positive, negative = cls.both_ways(xp, x, _SOFTPLUS, pos_weight)
        return target * positive + (1 - target) * negative

    @classmethod
    def slopes(cls, xp: Any, x: Array, target: Array, pos_weight: Array | None) -> Any:
        positive, negative = cls.both_ways(xp, x, _SIGMOID, pos_weight)
        yield (1 - target) * negative - target * positive
        positive, negative = cls.both_ways(xp, x, _SOFTPLUS, pos_weight)
        yield positive - negative


class ClassLoss(Builtin):
    """-Σ mass × log p over axis 1, where the mass comes from class indices or from probabilities."""

    log_probabilities: Any
    slope: Any  # the derivative with respect to the prediction

    @classmethod
    def forward(
        cls,
        ctx: Any,
        x: Array,
        target: Array,
        weight: Array | None,
        *,
        reduction: str,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        **options: Any,
    ) -> Array:
        require_float(cls.name, x)
        xp, wide, ctx.axis = namespace(x), widen(x), min(1, x.ndim - 1)
        rest = x.shape[: ctx.axis] + x.shape[ctx.axis + 1 :]
        if x.ndim == 0 or target.shape not in (x.shape, rest):
            raise ShapeError(
                f"`{cls.name}` got a prediction of shape {x.shape} and a target of shape {target.shape}. "
                f"Give class indices of shape {rest}, or probabilities in the prediction's shape."
            )
        classes = x.shape[ctx.axis]
        per_class = (classes, *[1] * (x.ndim - ctx.axis - 1))
        weight = 1 if weight is None else cast(weight, wide.dtype).reshape(per_class)
        if target.shape == x.shape:
            kept: Any = True
            mass, count = cast(target, wide.dtype), x.size // classes
        else:
            target = xp.expand_dims(target, ctx.axis)
            kept = None if is_float(target.dtype) else target != ignore_index
            require_indices(cls.name, "class indices", target if kept is None else target * kept, classes)
            mass = ((target == xp.arange(classes).reshape(per_class)) & kept).astype(wide.dtype)
            count = cast(total(mass * weight, tuple(range(x.ndim))), wide.dtype).reshape(())
        if label_smoothing:
            mass = (mass * (1 - label_smoothing) + label_smoothing / classes) * kept
        ctx.mass, ctx.target_slope = mass * weight, weight * (label_smoothing - 1)
        ctx.logs = cls.log_probabilities(ctx, wide, **options)
        # A class that is masked with -inf, and has no mass, costs nothing.
        masked = (ctx.mass == 0) & xp.isinf(ctx.logs)
        losses = -total(xp.where(masked, 0, ctx.mass * ctx.logs), (ctx.axis,)).reshape(rest)
        return cast(_reduce(ctx, losses, reduction, count), x.dtype)

    @classmethod
    def backward(cls, ctx: Any, dy: Array) -> Gradients:
        xp = namespace(dy)
        scale = widen(dy) / ctx.divisor
        scale = xp.expand_dims(scale, ctx.axis) if dy.ndim else scale
        dtarget = scale * ctx.target_slope * ctx.logs if ctx.needs_input_grad[1] else None
        return scale * cls.slope(ctx, xp), dtarget


class CrossEntropy(ClassLoss):
    """The most likely class is handled separately, so that a confident row's tiny loss stays accurate."""

    name = "cross_entropy"

    @staticmethod
    def log_probabilities(ctx: Any, x: Array) -> Array:
        xp, shifted = namespace(x), x - x.max(ctx.axis, keepdims=True)
        ctx.top = shifted == 0
        others = total(xp.where(ctx.top, 0, xp.exp(shifted)), (ctx.axis,))
        return shifted - xp.log1p(others + (ctx.top.sum(ctx.axis, keepdims=True) - 1)).astype(x.dtype)

    @staticmethod
    def slope(ctx: Any, xp: Any) -> Array:
        whole = total(ctx.mass, (ctx.axis,)).astype(ctx.mass.dtype)
        at_top = whole * xp.expm1(ctx.logs) + (whole - ctx.mass)
        return xp.where(ctx.top, at_top, whole * xp.exp(ctx.logs) - ctx.mass)


class CrossEntropyFromProbabilities(ClassLoss):
    name = "cross_entropy_from_probabilities"

    @classmethod
    def log_probabilities(cls, ctx: Any, p: Array, eps: float) -> Array:
        xp, p = namespace(p), _as_probabilities(cls.name, p)
        ctx.padded = p + eps
        return xp.where(p < 0.5, xp.log(ctx.padded), xp.log1p((p - 1) + eps))

    @staticmethod
    def slope(ctx: Any, xp: Any) -> Array:
        return xp.where(ctx.mass == 0, 0, -ctx.mass / ctx.padded)


class NegativeLogLikelihood(ClassLoss):
    name = "nll_loss"

    @staticmethod
    def log_probabilities(ctx: Any, x: Array) -> Array:
        return x

    @staticmethod
    def slope(ctx: Any, xp: Any) -> Array:
        return -ctx.mass
