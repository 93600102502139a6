"""Run the model's private copy forward and backward, and record it so that each call can be replayed."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from gradlab.backend.devices import Array, namespace
from gradlab.capture.gradients import Frame, Link
from gradlab.capture.policy import CapturePolicy
from gradlab.capture.recorder import Recorder
from gradlab.frameworks.autograd import Gradient, Hook, run_hooks
from gradlab.frameworks.modules import as_stored, entries, join, plain_attributes, walk
from gradlab.frameworks.protocols import Framework, Module, OpHooks, Tensor, TensorMeta, paused
from gradlab.frameworks.tree import Placeholder, is_generator, leaves, map_leaves, named_arguments
from gradlab.kernels.layout import copy_of, same_bits
from gradlab.replay.call_state import CallState, Home
from gradlab.replay.copying import AS_IT_IS
from gradlab.replay.draws import Imposer
from gradlab.replay.failures import reraise_unless_the_models
from gradlab.replay.instrument import Instrument, Site
from gradlab.replay.lifting import stand_in_constants
from gradlab.replay.recomputation import recomputed_call
from gradlab.trace.call import Call, CallKey, Crash, Diverged, Listener, Op, OpSummary, Port

Draws = dict[CallKey, OpSummary]


class ReplayRecorder(Recorder):
    """Besides its tensors, a replay needs a call's weights, attributes and random state."""

    def __init__(
        self, instrument: Instrument, policy: CapturePolicy, like: Draws | None, listener: Listener | None
    ) -> None:
        """`like` makes this a reference run, which draws the random numbers that those calls drew."""
        hooks = OpHooks(instrument.lifted, constants=stand_in_constants(set()), imposes=bool(like))
        hooks.poison, hooks.outlines = 0.0 if instrument.lifted else None, listener is None
        listeners = [self._impose if like else None, self.note_op if policy.replayable else None, listener]
        hooks.listeners += filter(None, listeners)
        super().__init__(instrument.framework, hooks, policy)
        self.instrument, self.like = instrument, like
        self.crash: Crash | None = None
        self.hook_calls: list[Call] = []
        self._draws: dict[Frame, Iterator[Array]] = {}
        self._imposer = Imposer(instrument.randomness)
        self._calls_at: dict[str, list[Call]] = defaultdict(list)
        self._hooks_at: Counter[str] = Counter()
        self._weights: dict[int, tuple[Tensor, int, Array]] = {}
        self._homes: dict[int, tuple[str, Home]] = {}  # of each trainable weight, with its full name
        self._recomputed: set[Call] = set()
        self._hooked = _above_hooks(instrument)
        self._held: dict[Call, dict[str, Tensor]] = {}  # a hooked parent's tensors when its child began

    def run_model(self) -> None:
        instrument, config, hooks = self.instrument, self.instrument.config, self.hooks
        eager, seed = self.like is not None, instrument.task.seed
        with instrument.running(hooks, device=config.device, tf32=config.tf32, eager=eager, seed=seed):
            start = self.gradients.switch_to(None)
            args, kwargs, target, sources = instrument.begin()
            instrument.handler = self._intercept
            try:
                with paused(hooks):
                    self._follow_parameters()
                result = instrument.forward(args, kwargs, target)
                with paused(hooks):
                    outputs, cotangents = instrument.starting_points(result)
                    self.top.nodes = range(start, self.gradients.switch_to(None))
                    self.gradients.plan(self.top, outputs)
                del args, kwargs, result
                # A layer that cannot take float64 cannot take it in backward either.
                hooks.phase, hooks.lifted = "backward", hooks.lifted and not instrument.exceptions
                if outputs:
                    self.framework.backward(
                        outputs,
                        cotangents,
                        list({id(leaf): leaf for leaf in sources + self.gradients.leaves}.values()),
                    )
                with paused(hooks):
                    self.gradients.flush()
            except Exception as error:
                reraise_unless_the_models(error, hooks)
                culprit = self._in_backward.call if self._in_backward.parent else self.gradients.last_reached
                if hooks.phase == "forward" and self.failed:
                    culprit = self.failed[1]
                self.crash = Crash(hooks.phase, error, culprit or next(reversed(self.calls), None))
            finally:
                self.finish()
                hooks.listeners.clear()
        self._complete_recomputed()

    @property
    def weights(self) -> set[str]:
        return {name for name, _ in self._homes.values()}

    def _follow_parameters(self) -> None:
        instrument = self.instrument
        for root, prefix in ((instrument.model, ""), (instrument.loss, "loss")):
            for layer, module in walk(root, prefix) if root is not None else ():
                for key, weight in entries(module._parameters):
                    outline = self.framework.outline(weight)
                    if weight.requires_grad and id(weight) not in self._homes and outline is not None:
                        name = join(layer, key)
                        self._homes[id(weight)] = name, (module, "_parameters", key)
                        self.gradients.follow_parameter(
                            weight, name, outline.dtype, instrument.parameter_hooks.get(name, [])
                        )

    def _impose(self, op: Op) -> None:
        if not op.random:
            return
        if (frame := self.frames[-1]) is self.top:
            self._imposer.again(op)
        elif self.like and frame.call.key in self.like:
            self._imposer.next(self._draws.setdefault(frame, iter(self.like[frame.call.key].draws)), op)

    # One call

    def _intercept(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.hooks.phase == "backward":
            return self._recompute(site, args, kwargs)
        framework, module, instrument = self.framework, site.module, self.instrument
        with paused(self.hooks):
            modes, parts = framework.modes(instrument.config.device), self._parts(module)
            call = Call(
                site.name,
                len(self._calls_at[site.name]),
                framework.kind(module),
                training=module.training,
                builtin=all(framework.is_builtin(part) for _, part in parts),
                compiled=framework.is_compiled(module),
                is_loss=module is instrument.loss,
                tracked=modes.grad,
                autocast=modes.autocast,
                placed=(instrument.exception_for(site.name) or AS_IT_IS)[1],
                started=next(self.clock),
            )
            call.context = CallState(site, list(kwargs), instrument.randomness.state())
            call.context.hooked = site.name in self._hooked
            call.unhooked = self.framework.without_backward_hooks(site.module)
            self._calls_at[site.name].append(call)
            names: dict[int, str] = {}
            for prefix, part in (
                parts if call.training or self.policy.keeps_inputs or not call.builtin else ()
            ):
                self._note_weights(call, prefix, part, names)
        return self.record(call, site.placed, args, kwargs, names)

    def _parts(self, module: Module) -> list[tuple[str, Module]]:
        """The module, and those inside it whose calls are not intercepted."""
        if not module._modules:
            return [("", module)]
        return list(walk(module, enter=lambda _, child: id(child) not in self.instrument.sites))

    def note_tensor(self, call: Call, name: str, tensor: Tensor) -> None:
        call.context.metas[name] = self.framework.meta_of(tensor) if self.policy.replayable else None

    def note_start(self, frame: Frame, template: Any, names: dict[int, str]) -> None:
        if not self.policy.replayable:
            return
        context, file = frame.call.context, self.filer(frame, frame.call.feed.inputs, names)
        context.arguments = template
        for prefix, part in self._parts(context.site.module):
            path, attributes = join("self", prefix), plain_attributes(part)
            held = map_leaves(attributes, self.framework.tensor_type, file, path, objects=context.hooked)
            context.attributes.append((part, held))
        if frame.parent and frame.parent.parent and frame.parent.call.context.hooked:
            self._held[frame.call] = self._held_by(frame.parent.call)

    def note_end(self, frame: Frame, template: Any, given: dict[str, Tensor], changed: set[str]) -> None:
        call, context = frame.call, frame.call.context
        state = self.instrument.randomness.state()
        context.random_state_after = context.random_state if state == context.random_state else state
        states = [context.random_state]
        for child in call.children.values():
            states += [child.context.random_state, child.context.random_state_after]
        call.random = states[::2] != [*states[1::2], context.random_state_after]

        if context.site.module._modules:
            self._note_uncalled(call)
        # In eval mode the framework's own layers only read their buffers.
        for name in call.feed.buffers if frame.wanted and (call.training or not call.builtin) else ():
            module, _, key = context.homes[name][0]
            if (
                (buffer := as_stored(module._buffers).get(key)) is not None
                and name not in call.packed
                and not self._lent(call, buffer)
            ):
                array, before = self.framework.array(buffer), call.feed.buffers[name]
                kept = self.policy.replayable and same_bits(array, before)
                call.buffers[name] = before if kept else self.policy.value(array, True)
        if not self.policy.replayable:
            return

        context.result, context.writes = template, bool(changed)
        context.unused = dict(frame.unread.values())
        for name, tensor in given.items():
            known = self._values.get(id(tensor))
            for result in call.results if known and known[2] is not call.feed.inputs.get(name) else ():
                if known and call.outputs[result] is known[2]:
                    context.in_place.setdefault(result, name)
        attributes, before = plain_attributes(context.site.module), context.attributes[0][1]
        after = {k: v for k, v in attributes.items() if isinstance(v, int | float) or is_generator(v)}
        context.attributes_after = after
        counts = any(before.get(k) != v for k, v in after.items() if not is_generator(v))
        # A cache and its position are expected to change.
        call.counts = counts and not leaves(attributes, self.framework.tensor_type, objects=False)
        if frame.parent and frame.parent.parent:
            frame.parent.call.context.metas |= {Port(call.tag, n): context.metas[n] for n in call.results}
            if call in self._held:
                self._note_stored(frame.parent, call.tag, self._held.pop(call))

    def _lent(self, call: Call, buffer: Tensor) -> bool:
        """Whether the call passed a buffer to a child. Any change to the buffer is then the child's."""
        known = self._values.get(id(buffer))
        return known is not None and any(
            known[2] is call.outputs[name] for name in call.outputs if name not in call.results
        )

    def _held_by(self, call: Call) -> dict[str, Tensor]:
        return leaves(plain_attributes(call.context.site.module), self.framework.tensor_type, "self")

    def _note_stored(self, frame: Frame, tag: str, before: dict[str, Tensor]) -> None:
        """Record what hooks stored in the parent's attributes during a child's call, like the child's
        results.
        """
        parent = frame.call
        fresh = {path for path, tensor in self._held_by(parent).items() if before.get(path) is not tensor}
        file = self.filer(frame, parent.feed.inputs, {})

        def note(path: str, tensor: Tensor) -> Any:
            return file(Port(tag, path), tensor) if path in fresh else Placeholder(path)

        keys = {path.split(".")[1] for path in fresh}
        changed = {key: value for key, value in vars(parent.context.site.module).items() if key in keys}
        parent.context.stored[tag] = map_leaves(changed, self.framework.tensor_type, note, "self")

    # Weights and buffers

    def _note_uncalled(self, call: Call) -> None:
        """A child that was never called only holds weights, which its parent may have used."""
        module, offload = call.context.site.module, self.instrument.offload
        called = {id(child.context.site.module) for child in call.children.values()}
        if called.issuperset(map(id, module._modules.values())):
            return
        names = {id(as_stored(getattr(m, t)).get(k)): n for n, [(m, t, k), *_] in call.context.homes.items()}
        noted = {id(part) for _, part in self._parts(module)}
        for prefix, part in walk(module, enter=lambda _, child: id(child) not in called):
            if id(part) not in noted:
                # A replay would have to fetch every offloaded weight below the layer.
                self._note_weights(
                    call, prefix, part, names, partial(offload.is_unread, module) if offload else None
                )

    def _note_weights(
        self, call: Call, prefix: str, module: Module, names: dict[int, str], skips: Any = None
    ) -> None:
        for table in ("_parameters", "_buffers"):
            for key, tensor in entries(getattr(module, table)):
                if id(tensor) not in names and not (skips and skips(tensor)):
                    name = join(prefix, key)
                    if self._note_weight(call, name, tensor, table == "_buffers"):
                        names[id(tensor)] = name
                if id(tensor) in names:
                    call.context.homes.setdefault(names[id(tensor)], []).append((module, table, key))

    def _note_weight(self, call: Call, name: str, tensor: Tensor, is_buffer: bool) -> bool:
        if not (is_buffer or self.policy.keeps_inputs):
            call.feed.params[name] = None  # only its gradient is wanted
            return True
        array = self.framework.array(tensor) if is_buffer else self._weight(tensor)
        if array is None and (found := self.framework.unpacked(tensor)):
            array, call.packed[name] = found
        if array is None:
            self.note_unseen(call, name, tensor, made=False)
            return False
        if not is_buffer:
            call.feed.params[name] = array
        elif call.builtin and not (call.training or self.instrument.model.training):
            call.feed.buffers[name] = array  # it only reads them
        elif self.policy.replayable and call.index:
            call.feed.buffers[name] = self.value(tensor, True)  # one copy serves many calls
        else:
            call.feed.buffers[name] = self.policy.buffer(array)
        self.note_tensor(call, name, tensor)
        if tensor.requires_grad and name not in call.packed:
            call.differentiable.add(name)
        return True

    def _weight(self, tensor: Tensor) -> Array:
        version, known = self.framework.version_of(tensor), self._weights.get(id(tensor))
        if known is None or known[1] != version:
            known = self._weights[id(tensor)] = tensor, version, self.framework.array(tensor)
        return known[2]

    def parameter_name(self, call: Call, weight: Tensor) -> str | None:
        """The graph shows that the call's own code used this weight, which may be another layer's."""
        full_name, home = self._homes[id(weight)]
        for name, [(module, table, key), *_] in call.context.homes.items():
            if as_stored(getattr(module, table)).get(key) is weight:
                return name
        stored = as_stored(call.context.site.module._parameters)
        own = (key for key, value in stored.items() if value is weight)
        name = next(own, None) or full_name.removeprefix(f"{call.layer}.")
        while name in call.feed.arguments:
            name += "'"
        call.context.homes[name] = [home]
        return name if self._note_weight(call, name, weight, is_buffer=False) else None

    # In backward

    def _recompute(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Under gradient checkpointing. The reentrant kind builds a layer's graph only now."""
        calls, framework = self._calls_at[site.name], self.framework
        call = calls[0] if len(calls) == 1 else None
        tracked = framework.modes(self.instrument.config.device).grad
        with paused(self.hooks):
            given = leaves(named_arguments(args, kwargs), framework.tensor_type)
            if self.policy.replayable and calls:
                call = recomputed_call(framework, calls, given, self.instrument.randomness.state(), tracked)
        if call is None:
            if any(earlier.random or not earlier.tracked for earlier in calls):
                raise Diverged(
                    "full tensors are needed to identify which of the layer's calls is being recomputed"
                )
            return site.placed(*args, **kwargs)

        call.context.remade = min(call.context.remade, next(self.clock))
        builds_graph = tracked and (call in self._recomputed or not call.tracked)
        call.tracked |= builds_graph
        self._recomputed.update([call] * builds_graph)
        parent = None if self.frames[-1] is self.top else self.frames[-1]
        frame = Frame(call, parent, wanted=builds_graph and self.policy.wants(call, self.frames[-1].call))
        with paused(self.hooks):
            self._follow_again(frame, given if builds_graph else {}, is_result=False)
        try:
            result = self.run(frame, site.placed, args, kwargs)
            with paused(self.hooks):
                results = leaves(result, framework.tensor_type, "output") if builds_graph else {}
                self._follow_again(frame, results, is_result=True)
        finally:  # checkpointing stops a recomputation early with an exception
            self.close(frame)
        if builds_graph:
            call.is_identity &= frame.results.keys() <= call.passes.keys()
            if parent is None:
                with paused(self.hooks):
                    self.gradients.plan(frame, [results[name] for name in frame.results])
        return result

    def _follow_again(self, frame: Frame, tensors: dict[str, Tensor], is_result: bool) -> None:
        known = frame.call.results if is_result else frame.call.arguments
        for name, tensor in tensors.items():
            if tensor.requires_grad and name in known:
                self.follow(frame, name, tensor, is_result)
                if is_result and frame.parent:
                    frame.parent.call.differentiable.add(Port(frame.call.tag, name))

    def _complete_recomputed(self) -> None:
        """The graph of a parent's own code is never seen if that code runs inside a reentrant checkpoint."""
        for call in self.calls:
            for tag, child in call.children.items():
                for name in (
                    child.results if child in self._recomputed and call not in self._recomputed else ()
                ):
                    if name in child.feed.cotangents and name not in child.passes:
                        call.differentiable.add(port := Port(tag, name))
                        call.gradients[port] = child.feed.cotangents[name]
            for name in call.differentiable & call.feed.params.keys() - call.gradients.keys():
                module, table, key = call.context.homes[name][0]
                full_name, _ = self._homes.get(id(as_stored(getattr(module, table)).get(key)), ("", None))
                parts = self.gradients.parameters.get(full_name, [])
                if (
                    len(parts) == len(self._calls_at[call.layer]) == 1
                    and full_name not in self.gradients.planned
                ):
                    call.gradients[name] = parts[0]

    def run_hooks(self, link: Link, gradient: Gradient) -> Gradient:
        """Run the user's hooks on a gradient.

        They are recorded as a separate call, unless they only read it.
        """
        framework, layer = self.framework, link.layer
        call = Call(layer, len(self._calls_at[layer]) + self._hooks_at[layer], "gradient hook", is_hook=True)
        self._hooks_at[layer] += 1
        with paused(self.hooks):
            before, state = copy_of(framework.autograd.array(gradient)), self.instrument.randomness.state()
        gradient = self.run(frame := Frame(call, None), run_hooks, (link.hooks, gradient), {})
        with paused(self.hooks):
            self.close(frame)
            if same_bits(before, after := framework.autograd.array(gradient)):
                return gradient
            call.feed.cotangents["output"], call.gradients["input"] = map(
                self.policy.gradient, (before, after)
            )
            zeros = self.policy.value(namespace(after).zeros_like(after), False)
            call.feed.inputs["input"] = call.outputs["output"] = zeros
            call.differentiable, call.carried = {"input"}, {"output"}
            call.random = state != self.instrument.randomness.state()
            # In backward, an output's hooks run just before its layer, and a parameter's just after.
            owners = self._calls_at[layer if link.dtype is None else layer.rpartition(".")[0]] or self.calls
            maker = self.gradients.owner(link.edge[0])
            call.started = call.ended = maker.call.ended + 1 if maker else owners[0].started

            module = framework.as_module(partial(_through_hooks, framework, link.hooks))
            context = call.context = CallState(Site(layer, module, module.forward, module.forward), [], state)
            is_tensor = isinstance(gradient, framework.tensor_type)
            context.metas["input"] = framework.meta_of(gradient) if is_tensor else TensorMeta(None)
            context.arguments["input"], context.attributes = (
                Placeholder("input"),
                [(module, plain_attributes(module))],
            )
            self.hook_calls.append(call)
        return gradient


def _through_hooks(framework: Framework, hooks: list[Hook], x: Tensor) -> Tensor:
    inner = framework.freeze(x)
    inner.register_hook(partial(run_hooks, hooks))
    return framework.freeze(inner)


def _above_hooks(instrument: Instrument) -> set[str]:
    """The layers that have, somewhere inside them, a layer with a hook of the user's."""
    hooked = [site.name for site in instrument.sites.values() if instrument.framework.has_hooks(site.module)]
    return {
        ".".join(name.split(".")[:length]) for name in hooked if name for length in range(name.count(".") + 1)
    }
