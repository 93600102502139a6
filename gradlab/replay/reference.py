"""The reference run that the tested run is compared with. Its gradients use the tested run's loss scale."""

import math
from collections.abc import Callable
from dataclasses import replace

from gradlab.backend.devices import is_array
from gradlab.backend.dtypes import as_dtype
from gradlab.capture.policy import CapturePolicy, Window
from gradlab.replay.run import Run, outcome_of
from gradlab.trace.call import Arrays, Call, CallInputs, CallKey, Crash, Listener, Outcome, ReplayOptions

SMALLEST_WINDOW = 1 << 28  # bytes
_WINDOW_SHARE = 1 / 5  # of the memory that the tested run's weights and tensors take
Record = Callable[[CapturePolicy, Listener | None], Run]


class Reference:
    """For a large model, only statistics are kept.

    If a check needs a call's tensors, the model runs again.
    """

    def __init__(
        self, run: Run, scale: float, record: Record, fallbacks: dict[str, tuple[Crash, str]]
    ) -> None:
        self.run, self.scale, self.record = run, scale, record
        self.fallbacks = fallbacks  # layers that could not run as the config says: why, and where they ran
        self.config, self.crash = run.config, run.crash
        self.order = [call.key for call in sorted(run.calls, key=lambda call: call.started)]
        self.reusable = not (fallbacks or any(call.random for call in run.calls))  # with another tested run
        self._window: dict[CallKey, Call] = {}

    def feed(self, call: Call, tested: Run) -> CallInputs:
        """The inputs of the reference call that corresponds to the tested one."""
        if (twin := self._whole(call, tested)) is None:
            return CallInputs()
        if self.run.replayable:
            return self.run.feed(twin)
        feed = twin.feed
        return CallInputs(_arrays(feed.inputs), feed.params, _arrays(feed.buffers), _arrays(feed.cotangents))

    def outcome(self, call: Call, tested: Run) -> Outcome:
        """The results of that reference call. A gradient that was not kept in full comes from a replay."""
        if (twin := self._whole(call, tested)) is None:
            return Outcome()
        real = outcome_of(twin)
        if not (call.unread or twin.unread or twin.bypassed) and all(map(is_array, real.grads.values())):
            return replace(real, outputs=_arrays(real.outputs), buffers=_arrays(real.buffers))
        feed, config = self.feed(call, tested), self.config
        if self.run.replayable:
            replayed = self.run.replay(twin, feed, ReplayOptions())
        else:
            options = ReplayOptions(config.device, as_dtype(config.dtype), self.run.lifted, tf32=config.tf32)
            replayed = tested.replay(call, call.feed.updated(feed), replace(options, like=call.summary))
        return replace(replayed, outputs=_arrays(real.outputs))

    def _whole(self, call: Call, tested: Run) -> Call | None:
        twin = self.run.find(call.key)
        if twin is None or self.run.replayable:
            return twin
        if call.key not in self._window:
            self._move_window(call, tested)
        return self._window.get(call.key)

    def _move_window(self, first: Call, tested: Run) -> None:
        """Keep the tensors of this call, and of as many of the next as fit."""
        self._window, keys, counted = {}, set[CallKey](), set[int]()
        held = {id(array): array.nbytes for call in tested.calls for array in call.feed.arguments.values()}
        room = max(SMALLEST_WINDOW, _WINDOW_SHARE * sum(held.values()))
        for call in [
            first,
            *(call for call in tested.calls if call.ended > first.ended and not call.only_routes),
        ]:
            if twin := self.run.find(call.key):
                parts = twin.feed.inputs, twin.feed.cotangents, twin.outputs, outcome_of(twin).input_grads
                new = {
                    id(v): v
                    for part in parts
                    for v in part.values()
                    if v is not None and id(v) not in counted
                }
                room -= sum(math.prod(value.shape) * value.dtype.itemsize for value in new.values())
                if room < 0 and keys:
                    break
                keys.add(call.key)
                counted |= new.keys()
        run = self.record(Window(keys, self.scale), None)
        self._window = {key: twin for key in keys if (twin := run.find(key))}


def _arrays(values: Arrays) -> Arrays:
    return {name: value for name, value in values.items() if is_array(value)}
