"""The forward and backward passes of a training loop, and what is wrong with each."""

import math
import statistics
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from gradlab.backend.devices import as_device
from gradlab.frameworks.modules import walk, weights_of
from gradlab.frameworks.protocols import Framework, Module
from gradlab.frameworks.randomness import global_state
from gradlab.frameworks.training import Reading
from gradlab.watch.figures import Sample, Sampler
from gradlab.watch.moment import StepSnapshot, detached_copy, float_results, loss_of_result

_WARM_UP = 20  # steps before a spike can be told from the start of training
_WINDOW = 100  # steps that a spike is measured against


class Trouble(IntEnum):
    """The gravest last."""

    NONE, SPIKE, BACKWARD, FORWARD = range(4)


class Suspect(NamedTuple):
    trouble: Trouble
    moment: StepSnapshot
    detail: str = ""


class Pulse(NamedTuple):
    """What is read at every step."""

    step: int
    peak: float  # of the model's outputs, and the loss
    norm: float  # of all gradients


class Passes:
    def __init__(
        self, framework: Framework, model: Module, every: int, spike: float | None, keep: int
    ) -> None:
        self.history: deque[Sample] = deque(maxlen=keep)
        self.pulses: deque[Pulse] = deque(maxlen=_WINDOW)
        self.listeners: list[Callable[[bool], None]] = []  # told of each step, and with True of the end
        self.step = -1
        self.open: list[StepSnapshot] = []  # passes that have not been looked at yet
        self.spare_buffers: list[Any] | None = None
        self._framework, self._every, self._spike = framework, every, spike
        # Walking the model at every step would keep the GPU waiting.
        self.weights, self._sharded = weights_of(model), framework.is_sharded(model)
        self.device = as_device(next(iter(self.weights.values())).device)
        self._buffer_tables = [module._buffers for _, module in walk(model) if module._buffers]
        self._norms: deque[float] = deque(maxlen=_WINDOW)
        self._record = 0.0  # the largest norm since the warm-up
        self._sampler: Sampler | None = None
        self._taps = ExitStack()  # the sampler's

    def loss(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(output: Any, target: Any = None, *args: Any, **kwargs: Any) -> Any:
            def loss(output: Any, target: Any = None) -> Any:
                return function(output, *([] if target is None else [target]), *args, **kwargs)

            value, framework = loss(output, target), self._framework
            if self.open and value.requires_grad:
                moment = self.open[-1]
                moment.results.append(value.detach())
                plain = function if not (args or kwargs) and output is moment.given else loss
                if of_result := loss_of_result(framework, moment.given, output, plain):
                    moment.loss, moment.target = of_result, detached_copy(framework, target)
                    framework.on_gradient_tensor(
                        value, lambda grad: setattr(moment, "loss_scale", framework.copy(grad))
                    )
            return value

        return watched

    def buffers(self) -> list[Any]:
        return [buffer for table in self._buffer_tables for buffer in table.values() if buffer is not None]

    def gradient_norm(self) -> Any:
        return self._framework.norm(
            [weight.grad for weight in self.weights.values() if weight.grad is not None]
        )

    def _keep_cotangent(self, moment: StepSnapshot, name: str, gradient: Any) -> None:
        if self._framework.keeps_own_gradients and not moment.cotangents:
            # Before the loop can clip them.
            self._framework.after_backward(lambda: setattr(moment, "norm", self.gradient_norm()))
        moment.cotangents[name], moment.given = self._framework.copy(gradient), None

    def keep_gradient(self, grad: Any) -> None:
        if self.open and grad is not None:
            # A sharded model has no room for its whole gradients.
            self.open[-1].grads.append(self._framework.norm([grad]) if self._sharded else grad)

    def begin(self, name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepSnapshot:
        framework, modes = self._framework, self._framework.modes(self.device)
        self.step += not (name and self.open)  # a child that is called after another continues its pass
        state, arguments = global_state(framework, self.device), detached_copy(framework, (args, kwargs))
        buffers, self.spare_buffers = framework.copies(self.buffers(), self.spare_buffers), None
        if self.step % self._every == 0:
            self._sampler = self._sampler or Sampler(framework, self.step)
            for tap in self._sampler.tap(module, name):
                self._taps.callback(tap.remove)
        return StepSnapshot(self.step, name, module, self.device, modes.autocast, state, arguments, buffers)

    def end(self, moment: StepSnapshot, result: Any) -> None:
        self._taps.close()
        if result is not None:
            for name, tensor in float_results(self._framework, result).items():
                moment.results.append(tensor.detach())
                self._framework.on_gradient_tensor(tensor, partial(self._keep_cotangent, moment, name))
            moment.given = result
            self.open.append(moment)

    def ask(self, moment: StepSnapshot) -> Reading:
        """Start the one read from the device in an ordinary step."""
        if moment.reading is None:
            norm = self._framework.norm(moment.grads) if moment.norm is None else moment.norm
            moment.reading = self._framework.peak_and_norm(moment.results, norm)
            moment.results, moment.grads, moment.given = [], [], None
        return moment.reading

    @property
    def is_sampling(self) -> bool:
        """In the open pass, or in the next."""
        return self._sampler is not None or (self.step + 1) % self._every == 0

    @property
    def _usual(self) -> float:
        return statistics.median(self._norms) if len(self._norms) >= _WARM_UP else math.inf

    @property
    def largest_sound_norm(self) -> float:
        # Against the largest too: to a model that has nearly converged, a hard batch is far above the median.
        largest = max(10 * max(self._norms, default=0), 3 * self._record)
        return min(max((self._spike or math.inf) * self._usual, largest), sys.float_info.max)

    def _trouble(self, moment: StepSnapshot) -> tuple[Trouble, str]:
        usual, limit = self._usual, self.largest_sound_norm
        peak, norm = self.ask(moment).wait()
        self.pulses.append(Pulse(moment.step, peak, norm))
        sample, self._sampler = self._sampler and self._sampler.read(), None
        if sample:
            self.history.append(sample)
        for listener in self.listeners:
            listener(False)
        if not peak < math.inf or (sample and any(not size.headroom for size in sample.activations.values())):
            return Trouble.FORWARD, ""
        if not math.isfinite(norm):
            return Trouble.BACKWARD, ""
        if norm > limit:
            return Trouble.SPIKE, f": their norm is {norm:.3g}, against a usual {usual:.3g}"
        if norm:
            self._norms.append(norm)
            self._record = max(self._record, norm) if usual < math.inf else 0.0
        return Trouble.NONE, ""

    def worst(self) -> Suspect:
        """A NaN in backward begins in the first pass that was handed none."""
        found = [(self._trouble(moment), moment) for moment in self.open]
        self.open, worst = [], max(trouble for (trouble, _), _ in found)
        alike = [Suspect(worst, moment, detail) for (trouble, detail), moment in found if trouble == worst]
        if worst != Trouble.BACKWARD:
            return alike[0]
        clean = (
            it for it in alike if math.isfinite(self._framework.norm(list(it.moment.cotangents.values())))
        )
        return next(clean, alike[-1])
