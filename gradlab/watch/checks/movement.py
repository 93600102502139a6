"""A gradient that is not zero must move its weight."""

import weakref
from collections import Counter
from typing import Any

import numpy as np

from gradlab.backend.dtypes import limits
from gradlab.frameworks.modules import is_from
from gradlab.frameworks.protocols import Tensor
from gradlab.judge.measure.source import Site
from gradlab.watch.checks.base import Check, Context
from gradlab.watch.records import SAMPLE_SIZE, Pass, Step
from gradlab.watch.tape import Call

_IN_A_ROW = 3  # updates
_MARGIN = 64  # times the weight's rounding, since the size of the update is only estimated


class NotUpdated(Check):
    subject = "updates that do not happen"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._stuck: weakref.WeakKeyDictionary[Any, Counter[int]] = weakref.WeakKeyDictionary()
        self._empty = self._passes = 0
        # By optimizer: the step of its last update, and how many in a row had no gradient.
        self._unreached: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._trained: weakref.ref[Tensor] | None = None  # it had a gradient as the last backward pass ended
        self._first: tuple[list[Tensor], list[np.ndarray], Site] | None = None  # until the first update

    def close(self) -> None:
        self._first, self._passes = None, 0

    def after_backward(self, backward: Pass) -> None:
        weights = (weight for module in backward.modules for weight in self.models.parts(module).weights)
        trained = next(([weight] for weight in weights if weight.grad is not None), [])
        self._trained, self._passes = weakref.ref(trained[0]) if trained else None, self._passes + 1
        if self._passes == 1 and trained and not self.log.updates:
            self._first = trained, self.framework.samples(trained, SAMPLE_SIZE), backward.site

    def on_skip(self) -> None:
        self._first = None

    def before_step(self, step: Step) -> None:
        self._first = None
        trained = self._trained() if self._trained else None
        were_cleared = trained is not None and trained.grad is None
        has_work = any(weight.requires_grad for weight in step.held)
        if step.weights:
            self._empty = 0
        elif has_work and (were_cleared or not self._passes):
            self._empty += 1
        self._check_reach(step)
        if self._empty >= _IN_A_ROW:
            layer, listed = self.names(step.held)
            why = "They were cleared after `backward()`." if were_cleared else "No `backward()` has run."
            evidence = f"`step()` finds no gradient for {listed}, so nothing is updated. {why}"
            fix = "Call `zero_grad()`, `backward()` and `step()`, in that order."
            self.found(layer, "not_updated", evidence, fix, step.site)

    def _check_reach(self, step: Step) -> None:
        """A model that runs for this optimizer's sake must be reached by backward."""
        held, unreached = set() if step.weights else set(map(id, step.held)), []
        for module, called_at in self.models.called_at.items() if held else ():
            trainable = [weight for weight in self.models.parts(module).weights if weight.requires_grad]
            is_recent = called_at > self._unreached.get(step.optimizer, (-1, 0))[0]
            unreached += trainable * (is_recent and held.issuperset(map(id, trainable)))
        count = self._unreached.get(step.optimizer, (-1, 0))[1] + 1 if unreached and not self._empty else 0
        self._unreached[step.optimizer] = step.step, count
        if count >= _IN_A_ROW and not self.log.has("not_optimized"):
            layer, listed = self.names(unreached)
            evidence = (
                f"`step()` finds no gradient for {listed}. Their model runs, but backward never reaches it."
            )
            fix = "Look for a `detach()`, a `.data` or a new tensor between this model's output and the loss."
            self.found(layer, "not_updated", evidence, fix, step.site)

    def after_step(self, step: Step) -> None:
        if not (inspection := step.inspection) or not step.weights:
            return
        groups = {id(weight): group for group in step.optimizer.param_groups for weight in group["params"]}
        samples = zip(step.weights, inspection.gradients, inspection.before, inspection.after, strict=True)
        still = [(w, g, before) for w, g, before, after in samples if np.array_equal(before, after)]
        stuck = [w for w, gradient, before in still if self._should_move(w, gradient, before, groups[id(w)])]
        earlier = self._stuck.get(step.optimizer, Counter())
        counts = self._stuck[step.optimizer] = Counter({id(w): earlier[id(w)] + 1 for w in stuck})
        self.wants_inspection = any(self._stuck.values())
        # Some optimizers of other libraries gather gradients for several steps, and then apply them.
        is_stock = any(is_from(package, type(step.optimizer)) for package in ("torch", "gradlab"))
        patience = _IN_A_ROW if is_stock or len(still) < len(step.weights) else 16 * _IN_A_ROW
        if stuck := [weight for weight in stuck if counts[id(weight)] >= patience]:
            (layer, listed), kind = self.names(stuck), type(step.optimizer).__name__
            evidence = (
                f"{kind}'s step left {listed} unchanged in {patience} updates in a row, though the gradient "
                "and the learning rate are not zero."
            )
            is_strided = not getattr(stuck[0], "is_contiguous", lambda: True)()
            fix = (
                "It is not contiguous, and some back ends drop in-place ops on such tensors. Make it "
                "contiguous before you create the optimizer."
                if is_strided
                else "Check that the optimizer writes to these weights, and that no hook puts them back."
            )
            self.found(layer, "not_updated", evidence, fix, step.site)

    def _should_move(self, weight: Tensor, gradient: np.ndarray, values: np.ndarray, group: Any) -> bool:
        size, outline = abs(gradient), self.framework.outline(weight)
        if outline is None or not size.size or gradient.shape != values.shape:
            return False
        # Adam's step is about as long as its rate, whatever the gradient's size.
        length = float(group.get("lr") or 0) * (
            size / (size + 1e-3) if "betas" in group else np.minimum(size, 1)
        )
        bounds = limits(outline.dtype)
        return bool((length > _MARGIN * (bounds.roundoff * abs(values) + bounds.smallest_normal)).any())

    def finish(self, first_call: Call | None) -> None:
        if not self._first or self._passes < _IN_A_ROW:
            return
        weights, before, site = self._first
        if all(map(np.array_equal, before, self.framework.samples(weights, SAMPLE_SIZE))):
            evidence = f"`backward()` ran {self._passes:,} times, but no watched optimizer took a step."
            self.found("", "not_updated", evidence, "Call `optimizer.step()` after `backward()`.", site)
        else:
            self.log.note_blind_spot(
                "The weights changed, but no watched optimizer took a step, so gl.watch checked no update. "
                "It can only stop the step of an Optimizer."
            )
