"""A weight that gets a gradient must be in an optimizer."""

import math
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from gradlab.frameworks.protocols import Module, Tensor
from gradlab.frameworks.training import optimized_weights
from gradlab.report.text import plural
from gradlab.watch.checks.base import Check, Context
from gradlab.watch.models import instances
from gradlab.watch.records import SAMPLE_SIZE, Step
from gradlab.watch.tape import Call

_PATIENCE = 2  # updates in which other code may still move the weight
_SHORT_WAIT, _LONG_WAIT = 8, 500  # updates, for a second optimizer: at the end of the run, and during it


class NotOptimized(Check):
    subject = "weights that no optimizer holds"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._cleared: set[int] = set()
        self._suspects: list[tuple[Tensor, np.ndarray]] = []
        self._waited = 0
        self._idle: tuple[list[Tensor], list[np.ndarray], Step] | None = None  # another optimizer's
        self._outsiders: list[Tensor] = []  # in no optimizer, and with no gradient so far
        self._known: deque[tuple[int, ...]] = deque(maxlen=8)  # kinds of update that have been searched

    def close(self) -> None:
        self._suspects, self._outsiders, self._idle = [], [], None
        self._known.clear()

    def finish(self, first_call: Call | None) -> None:
        self._judge_idle(_SHORT_WAIT)

    def _judge_idle(self, patience: int) -> None:
        """A second optimizer may step less often, or begin later, but not never."""
        if not self._idle or self.log.count_updates() - self._idle[2].label < patience:
            return
        (weights, before, step), self._idle = self._idle, None
        if all(map(np.array_equal, before, self.framework.samples(weights, SAMPLE_SIZE))):
            layer, listed = self.names(weights)
            evidence = (
                f"The optimizer that holds {listed} has taken no step, though backward computes gradients."
            )
            self.found(layer, "not_updated", evidence, "Call `step()` on that optimizer too.", step.site)
            self.is_done = False

    def _is_as_usual(self, step: Step, modules: list[Module]) -> bool:
        """A layer that is replaced, added or unfrozen shows in one of these, which are quick to read."""
        kind = id(step.optimizer), len(step.weights), *map(id, modules)
        if kind not in self._known:
            self._known.append(kind)
            return False
        has_grown = any(self.models.parts(module).has_grown() for module in modules)
        return not (step.inspection or has_grown or any(w.grad is not None for w in self._outsiders))

    def before_step(self, step: Step) -> None:
        self._judge_idle(_LONG_WAIT)
        if self._idle and any(weight is self._idle[0][0] for weight in step.held):
            self._idle = None
        given = self.models.given
        modules = [given] if given is not None else step.latest.modules if step.latest else []
        if not self._suspects and self._is_as_usual(step, modules):
            return None
        if step.inspection and step.number > _PATIENCE and not self._suspects:
            self._cleared.clear()  # an id may have passed to a new weight
        self._cleared.update(map(id, step.held))
        if self._suspects:
            self._waited += 1
            return self._judge(step) if self._waited >= _PATIENCE else None
        self._outsiders = []
        found: dict[int, Tensor] = {}
        for module in modules:
            weights = self.models.parts(module, refresh=True).weights
            outside = [weight for weight in weights if id(weight) not in self._cleared]
            others = [weight for weight in outside if weight.grad is not None]
            self._outsiders += [weight for weight in outside if weight.grad is None]
            # A whole model in eval mode is a fixed part of the loss, as a teacher is.
            if others and (module.training or module is given or len(others) < len(weights)):
                found |= {id(weight): weight for weight in others}
        suspects = list(found.values())
        self._suspects = list(zip(suspects, self.framework.samples(suspects, SAMPLE_SIZE), strict=True))
        self._waited = 0
        return None

    def _judge(self, step: Step) -> None:
        suspects, self._suspects = [pair for pair in self._suspects if id(pair[0]) not in self._cleared], []
        now = self.framework.samples([weight for weight, _ in suspects], SAMPLE_SIZE)
        self._cleared.update(id(weight) for weight, _ in suspects)
        # If the loop moves any of them itself, the others may be moving by less than their rounding.
        if not all(np.array_equal(before, after) for (_, before), after in zip(suspects, now, strict=True)):
            return
        names = self.models.weight_names()
        still = [weight for weight, _ in suspects if id(weight) in names]  # not those of a passing copy
        optimizers = instances(self.framework.optimizer_type) if still else []
        held = {id(weight): weight for optimizer in optimizers for weight in _held_by(optimizer)}
        if not self._idle and (idle := [weight for weight in still if id(weight) in held]):
            self._idle = (
                idle,
                self.framework.samples(idle, SAMPLE_SIZE),
                replace(step, latest=None, guard=None),
            )
        still = [weight for weight in still if id(weight) not in held]
        masters = [weight for weight in step.weights if id(weight) not in names]
        if not still or (masters and self.models.step_with_peers) or _size(masters) >= _size(still):
            return
        (layer, listed), kind = self.names(still), type(step.optimizer).__name__
        evidence = f"No optimizer holds {listed}, so backward computes gradients that are never applied."
        fix = "Pass these weights to the optimizer. If they should stay fixed, call `requires_grad_(False)`."
        if strays := [weight for weight in step.held if id(weight) not in names and weight.grad is None]:
            evidence += (
                f" {kind} holds {plural(len(strays), 'parameter')} from outside the model, as when a layer "
                "is replaced."
            )
            fix = "Create the optimizer after the last change to the model's layers, from its parameters."
        elif not step.weights:
            evidence += f" None of the weights that {kind} holds gets a gradient."
        self.found(layer, "not_optimized", evidence, fix, step.site)


def _held_by(optimizer: Any) -> list[Tensor]:
    return optimized_weights(optimizer) if "param_groups" in vars(optimizer) else []


def _size(weights: list[Tensor]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)
