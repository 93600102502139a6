"""Run a model forward and backward, and note what each layer was given and what it returned."""

import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from gradlab.backend.devices import Array
from gradlab.capture.caches import Caches
from gradlab.capture.gradients import Gradients
from gradlab.capture.policy import CapturePolicy, Value
from gradlab.frameworks.modules import entries, join, plain_attributes, walk
from gradlab.frameworks.protocols import Module, OpHooks, Tensor, paused, unpinned
from gradlab.frameworks.randomness import impose
from gradlab.frameworks.tree import Placeholder, is_generator, leaves, map_leaves, named_arguments
from gradlab.kernels.layout import differing
from gradlab.replay.call_state import CallState
from gradlab.replay.copying import AS_IT_IS
from gradlab.replay.failures import reraise_unless_the_models
from gradlab.replay.instrument import Instrument, Site
from gradlab.replay.lifting import stand_in_constants
from gradlab.replay.recomputation import recomputed_call
from gradlab.trace.call import Arrays, Call, CallKey, Crash, Diverged, Op, OpSummary, Port

Draws = dict[CallKey, OpSummary]


class Recorder:
    def __init__(self, instrument: Instrument, policy: CapturePolicy, like: Draws | None = None) -> None:
        """`like` makes this a reference run, which draws what those calls drew."""
        self.instrument, self.framework, self._policy, self._like = (
            instrument,
            instrument.framework,
            policy,
            like,
        )
        self.hooks = OpHooks(instrument.lifted, [self._impose] if like else [], stand_in_constants(set()))
        self.hooks.poison, self.hooks.imposes = 0.0 if instrument.lifted else None, bool(like)
        self.gradients = Gradients(self.framework, self.hooks, policy)
        self.calls: list[Call] = []
        self.crash: Crash | None = None
        self.buffers_after: dict[Call, Arrays] = {}  # only of calls that cannot be replayed
        self._failed: tuple[Exception, Call] | None = None
        self._stack: list[tuple[Call, Iterator[Array], Counter[str]]] = []
        self._imposed: list[tuple[Any, Array]] = []  # each draw, by the random state that it left
        self._calls_at: dict[Site, list[Call]] = defaultdict(list)
        self._wanted: set[Call] = set()
        self._caches: dict[Call | None, Caches] = defaultdict(lambda: Caches(instrument.framework))
        self._clock = itertools.count()
        self._values: dict[int, tuple[weakref.ref[Tensor], int, Value]] = {}
        self._weights: dict[int, tuple[Tensor, int, Array]] = {}
        self._hooked = _above_hooks(instrument)

    def run(self, weights: bool) -> None:
        """With `weights`, backward works out their gradients too. None of those is kept whole."""
        instrument, config, hooks = self.instrument, self.instrument.config, self.hooks
        eager, seed = self._like is not None, instrument.task.seed
        with instrument.running(hooks, device=config.device, tf32=config.tf32, eager=eager, seed=seed):
            args, kwargs, target, sources = instrument.begin()
            instrument.handler = self._handle
            try:
                result = instrument.forward(args, kwargs, target)
                with paused(hooks):
                    outputs, cotangents = instrument.starting_points(result)
                    wanted = [call for call in self.calls if call in self._wanted]
                    self.gradients.share_out(wanted, outputs, cotangents, weights)
                    sources += instrument.parameters().values() if weights else self._origins_of_gradient()
                del args, kwargs, result
                # A layer that cannot take float64 cannot take it in backward either.
                hooks.phase, hooks.lifted = "backward", hooks.lifted and not instrument.exceptions
                if outputs and sources:
                    self.framework.backward(outputs, cotangents, sources)
            except Exception as error:
                reraise_unless_the_models(error, hooks)
                culprit = self.gradients.last_reached or next(reversed(self.calls), None)
                if hooks.phase == "forward" and self._failed:
                    culprit = self._failed[1]
                self.crash = Crash(hooks.phase, error, culprit)
            finally:
                self.gradients.close()
                self._caches.clear()
                hooks.listeners.clear()
        for call in self.calls:
            for tag, child in call.children.items():
                call.differentiable |= {Port(tag, name) for name in child.context.flowing}

    def _origins_of_gradient(self) -> list[Tensor]:
        """The weights without which backward would not reach every call."""
        origins = {}
        for call in self.calls:
            # Backward reaches a call on its way to its inputs. If those take no gradient, it needs a reason.
            if call.children or not call.differentiable & call.feed.inputs.keys():
                for name in call.differentiable & call.feed.params.keys():
                    module, table, key = call.context.homes[name][0]
                    weight = dict(entries(getattr(module, table)))[key]
                    origins[id(weight)] = weight
        return list(origins.values())

    def _impose(self, op: Op) -> None:
        if not op.random:
            return
        state = self.instrument.randomness.state()
        if not self._stack:  # checkpointing makes a layer's own draw again, from the same state
            impose((draw for then, draw in self._imposed if then == state), op)
        elif (draw := next(self._stack[-1][1], None)) is not None and impose(iter([draw]), op):
            self._imposed.append((state, draw))

    # One call

    def _handle(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        framework, graph, arguments = self.framework, self.framework.graph, named_arguments(args, kwargs)
        if self.hooks.phase == "backward":
            return self._handle_again(site, args, kwargs)
        with paused(self.hooks):
            parent = self._stack[-1][0] if self._stack else None
            given = leaves(arguments, framework.tensor_type)
            call = self._enter(site, arguments, list(kwargs), parent)
            histories = {name: framework.history(tensor) for name, tensor in given.items()}
            held = self._held_by(parent) if parent and parent.context.hooked else None
            carried = self._caches[parent].among(arguments)
            first_node = graph.next_node() if graph else 0
        try:
            result = self._make(call, args, kwargs)
        except Exception as error:
            if self._failed is None or self._failed[0] is not error:
                self._failed = error, call
            raise
        with paused(self.hooks):
            call.context.nodes = range(first_node, graph.next_node() if graph else 0)
            untouched = {name for name, it in given.items() if framework.history(it) == histories[name]}
            cached = self._caches[parent].note(arguments, given, untouched)
            call.carried |= self._caches.pop(call).among(result, "output") if call.children else set()
            self._leave(call, given, untouched, result)
            call.changed = [name for name in call.changed if name not in cached]
            if parent:
                tag = self._report_to(parent, call)
                parent.carried |= {Port(tag, name) for name in carried}
                if held is not None:
                    self._note_stored(parent, tag, held)
        return result

    def _make(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        like = self._like.get(call.key) if self._like else None
        self._stack.append((call, iter(like.draws if like else ()), Counter()))
        try:
            return call.context.site.placed(*args, **kwargs)
        finally:
            self._stack.pop()

    def _handle_again(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Under gradient checkpointing. The reentrant kind builds a layer's graph only now."""
        calls = self._calls_at[site]
        call = calls[0] if len(calls) == 1 else None
        tracked = self.framework.modes(self.instrument.config.device).grad
        with paused(self.hooks):
            given = leaves(named_arguments(args, kwargs), self.framework.tensor_type)
            if self._policy.replayable and calls:
                state = self.instrument.randomness.state()
                call = recomputed_call(self.framework, calls, given, state, tracked)
        if call is None:
            if any(it.random or not it.tracked for it in calls):
                raise Diverged("only whole tensors tell which of the layer's calls is being made again")
            return site.placed(*args, **kwargs)
        call.context.remade = min(call.context.remade, next(self._clock))
        result = self._make(call, args, kwargs)
        if not (call.tracked and call.context.flowing):
            with paused(self.hooks):
                call.differentiable |= {name for name, tensor in given.items() if tensor.requires_grad}
                call.tracked = tracked
                self._await_gradients(call, result)
                call.is_identity &= call.context.flowing <= call.passes.keys()
        return result

    def _enter(self, site: Site, arguments: dict[str, Any], keywords: list[str], parent: Call | None) -> Call:
        framework, module, instrument = self.framework, site.module, self.instrument
        inside = list(walk(module, enter=lambda _, child: id(child) not in instrument.sites))
        context = CallState(site, keywords, instrument.randomness.state(), hooked=site.name in self._hooked)
        modes = framework.modes(instrument.config.device)
        call = Call(
            site.name,
            len(self._calls_at[site]),
            framework.kind(module),
            training=module.training,
            builtin=all(framework.is_builtin(part) for _, part in inside),
            compiled=framework.is_compiled(module),
            is_loss=module is instrument.loss,
            tracked=modes.grad,
            autocast=modes.autocast,
            placed=(instrument.exception_for(site.name) or AS_IT_IS)[1],
            started=next(self._clock),
            context=context,
        )
        self._calls_at[site].append(call)
        if self._policy.wants(call, parent):
            self._wanted.add(call)
        names: dict[int, str] = {}
        for prefix, part in inside:
            self._note_state(call, prefix, part, call.feed.params, names)
        keep = self._filer(call, call.feed.inputs, names)
        context.arguments = map_leaves(arguments, framework.tensor_type, keep)
        context.argument_names = list(call.feed.inputs)
        for prefix, part in inside:
            path, attributes = join("self", prefix), plain_attributes(part)
            template = map_leaves(attributes, framework.tensor_type, keep, path, objects=context.hooked)
            context.attributes.append((part, template))
        return call

    def _leave(self, call: Call, given: dict[str, Tensor], untouched: set[str], result: Any) -> None:
        framework, context = self.framework, call.context
        self._note_changes(call)
        names: dict[int, str] = {}
        context.result = map_leaves(
            result, framework.tensor_type, self._filer(call, call.outputs, names), "output"
        )
        context.result_names, context.writes = list(names.values()), len(untouched) < len(given)
        kept = {}  # arguments that it did not return
        for name, tensor in given.items():
            if id(tensor) in names and call.outputs[names[id(tensor)]] is not call.feed.inputs.get(name):
                context.in_place.setdefault(names[id(tensor)], name)
            elif id(tensor) in names and name in untouched:
                call.passes.setdefault(names[id(tensor)], name)
            elif not call.builtin and name in call.differentiable and self._policy.replayable:
                kept[name] = framework.array(tensor), call.feed.inputs[name]
        call.changed = differing(kept)
        self._await_gradients(call, result)
        call.is_identity = (
            bool(call.passes) and (context.flowing or set(names.values())) <= call.passes.keys()
        )
        context.consumed = (given.keys() - untouched) | set(call.passes.values() if call.is_identity else ())
        if context.site.module._modules:
            self._note_descendants(call)
        if not self._policy.replayable and call in self._wanted:
            buffers = {name: self._buffer(it) for name, it in entries(context.site.module._buffers)}
            self.buffers_after[call] = {
                n: self._policy.value(a, True) for n, a in buffers.items() if a is not None
            }
        call.ended = next(self._clock)
        self.calls.append(call)

    def _note_changes(self, call: Call) -> None:
        """Whether its own code drew random numbers, or counted its calls."""
        context, state = call.context, self.instrument.randomness.state()
        context.random_state_after = context.random_state if state == context.random_state else state
        states = [context.random_state]
        for child in call.children.values():
            states += [child.context.random_state, child.context.random_state_after]
        call.random = states[::2] != [*states[1::2], context.random_state_after]
        attributes, before = plain_attributes(context.site.module), context.attributes[0][1]
        after = {k: v for k, v in attributes.items() if isinstance(v, int | float) or is_generator(v)}
        context.attributes_after = after
        counts = any(before.get(k) != v for k, v in after.items() if not is_generator(v))
        # A cache, with its position, is meant to move on.
        call.counts = counts and not leaves(attributes, self.framework.tensor_type, objects=False)

    def _note_descendants(self, call: Call) -> None:
        """One that was never called only holds weights. The layer may have used any weight itself."""
        context, module = call.context, call.context.site.module
        called = {id(child.context.site.module) for child in call.children.values()}
        holders = list(walk(module, enter=lambda _, child: id(child) not in called))
        homes = (
            (name, dict(entries(getattr(m, table))).get(key))
            for name, [(m, table, key), *_] in context.homes.items()
        )
        names = {id(tensor): name for name, tensor in homes}
        noted = {id(part) for part, _ in context.attributes}
        spare = walk(module) if call.made and self._policy.replayable else ()
        for params, parts in ((call.feed.params, holders), (context.spare, spare)):
            for prefix, part in parts:
                if id(part) not in noted:
                    noted.add(id(part))
                    self._note_state(call, prefix, part, params, names, descendant=self._policy.replayable)

    def _report_to(self, parent: Call, child: Call) -> str:
        """A parent hands its child's inputs out, and takes its child's results in."""
        name = child.layer.removeprefix(f"{parent.layer}.") if parent.layer else child.layer
        counts = self._stack[-1][2]
        tag = f"{name}#{counts[name]}" if counts[name] else name
        counts[name] += 1
        parent.children[tag] = child
        for name in child.context.argument_names:
            parent.outputs[Port(tag, name)] = child.feed.inputs[name]
            parent.times[Port(tag, name)] = child.started
        for name in child.context.result_names:
            parent.feed.inputs[Port(tag, name)] = child.outputs[name]
            parent.times[Port(tag, name)] = child.ended
            parent.context.forms[Port(tag, name)] = child.context.forms[name]
        return tag

    def _held_by(self, call: Call) -> dict[str, Tensor]:
        return leaves(plain_attributes(call.context.site.module), self.framework.tensor_type, "self")

    def _note_stored(self, parent: Call, tag: str, before: dict[str, Tensor]) -> None:
        """What hooks stored in the parent's attributes during a child's call comes in as its results do."""
        fresh = {path for path, it in self._held_by(parent).items() if before.get(path) is not it}
        keep = self._filer(parent, parent.feed.inputs, {})

        def note(path: str, tensor: Tensor) -> Any:
            return keep(Port(tag, path), tensor) if path in fresh else Placeholder(path)

        keys = {path.split(".")[1] for path in fresh}
        changed = {key: it for key, it in vars(parent.context.site.module).items() if key in keys}
        parent.context.stored[tag] = map_leaves(changed, self.framework.tensor_type, note, "self")

    # Tensors

    def _value(self, tensor: Tensor, array: Array, wanted: bool) -> Value:
        """A tensor that is passed on unchanged is one value, in every call."""
        version, known = self.framework.version_of(tensor), self._values.get(id(tensor))
        fresh = (
            known is None or known[0]() is not tensor or (known[1] != version and not self._policy.replayable)
        )
        if known is None or fresh or not self._policy.is_current(known[2], array, wanted):
            known = self._values[id(tensor)] = weakref.ref(tensor), version, self._policy.value(array, wanted)
        return known[2]

    def _filer(self, call: Call, into: Arrays, names: dict[int, str]) -> Callable[[str, Tensor], Any]:
        """A function that files a tensor under its path, once, and returns its placeholder."""
        wanted = call in self._wanted

        def file(path: str, tensor: Tensor) -> Any:
            if id(tensor) not in names:
                if (array := self.framework.array(tensor)) is None:
                    self._note_unseen(call, path, tensor, made=into is call.outputs)
                    return tensor
                while into is not call.outputs and (path in into or path in call.context.homes):
                    path += "'"
                names[id(tensor)], into[path] = path, self._value(tensor, array, wanted)
                call.times[path], call.context.forms[path] = next(self._clock), self.framework.meta_of(tensor)
                if tensor.requires_grad and into is not call.outputs:
                    call.differentiable.add(path)
                    if wanted and not self._policy.replayable and not path.startswith("self."):
                        self.gradients.follow(tensor, into[path])
            return Placeholder(names[id(tensor)])

        return file

    def _note_unseen(self, call: Call, name: str, tensor: Tensor, made: bool) -> None:
        """A constant that no array stands for is used as it is. A result or a gradient goes unexamined."""
        kind = (self.framework.why_unfit(tensor) or f"a tensor of {tensor.dtype}").partition(". ")[0]
        if made:
            call.unseen.setdefault("forward", f"`{name}` is {kind}")
        if tensor.requires_grad:
            call.unseen.setdefault("backward", f"`{name}` is {kind}")

    def _weight(self, tensor: Tensor) -> Array:
        version, known = self.framework.version_of(tensor), self._weights.get(id(tensor))
        if known is None or known[1] != version:
            known = self._weights[id(tensor)] = tensor, version, self.framework.array(tensor)
        return known[2]

    def _buffer(self, tensor: Tensor) -> Array:
        return self.framework.array(unpinned(self.framework, tensor))

    def _note_state(
        self,
        call: Call,
        prefix: str,
        module: Module,
        params: Arrays,
        names: dict[int, str],
        descendant: bool = False,
    ) -> None:
        context, offload = call.context, self.instrument.offload
        for table in ("_parameters", "_buffers")[: 1 if params is context.spare else 2]:
            for key, tensor in entries(getattr(module, table)):
                if descendant and offload and offload.is_unread(context.site.module, tensor):
                    continue  # a replay would have to fetch every weight below the layer
                if id(tensor) not in names:
                    array = self._weight(tensor) if table == "_parameters" else self._buffer(tensor)
                    name = join(prefix, key)
                    if (
                        array is None
                        and params is not context.spare
                        and (found := self.framework.unpacked(tensor))
                    ):
                        array, call.packed[name] = found
                    if array is None:
                        if params is not context.spare:
                            self._note_unseen(call, name, tensor, made=False)
                        continue
                    names[id(tensor)] = name
                    context.forms[name] = self.framework.meta_of(tensor)
                    if table == "_parameters":
                        params[name] = array
                    elif self._policy.replayable and call.index:
                        call.feed.buffers[name] = self._value(tensor, array, True)  # one copy for many calls
                    elif call in self._wanted:
                        call.feed.buffers[name] = self._policy.buffer(array)
                    if tensor.requires_grad and name not in call.packed:
                        call.differentiable.add(name)
                context.homes.setdefault(names[id(tensor)], []).append((module, table, key))

    def _await_gradients(self, call: Call, result: Any) -> None:
        for name, tensor in leaves(result, self.framework.tensor_type, "output").items():
            if name in call.outputs and tensor.requires_grad:
                call.context.flowing.add(name)
                if call in self._wanted:
                    self.gradients.follow(tensor, call.outputs[name]).append(
                        (call, call.context.cotangents, name)
                    )


def _above_hooks(instrument: Instrument) -> set[str]:
    """The layers that have, somewhere inside them, a layer with a hook of the user's."""
    hooked = [site.name for site in instrument.sites.values() if instrument.framework.has_hooks(site.module)]
    return {
        ".".join(name.split(".")[:length]) for name in hooked if name for length in range(name.count(".") + 1)
    }
