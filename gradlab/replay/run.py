"""A recorded run, whose calls can be replayed."""

import inspect
import math
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import is_float
from gradlab.frameworks.modules import as_stored, entries, plain_attributes
from gradlab.frameworks.tree import Placeholder, map_leaves
from gradlab.replay.recorder import Draws, Recorder
from gradlab.replay.replay import Replay, passed_through
from gradlab.stats.statistics import pair_statistics
from gradlab.trace.call import Arrays, Call, CallInputs, CallKey, OpSummary, Outcome, Port, ReplayOptions


def _feeding_back(call: Call, of_arguments: bool) -> dict[str, tuple[Call, list[str]]]:
    """The children that send a call gradients, and through which of their arguments.

    With `of_arguments`, only for what the call itself was given: the rest need not be kept.
    """
    given, found = {id(call.feed.inputs[name]) for name in call.context.argument_names}, {}
    for tag, child in call.children.items():
        names = child.context.argument_names
        names = [name for name in names if not of_arguments or id(child.feed.inputs[name]) in given]
        if names and not child.is_identity:
            found[tag] = child, names
    return found


def _same_draws(mine: list[Array], theirs: list[Array]) -> bool:
    return len(mine) == len(theirs) and all(
        a.shape == b.shape and bool((a == b).all()) for a, b in zip(mine, theirs, strict=True)
    )


def _far_apart(mine: Arrays, theirs: Arrays) -> bool:
    """Whether two results differ as they would with other dropout masks."""
    alike = [name for name in mine if name in theirs and mine[name].shape == theirs[name].shape]
    pairs = (pair_statistics(mine[name], theirs[name]) for name in alike if is_float(mine[name].dtype))
    return any(pair.error_rms > pair.rms / 10 for pair in pairs)


class RecordedRun:
    """The run is a plain one: hooks only look on. Each layer's own gradients come from replaying it."""

    def __init__(self, recorder: Recorder, like: Draws | None = None) -> None:
        """`like` is what the recorder had, as that of a reference run."""
        instrument = self._instrument = recorder.instrument
        self.config, self.calls, self.crash, self._like = (
            instrument.config,
            recorder.calls,
            recorder.crash,
            like,
        )
        self.training: bool = instrument.model.training
        self.departures, self.refusal = instrument.departures, instrument.task.refusal
        # The call whose weights are in memory, and their stored selves.
        self._fetched: tuple[Call, Arrays] | None = None
        self._surveys: dict[Call, OpSummary] = {}
        self._input_grads: dict[Call, Arrays] = {}
        weakref.finalize(self, instrument.release)
        self._by_key = {call.key: call for call in self.calls}
        self._awaited: set[Call] = set()  # calls whose input gradients a parent's replay will ask for
        for call in reversed(self.calls):
            if call in self._awaited or not call.only_routes:
                self._awaited.update(child for child, _ in _feeding_back(call, call.only_routes).values())
        self._drop_graphs()

    def _drop_graphs(self) -> None:
        """Activations that layers kept in attributes would lead a replay into this run's spent graph."""
        framework = self._instrument.framework
        for layer in self._instrument.sites.values():
            state = {id(tensor) for _, tensor in entries(layer.module._parameters)}

            def detach(_: str, tensor: Any, state: set[int] = state) -> Any:
                return tensor.detach() if tensor.requires_grad and id(tensor) not in state else tensor

            attributes = plain_attributes(layer.module)
            layer.module.__dict__.update(map_leaves(attributes, framework.tensor_type, detach, objects=False))

    def find(self, key: CallKey) -> Call | None:
        return self._by_key.get(key)

    def replay(self, call: Call, feed: CallInputs, options: ReplayOptions) -> Outcome:
        if call.is_idle and not options.attributes:
            return passed_through(call, feed, options)
        is_reference, feed = self._like is not None, self._with_weights(call, feed)
        if is_reference and options.dtype is None:
            lifted = self._instrument.lifted and self._instrument.exception_for(call.layer) is None
            options = replace(options, lifted=lifted, like=options.like or (self._like or {}).get(call.key))
        if call.compiled and not (is_reference or options.lifted):
            options = replace(options, listener=None, poison=None)
        return Replay(self._instrument, call, feed, options, eager=is_reference or options.lifted).run()

    def _fetch(self, call: Call, stored: Arrays) -> Arrays:
        instrument, homes = self._instrument, call.context.homes
        if not instrument.offload:
            return stored
        weights = {name: as_stored(homes[name][0][0]._parameters)[homes[name][0][2]] for name in stored}
        fetched = {name: instrument.offload.fetched(it) for name, it in weights.items()}
        return stored | {
            name: instrument.framework.array(it) for name, it in fetched.items() if it is not None
        }

    def _with_weights(self, call: Call, feed: CallInputs) -> CallInputs:
        """Weights that wait on disk are fetched for one call at a time."""
        if not self._instrument.offload:
            return feed
        if not self._fetched or self._fetched[0] is not call:
            if self._fetched:
                earlier, stored = self._fetched
                earlier.feed = replace(earlier.feed, params=stored)
            self._fetched = call, call.feed.params
            call.feed = replace(call.feed, params=self._fetch(call, call.feed.params))
        stored = self._fetched[1]
        fetched = {name: call.feed.params[name] for name, it in feed.params.items() if it is stored.get(name)}
        return replace(feed, params=feed.params | fetched)

    def _cotangents(self, call: Call, of_arguments: bool = False) -> Arrays:
        cotangents = dict(call.context.cotangents)
        for tag, (child, names) in _feeding_back(call, of_arguments).items():
            grads = self._handed_back(child)
            cotangents |= {Port(tag, name): grads[name] for name in names if name in grads}
        exits = set(call.exits)
        return {name: array for name, array in cotangents.items() if name in exits}

    def _handed_back(self, call: Call) -> Arrays:
        """The gradients of a call's inputs. A container that only routes needs no replay for them."""
        if call.only_routes:
            flowing = self._cotangents(call, of_arguments=True)
            by_value = {id(call.outputs[name]): array for name, array in flowing.items()}
            return {name: by_value[id(a)] for name, a in call.feed.inputs.items() if id(a) in by_value}
        if call not in self._input_grads:
            self._awaited.add(call)
            self.observe(call)
        return self._input_grads.pop(call)

    def observe(self, call: Call) -> tuple[CallInputs, Outcome]:
        context, cotangents = call.context, self._cotangents(call)
        spare = context.spare if call.made and call not in self._surveys else {}
        feed, fetched = self._with_weights(call, call.feed), self._fetch(call, spare)
        feed = replace(feed, params=feed.params | fetched, cotangents=cotangents)

        survey = OpSummary()
        options = ReplayOptions()
        if self._like is None:
            keep_draws = call.random and not self._instrument.framework.draws_alike
            listener = partial(survey.note, keep_draws=keep_draws)
            poison = None if call.builtin else math.nan
            options = ReplayOptions(listener=listener, outlines=True, guard=not call.builtin, poison=poison)
        outcome = self.replay(call, feed, options)
        if call.compiled and call.random and self._like is None:
            survey.draws, survey.hidden_draws = self._compiled_draws(call, feed)
        for name in (it for it in spare if it in outcome.param_grads):
            call.feed.params[name] = fetched[name]
            if self._fetched:
                self._fetched[1][name] = spare[name]
        self._surveys[call], survey.pure, survey.own_rules = survey, outcome.pure, outcome.own_rules
        survey.rewrites = outcome.overwritten.keys() & feed.params.keys()
        if call in self._awaited:
            self._input_grads[call] = outcome.input_grads
        return replace(call.feed, cotangents=cotangents), outcome

    def _compiled_draws(self, call: Call, feed: CallInputs) -> tuple[list[Array], bool]:
        """What its eager self draws, and whether the compiled code draws something else."""

        def forward(eager: bool) -> tuple[OpSummary, Arrays]:
            listener = partial((survey := OpSummary()).note, keep_draws=True)
            options = ReplayOptions(backward=False, listener=listener, outlines=True, compiled=not eager)
            return survey, Replay(self._instrument, call, feed, options, eager).run().outputs

        (compiled, mine), (eager, theirs) = forward(eager=False), forward(eager=True)
        # A graph that is replayed whole shows no draws. Then only the results can tell.
        alike = _same_draws(compiled.draws, eager.draws) or not _far_apart(mine, theirs)
        return eager.draws, eager.hidden_draws or not alike

    def survey(self, call: Call) -> OpSummary:
        if call not in self._surveys:
            self.observe(call)
        return self._surveys[call]

    def arguments(self, call: Call, feed: CallInputs) -> tuple[Any, ...] | dict[str, Any]:
        context, arrays = call.context, call.feed.updated(feed).arguments
        values = list(map_leaves(context.arguments, Placeholder, lambda _, slot: arrays[slot.name]).values())
        if not context.keywords:
            return tuple(values)
        names = list(inspect.signature(context.site.module.forward).parameters)
        return dict(
            zip([*names[: len(values) - len(context.keywords)], *context.keywords], values, strict=True)
        )

    def attributes(self, call: Call) -> Mapping[str, Any]:
        return call.context.attributes[0][1]
