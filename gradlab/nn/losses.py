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
    """Return the squared error between `input` and `target`, which must have the same shape.

    Args:
        reduction: "mean" or "sum" for one number, or "none" for the individual losses.

    Example:
        >>> nn.mse_loss(gl.tensor([1.0, 3.0]), [1.0, 1.0])
        tensor(2., dtype=float32)
    """
    return _apply(losses.MSE, input, target, None, reduction=reduction)


def l1_loss(input: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    """Return the absolute error between `input` and `target`, which must have the same shape.

    Args:
        reduction: "mean" or "sum" for one number, or "none" for the individual losses.

    Example:
        >>> nn.l1_loss(gl.tensor([1.0, 3.0]), [1.0, 1.0])
        tensor(1., dtype=float32)
    """
    return _apply(losses.L1, input, target, None, reduction=reduction)


def binary_cross_entropy(
    input: Tensor, target: Any, weight: Any = None, *, reduction: str = "mean", eps: float = 0.0
) -> Tensor:
    """Return the binary cross-entropy of probabilities.

    Args:
        input: Probabilities, from 0 to 1.
        target: The correct values, in the shape of `input`.
        weight: A factor for each element's loss. It is broadcast.
        reduction: "mean" or "sum" for one number, or "none" for the individual losses.
        eps: Added inside the logarithms, in at least float32.

    Example:
        >>> nn.binary_cross_entropy(gl.tensor([0.5]), [1.0])
        tensor(0.6931, dtype=float32)
    """
    return _apply(
        losses.BinaryCrossEntropy, input, target, weight, reduction=reduction, eps=within("eps", eps, 0)
    )


def binary_cross_entropy_with_logits(
    input: Tensor, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Tensor:
    """Return the binary cross-entropy of `sigmoid(input)`, computed in a numerically stable way.

    Args:
        input: Logits.
        target: The correct values, in the shape of `input`.
        weight: A factor for each element's loss. It is broadcast.
        reduction: "mean" or "sum" for one number, or "none" for the individual losses.
        pos_weight: A factor for the loss of positive targets. It is broadcast.

    Example:
        >>> nn.binary_cross_entropy_with_logits(gl.tensor([0.0]), [1.0])
        tensor(0.6931, dtype=float32)
    """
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
    """Return the cross-entropy of `softmax(input)`, computed in a numerically stable way.

    Args:
        input: Logits of shape (N, C, ...).
        target: Class indices of shape (N, ...), or probabilities in the shape of `input`.
        weight: A factor for each of the C classes.
        ignore_index: A target index that adds nothing to the loss.
        reduction: "mean" or "sum" for one number, or "none" for the individual losses.
        label_smoothing: The share of the target's probability that is spread evenly over all classes.

    Example:
        >>> nn.cross_entropy(gl.zeros(1, 2), [0])
        tensor(0.6931, dtype=float32)
    """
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
    """Return the cross-entropy for a model that already ends in a softmax.

    Args:
        input: Probabilities of shape (N, C, ...).
        target: Class indices of shape (N, ...), or probabilities in the shape of `input`.
        weight: A factor for each of the C classes.
        ignore_index: A target index that adds nothing to the loss.
        reduction: "mean" or "sum" for one number, or "none" for the individual losses.
        eps: Added inside the logarithm, in at least float32.

    Example:
        >>> nn.cross_entropy_from_probabilities(gl.tensor([[0.5, 0.5]]), [0])
        tensor(0.6931, dtype=float32)
    """
    options = {"ignore_index": ignore_index, "eps": within("eps", eps, 0)}
    return _apply(losses.CrossEntropyFromProbabilities, input, target, weight, reduction=reduction, **options)


def nll_loss(
    input: Tensor, target: Any, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Return the negative log-likelihood of the target.

    Args:
        input: Log-probabilities of shape (N, C, ...), as from `log_softmax`.
        target: Class indices of shape (N, ...), or probabilities in the shape of `input`.
        weight: A factor for each of the C classes.
        ignore_index: A target index that adds nothing to the loss.
        reduction: "mean" or "sum" for one number, or "none" for the individual losses.

    Example:
        >>> nn.nll_loss(gl.tensor([[-0.5, -1.0]]), [0])
        tensor(0.5, dtype=float32)
    """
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
    """The squared error, as a layer that is called with `(input, target)`. See `mse_loss`.

    Args:
        reduction: "mean" or "sum" for one number, or "none" for the individual losses.

    Example:
        >>> nn.MSELoss()(gl.tensor([1.0, 3.0]), [1.0, 1.0])
        tensor(2., dtype=float32)
    """

    function = mse_loss

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction)


class L1Loss(_Loss):
    """The absolute error, as a layer that is called with `(input, target)`. See `l1_loss`.

    Args:
        reduction: "mean" or "sum" for one number, or "none" for the individual losses.

    Example:
        >>> nn.L1Loss()(gl.tensor([1.0, 3.0]), [1.0, 1.0])
        tensor(1., dtype=float32)
    """

    function = l1_loss

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction)


class BCELoss(_Loss):
    """`binary_cross_entropy` as a layer that is called with `(probabilities, target)`.

    Args:
        weight: A factor for each element's loss. It is broadcast.
        reduction: "mean" or "sum" for one number, or "none" for the individual losses.
        eps: Added inside the logarithms, in at least float32.

    Example:
        >>> nn.BCELoss()(gl.tensor([0.5]), [1.0])
        tensor(0.6931, dtype=float32)
    """

    function = binary_cross_entropy

    def __init__(self, weight: Any = None, *, reduction: str = "mean", eps: float = 0.0) -> None:
        super().__init__(reduction, weight=weight, eps=eps)


class BCEWithLogitsLoss(_Loss):
    """`binary_cross_entropy_with_logits` as a layer that is called with `(logits, target)`.

    Args:
        weight: A factor for each element's loss. It is broadcast.
        reduction: "mean" or "sum" for one number, or "none" for the individual losses.
        pos_weight: A factor for the loss of positive targets. It is broadcast.

    Example:
        >>> nn.BCEWithLogitsLoss()(gl.tensor([0.0]), [1.0])
        tensor(0.6931, dtype=float32)
    """

    function = binary_cross_entropy_with_logits

    def __init__(self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(reduction, weight=weight, pos_weight=pos_weight)


class CrossEntropyLoss(_Loss):
    """`cross_entropy` as a layer that is called with `(logits, target)`.

    Args:
        weight: A factor for each of the C classes.
        ignore_index: A target index that adds nothing to the loss.
        reduction: "mean" or "sum" for one number, or "none" for the individual losses.
        label_smoothing: The share of the target's probability that is spread evenly over all classes.

    Example:
        >>> nn.CrossEntropyLoss()(gl.zeros(1, 2), [0])
        tensor(0.6931, dtype=float32)
    """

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
    """`nll_loss` as a layer that is called with `(log_probabilities, target)`.

    Args:
        weight: A factor for each of the C classes.
        ignore_index: A target index that adds nothing to the loss.
        reduction: "mean" or "sum" for one number, or "none" for the individual losses.

    Example:
        >>> nn.NLLLoss()(gl.tensor([[-0.5, -1.0]]), [0])
        tensor(0.5, dtype=float32)
    """

    function = nll_loss

    def __init__(self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(reduction, weight=weight, ignore_index=ignore_index)
