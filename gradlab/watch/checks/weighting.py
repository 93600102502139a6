"""Every token of an accumulated update must have the same weight in the loss."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from gradlab.frameworks.protocols import Tensor
from gradlab.frameworks.training import Scalar
from gradlab.report.text import listed
from gradlab.stats.arrays import number
from gradlab.watch.checks.base import Check, Context
from gradlab.watch.records import Pass, Step

_UNEVEN = 1.25  # the largest weight over the smallest
_SAME = 1.02  # two shares of the loss, allowing for a half type's rounding
_MOST_PASSES = 64  # of one update
_FIRST_UPDATES = 16  # with several passes. All are read, and later ones only when they are inspected


class UnevenWeighting(Check):
    subject = "tokens that are weighted unevenly"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._passes: deque[tuple[Any, Scalar, Scalar]] = deque(maxlen=_MOST_PASSES)
        self._count, self._accumulates, self._read, self._was_odd = 0, True, 0, False
        self._hooks: list[Any] = []
        self._terms: list[tuple[Scalar, Scalar]] = []

    def before_backward(self, backward: Pass, roots: Sequence[Tensor]) -> None:
        self._count += 1
        if len(roots) == 1 and (self._accumulates or self._count > 1):
            self._hooks = self.framework.on_token_weights(roots[0], lambda *term: self._terms.append(term))

    def after_backward(self, backward: Pass) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        # Only passes of one loss through the same models are parts of one batch.
        kind = backward.site.position, *map(id, backward.modules)
        self._passes.extend((kind, *term) for term in self._terms)
        self._terms = []

    def on_skip(self) -> None:
        self._passes.clear()
        self._count = 0

    def before_step(self, step: Step) -> None:
        passes = [term for kind, *term in self._passes if kind == self._passes[-1][0]]
        self._accumulates = self._count > 1 if self._count else self._accumulates
        self.on_skip()
        if len(passes) < 2 or not (step.inspection or self._read < _FIRST_UPDATES or self._was_odd):
            return
        self._read += 1
        numbers = self.framework.read([value for term in passes for value in term]).wait()
        terms = [(n, w) for n, w in zip(numbers[::2], numbers[1::2], strict=True) if n > 0 and w > 0]
        weights, shares = [weight for _, weight in terms], [tokens * weight for tokens, weight in terms]
        is_uneven = (
            len(terms) > 1 and max(shares) < _SAME * min(shares) and max(weights) > _UNEVEN * min(weights)
        )
        # The last batch of an epoch is often short. That counts only if it happens twice in a row.
        was_odd, self._was_odd = self._was_odd, is_uneven
        sizes = Counter(tokens for tokens, _ in terms)
        if is_uneven and (was_odd or len(sizes) > 2 or min(sizes.values()) > 1) and step.latest:
            evidence = (
                f"The micro-batches of one update have {listed([f'{tokens:.0f}' for tokens, _ in terms], 8)} "
                "tokens, and each one's mean loss counts the same. So a token in the smallest weighs "
                f"{number(max(weights) / min(weights))} times as much as one in the largest."
            )
            fix = 'Use `reduction="sum"`, and divide by the number of tokens in the whole update.'
            self.found("loss", "uneven_weighting", evidence, fix, step.latest.site, "backward")
