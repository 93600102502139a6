"""Follow a loop's forward passes: the calls of its models, and the ops that lead from them to a loss."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from gradlab.backend.devices import as_device
from gradlab.frameworks.events import in_private_run
from gradlab.frameworks.intercept import Tap
from gradlab.frameworks.modules import entries, walk
from gradlab.frameworks.protocols import Framework, Module, Tensor
from gradlab.frameworks.randomness import global_state
from gradlab.frameworks.training import Scalar
from gradlab.frameworks.tree import leaves
from gradlab.judge.measure.source import Site
from gradlab.watch.figures import Sampler
from gradlab.watch.log import Log
from gradlab.watch.models import Models
from gradlab.watch.options import Options
from gradlab.watch.records import Pass
from gradlab.watch.tape import Call, Entry, Tape, history, loop_site

_MOST_OPS = 4096  # after one call. Code that goes on for longer is not a loss
_LARGEST_COTANGENT = 1 << 24  # elements
_ATTRIBUTE = "__get__"  # the op that reads one, such as `.shape`


class _Running(NamedTuple):
    call: Call | None
    first_node: int
    was_taping: bool
    taps: ExitStack


class Forward(ABC):
    def __init__(
        self, framework: Framework, models: Models, log: Log, options: Options, expects_training: bool
    ) -> None:
        self.framework, self.models, self.log, self.options = framework, models, log, options
        self.is_busy = self.has_seen_a_call = False
        self.on_error: Callable[[BaseException | None], None] = lambda error: None
        self.has_ended: Callable[[], bool] = lambda: False  # a trainer may be gone, and not have said so
        self.first_call: Call | None = None  # until there is a backward pass
        self._tape, self._recorder = Tape(framework), framework.op_recorder(self.run_op)
        self._ops_left, self._is_open, self._calls = 0, False, 0
        self._is_inference = not expects_training  # so far
        self._nonfinite: Pass | None = None
        self._running: tuple[Pass, list[Entry] | None] | None = None  # and the entries whose graph it frees
        self._reached: dict[Call, dict[str, Tensor]] = {}
        self._scaled: tuple[weakref.ref[Tensor], Tensor, Scalar] | None = None
        self._batches: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._sampler: Sampler | None = None

    def attach(self, stack: ExitStack) -> None:
        stack.callback(self._tape.clear)
        stack.callback(self.before_backward)
        stack.callback(lambda: self._reached.clear())
        model = self.models.given
        # `model.forward(x)` is seen as the calls of its children, unless it uses weights of its own.
        if model is not None and entries(model._parameters) and not self.framework.is_compiled(model):
            stack.callback(Tap(model, partial(self._around_forward, model), "forward").remove)

    @property
    def is_taping(self) -> bool:
        return self._ops_left > 0

    @abstractmethod
    def catch_up(self) -> None: ...

    @abstractmethod
    def _on_new_pass(self) -> None: ...

    @abstractmethod
    def _warn_of_output(self, forward: Pass) -> None: ...

    def is_capturing(self) -> bool:
        if capturing := self.framework.is_capturing():
            self.log.note_blind_spot("gl.watch cannot see the steps that a CUDA graph replays.")
        return capturing

    # Calls

    def _around_forward(self, model: Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.framework.is_tracing() or self.is_busy or not (token := self.begin_call(model, args, kwargs)):
            return run(*args, **kwargs)
        try:
            result = run(*args, **kwargs)
        except BaseException as error:
            self.end_call(token, None, error)
            raise
        self.end_call(token, result, None)
        return result

    def begin_call(self, outer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Running | None:
        framework = self.framework
        if framework.is_tracing() or framework.in_backward() or self.is_capturing() or self.has_ended():
            return None
        module, was_taping = framework.innermost(outer), self._ops_left > 0
        self._recorder.stop()
        if not self.models.has_weights(outer, module) or framework.is_redirected(module):
            return self._recorder.start() if was_taping else None  # type: ignore[func-returns-value]
        device = self._tape.device = as_device(self.models.parts(module).weights[0].device)
        call, taps, has_gradients = None, ExitStack(), framework.modes(device).grad
        if not has_gradients:
            self.catch_up()
        if has_gradients or self._is_inference:
            with self.log.surviving("record a call of the model"):
                call = self._describe(module, args, kwargs, has_gradients)
        if has_gradients and self.log.step % self.options.every == 0 and not _compiles(framework, outer):
            if not self._sampler or self._sampler.step != self.log.step:
                self._sampler = Sampler(framework, self.log.step)
            for tap in self._sampler.tap(module):
                taps.callback(tap.remove)
        self.is_busy = self.has_seen_a_call = True
        return _Running(call, framework.autograd.next_node(), was_taping, taps)

    def _describe(self, module: Module, args: Any, kwargs: Any, has_gradients: bool) -> Call:
        framework, device = self.framework, self._tape.device
        if has_gradients and (not self._is_open or module is self.models.given):
            self.log.step, self._is_open, self._reached = self.log.step + 1, True, {}
            self._on_new_pass()
        if has_gradients:
            self.models.called_at[module] = self.log.step
        batch = next(iter(leaves((args, kwargs), framework.tensor_type).values()), None)
        batch = batch if (base := getattr(batch, "_base", None)) is None else base
        is_reused, self._calls = id(batch) in self._batches, self._calls + 1
        if batch is not None:
            self._batches[id(batch)] = batch
        return Call(
            *self._tape.describe(module, args, kwargs, is_call=True),
            step=self.log.step,
            device=device,
            training=module.training,
            random_state=global_state(framework, device),
            buffers=self.models.parts(module).buffers(framework),
            is_reused=is_reused,
        )

    def end_call(self, token: _Running, result: Any, error: BaseException | None) -> None:
        self.is_busy, call = False, token.call
        token.taps.close()
        if error:
            self.before_backward()
            return self.on_error(error)
        if call:
            with self.log.surviving("follow the model's outputs"):
                self._follow(call, result, token.first_node)
        self.catch_up()
        if call and self._is_inference:
            with self.log.surviving("check the model's outputs"):
                self._check_outputs(call, result)
        if call and call.hooks:
            self._ops_left = _MOST_OPS
        return self._recorder.start() if token.was_taping or (call and call.hooks) else None

    def _follow(self, call: Call, result: Any, first_node: int) -> None:
        results = dict(self._tape.add_results(call, result, first_node))
        for path, tensor in results.items():
            call.hooks += self.framework.on_gradient_tensor(tensor, partial(self._on_gradient, call, path))
        if (output := next((tensor for tensor in results.values() if tensor.shape), None)) is not None:
            call.peak = self.framework.peak(output)

    def _check_outputs(self, call: Call, result: Any) -> None:
        framework, self.first_call = self.framework, self.first_call or call
        outputs = leaves(result, framework.tensor_type, objects=False).values()
        peaks = [framework.peak(tensor) for tensor in outputs if "float" in str(tensor.dtype)]
        if not all(peak < math.inf for peak in framework.read(peaks).wait()):
            self._is_inference, found = False, Pass(self._calls - 1, call.site, cotangents={call: {}})
            if call.hooks:  # if backward follows, its update is judged instead
                self._nonfinite = found
            else:
                self._warn_of_output(found)

    def finish_forward(self) -> None:
        found, self._nonfinite = self._nonfinite, None
        if found:
            self._warn_of_output(found)

    def sampled_step(self) -> int | None:
        history = self.log.history
        return self._sampler.step if self._sampler else history[-1].step if history else None

    def log_sample(self) -> None:
        if sampler := self._sampler:
            self._sampler = None
            self.log.history.append(sampler.read(self.models.name_of))

    # The ops between and after the calls

    def run_op(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        framework, tape = self.framework, self._tape
        if self._ops_left <= 0 or in_private_run() or not tape.is_followed(args, kwargs):
            return function(*args, **kwargs)
        first_node = framework.autograd.next_node()
        if getattr(function, "__name__", "") == _ATTRIBUTE:
            if not isinstance(result := function(*args), framework.tensor_type):
                return result
            entry = Entry(*tape.describe(function, args, kwargs, is_call=False))
        elif framework.is_tracing() or not framework.modes(tape.device).grad:
            return function(*args, **kwargs)
        else:
            entry = Entry(*tape.describe(function, args, kwargs, is_call=False))
            result = function(*args, **kwargs)
        self._ops_left -= 1
        tape.add_op(entry, result, args, first_node)
        return result

    def run_as_one_op(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_busy or self._ops_left <= 0:
            return function(*args, **kwargs)
        self._recorder.stop()
        self.is_busy = True
        try:
            return self.run_op(function, args, kwargs)
        finally:
            self.is_busy = False
            self._recorder.start()

    def on_scale(self, loss: Tensor, scaled: Tensor, scale: Scalar) -> None:
        self._scaled = weakref.ref(scaled), loss, scale

    # Backward

    def before_backward(self) -> None:
        self._ops_left = 0
        self._recorder.stop()

    def open_pass(self, roots: Sequence[Tensor], retains: bool) -> Pass:
        self._is_open = self._is_inference = False
        self.first_call = self._nonfinite = None
        backward = Pass(self.log.step, loop_site())
        scaled, self._scaled = self._scaled, None
        if len(roots) == 1:
            loss = roots[0]
            if scaled and scaled[0]() is loss:
                _, loss, backward.scale = scaled
            if math.prod(self.framework.shape_and_dtype(loss)[0]) == 1:
                backward.loss = loss.detach().reshape(())
            backward.source = self._tape.source_of(loss)
        sources = filter(None, [backward.source, *map(self._tape.source_of, roots)])
        entries = history(*(source.entry for source in sources))
        is_scaled = bool(backward.source) and loss is not roots[0]
        backward.entries = history(backward.source.entry) if backward.source and is_scaled else entries
        self._reached, self._running = backward.cotangents, (backward, None if retains else entries)
        return backward

    def _on_gradient(self, call: Call, path: str, gradient: Tensor) -> None:
        cotangents = self._reached.setdefault(call, {})
        # What reaches the other results after the model's own loss is that loss's gradient.
        has_loss = any(not cotangent.shape for cotangent in cotangents.values())
        if not (gradient.shape and has_loss) and math.prod(gradient.shape) <= _LARGEST_COTANGENT:
            cotangents[path] = gradient.detach()

    def close_pass(self) -> Pass | None:
        if not self._running:
            return None
        (backward, spent), self._running, self._reached = self._running, None, {}
        if calls := backward.calls:
            backward.step = calls[-1].step
        if spent is not None:
            self._tape.forget([*spent, *calls])
        return backward

    def pass_without_backward(self) -> Pass | None:
        """For a loop that takes its gradients with `autograd.grad`."""
        reached, self._reached, self._is_open, self._is_inference = self._reached, {}, False, False
        self.first_call = self._nonfinite = None
        return Pass(self.log.step, Site(), cotangents=reached) if reached else None

    def checksum(self, backward: Pass | None) -> Scalar:
        """Of the batch."""
        slots = backward.calls[0].slots if backward and backward.calls else []
        sums = [self.framework.checksum(slot.value) for slot in slots[:3] if not slot.source]
        return sum(sums[1:], sums[0]) if sums else math.nan


def _compiles(framework: Framework, outer: Module) -> bool:
    """Whether the model, or a wrapper round it, is compiled."""
    inner = framework.innermost(outer)
    wrappers = walk(outer, enter=lambda parent, _: parent is not inner)
    return any(framework.is_opaque(module) for _, module in wrappers)
