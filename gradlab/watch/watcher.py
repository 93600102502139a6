"""`gl.watch`."""

import itertools
import math
import statistics
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

from gradlab.backend.devices import as_device
from gradlab.engines import framework_for
from gradlab.engines.intercept import Tap
from gradlab.engines.modules import walk
from gradlab.engines.randomness import global_state
from gradlab.report import Report
from gradlab.watch.figures import Sample, Sampler
from gradlab.watch.moment import Moment, detached_copy, float_results

_WARM_UP = 20  # steps before a spike can be told from the start of training
_WINDOW = 100  # steps that a spike is measured against
_MOST_SKIPS = 32  # in a row. A scaler that has halved its scale so often is not fighting overflow
_FORWARD, _BACKWARD, _SPIKE = 3, 2, 1  # troubles, the gravest first
_TROUBLES = {
    _FORWARD: "a NaN or Inf in forward",
    _BACKWARD: "a NaN or Inf among the gradients",
    _SPIKE: "a gradient spike",
}


class TrainingFault(RuntimeError):
    """`report` and `path` are None in the processes where the fault did not begin."""

    def __init__(self, message: str, step: int, rank: int, report: Report | None, path: Path | None) -> None:
        super().__init__(message)
        self.step, self.rank, self.report, self.path = step, rank, report, path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.step, self.rank, self.report, self.path)


class Watch:
    def __init__(
        self, model: Any, optimizer: Any, folder: Path, every: int, spike: float | None, stop: bool, keep: int
    ) -> None:
        self.history: deque[Sample] = deque(maxlen=keep)
        self.listeners: list[Callable[[bool], None]] = []  # told of each sample, and with True of the end
        self.fault: TrainingFault | None = None
        self.step = -1  # counts the model's forward passes with gradients, from 0
        self._framework = framework_for(model)
        self._model, self._optimizer = self._framework.unwrapped(model), optimizer
        self._folder, self._every, self._spike, self._stop = folder, every, spike, stop
        # Walking the model at every step would keep the GPU waiting.
        self._parameters = list(self._model.parameters())
        self._buffer_tables = [module._buffers for _, module in walk(self._model) if module._buffers]
        self._spare_buffers: list[Any] | None = None
        self._norms: deque[float] = deque(maxlen=_WINDOW)
        self._moment: Moment | None = None
        self._suspect: tuple[int, Moment, str] | None = None  # the worst pass since the last update
        self._sampler: Sampler | None = None
        self._skips = 0
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        self._hooks.callback(Tap(self._model, self._forward).remove)
        self._hooks.callback(self._framework.before_step(self._optimizer, self._before_update))
        self._hooks.callback(lambda: [listener(True) for listener in self.listeners])
        for parameter in self._parameters:
            if parameter.requires_grad and not self._framework.keeps_own_gradients:
                self._hooks.callback(parameter.register_hook(self._keep_gradient).remove)
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        with self._hooks:
            if kind is None and self._moment:
                self._decide(updating=False)
        self._moment = self._suspect = None

    def loss(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `loss(output, target)`, so that a diagnosis can look inside it too."""

        def watched(output: Any, target: Any = None) -> Any:
            value = function(output) if target is None else function(output, target)
            if (moment := self._moment) and value.requires_grad:
                moment.loss, moment.target = function, detached_copy(self._framework, target)
                moment.results.append(value.detach())
                self._framework.on_gradient_tensor(
                    value, lambda grad: setattr(moment, "loss_scale", self._framework.copy(grad))
                )
            return value

        return watched

    def _buffers(self) -> list[Any]:
        return [buffer for table in self._buffer_tables for buffer in table.values() if buffer is not None]

    def _gradient_norm(self) -> Any:
        grads = (parameter.grad for parameter in self._parameters)
        return self._framework.norm([grad for grad in grads if grad is not None])

    def _keep_cotangent(self, moment: Moment, name: str, gradient: Any) -> None:
        if self._framework.keeps_own_gradients and not moment.cotangents:
            # Before the loop can clip them.
            self._framework.after_backward(lambda: moment.norms.append(self._gradient_norm()))
        moment.cotangents[name] = self._framework.copy(gradient)

    def _keep_gradient(self, grad: Any) -> None:
        if self._moment and grad is not None:
            self._moment.grads.append(grad)

    def _forward(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        framework = self._framework
        device = as_device(self._parameters[0].device)
        modes = framework.modes(device)
        if self.fault or not modes.grad:
            return call(*args, **kwargs)
        if self._moment:  # no update followed it: a scaler skipped it, or gradients are being accumulated
            self._decide(updating=False)
        self.step += 1
        state, arguments = global_state(framework, device), detached_copy(framework, (args, kwargs))
        buffers, self._spare_buffers = framework.copies(self._buffers(), self._spare_buffers), None
        moment = Moment(self.step, device, modes.autocast, state, arguments, buffers)
        with ExitStack() as taps:
            if self.step % self._every == 0:
                self._sampler = Sampler(framework, self.step)
                for tap in self._sampler.tap(self._model):
                    taps.callback(tap.remove)
            result = call(*args, **kwargs)
        for name, tensor in float_results(framework, result).items():
            moment.results.append(tensor.detach())
            framework.on_gradient_tensor(tensor, partial(self._keep_cotangent, moment, name))
        self._moment = moment
        return result

    def _before_update(self, skipping: bool) -> None:
        if self._moment:
            self._decide(updating=not skipping)

    def _trouble(self, moment: Moment) -> tuple[int, str]:
        """The one read from the device in an ordinary step. From then on, the GPU has nothing to do."""
        usual = statistics.median(self._norms) if len(self._norms) >= _WARM_UP else math.inf
        peak, norm = self._framework.peak_and_norm(
            moment.results, moment.norms or [self._framework.norm(moment.grads)]
        )
        moment.results, moment.grads = [], []
        sample, self._sampler = self._sampler and self._sampler.read(), None
        if sample:
            self.history.append(sample)
            for listener in self.listeners:
                listener(False)
        if not peak < math.inf or (sample and any(not size.headroom for size in sample.activations.values())):
            return _FORWARD, ""
        if not math.isfinite(norm):
            return _BACKWARD, ""
        if norm:
            self._norms.append(norm)
        # Against the largest too: late in training, a hard batch is far above the median.
        if self._spike and norm > self._spike * usual and norm > 10 * sorted(self._norms)[-2]:
            return _SPIKE, f": their norm is {norm:.3g}, against a usual {usual:.3g}"
        return 0, ""

    def _decide(self, updating: bool) -> None:
        moment, self._moment = self._moment, None
        assert moment is not None
        trouble, detail = self._trouble(moment)
        self._skips = self._skips + 1 if trouble == _BACKWARD and not updating else 0
        if trouble and (self._suspect is None or trouble > self._suspect[0]):
            self._suspect = trouble, moment, detail
        earlier = self._suspect and self._suspect[0] == _BACKWARD and self._suspect[1] is not moment
        if updating and earlier and math.isfinite(self._gradient_norm()):  # a scaler threw that pass away
            self._suspect = (trouble, moment, detail) if trouble else None
        due = self._suspect and (updating or self._suspect[0] == _FORWARD or self._skips >= _MOST_SKIPS)
        troubles, rank = self._framework.share(
            self._suspect[0] if self._suspect and due else 0, moment.device
        )
        if max(troubles):
            self._raise_alarm(troubles, rank, moment)
        elif not trouble:
            self._spare_buffers = moment.buffers

    def _raise_alarm(self, troubles: list[int], rank: int, latest: Moment) -> None:
        origin, suspect, report, path = troubles.index(max(troubles)), self._suspect, None, None
        _, moment, detail = suspect if suspect and rank == origin else (0, latest, "")
        where = f" on rank {origin} of {len(troubles)}" if len(troubles) > 1 else ""
        message = f"Training step {moment.step}{where} had {_TROUBLES[max(troubles)]}{detail}."
        if rank == origin:
            report = moment.diagnose(self._framework, self._model, self._buffers())
            report.notes.insert(0, message)
            report.environment |= {"step": str(moment.step)} | ({"rank": str(rank)} if where else {})
            path = self._free_path(f"gradlab-step{moment.step}" + (f"-rank{rank}" if where else ""))
            report.save(path)
            message += f" The weights are from before it, and the report is in {path}.\n{report.diagnosis}"
        self.fault, self._suspect = TrainingFault(message, moment.step, origin, report, path), None
        if self._stop:
            raise self.fault
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _free_path(self, stem: str) -> Path:
        paths = (self._folder / f"{stem}{f'-{n}' if n else ''}.gradlab" for n in itertools.count())
        return next(path for path in paths if not path.exists())


def watch(
    model: Any,
    optimizer: Any,
    *,
    folder: str | PathLike[str] = ".",
    every: int = 100,
    spike: float | None = 100.0,
    stop: bool = True,
    keep: int = 200,
) -> Watch:
    """Put a training loop under `with gl.watch(model, optimizer):`.

    At the first non-finite value or gradient spike, before the update, that step is diagnosed, its report is
    saved in `folder`, and `TrainingFault` is raised; with `stop=False` it is a warning instead.

    every: outputs and gradients are checked at each step; each layer's figures are taken every so many.
    spike: how many times the usual gradient norm counts as a spike. None turns that alarm off.
    keep: how many of the latest samples `history` holds.
    """
    if not hasattr(model, "_modules") or not list(model.parameters()):
        raise TypeError("gl.watch needs the module that is being trained, with its parameters.")
    if not callable(getattr(optimizer, "step", None)):
        raise TypeError(f"gl.watch needs the optimizer, to act before its step, not {optimizer!r}.")
    if every < 1 or keep < 1 or (spike is not None and not spike > 1):
        raise ValueError("`every` and `keep` must be at least 1, and `spike` above 1 or None.")
    directory = Path(folder).expanduser()
    directory.mkdir(parents=True, exist_ok=True)  # now, not after 40,000 steps
    return Watch(model, optimizer, directory, every, spike, stop, keep)
