"""Follow one framework's training loop, and judge each update."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from gradlab.frameworks.events import private_run
from gradlab.frameworks.protocols import Framework, Module, Tensor
from gradlab.frameworks.training import Peers, Reading, Scalar, optimized_weights
from gradlab.watch.alarms import Alarms
from gradlab.watch.checks import Checks
from gradlab.watch.checks.base import Context
from gradlab.watch.checks.spike import Spikes
from gradlab.watch.figures import update_ratios
from gradlab.watch.forward import Forward
from gradlab.watch.log import Log, Pulse
from gradlab.watch.models import Models
from gradlab.watch.options import Options
from gradlab.watch.records import SAMPLE_SIZE, Inspection, Pass, Step
from gradlab.watch.tape import loop_site

_MOST_SKIPS = 32  # in a row. A scaler that has halved its scale so often is not fighting overflow
_FIRST_UPDATES, _FIRST_OPTIMIZERS = 3, 16  # that are all inspected
_NO_FORWARD = (
    "gl.watch sees an update, but no forward pass of a module. It can stop a NaN, but not say where it "
    "arose. "
    "If the whole step is one compiled function, compile the model instead."
)


class _Accumulated(NamedTuple):
    """A pass that another has followed with no update between them."""

    backward: Pass
    reading: Reading


class _Progress:
    """One optimizer's."""

    def __init__(self, is_watched: bool, is_early: bool, spike: float | None) -> None:
        self.is_watched, self.count, self.spikes = is_watched, 0, Spikes(spike)
        self.inspect_until, self.weights = _FIRST_UPDATES * is_early, -1
        self.last_step = -1  # of its latest update


class Loop(Forward):
    """A `LoopListener`. `Forward` has the half that leads up to backward."""

    def __init__(
        self, framework: Framework, log: Log, options: Options, model: Module | None, optimizers: list[Any]
    ) -> None:
        super().__init__(framework, Models(framework, model), log, options, expects_training=bool(optimizers))
        self._optimizers = optimizers
        self._alarms = Alarms(framework, self.models, log, options)
        self._checks = Checks(Context(framework, self.models, log, options, lambda: self._alarms.peers))
        self._progress: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()
        self._latest: Pass | None = None
        self._accumulated: _Accumulated | None = None
        self._suspect: tuple[float, Pass] | None = None  # what it added to the gradient norm, and the pass
        self._norm_so_far = 0.0
        self._unclipped: Scalar | None = None
        self._open: Step | None = None  # being taken
        self._unread: Step | None = None  # taken, but the device has yet to say how it went
        self._optimizers_seen = self._skips = 0
        self._round: set[int] = set()  # the optimizers that have stepped in this update
        self._all_watch: bool | None = None
        self._is_spoiled = False  # `stop` is off, and the last update was not finite

    @property
    def peers(self) -> Peers | None:
        return self._alarms.peers

    def attach(self, stack: ExitStack) -> None:
        stack.callback(self._forget)
        stack.callback(self._checks.close)
        super().attach(stack)
        self._alarms.peers = self._alarms.peers or self.framework.peers()
        stack.enter_context(self.framework.listening(self))

    def finish(self) -> None:
        """The block has ended without an exception."""
        self.catch_up()
        self._read_accumulated()
        if (latest := self._latest) and not latest.is_logged:
            self._log_pass(latest, *self.framework.read([*self._figures(latest), 0.0]).wait())
            if not latest.is_finite:
                self._warn_of_unapplied(latest, "No update followed.")
        self.finish_forward()
        self._checks.finish(self.first_call)

    def _forget(self) -> None:
        self._abandon_step()
        self._latest = self._accumulated = self._suspect = self._open = self._unread = None

    def _abandon_step(self) -> None:
        """One whose optimizer has raised."""
        step, self._open = self._open, None
        if step and step.guard and not step.guard.keeps_weights:
            step.guard.undo()

    def _warn_of_output(self, forward: Pass) -> None:
        with private_run():
            self._alarms.unapplied(forward, "a NaN or Inf in its output", "The program goes on.")

    def _on_new_pass(self) -> None:
        self._alarms.peers = self._alarms.peers or self.framework.peers()  # the job may have begun meanwhile
        if self._latest and self._latest.is_applied:
            self._latest = None

    # Backward

    def begin_backward(self, roots: Sequence[Tensor], retains: bool) -> None:
        if self.is_capturing():
            return
        self.catch_up()
        self._read_accumulated()
        if (latest := self._latest) and not latest.is_logged:
            weights = [w for module in latest.modules for w in self.models.parts(module).weights]
            squares = self.framework.squares([grad for w in weights if (grad := w.grad) is not None])
            reading = self.framework.read([*self._figures(latest), squares.total])
            self._accumulated = _Accumulated(latest, reading)
        self._latest, self._unclipped = self.open_pass(roots, retains), None
        self._checks.each("before_backward", self._latest, roots)

    def end_backward(self, error: BaseException | None) -> None:
        if backward := self.close_pass():
            self._checks.each("after_backward", backward)
        self.on_error(error)

    def _figures(self, backward: Pass | None) -> list[Scalar]:
        """The loss, and the largest output."""
        calls = backward.calls if backward else []
        return [
            backward.loss if backward and backward.loss is not None else 0.0,
            calls[-1].peak if calls else 0.0,
        ]

    def _log_pass(self, backward: Pass, loss: float, peak: float, norm: float) -> None:
        if backward.is_logged:
            return
        backward.is_logged, backward.is_finite = True, math.isfinite(loss) and peak < math.inf
        self.log_sample()
        self.log.add_pulse(Pulse(backward.step, peak, norm, None if backward.loss is None else loss))

    def _read_accumulated(self) -> None:
        """Keep the pass that made the sum of the gradients not finite, or that added most to it."""
        if not (accumulated := self._accumulated):
            return
        self._accumulated, backward = None, accumulated.backward
        loss, peak, squares = accumulated.reading.wait()
        norm, earlier = math.sqrt(squares) if squares < math.inf else math.inf, self._norm_so_far
        self._log_pass(backward, loss, peak, norm)
        if norm < earlier:  # they were cleared
            self._suspect, earlier = None, 0.0
        if earlier < math.inf and (not self._suspect or norm - earlier > self._suspect[0]):
            self._suspect = norm - earlier, backward
        self._norm_so_far, self._skips = norm, 0 if backward.is_finite else self._skips + 1
        if not math.isfinite(loss) and 0 < norm < math.inf:
            self._warn_of_unapplied(backward, "Its gradients are finite, so training goes on.")
        elif self._skips == _MOST_SKIPS:
            self._warn_of_unapplied(
                backward, f"So had the {_MOST_SKIPS - 1} before it, and no update followed."
            )

    def on_clip(self, norm: Scalar) -> None:
        self._unclipped = (
            norm if self._unclipped is None else self._unclipped.maximum(norm.to(self._unclipped))
        )

    def on_skip(self, optimizer: Any) -> None:
        self.catch_up()
        self._read_accumulated()
        backward, self._suspect, self._norm_so_far = self._blamed(math.inf), None, 0.0
        if not (backward and self._latest and self._progress_of(optimizer).is_watched):
            return
        self._log_pass(self._latest, *self.framework.read([*self._figures(self._latest), math.inf]).wait())
        self._latest.is_applied, self._skips = True, self._skips + 1
        self._checks.each("on_skip")
        if not backward.is_finite:
            self._warn_of_unapplied(backward, "The gradient scaler skipped the update.")
        elif self._skips == _MOST_SKIPS:
            self._warn_of_unapplied(
                backward, f"The gradient scaler has skipped {_MOST_SKIPS} updates in a row."
            )

    def _warn_of_unapplied(self, backward: Pass, outcome: str, step: Step | None = None) -> None:
        if not self._is_spoiled:
            what = f"a NaN or Inf {'among the gradients' if backward.is_finite else 'in forward'}"
            with private_run():
                self._alarms.unapplied(backward, what, outcome, step)

    def _blamed(self, norm: float) -> Pass | None:
        """Of the passes whose gradients add up to this norm."""
        is_earlier = self._suspect and self._suspect[0] >= norm / 2
        return self._suspect[1] if self._suspect and is_earlier else self._latest

    # The update

    def _progress_of(self, optimizer: Any) -> _Progress:
        if optimizer not in self._progress:
            # An optimizer may hand its weights to another, as SAM does.
            given = {id(weight) for other in self._optimizers for weight in optimized_weights(other)}
            is_watched = not given or any(id(weight) in given for weight in optimized_weights(optimizer))
            self._optimizers_seen += 1
            is_early = self._optimizers_seen <= _FIRST_OPTIMIZERS
            self._progress[optimizer] = _Progress(is_watched, is_early, self.options.spike)
        return self._progress[optimizer]

    def begin_step(self, optimizer: Any, again: bool) -> None:
        progress, framework = self._progress_of(optimizer), self.framework
        if not progress.is_watched or self.is_capturing():
            return
        self.before_backward()
        self.catch_up()
        self._read_accumulated()
        latest = self._latest = self._latest or self.pass_without_backward()
        held = optimized_weights(optimizer)
        pairs = [(weight, grad) for weight in held if (grad := weight.grad) is not None]
        weights, gradients = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        site, squares, label = (
            loop_site(),
            framework.squares(gradients),
            self.log.count_updates(),
        )
        unclipped = None if self.models.step_with_peers else self._unclipped
        step = Step(
            optimizer,
            progress.count,
            label,
            self.log.step,
            site,
            held,
            weights,
            latest,
            squares,
            unclipped,
            again,
        )
        if again:
            self._judge_gradients(step)
            return
        self._abandon_step()
        if self._is_inspected(progress, step):
            with self.log.surviving("sample the weights"):
                samples = framework.samples(gradients + weights, SAMPLE_SIZE)
                step.inspection = Inspection(samples[: len(weights)], samples[len(weights) :])
        elif self._may_defer(step) and latest:
            buffers = [call.buffers.snapshot for call in latest.calls]
            step.guard = framework.guard_step(optimizer, weights, buffers, squares.total)
        if not step.guard:
            self._judge_gradients(step)
        if step.number == 0 and weights and not self.has_seen_a_call:
            self.log.note_blind_spot(_NO_FORWARD)
        self._checks.each("before_step", step)
        self._open, self._unclipped = step, None
        if latest:
            latest.is_applied = True

    def _is_inspected(self, progress: _Progress, step: Step) -> bool:
        if len(step.weights) > progress.weights >= 0:  # such as layers that have been unfrozen
            progress.inspect_until = step.number + _FIRST_UPDATES
        progress.weights = max(progress.weights, len(step.weights))
        is_due = step.number < progress.inspect_until or (
            step.number > 0 and step.number % self.options.every == 0
        )
        return is_due or self._is_sampled(step) or self._checks.want_inspection()

    def _is_sampled(self, step: Step) -> bool:
        """Whether the layers' statistics were taken in one of this update's passes."""
        latest = self.sampled_step()
        return latest is not None and latest > self._progress[step.optimizer].last_step

    def _may_defer(self, step: Step) -> bool:
        options = self.options
        needs_host = self.models.step_with_peers or self.framework.in_backward()
        return options.stop and not (options.stop_on_spike or needs_host or self._suspect or step.is_midway)

    def _total(self, squares: Scalar) -> Scalar:
        """Of all ranks, if each has only its share of the tensors."""
        peers = self._alarms.peers
        if not (peers and self.models.step_with_peers):
            return squares
        if self._all_watch is None:
            self._all_watch = peers.all_watch()
        if not self._all_watch:
            self.log.note_blind_spot(
                "gl.watch checks only this rank's shards. Put every rank's loop under it."
            )
        return peers.add_up(squares) if self._all_watch else squares

    def _scalars(self, step: Step) -> list[Scalar]:
        unclipped = math.nan if step.unclipped is None else step.unclipped
        checksum = self.checksum(step.latest)
        return [*self._figures(step.latest), checksum, unclipped, self._total(step.gradients.total)]

    def _judge_gradients(self, step: Step, numbers: list[float] | None = None) -> None:
        loss, peak, step.checksum, unclipped, squares = (
            numbers or self.framework.read(self._scalars(step)).wait()
        )
        norm = math.sqrt(squares) if squares < math.inf else math.inf
        spiking = max(norm, unclipped if unclipped < math.inf else 0.0)
        backward, self._suspect, self._norm_so_far, self._skips = self._blamed(spiking), None, 0.0, 0
        if latest := step.latest:
            backward = latest if step.guard else backward
            step.loss, latest.is_applied = None if latest.loss is None else loss, True
            self._log_pass(latest, loss, peak, spiking)
        with private_run():
            if norm == math.inf:
                self._alarm(self._alarms.nonfinite_gradients, step, backward, self._checks.divergence(step))
                return
            if step.inspection:
                finding = self._checks.predict_nonfinite(step, spiking)
                if self.framework.read([self._total(float(bool(finding)))]).wait()[0]:
                    self._alarm(self._alarms.nonfinite_update, step, finding)
                    return
            if latest and not math.isfinite(loss):
                self._warn_of_unapplied(latest, "Its gradients are finite, so training goes on.", step)
            usual = None if step.is_midway else self._progress[step.optimizer].spikes.usual_if_spike(spiking)
            if usual and (
                self.options.stop_on_spike or not (self.log.has("spike") or self.log.has("divergence"))
            ):
                self._alarm(partial(self._alarms.spike, step, backward, spiking, usual), spoils=False)

    def _alarm(self, raise_it: Callable[..., None], *arguments: Any, spoils: bool = True) -> None:
        if self._is_spoiled:  # the weights are NaN, and every step would say so
            return
        self._is_spoiled = spoils and not self.options.stop
        try:
            raise_it(*arguments)
        except BaseException as error:
            self.on_error(error)
            raise

    def end_step(self, optimizer: Any) -> None:
        if not (step := self._open) or step.optimizer is not optimizer:
            return
        framework, progress, self._open = self.framework, self._progress[optimizer], None
        progress.count += 1
        # The optimizers of one iteration, as in a GAN, make one update together.
        if not self._round or id(optimizer) in self._round or progress.count == 1 < self.log.updates:
            self.log.updates, self._round = self.log.updates + 1, set()
        self._round.add(id(optimizer))
        step.results = framework.squares(step.weights)
        if step.guard:
            step.guard.settle(step.gradients.total + step.results.total)
        step.reading = framework.read(
            [self._total(step.results.total), *(self._scalars(step) if step.guard else ())]
        )
        if step.inspection:
            step.inspection.after.extend(framework.samples(step.weights, SAMPLE_SIZE))
        self._checks.each("on_step_taken", step)
        self._unread = step
        if step.reading.is_ready or step.inspection:
            self.catch_up()
        self.log.on_update()

    def catch_up(self) -> None:
        """Read how the last update went. By the end of the next forward pass, that keeps no GPU waiting."""
        if not (step := self._unread):
            return
        assert step.reading
        self._unread, (squares, *numbers) = None, step.reading.wait()
        if step.guard:
            self._judge_gradients(step, numbers)
        if not squares < math.inf:
            with private_run():
                self._alarm(self._alarms.nonfinite_weights, step, self._checks.divergence(step))
                return
        self._is_spoiled, step.weight_norm = False, math.sqrt(squares)
        was_sampled, self._progress[step.optimizer].last_step = self._is_sampled(step), step.step
        if step.inspection and was_sampled and self.log.history:
            self.log.history[-1].updates |= update_ratios(step, self.models.weight_names())
        self._checks.each("after_step", step)
