"""Backward must not add to a gradient that an update has already applied."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradlab.frameworks.protocols import Tensor
from gradlab.frameworks.training import Squares
from gradlab.watch.checks.base import Check, Context
from gradlab.watch.records import Pass, Step

_FOLLOWED = 8  # of each optimizer's weights, besides the last


@dataclass
class _Applied:
    """Gradients that have been applied, and that nothing but backward has touched since."""

    weights: list[Tensor]
    marks: list[tuple[weakref.ref[Tensor], int] | None]
    squares: Squares | None = None  # as the latest backward pass began
    backward: Pass | None = None


class StaleGradient(Check):
    subject = "gradients that are not cleared"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._applied: weakref.WeakKeyDictionary[Any, _Applied] = weakref.WeakKeyDictionary()

    def close(self) -> None:
        self._applied.clear()

    def _mark(self, weight: Tensor) -> tuple[weakref.ref[Tensor], int] | None:
        return None if (grad := weight.grad) is None else (weakref.ref(grad), self.framework.version_of(grad))

    def _is_untouched(self, weight: Tensor, mark: Any) -> bool:
        grad = weight.grad
        return (
            grad is not None
            and mark is not None
            and mark[0]() is grad
            and mark[1] == self.framework.version_of(grad)
        )

    def on_step_taken(self, step: Step) -> None:
        weights = step.weights
        if not step.inspection:
            weights = weights[: -1 : len(weights) // _FOLLOWED + 1] + weights[-1:]
        self._applied[step.optimizer] = _Applied(weights, list(map(self._mark, weights)))

    def before_backward(self, backward: Pass, roots: Sequence[Tensor]) -> None:
        for optimizer, applied in list(self._applied.items()):
            pairs = zip(applied.weights, applied.marks, strict=True)
            applied.weights = [weight for weight, mark in pairs if self._is_untouched(weight, mark)]
            if applied.weights:  # `grad.data.zero_()` leaves no mark, so the values must tell
                applied.squares = self.framework.squares([weight.grad for weight in applied.weights])
            else:
                del self._applied[optimizer]

    def after_backward(self, backward: Pass) -> None:
        for applied in self._applied.values():
            applied.marks, applied.backward = list(map(self._mark, applied.weights)), backward

    def before_step(self, step: Step) -> None:
        applied = self._applied.pop(step.optimizer, None)
        if not (applied and applied.squares and applied.backward):
            return
        stale = [
            weight
            for weight, mark, squares in zip(
                applied.weights, applied.marks, applied.squares.each(), strict=True
            )
            if squares and mark and mark[0]() is weight.grad is not None
        ]
        if stale:
            layer, listed = self.names(stale)
            evidence = (
                f"The gradient of {listed} was not cleared after the last update, so `backward()` added "
                "to it. "
                "Each update applies the old gradients again."
            )
            fix = "Call `optimizer.zero_grad()` once for each update, before its first `backward()`."
            self.found(layer, "stale_gradient", evidence, fix, applied.backward.site)
