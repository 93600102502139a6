"""A model must not be trained in eval mode."""

import weakref
from typing import Any

from gradlab.frameworks.modules import plain_attributes, walk
from gradlab.frameworks.protocols import Module
from gradlab.report.text import listed
from gradlab.watch.checks.base import Check, Context
from gradlab.watch.records import Step

_IN_A_ROW = 2  # updates


class EvalMode(Check):
    subject = "training in eval mode"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._has_trained: weakref.WeakSet[Module] = weakref.WeakSet()
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def before_step(self, step: Step) -> None:
        calls = step.latest.calls if step.latest else []
        if all(call.training for call in calls):
            self._has_trained.update(call.function for call in calls)
            self._counts.pop(step.optimizer, None)
            return
        stepped = set(map(id, step.weights))
        calls = [c for c in calls if not stepped.isdisjoint(map(id, self.models.parts(c.function).weights))]
        self._has_trained.update(call.function for call in calls if call.training)
        is_off = bool(calls) and not any(call.training for call in calls)
        self._counts[step.optimizer] = count = self._counts.get(step.optimizer, 0) + 1 if is_off else 0
        if count != _IN_A_ROW:
            return
        has_trained = any(call.function in self._has_trained for call in calls)
        modules = {id(call.function): call.function for call in calls}.values()
        layers = [pair for module in modules for pair in walk(module, self.models.name_of(module))]
        # Fine-tuning may keep trained batch norms frozen from the start, by `model.eval()`.
        affected = [(n, m) for n, m in layers if _drops(m) or (_tracks(m) and (has_trained or _is_new(m)))]
        if affected and not any(layer.training for _, layer in affected):
            names = listed([f"`{name or 'the model'}`" for name, _ in affected], 3)
            effects = ["dropout is off"] * any(_drops(layer) for _, layer in affected)
            effects += ["batch norm does not update its statistics"] * any(_tracks(m) for _, m in affected)
            evidence = (
                f"The model {'was in training mode, but is now' if has_trained else 'is'} trained in "
                "eval mode. "
                f"So {listed(effects)}, in {names}."
            )
            fix = (
                f"Call `model.train()` {'after each validation pass' if has_trained else 'before training'}."
            )
            self.found("", "eval_mode", evidence, fix, calls[0].site)


def _drops(module: Module) -> bool:
    is_dropout = "drop" in type(module).__name__.lower()
    rates = (value for key, value in plain_attributes(module).items() if is_dropout or "drop" in key)
    return any(type(rate) is float and rate > 0 for rate in rates)


def _tracks(module: Module) -> bool:
    return "running_mean" in module._buffers and module.running_mean is not None


def _is_new(module: Module) -> bool:
    return not float(abs(module.running_mean).sum())
