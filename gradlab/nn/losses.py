"""Losses as functions and as layers. The result has the prediction's dtype, whatever the target's."""

from collections.abc import Callable
from typing import Any, ClassVar

from gradlab.autograd import Tensor, tensor
from gradlab.autograd.function import unwrap
from gradlab.autograd.ops import losses
from gradlab.backend.devices import device_of, is_array
from gradlab.nn.arguments import one_of, within
from gradlab.nn.module import Module


def _apply(op: Any, x: Tensor, target: Any, *weights: Any, **options: Any) -> Tensor:
    if target is None:
        raise TypeError(f"{op.name} needs a target.")
    if not is_array(unwrap(x)):
        raise TypeError(f"{op.name} needs a gradlab tensor, not {type(x).__module__}.{type(x).__name__}.")
    others = (
        value if value is None or is_array(unwrap(value)) else tensor(value, device=device_of(unwrap(x)))
        for value in (target, *weights)
    )
    return op.apply(x, *others, **options)


def mse_loss(input: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    return _apply(losses.MSE, input, target, None, reduction=reduction)


def l1_loss(input: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    return _apply(losses.L1, input, target, None, reduction=reduction)


def binary_cross_entropy(
    input: Tensor, target: Any, weight: Any = None, *, reduction: str = "mean", eps: float = 0.0
) -> Tensor:
    """From probabilities. `eps` is added inside both logarithms."""
    return _apply(
        losses.BinaryCrossEntropy, input, target, weight, reduction=reduction, eps=within("eps", eps, 0)
    )


def binary_cross_entropy_with_logits(
    input: Tensor, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Tensor:
    return _apply(losses.BinaryCrossEntropyWithLogits, input, target, weight, pos_weight, reduction=reduction)


def cross_entropy(
    input: Tensor,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """From logits of shape (N, C, ...). The target is class indices, or probabilities in that shape."""
    options = {
        "ignore_index": ignore_index,
        "label_smoothing": within("label_smoothing", label_smoothing, 0, 1),
    }
    return _apply(losses.CrossEntropy, input, target, weight, reduction=reduction, **options)


def cross_entropy_from_probabilities(
    input: Tensor,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    eps: float = 0.0,
) -> Tensor:
    """For a model that ends in a softmax. `eps` is added inside the logarithm."""
    options = {"ignore_index": ignore_index, "eps": within("eps", eps, 0)}
    return _apply(losses.CrossEntropyFromProbabilities, input, target, weight, reduction=reduction, **options)


def nll_loss(
    input: Tensor, target: Any, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """From log-probabilities."""
    return _apply(
        losses.NegativeLogLikelihood, input, target, weight, ignore_index=ignore_index, reduction=reduction
    )


class _Loss(Module):
    function: ClassVar[Callable[..., Tensor]]

    def __init__(self, reduction: str, **options: Any) -> None:
        super().__init__()
        self.reduction = one_of("reduction", reduction, ("mean", "sum", "none"))
        self._options = ("reduction", *options)
        for name, value in options.items():
            (self.register_buffer if name.endswith("weight") else self.__setattr__)(name, value)

    def forward(self, input: Tensor, target: Any) -> Tensor:
        return type(self).function(input, target, **{name: getattr(self, name) for name in self._options})


class MSELoss(_Loss):
    function = mse_loss

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction)


class L1Loss(_Loss):
    function = l1_loss

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction)


class BCELoss(_Loss):
    function = binary_cross_entropy

    def __init__(self, weight: Any = None, *, reduction: str = "mean", eps: float = 0.0) -> None:
        super().__init__(reduction, weight=weight, eps=eps)


class BCEWithLogitsLoss(_Loss):
    function = binary_cross_entropy_with_logits

    def __init__(self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(reduction, weight=weight, pos_weight=pos_weight)


class CrossEntropyLoss(_Loss):
    function = cross_entropy

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction, weight=weight, ignore_index=ignore_index, label_smoothing=label_smoothing)


class NLLLoss(_Loss):
    function = nll_loss

    def __init__(self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(reduction, weight=weight, ignore_index=ignore_index)
