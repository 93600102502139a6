"""The reference run: recorded whole, or for a large model kept as figures and made again on demand."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gradlab.backend.devices import is_array
from gradlab.backend.dtypes import as_dtype
from gradlab.capture.policy import CapturePolicy, Outline, Window, scaled
from gradlab.replay.recorder import Recorder
from gradlab.replay.run import RecordedRun
from gradlab.trace.call import (
    Arrays,
    Call,
    CallInputs,
    CallKey,
    Crash,
    Figures,
    Outcome,
    Port,
    ReplayOptions,
    Run,
)

SMALLEST_WINDOW = 1 << 28  # bytes
_WINDOW_SHARE = 1 / 5  # of the memory that the tested run's weights and tensors take


def _order(calls: list[Call]) -> list[CallKey]:
    return [call.key for call in sorted(calls, key=lambda call: call.started)]


class RecordedReference:
    def __init__(self, run: RecordedRun, fallbacks: dict[str, tuple[Crash, str]], reusable: bool) -> None:
        self.run: Run | None = run
        self.config, self.crash, self.order = run.config, run.crash, _order(run.calls)
        self.fallbacks, self.reusable = fallbacks, reusable
        self._run, self._last = run, (("", -1), CallInputs(), Outcome())

    def figures(self, key: CallKey) -> Figures | None:
        return None

    def feed(self, call: Call, tested: Run) -> CallInputs:
        feed = self._observe(call.key)[0]
        return replace(feed, cotangents=self._scaled(feed.cotangents, tested))

    def outcome(self, call: Call, tested: Run) -> Outcome:
        outcome = self._observe(call.key)[1]
        inputs, params = (self._scaled(it, tested) for it in (outcome.input_grads, outcome.param_grads))
        return replace(outcome, input_grads=inputs, param_grads=params)

    def _observe(self, key: CallKey) -> tuple[CallInputs, Outcome]:
        if (twin := self._run.find(key)) is None:
            return CallInputs(), Outcome()
        if self._last[0] != key:
            feed, outcome = self._run.observe(twin)
            self._last = key, feed, replace(outcome, outputs=twin.outputs)
        return self._last[1:]

    def _scaled(self, gradients: Arrays, tested: Run) -> Arrays:
        ratio = tested.config.loss_scale / self.config.loss_scale
        return {name: scaled(array, ratio) for name, array in gradients.items()}


class SkimmedReference:
    """When a check wants a call's tensors, the model runs again, and those of the next calls are kept too."""

    def __init__(
        self,
        recorder: Recorder,
        scale: float,
        record: Callable[[CapturePolicy], Recorder],
        fallbacks: dict[str, tuple[Crash, str]],
        reusable: bool,
    ) -> None:
        self.run: Run | None = None
        self.crash: Crash | None = None
        self.config, self.order = recorder.instrument.config, _order(recorder.calls)
        self.fallbacks, self.reusable, self.scale = fallbacks, reusable, scale
        self._record, self._lifted = record, recorder.instrument.lifted
        self._figures = {call.key: Figures(*_tensors_of(recorder, call)) for call in recorder.calls}
        self._window: dict[CallKey, tuple[CallInputs, Arrays]] = {}

    def figures(self, key: CallKey) -> Figures | None:
        return self._figures.get(key)

    def feed(self, call: Call, tested: Run) -> CallInputs:
        if call.key not in self._figures:
            return CallInputs()
        if call.key not in self._window:
            self._move_window(call, tested)
        feed, exits = self._window.get(call.key, (CallInputs(), {}))[0], set(call.exits)
        return replace(feed, cotangents={name: it for name, it in feed.cotangents.items() if name in exits})

    def outcome(self, call: Call, tested: Run) -> Outcome:
        """Its gradients come from the tested run's copy of the layer, since this run keeps none."""
        feed = self.feed(call, tested)
        if call.key not in self._window:
            return Outcome()
        config = self.config
        options = ReplayOptions(config.device, as_dtype(config.dtype), self._lifted, tf32=config.tf32)
        outcome = tested.replay(call, call.feed.updated(feed), replace(options, like=tested.survey(call)))
        return replace(outcome, outputs=self._window[call.key][1])

    def _move_window(self, first: Call, tested: Run) -> None:
        self._window, keys = {}, set[CallKey]()
        held = {id(it): it.nbytes for call in tested.calls for it in call.feed.arguments.values()}
        room = max(SMALLEST_WINDOW, _WINDOW_SHARE * sum(held.values()))
        counted: set[int] = set()
        for call in tested.calls[tested.calls.index(first) :]:
            if (figures := self._figures.get(call.key)) and (not call.only_routes or call is first):
                parts = (figures.inputs, figures.cotangents, figures.forward)
                new = {id(it): it for part in parts for it in part.values() if id(it) not in counted}
                room -= sum(math.prod(it.shape) * it.dtype.itemsize for it in new.values())
                if room < 0 and keys:
                    break
                keys.add(call.key)
                counted |= new.keys()
        recorder = self._record(Window(keys, self.scale))
        for call in recorder.calls:
            if call.key in keys:
                inputs, cotangents, outputs, _ = _tensors_of(recorder, call)
                buffers = {name: it for name, it in call.feed.buffers.items() if is_array(it)}
                self._window[call.key] = CallInputs(inputs, call.feed.params, buffers, cotangents), outputs


def _tensors_of(recorder: Recorder, call: Call) -> list[dict[str, Any]]:
    """A call's inputs, cotangents, outputs and gradients. To a parent, its children's are the other way."""
    shares = recorder.gradients.shares
    cotangents, gradients = dict(call.context.cotangents), dict(shares.get(call, {}))
    for tag, child in call.children.items():
        cotangents |= {Port(tag, name): it for name, it in shares.get(child, {}).items()}
        if call in shares:
            gradients |= {Port(tag, name): it for name, it in child.context.cotangents.items()}
    parts = call.feed.inputs, cotangents, call.outputs | recorder.buffers_after.get(call, {}), gradients
    return [{name: it for name, it in part.items() if not isinstance(it, Outline)} for part in parts]
