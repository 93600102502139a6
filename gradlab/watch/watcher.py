"""`gl.watch`."""

import math
import statistics
import warnings
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

from gradlab.backend import Config
from gradlab.backend.devices import as_device
from gradlab.backend.dtypes import float32
from gradlab.engines import framework_for
from gradlab.engines.modules import main_dtype, walk, weights_of
from gradlab.engines.randomness import global_state
from gradlab.report import Finding, Report
from gradlab.watch.entries import Entries
from gradlab.watch.fault import TrainingFault, explain_spike, save
from gradlab.watch.figures import Sample, Sampler
from gradlab.watch.gradients import Sums, clipped_while_scaled
from gradlab.watch.moment import Moment, detached_copy, float_results, loss_of_result
from gradlab.watch.update import UpdateCheck

_WARM_UP = 20  # steps before a spike can be told from the start of training
_WINDOW = 100  # steps that a spike is measured against
_MOST_SKIPS = 32  # in a row. A scaler that has halved its scale so often is not fighting overflow
_MOST_OPEN = 64  # forward passes that no backward has reached
_FORWARD, _BACKWARD, _SPIKE = 3, 2, 1  # troubles, the gravest first
_TROUBLES = {
    _FORWARD: "a NaN or Inf in forward",
    _BACKWARD: "a NaN or Inf among the gradients",
    _SPIKE: "a gradient spike",
}


class Watch:
    def __init__(
        self,
        model: Any,
        optimizers: list[Any],
        folder: Path,
        every: int,
        spike: float | None,
        stop: bool,
        keep: int,
    ) -> None:
        self.history: deque[Sample] = deque(maxlen=keep)
        self.listeners: list[Callable[[bool], None]] = []  # told of each sample, and with True of the end
        self.fault: TrainingFault | None = None
        self.findings: list[Finding] = []  # what did not stop training, once for each kind
        self.step = -1  # counts the model's forward passes with gradients, from 0
        self.count_updates: Callable[[], int] = lambda: self._updates[id(optimizers[0])]
        self._framework = framework_for(model)
        self._model, self._optimizers = self._framework.unwrapped(model), optimizers
        self._folder, self._every, self._spike, self._stop = folder, every, spike, stop
        # Walking the model at every step would keep the GPU waiting.
        self._weights = weights_of(self._model)
        self._device = as_device(next(iter(self._weights.values())).device)
        self._buffer_tables = [module._buffers for _, module in walk(self._model) if module._buffers]
        self._spare_buffers: list[Any] | None = None
        self._norms: deque[float] = deque(maxlen=_WINDOW)
        self._last_norm = 0.0
        self._moments: list[Moment] = []  # passes that have not been looked at yet
        self._suspect: tuple[int, Moment, str] | None = None  # the worst pass since the last update
        self._sampler: Sampler | None = None
        self._taps = ExitStack()  # the sampler's
        self._skips = 0
        self._updates: Counter[int] = Counter()  # by optimizer
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        framework = self._framework
        self._hooks.callback(Entries(framework, self._model, self._begin, self._end).remove)
        for optimizer in self._optimizers:
            self._hooks.callback(framework.before_step(optimizer, partial(self._before_update, optimizer)))
        self._hooks.callback(lambda: [listener(True) for listener in self.listeners])
        self._sums = Sums(framework, self._weights)
        handles = list(self._sums.handles)
        if not framework.keeps_own_gradients:
            handles += [
                it.register_hook(self._keep_gradient) for it in self._weights.values() if it.requires_grad
            ]
        for handle in handles:
            self._hooks.callback(handle.remove)
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        with self._hooks:
            if kind is None and self._moments and not self.fault:
                self._decide(updating=False)
        self._moments, self._suspect = [], None

    def loss(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `loss(output, target)`, so that a diagnosis can look inside it too."""

        def watched(output: Any, target: Any = None, *args: Any, **kwargs: Any) -> Any:
            def loss(output: Any, target: Any = None) -> Any:
                return function(output, *([] if target is None else [target]), *args, **kwargs)

            value, framework = loss(output, target), self._framework
            if self._moments and value.requires_grad:
                moment = self._moments[-1]
                moment.results.append(value.detach())
                plain = function if not (args or kwargs) and output is moment.given else loss
                if of_result := loss_of_result(framework, moment.given, output, plain):
                    moment.loss, moment.target = of_result, detached_copy(framework, target)
                    framework.on_gradient_tensor(
                        value, lambda grad: setattr(moment, "loss_scale", framework.copy(grad))
                    )
            return value

        return watched

    # A pass

    def _buffers(self) -> list[Any]:
        return [buffer for table in self._buffer_tables for buffer in table.values() if buffer is not None]

    def _gradient_norm(self) -> Any:
        return self._framework.norm([it.grad for it in self._weights.values() if it.grad is not None])

    def _keep_cotangent(self, moment: Moment, name: str, gradient: Any) -> None:
        if self._framework.keeps_own_gradients and not moment.cotangents:
            # Before the loop can clip them.
            self._framework.after_backward(lambda: moment.norms.append(self._gradient_norm()))
        moment.cotangents[name], moment.given = self._framework.copy(gradient), None

    def _keep_gradient(self, grad: Any) -> None:
        if self._moments and grad is not None:
            self._moments[-1].grads.append(grad)

    def _begin(self, name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Moment | None:
        framework, modes = self._framework, self._framework.modes(self._device)
        if self.fault or not modes.grad:
            return None
        # No update followed those: a scaler skipped it, or gradients are being accumulated.
        if any(it.cotangents for it in self._moments) or len(self._moments) >= _MOST_OPEN:
            self._decide(updating=False)
        self.step += not (name and self._moments)  # a child that is called after another continues its pass
        state, arguments = global_state(framework, self._device), detached_copy(framework, (args, kwargs))
        buffers, self._spare_buffers = framework.copies(self._buffers(), self._spare_buffers), None
        if self.step % self._every == 0:
            self._sampler = self._sampler or Sampler(framework, self.step)
            for tap in self._sampler.tap(module, name):
                self._taps.callback(tap.remove)
        return Moment(self.step, name, module, self._device, modes.autocast, state, arguments, buffers)

    def _end(self, moment: Moment, result: Any) -> None:
        self._taps.close()
        if result is not None:
            for name, tensor in float_results(self._framework, result).items():
                moment.results.append(tensor.detach())
                self._framework.on_gradient_tensor(tensor, partial(self._keep_cotangent, moment, name))
            moment.given = result
            self._moments.append(moment)

    def _trouble(self, moment: Moment) -> tuple[int, str]:
        """The one read from the device in an ordinary step. From then on, the GPU has nothing to do."""
        usual = statistics.median(self._norms) if len(self._norms) >= _WARM_UP else math.inf
        peak, norm = self._framework.peak_and_norm(
            moment.results, moment.norms or [self._framework.norm(moment.grads)]
        )
        moment.results, moment.grads, moment.given, self._last_norm = [], [], None, norm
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

    def _worst(self) -> tuple[int, Moment, str]:
        """A NaN in backward begins in the first pass that was handed none."""
        found = [(self._trouble(moment), moment) for moment in self._moments]
        self._moments, worst = [], max(trouble for (trouble, _), _ in found)
        alike = [(worst, moment, detail) for (trouble, detail), moment in found if trouble == worst]
        if worst != _BACKWARD:
            return alike[0]
        clean = (it for it in alike if math.isfinite(self._framework.norm(list(it[1].cotangents.values()))))
        return next(clean, alike[-1])

    def _decide(self, updating: bool) -> None:
        trouble, moment, detail = self._worst()
        self._skips = self._skips + 1 if trouble >= _BACKWARD and not updating else 0
        if trouble and (self._suspect is None or trouble > self._suspect[0]):
            self._suspect = trouble, moment, detail
        earlier = self._suspect and self._suspect[0] == _BACKWARD and self._suspect[1] is not moment
        if updating and earlier and math.isfinite(self._gradient_norm()):  # a scaler threw that pass away
            self._suspect = (trouble, moment, detail) if trouble else None
        worst, framework = self._suspect[0] if self._suspect else 0, self._framework
        # Processes meet only at an update: they may make different numbers of passes before it.
        if updating:
            troubles, rank = framework.share(worst, self._device)
        else:
            due = (worst == _FORWARD and not framework.is_distributed) or self._skips >= _MOST_SKIPS
            troubles, rank = [worst if due else 0], 0
        if max(troubles):
            self._raise_alarm(troubles, rank)
        elif not trouble:
            self._spare_buffers = moment.buffers

    # The update

    def _before_update(self, optimizer: Any, skipping: bool) -> None:
        if self.fault:
            return
        latest = self._moments[-1] if self._moments else None
        if latest:
            self._decide(updating=not skipping)
        elif self.step < 0:
            self._without_forward(skipping)
        if skipping or self.fault:
            return
        if self._updates[id(optimizer)] % self._every == 0:
            self._judge_update(optimizer, latest)
        self._updates[id(optimizer)] += 1
        self._sums.active = self._updates[id(optimizer)] % self._every == 0

    def _without_forward(self, skipping: bool) -> None:
        if not self._updates:
            warnings.warn(
                "gl.watch sees an update, but no forward pass of the model or its children. It can stop a "
                "NaN, but not say where it arose. Watch the module that the loop calls, after compiling it.",
                RuntimeWarning,
                stacklevel=4,
            )
        if not (skipping or math.isfinite(self._gradient_norm())):
            message = f"Update {self.count_updates()} had {_TROUBLES[_BACKWARD]}, and was not applied."
            self._stop_with(TrainingFault(message, self.step, 0, None, None, None, self.count_updates()))

    def _judge_update(self, optimizer: Any, latest: Moment | None) -> None:
        framework, names = self._framework, {id(it): name for name, it in self._weights.items()}
        try:
            found: list[Finding | None] = [*UpdateCheck(framework, optimizer, names).findings()]
        except Exception as failure:  # any class may be an optimizer, and training must go on
            found = []
            if not self._updates[id(optimizer)]:
                warnings.warn(
                    f"The updates of {type(optimizer).__name__} are not judged: {failure}", stacklevel=4
                )
        scale, taken_out = framework.gradient_scales(optimizer)
        if scale > 1:
            found.append(
                clipped_while_scaled(self._last_norm, float(self._gradient_norm()) * taken_out, scale)
            )
        findings = [it for it in (*found, self._sums.finding()) if it]
        error = next((it for it in findings if it.severity == "error"), None)
        troubles, rank = framework.share(int(bool(error)), self._device)
        if max(troubles):
            origin = troubles.index(1)
            report = self._report_of(error) if error and rank == origin else None
            self._finish(
                f"Training step {self.step} had an update that is not finite.",
                report,
                latest,
                origin,
                troubles,
            )
        for finding in findings:
            if finding.severity != "error" and all(
                (it.cause, it.fix) != (finding.cause, finding.fix) for it in self.findings
            ):
                self.findings.append(finding)
                warnings.warn(f"{finding.evidence} {finding.fix}", RuntimeWarning, stacklevel=4)

    def _report_of(self, finding: Finding) -> Report:
        dtype = main_dtype(self._framework, self._model) or float32
        return Report(
            self._framework.kind(self._model),
            Config(self._device, dtype.name),
            Config("cpu", "float64"),
            [],
            [finding],
        )

    # A fault

    def _raise_alarm(self, troubles: list[int], rank: int) -> None:
        origin, suspect, report, detail = troubles.index(max(troubles)), self._suspect, None, ""
        moment = suspect[1] if suspect else None
        if suspect and moment and rank == origin:
            try:
                report = moment.diagnose(self._framework, self._buffers())
                detail = suspect[2] + (
                    f". {explain_spike(self._framework, report, moment)}".rstrip(".") if suspect[2] else ""
                )
            except Exception as error:  # the other processes are waiting
                detail = f"{suspect[2]}. It could not be diagnosed ({type(error).__name__}: {error})"
        where = f" on rank {origin} of {len(troubles)}" if len(troubles) > 1 else ""
        message = f"Training step {(moment or self).step}{where} had {_TROUBLES[max(troubles)]}{detail}."
        self._finish(message, report, moment, origin, troubles)

    def _finish(
        self, message: str, report: Report | None, moment: Moment | None, origin: int, troubles: list[int]
    ) -> None:
        step, path, shared = moment.step if moment else self.step, None, len(troubles) > 1
        for buffer, value in (
            zip(self._buffers(), moment.buffers, strict=False) if moment and self._stop else ()
        ):
            self._framework.restore(buffer, value)
        if report:
            report.notes.insert(0, message)
            report.environment |= {"step": str(step)} | ({"rank": str(origin)} if shared else {})
            message += " The weights, buffers and optimizer are as before it." * self._stop
            message += f"\n{report.culprit}\n" if report.culprit else " "
            try:
                path = save(
                    self._framework,
                    report,
                    moment,
                    self._folder,
                    f"gradlab-step{step}" + f"-rank{origin}" * shared,
                )
                message += f"Open it with gl.Lab(gl.load({str(path)!r})). The batch is beside it."
            except OSError as error:
                message += f"The report could not be saved ({error}). It is in this fault's `.report`."
        if shared:  # no process may end the job before the report is written
            self._framework.share(0, self._device)
        inputs = moment.inputs if moment and report else None
        self._stop_with(TrainingFault(message, step, origin, report, path, inputs, self.count_updates()))

    def _stop_with(self, fault: TrainingFault) -> None:
        self.fault, self._suspect = fault, None
        if self._stop:
            self._hooks.close()  # a trainer tells its callbacks of no exception
            raise fault
        warnings.warn(str(fault), RuntimeWarning, stacklevel=2)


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

    optimizer: one, or a list of them.
    every: outputs and gradients are checked at each step; layers' figures and the update every so many.
    spike: how many times the usual gradient norm counts as a spike. None turns that alarm off.
    keep: how many of the latest samples `history` holds.
    """
    if not hasattr(model, "_modules") or not list(model.parameters()):
        raise TypeError("gl.watch needs the module that is being trained, with its parameters.")
    # Accelerate and Lightning wrap the optimizer that takes the step.
    optimizers = [
        getattr(it, "optimizer", it)
        for it in (optimizer if isinstance(optimizer, list | tuple) else [optimizer])
    ]
    if not optimizers or not all(callable(getattr(it, "step", None)) for it in optimizers):
        raise TypeError(f"gl.watch needs the optimizer, to act before its step, not {optimizer!r}.")
    if every < 1 or keep < 1 or (spike is not None and not spike > 1):
        raise ValueError("`every` and `keep` must be at least 1, and `spike` above 1 or None.")
    directory = Path(folder).expanduser()
    directory.mkdir(parents=True, exist_ok=True)  # now, not after 40,000 steps
    return Watch(model, optimizers, directory, every, spike, stop, keep)
