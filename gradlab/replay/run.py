"""A recorded run of a private copy of the model."""

import inspect
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gradlab.backend.dtypes import is_float
from gradlab.frameworks.modules import as_stored, entries, plain_attributes
from gradlab.frameworks.tree import Placeholder, map_leaves
from gradlab.replay.recorder import ReplayRecorder
from gradlab.replay.replay import Replay, passed_through
from gradlab.stats.arrays import relative_error, wide
from gradlab.trace.call import Arrays, Call, CallInputs, CallKey, OpSummary, Outcome, Port, ReplayOptions


class Run:
    """If its policy kept every tensor whole, each call can be replayed."""

    def __init__(self, recorder: ReplayRecorder) -> None:
        instrument = self._instrument = recorder.instrument
        self.config, self.crash, self.lifted = instrument.config, recorder.crash, instrument.lifted
        self.calls = recorder.calls  # in the order in which they returned
        self.hook_calls = recorder.hook_calls
        self.outputs = recorder.outputs  # of the model and the loss
        self.gradients = recorder.gradients.parameters  # each parameter's final `.grad`
        self.weights = recorder.weights  # the names of the trainable weights
        self.training: bool = instrument.model.training
        # Layers that ran in another placement than the config says, and which.
        self.departures = instrument.departures
        # The error that the model raised when its inputs required gradients.
        self.refusal = instrument.task.refusal
        self.streams = instrument.offload is not None  # one call's weights are in memory at a time
        self.replayable, self._like = recorder.policy.replayable, recorder.like
        self._by_key = {call.key: call for call in self.calls + self.hook_calls}
        # The call whose weights are in memory, and their stored form.
        self._fetched: tuple[Call, Arrays] | None = None
        self.release = weakref.finalize(self, instrument.release)
        if not self.replayable:
            self.release()
            return
        self._drop_graphs()
        for call in self.calls if self._like is None else ():
            if call.compiled and call.random:
                self._note_compiled_draws(call)

    def _drop_graphs(self) -> None:
        """Detach activations that layers kept in attributes, so that a replay does not reach this run's used
        graph.
        """
        framework = self._instrument.framework
        for layer in self._instrument.sites.values():
            state = {id(tensor) for _, tensor in entries(layer.module._parameters)}

            def detach(_: str, tensor: Any, state: set[int] = state) -> Any:
                return tensor.detach() if tensor.requires_grad and id(tensor) not in state else tensor

            attributes = plain_attributes(layer.module)
            layer.module.__dict__.update(map_leaves(attributes, framework.tensor_type, detach, objects=False))

    def _note_compiled_draws(self, call: Call) -> None:
        """The recorder cannot see into compiled code, so use the random draws of an eager run if they are the
        same.
        """

        def forward(eager: bool) -> tuple[OpSummary, Arrays]:
            listener = partial((summary := OpSummary()).note, keep_draws=True)
            options = ReplayOptions(backward=False, listener=listener, compiled=not eager)
            return summary, Replay(self._instrument, call, call.feed, options, eager).run().outputs

        (compiled, mine), (eager, theirs) = forward(eager=False), forward(eager=True)
        same = len(compiled.draws) == len(eager.draws) and all(
            a.shape == b.shape and (wide(a) == wide(b)).all()  # one mask may be boolean and the other float
            for a, b in zip(compiled.draws, eager.draws, strict=True)
        )
        # A graph that is replayed as a whole exposes no draws. Different dropout masks would change its
        # results a lot.
        floats = [name for name in mine if name in theirs and is_float(mine[name].dtype)]
        near = all(relative_error(mine[name], theirs[name]) < 0.1 for name in floats)
        call.summary.draws, call.summary.hidden_draws = eager.draws, eager.hidden_draws or not (same or near)

    def find(self, key: CallKey) -> Call | None:
        return self._by_key.get(key)

    def feed(self, call: Call) -> CallInputs:
        """All that the call was given, in forward and in backward."""
        feed = self._with_weights(call, call.feed)
        for tag, child in call.children.items():
            if names := child.bypassed.intersection(child.arguments):
                gradients = self.replay(child, self.feed(child), ReplayOptions()).input_grads
                more = {Port(tag, name): gradients[name] for name in names if name in gradients}
                feed = replace(self._with_weights(call, call.feed), cotangents=feed.cotangents | more)
        return feed

    def replay(self, call: Call, feed: CallInputs, options: ReplayOptions) -> Outcome:
        if call.is_idle and not options.attributes:
            return passed_through(call, feed, options)
        is_reference, feed = self._like is not None, self._with_weights(call, feed)
        if is_reference and options.dtype is None:
            lifted = self.lifted and self._instrument.exception_for(call.layer) is None
            options = replace(options, lifted=lifted, like=options.like or (self._like or {}).get(call.key))
        if call.compiled and not (is_reference or options.lifted):
            options = replace(options, listener=None, poison=None)
        return Replay(self._instrument, call, feed, options, eager=is_reference or options.lifted).run()

    def _with_weights(self, call: Call, feed: CallInputs) -> CallInputs:
        """Add the weights that are on disk, which are fetched for one call at a time."""
        if not (offload := self._instrument.offload):
            return feed
        if not self._fetched or self._fetched[0] is not call:
            if self._fetched:
                earlier, stored = self._fetched
                earlier.feed = replace(earlier.feed, params=stored)
            self._fetched, params = (call, call.feed.params), dict(call.feed.params)
            for name in params:
                module, _, key = call.context.homes[name][0]
                if (weight := offload.fetched(as_stored(module._parameters)[key])) is not None:
                    params[name] = self._instrument.framework.array(weight)
            call.feed = replace(call.feed, params=params)
        stored = self._fetched[1]
        fetched = {name: call.feed.params[name] for name, a in feed.params.items() if a is stored.get(name)}
        return replace(feed, params=feed.params | fetched)

    def arguments(self, call: Call, feed: CallInputs) -> tuple[Any, ...] | dict[str, Any]:
        """What the layer is called with, as `compare` takes its inputs."""
        context, arrays = call.context, call.feed.updated(feed).arguments
        arrays |= {name: self._instrument.framework.array(tensor) for name, tensor in context.unused.items()}
        values = list(map_leaves(context.arguments, Placeholder, lambda _, slot: arrays[slot.name]).values())
        if not context.keywords:
            return tuple(values)
        names = list(inspect.signature(context.site.module.forward).parameters)
        return dict(
            zip([*names[: len(values) - len(context.keywords)], *context.keywords], values, strict=True)
        )

    def attributes(self, call: Call) -> Mapping[str, Any]:
        """The layer's plain attributes."""
        return call.context.attributes[0][1]


def outcome_of(call: Call) -> Outcome:
    """The results of a call in the real run. A gradient may be None, or only its statistics."""
    inputs = {name: call.gradients[name] for name in call.feed.inputs if name in call.gradients}
    params = {name: call.gradients[name] for name in call.feed.params if name in call.gradients}
    return Outcome(call.outputs, call.buffers, inputs, params)
