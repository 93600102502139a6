"""Updates that a half type spoils or loses, and gradients that are summed or clipped in the wrong way."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gradlab.backend.devices import Array, to_numpy
from gradlab.backend.dtypes import float64
from gradlab.frameworks.modules import is_from
from gradlab.frameworks.protocols import Framework, Tensor
from gradlab.frameworks.training import sample_index
from gradlab.kernels.cast import cast
from gradlab.report import Finding
from gradlab.report.text import percent
from gradlab.stats.arrays import number
from gradlab.watch.checks.base import Check, Context
from gradlab.watch.records import Pass, Step
from gradlab.watch.update_check import UpdateCheck, finding

_FOLLOWED, _SAMPLE = 4, 1024  # weights, and elements of each
_OFF = 0.05  # of the sum. Eight terms in bfloat16 come to a tenth of that


class Precision(Check):
    subject = "gradients that are summed in a half type"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sums: Sums | None = None

    def close(self) -> None:
        while self._sums and self._sums.handles:
            self._sums.handles.pop().remove()
        self._sums = None

    def before_backward(self, backward: Pass, roots: Sequence[Tensor]) -> None:
        if self._sums is None and self.log.updates % self.options.every == 0:
            names = self.models.weight_names()
            roots = list(self.models.named_roots().values())
            weights = {
                names[id(w)]: w for root in roots for w in self.models.parts(root).weights if id(w) in names
            }
            self._sums = Sums(self.framework, {} if self.models.step_with_peers else weights)

    def before_step(self, step: Step) -> None:
        if self._sums:
            self._warn(self._sums.finding())
            self.close()

    def judge(self, step: Step, unclipped: float) -> Finding | None:
        """Warn of what is wrong with the coming update. Returns a finding if it would not be finite."""
        framework, optimizer = self.framework, step.optimizer
        scale, taken_out = framework.gradient_scales(optimizer)
        if scale > 1 and step.unclipped is not None:
            norm = math.sqrt(framework.read([step.gradients.total]).wait()[0]) * taken_out
            self._warn(clipped_while_scaled(unclipped, norm, scale))
        # In float32 only a bad option spoils a step. A step of the user's own is not replayed without need.
        is_narrow = any(weight.dtype.itemsize < 4 for weight in step.weights)
        is_first = step.number == 0 and is_from("torch.optim", type(optimizer))
        if not (is_first or (is_narrow and step.number % self.options.every == 0)):
            return None
        findings = UpdateCheck(framework, optimizer, self.models.weight_names()).findings()
        for found in findings:
            self._warn(found)
        return next((found for found in findings if found.severity == "error"), None)

    def _warn(self, found: Finding | None) -> None:
        known = found and any((f.cause, f.fix) == (found.cause, found.fix) for f in self.log.findings)
        if found and found.severity != "error" and not known:
            self.log.add(found)


class Sums:
    """Adds up in float64, beside the model, a sample of the gradients that are summed in a half type."""

    def __init__(self, framework: Framework, weights: dict[str, Tensor]) -> None:
        self._framework = framework
        narrow = [
            (name, weight)
            for name, weight in weights.items()
            if weight.requires_grad and weight.dtype.itemsize < 4
        ]
        self._sums: dict[str, tuple[int, Array]] = {}
        self._worst: tuple[float, str, int] = (0.0, "", 0)
        followed = narrow[:: max(1, len(narrow) // _FOLLOWED)][:_FOLLOWED]
        self._weights = dict(followed)
        self.handles = [weight.register_hook(partial(self._add, name)) for name, weight in followed]

    def _sample(self, tensor: Any) -> Array:
        array = self._framework.array(tensor) if isinstance(tensor, self._framework.tensor_type) else tensor
        return None if array is None else cast(to_numpy(array[sample_index(array.shape, _SAMPLE)]), float64)

    def _add(self, name: str, gradient: Any) -> None:
        if gradient is None or (term := self._sample(gradient)) is None:
            return
        held = self._weights[name].grad
        so_far: Array = None if held is None else self._sample(held)
        count, total = self._sums.get(name, (0, 0.0)) if so_far is not None and so_far.any() else (0, 0.0)
        if count and (size := np.linalg.norm(total)):
            self._worst = max(self._worst, (float(np.linalg.norm(so_far - total) / size), name, count))
        self._sums[name] = count + 1, total + term

    def finding(self) -> Finding | None:
        error, name, count = self._worst
        if not _OFF < error < math.inf or count < 8:
            return None
        dtype = str(self._weights[name].dtype).removeprefix("torch.")
        evidence = f"The gradients of {count:,} passes are summed in {dtype}: "
        evidence += f"for `{name}`, the sum is {percent(error)} off."
        return finding(name, "accumulation", evidence, "Sum them in float32, as float32 master weights do.")


def clipped_while_scaled(after_backward: float, at_update: float, scale: float) -> Finding | None:
    """The norms are of scaled gradients. A limit that is meant for unscaled ones is far below the scale."""
    if not (scale > 1 and 0 < at_update < min(math.sqrt(scale), after_backward / 4)):
        return None
    evidence = (
        f"The gradients were clipped while scaled: from a norm of {number(after_backward)} to "
        f"{number(at_update)}, before the scale of {number(scale)} was taken out. "
        f"So they are {number(after_backward / at_update)} times too small."
    )
    return finding("", "underflow", evidence, "Call scaler.unscale_(optimizer) before clipping.")
