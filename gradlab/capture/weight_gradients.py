"""Follow each weight's gradient through a live run: what each backward pass adds, and the final `.grad`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from gradlab.capture.summariser import TensorSummariser
from gradlab.frameworks.protocols import Framework, Tensor
from gradlab.trace import Recording


class _Pass(NamedTuple):
    before: int | None  # `.grad` when the pass's gradient arrived
    added: int


@dataclass
class _History:
    """One weight's gradients, as indices into the scratch recording."""

    weight: Tensor
    had_gradient: bool  # when the block began
    passes: list[_Pass] = field(default_factory=list)
    reads: list[int] = field(default_factory=list)  # readings of `.grad` since the last backward pass
    first: int | None = None
    stepped: bool = False


class WeightGradients:
    """Summaries go to a scratch recording first: only their values show whether `.grad` had been zeroed."""

    def __init__(self, framework: Framework, recording: Recording, whole: bool) -> None:
        self._framework, self._recording, self._scratch = framework, recording, Recording("")
        self._summariser = TensorSummariser(framework, self._scratch, whole)
        self._histories: dict[str, _History] = {}
        self._copied: dict[int, int] = {}
        self._hooks, self._sharded = ExitStack(), False
        self._ran = self._cleared = self._stepped = False

    @contextmanager
    def attached(self, sharded: bool) -> Iterator[None]:
        self._sharded = sharded
        with self._hooks, self._framework.before_updates(self._before_step, self._before_zero_grad):
            self._hooks.callback(self._summariser.finish)
            yield
            self._read(list(self._histories.values()))
            updated = {
                name: self._summariser.add(self._framework.whole(history.weight), True)
                for name, history in self._histories.items()
                if self._stepped
            }
        self._publish()
        self._recording.updated_weights = {
            name: self._copy(n) for name, n in updated.items() if n is not None
        }

    def follow(self, name: str, weight: Tensor) -> None:
        history = self._histories[name] = _History(weight, weight.grad is not None)
        if not self._sharded:  # a shard gets its gradient only once that is averaged
            self._hooks.callback(weight.register_hook(partial(self._on_pass, history)).remove)

    def note_backward(self) -> None:
        self._ran = True
        if self._cleared and not self._stepped:
            self._cleared = False
            for history in self._histories.values():
                if history.reads and not history.stepped:
                    history.reads = []
                    if history.weight.grad is None:
                        history.passes = []

    def _on_pass(self, history: _History, gradient: Tensor | None) -> None:
        self.note_backward()
        if gradient is None or (history.first is not None and (self._stepped or history.stepped)):
            return
        if (added := self._summariser.add(gradient, True)) is None:
            return
        history.first = added if history.first is None else history.first
        if not self._stepped:
            history.passes.append(_Pass(self._add_grad(history.weight), added))

    def _add_grad(self, weight: Tensor) -> int | None:
        grad = weight.grad
        return None if grad is None else self._summariser.add(self._framework.whole(grad), True)

    def _read(self, histories: list[_History]) -> None:
        for history in histories if self._ran and not self._stepped else ():
            if not history.stepped and (number := self._add_grad(history.weight)) is not None:
                history.reads.append(number)

    def _before_zero_grad(self) -> None:
        if not self._framework.in_backward():
            self._read(list(self._histories.values()))
            self._cleared = self._ran

    def _before_step(self, weights: list[Tensor]) -> None:
        if not self._framework.in_backward():
            self._read(list(self._histories.values()))
            if self._ran and not self._stepped:
                self._recording.calls_before_update = len(self._recording.calls)
            self._stepped = self._ran
            return
        # An optimizer that runs in a hook updates its own weights while the others wait for their gradients.
        updated = set(map(id, weights))
        histories = [history for history in self._histories.values() if id(history.weight) in updated]
        self._read(histories)
        for history in histories:
            history.stepped = True

    def _publish(self) -> None:
        recording = self._recording
        finals = {
            name: next((read for read in history.reads[::-1] if not self._is_zero(read)), history.reads[-1])
            for name, history in self._histories.items()
            if history.reads
        }
        if not (self._stepped or self._cleared) and all(map(self._is_zero, finals.values())):
            added = (added for history in self._histories.values() for _, added in history.passes)
            if not all(map(self._is_zero, added)):
                finals = {}  # a hand-written update has zeroed them
        for name, history in self._histories.items():
            first = finals.get(name) if self._sharded else history.first
            if first is not None:
                recording.gradients[recording.weights[name]] = self._copy(first)
            if passes := self._since_zeroed(history.passes, name in finals):
                recording.pass_gradients[name] = [self._copy(added) for _, added in passes]
                earlier = passes[0].before
            else:  # no backward pass touched this gradient, so all of it is stale
                stale = history.had_gradient and history.first is None and not self._sharded
                earlier = finals.get(name) if stale else None
            if earlier is not None:
                recording.earlier_gradients[name] = self._copy(earlier)
        recording.final_gradients = {name: self._copy(number) for name, number in finals.items()}

    def _since_zeroed(self, passes: list[_Pass], accumulates: bool) -> list[_Pass]:
        """The passes since `.grad` was zeroed.

        `autograd.grad` leaves `.grad` unset, so None indicates a reset only if the passes accumulate.
        """
        for index in range(len(passes) - 1, 0, -1):
            before, previous = passes[index].before, passes[index - 1].added
            if accumulates if before is None else self._is_zero(before) and not self._is_zero(previous):
                return passes[index:]
        return passes

    def _is_zero(self, number: int) -> bool:
        value = self._scratch.values[number]
        return not (value.largest or value.nans or value.infs)

    def _copy(self, number: int) -> int:
        if number not in self._copied:
            scratch = self._scratch
            self._copied[number] = self._recording.add(scratch.values[number], scratch.arrays[number])
        return self._copied[number]
