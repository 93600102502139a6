"""Run one recorded call again, in isolation. Its children do not run: they return their recorded results."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from gradlab.backend.devices import Array, device_of
from gradlab.backend.dtypes import float64, is_float
from gradlab.frameworks.modules import as_stored, plain_attributes
from gradlab.frameworks.protocols import Modes, OpHooks, Tensor, paused
from gradlab.frameworks.tree import Placeholder, leaves, map_leaves, named_arguments
from gradlab.kernels.layout import converted, copy_of, differing
from gradlab.replay.call_state import CallState
from gradlab.replay.draws import Imposer
from gradlab.replay.failures import reraise_if_fatal
from gradlab.replay.instrument import Instrument, Site
from gradlab.replay.lifting import stand_in_constants
from gradlab.replay.recomputation import repeated_call
from gradlab.report.steps import Phase
from gradlab.stats.statistics import pair_statistics
from gradlab.trace.call import (
    Arrays,
    Call,
    CallInputs,
    Cotangent,
    Crash,
    Diverged,
    Op,
    Outcome,
    Overwrite,
    Port,
    ReplayOptions,
)


def passed_through(call: Call, feed: CallInputs, options: ReplayOptions) -> Outcome:
    """The outcome of a call that only returns its input, without replaying it."""
    x = converted(feed.inputs["input"], options.device, options.dtype)
    outcome, dy = Outcome({"output": x}), feed.cotangents.get("output")
    if "input" in call.differentiable:
        outcome.connected.add("output")
        if options.backward and dy is not None and dy.shape == x.shape:
            outcome.input_grads["input"] = converted(dy, device_of(x), x.dtype)
    return outcome


class Replay:
    def __init__(
        self, instrument: Instrument, call: Call, feed: CallInputs, options: ReplayOptions, eager: bool
    ) -> None:
        self.instrument, self.framework = instrument, instrument.framework
        self.call, self.feed, self.options, self.eager = call, feed, options, eager
        self.context: CallState = call.context
        self.as_it_ran = options.dtype is None and options.device is None
        apart = instrument.exception_for(call.layer)
        self.device = options.device or (apart and apart[0]) or instrument.config.device
        self.hooks = OpHooks(lifted=options.lifted, listeners=[options.listener] if options.listener else [])
        # An exact result must not contain uninitialised memory.
        self.hooks.poison = 0.0 if options.lifted else options.poison
        self.hooks.pure, self.hooks.names = options.audit, [] if options.audit else None
        self.hooks.constants = stand_in_constants(options.like.scalars if options.like else set())
        if options.like and not self.as_it_ran:
            self.hooks.constants = self.hooks.constants | options.like.stand_in_masks
        if options.like and options.like.draws:
            self._draws, self.hooks.imposes = iter(options.like.draws), True
            self._imposer = Imposer(instrument.randomness)
            self.hooks.listeners.insert(0, self._impose)
        # Draws on another device than the run's leave no trace in its random state.
        elsewhere = apart is not None and apart[0] != instrument.config.device
        self.may_draw = call.random or elsewhere or not call.builtin
        meddled = options.listener is not None
        self.may_write = self.context.writes or bool(call.children) or not call.builtin or meddled
        self.outcome = Outcome()
        self._pending = iter(call.children.items())
        self._ports: dict[str, Tensor] = {}
        self._routed: dict[str, str] = {}  # ports that share the memory of an input
        self._remade: Counter[Call] = Counter()
        self._waiting: set[str] = set()  # ports that forward left outside the graph
        self._passed: list[Tensor] = []  # the tensors that were passed to children
        self._leaves: dict[str, Tensor] = {}
        self._handed: dict[str, tuple[Tensor, object]] = {}
        self._names: dict[int, str] = {}  # of those tensors, by id

    def run(self) -> Outcome:
        config, options = self.instrument.config, self.options
        tf32 = config.tf32 if options.tf32 is None else options.tf32
        seed = self.instrument.task.seed + 1 + self.call.started if self.may_draw else None
        eager = self.eager or (bool(self.hooks.listeners) and not options.compiled)
        try:
            with self.instrument.running(self.hooks, device=self.device, tf32=tf32, eager=eager, seed=seed):
                self.instrument.handler = self._stand_in
                with self._state_swapped() as tensors:
                    self._forward(tensors)
                    if options.backward:
                        self._backward()
        except Exception as error:
            reraise_if_fatal(error)
            self.outcome.crash = Crash(self.hooks.phase, error, self.call)
        finally:
            self.hooks.listeners.clear()  # one of them refers back to this object
        return self.outcome

    def _impose(self, op: Op) -> None:
        if op.random and op.recomputed:
            self._imposer.again(op)
        elif op.random and not self._imposer.next(self._draws, op):
            raise Diverged("it draws different random numbers when it is run again")

    def _hand_out(self, name: str) -> Tensor:
        """A fresh activation for the layer, which it may change in place."""
        if self.hooks.phase == "backward":  # under checkpointing, after forward may have changed it
            return self.framework.writable(self._leaves[name], self._fresh(name))
        tensor = self._leaves[name]
        if self.may_write:
            tensor = self.framework.writable(tensor)
        for key, value in self.context.metas[name].marks:
            setattr(tensor, key, value)
        self._handed[name], self._names[id(tensor)] = (tensor, self.framework.history(tensor)), name
        return tensor

    def _fresh(self, name: str) -> Array:
        return converted(self.feed.inputs[name], self.options.device, self.options.dtype, copy=True)

    def _representable(self, name: str, array: Array) -> Array:
        """Round an array to its float8 format, because a check may have generated values outside that
        format.
        """
        form = self.context.metas.get(name)
        if form is None or form.special is None or form.is_complex or array.itemsize > 2:
            return array
        return self.framework.array(self.framework.leaf(array, False, form))

    def _device_for(self, name: str, array: Array) -> Any:
        """Integers that a run on a GPU kept on the host belong there, as a packed sequence's sizes do."""
        recorded = self.context.metas[name].device
        apart = str(recorded) == "cpu" and self.instrument.config.device != "cpu"
        return None if apart and not is_float(array.dtype) else self.options.device

    def _rebuild(self, template: Any, fill: Any, objects: bool = True) -> Any:
        def relocate(value: Any) -> Any:
            return self.framework.relocate(value, self.device) if self.options.device else value

        return map_leaves(
            template, Placeholder, lambda _, slot: fill(slot.name), objects=objects, other=relocate
        )

    @contextmanager
    def _state_swapped(self) -> Iterator[dict[str, Tensor]]:
        context, feed, options = self.context, self.feed, self.options
        modules = [module for module, _ in context.attributes]
        modules += [home[0] for name in feed.params | feed.buffers for home in context.homes[name]]
        passed = {Port(tag, name) for tag, child in self.call.children.items() for name in child.passes}
        saved = {id(module): (module, dict(vars(module))) for module in modules}
        tables = [table for module, _ in saved.values() for table in (module._parameters, module._buffers)]
        contents = list(map(as_stored, tables))
        undo: list[tuple[Callable[[Tensor], None], Tensor]] = []
        try:
            with paused(self.hooks):
                for name, array in feed.arguments.items():
                    if name in passed or (name in self.call.packed and options.dtype is None):
                        continue
                    if name in feed.params:  # they are large, and the framework's own layers only read them
                        recorded = array is self.call.feed.params.get(name)
                        guarded = options.guard or (recorded and not self.call.builtin)
                    else:
                        guarded = self.may_write or name in feed.buffers
                    device = self._device_for(name, array)
                    # A layer may resize a buffer, which it cannot do to a tensor over an array's memory.
                    cloned = name in feed.buffers and name not in self.call.differentiable
                    array = self._representable(name, array)
                    array = converted(array, device, options.dtype, copy=guarded and not cloned)
                    wanted = name in self.call.differentiable and is_float(array.dtype)
                    form = context.metas[name]._replace(device=device) if device else context.metas[name]
                    leaf = self.framework.leaf(array, wanted, form)
                    self._leaves[name] = self.framework.freeze(leaf) if cloned else leaf
                tensors = self._leaves | {
                    name: self._hand_out(name) for name in feed.inputs if not isinstance(name, Port)
                }
                for name in (feed.params | feed.buffers).keys() & tensors.keys():
                    for module, table, key in context.homes[name]:
                        self._set(getattr(module, table), key, tensors[name], undo)
                for module, template in context.attributes:
                    for key in plain_attributes(module):
                        del module.__dict__[key]
                    module.__dict__.update(
                        self._rebuild(template, tensors.__getitem__, objects=context.hooked)
                    )
                later = context.attributes_after if options.again else {}
                context.site.module.__dict__.update(later | dict(options.attributes))
            yield tensors
        finally:
            for module, attributes in saved.values():
                module.__dict__.clear()
                module.__dict__.update(attributes)
            for table, before in zip(tables, contents, strict=True):
                for key in as_stored(table).keys() - before.keys():
                    del table[key]
                for key, tensor in before.items():
                    table[key] = tensor
            for assign, tensor in undo:
                assign(tensor)

    def _set(self, table: Any, key: str, tensor: Tensor, undo: list[Any]) -> None:
        """Replace a weight, in the variables of closures too."""
        earlier = as_stored(table)[key]
        for assign in self.instrument.variables.get(id(earlier), ()):
            undo.append((assign, earlier))
            assign(tensor)
        table[key] = tensor

    def _forward(self, tensors: dict[str, Tensor]) -> None:
        context, framework = self.context, self.framework
        values = list(self._rebuild(context.arguments, (context.unused | tensors).__getitem__).values())
        split = len(values) - len(context.keywords)
        state = context.random_state_after if self.options.again else context.random_state
        self._restore_random_state(context.random_state_again if self.options.redraw == "forward" else state)
        function = context.site.placed if self.as_it_ran else context.site.plain
        with framework.in_modes(
            Modes(self.call.tracked, self.call.autocast if self.as_it_ran else None), self.device
        ):
            result = function(*values[:split], **dict(zip(context.keywords, values[split:], strict=True)))
        if next(self._pending, None):
            raise Diverged("it calls different layers when it is run again")
        with paused(self.hooks):
            self._ports |= leaves(result, framework.tensor_type, "output")
            self._ports = {name: t for name, t in self._ports.items() if name in self.call.outputs}
            # A backward rule may write into what forward saved.
            made = set(self.call.made)
            self.outcome.outputs = {name: self._value_at(name, made) for name in self._ports}
            self.outcome.connected = {name for name, tensor in self._ports.items() if tensor.requires_grad}
            for name in self.feed.buffers:
                module, _, key = context.homes[name][0]
                if module._buffers[key] is not None and name not in self.call.packed:
                    self.outcome.buffers[name] = self._read(module._buffers[key])
            self._note_overwritten("forward", {})
            self.outcome.code = self.hooks.names
            self.outcome.pure = self.hooks.pure and framework.uses_only_library_rules([*self._ports.values()])
            # The hooks on a tensor that passes between layers are a call of their own.
            for tensor in [
                *self._ports.values(),
                *self._passed,
                *(tensor for tensor, _ in self._handed.values()),
            ]:
                if table := framework.autograd.hook_table(tensor):
                    framework.autograd.take_hooks(table, None)

    def _value_at(self, port: str, made: set[str]) -> Array:
        tensor, framework = self._ports[port], self.framework
        source, history = self._handed.get(self._routed.get(port, ""), (None, None))
        if source is not None and (self.as_it_ran or framework.history(source) != history):
            return converted(self.feed.inputs[self._routed[port]], self.options.device, self.options.dtype)
        own = port in made and port in self.call.results
        return self._read(tensor) if own else framework.array(tensor)

    def _read(self, tensor: Tensor) -> Array:
        array = self.framework.array(tensor)
        return array if self.call.builtin else copy_of(array)

    def _backward(self) -> None:
        self.hooks.phase = "backward"
        if self.options.redraw == "backward":
            self._restore_random_state(self.context.random_state)
        cotangents = self._cotangents(self.outcome.connected)
        self._waiting = self.outcome.outputs.keys() - self.outcome.connected
        wanted = {name: leaf for name, leaf in self._leaves.items() if leaf.requires_grad}
        if not (cotangents and wanted):
            return
        framework, ports, along = (
            self.framework,
            [self._ports[name] for name in cotangents],
            self.options.along,
        )
        with paused(self.hooks):
            pairs = zip(cotangents.items(), map(framework.meta_of, ports), strict=True)
            seeds = {name: framework.leaf(array, along is not None, form) for (name, array), form in pairs}
        if along is not None:
            grads = self._second_derivatives(ports, seeds, wanted, along)
        else:
            with framework.unwatched() if self._stays_wide(ports) else nullcontext():
                grads = framework.gradients(ports, list(seeds.values()), list(wanted.values()))
        for name, grad in zip(wanted, grads, strict=True):
            if grad is not None:
                into = self.outcome.input_grads if name in self.feed.inputs else self.outcome.param_grads
                into[name] = grad
        with paused(self.hooks):
            self._note_overwritten("backward", seeds)

    def _cotangents(self, names: Container[str]) -> Arrays:
        outputs = self.outcome.outputs
        return {
            name: converted(
                self._representable(name, array),
                device_of(outputs[name]),
                outputs[name].dtype,
                copy=self.may_write,
            )
            for name, array in self.feed.cotangents.items()
            if name in names and array.shape == outputs[name].shape
        }

    def _second_derivatives(
        self, ports: list[Tensor], seeds: dict[str, Tensor], wanted: dict[str, Tensor], along: Arrays
    ) -> list[Array | None]:
        framework = self.framework
        first = framework.differentiable_gradients(
            ports, list(seeds.values()), [wanted[name] for name in along]
        )
        tracked = {
            name: gradient
            for name, gradient in zip(along, first, strict=True)
            if gradient is not None and gradient.requires_grad
        }
        if not tracked:
            return [None] * len(wanted)
        weights = [along[name] for name in tracked]
        grads = framework.gradients(list(tracked.values()), weights, [*wanted.values(), *seeds.values()])
        pairs = zip(seeds, grads[len(wanted) :], strict=True)
        self.outcome.cotangent_grads = {name: grad for name, grad in pairs if grad is not None}
        return grads[: len(wanted)]

    def _stays_wide(self, ports: list[Tensor]) -> bool:
        """Whether backward can run without lifting: the library's own rules need none if forward needed
        none.
        """
        hooks, like = self.hooks, self.options.like
        if not hooks.lifted or hooks.met_narrow or hooks.listeners:
            return False
        pure = self.outcome.pure or bool(like and like.pure and self.framework.uses_only_library_rules(ports))
        return self.call.builtin or pure

    def _note_overwritten(self, phase: Phase, seeds: dict[str, Tensor]) -> None:
        if not self.options.guard:
            return
        framework, feed = self.framework, self.feed
        pairs = {
            name: (framework.array(tensor), feed.inputs[name])
            for name, (tensor, history) in self._handed.items()
            if not name.startswith("self.") and framework.history(tensor) == history
        }
        pairs |= {
            name: (framework.array(self._leaves[name]), array)
            for name, array in feed.params.items()
            if name in self._leaves
        }
        for name, array in zip(seeds, map(framework.array, seeds.values()), strict=True):
            before = converted(feed.cotangents[name], device_of(array), array.dtype)
            pairs[Cotangent(f"gradient of {name}")] = array, before
        tensors = self._leaves | {name: tensor for name, (tensor, _) in self._handed.items()}
        updated = {
            name for name, tensor in tensors.items() if any(tensor is one for one in self.hooks.statistics)
        }
        for name in differing(
            {n: (a, b) for n, (a, b) in pairs.items() if n not in updated and a.shape == b.shape}
        ):
            now, before = (converted(array, device_of(pairs[name][0]), float64) for array in pairs[name])
            change = pair_statistics(now, before).largest_error
            self.outcome.overwritten.setdefault(name, Overwrite(phase, change, now))

    def _restore_random_state(self, state: Any) -> None:
        if self.may_draw:
            with paused(self.hooks):
                self.instrument.randomness.restore(state)

    def _open_port(self, port: str, tensor: Tensor) -> None:
        """Record what a child receives.

        An input that is only passed on needs no copy, because it is in the feed.
        """
        name = self._names.get(id(tensor), "")
        self._passed.append(tensor)
        source, history = self._handed.get(name, (None, None))
        if source is tensor and self.framework.history(source) == history:
            self._routed[port], self._ports[port] = name, self.framework.writable(tensor)
        else:
            self._ports[port] = self.framework.freeze(tensor)

    def _stand_in(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        framework, arguments = self.framework, named_arguments(args, kwargs)
        with paused(self.hooks):
            given = leaves(arguments, framework.tensor_type)
            if self.hooks.phase == "backward":
                tag, child = self._recomputed(site, given)
            else:
                tag, child = next(self._pending, ("", None))
                for name, tensor in given.items():
                    if child and name not in child.context.unused:
                        self._open_port(Port(tag, name), tensor)
            if child is None or child.context.site is not site:
                raise Diverged("it calls different layers when it is run again")
            if child.context.random_state_after is not child.context.random_state and not self.options.again:
                self._restore_random_state(child.context.random_state_after)
            if not given.keys() >= set(child.passes.values()):
                raise Diverged("it passes different arguments to a layer when it is run again")
            results = {
                name: given[child.passes[name]] if name in child.passes else self._hand_out(Port(tag, name))
                for name in child.results
            }
            if self.hooks.phase == "backward":
                results |= self._bridged(
                    tag, given, {n: result for n, result in results.items() if n not in child.passes}
                )
            for name, argument in child.context.in_place.items():
                if argument in given:
                    results[name] = framework.overwrite(given[argument], results[name])
            self._store(tag)
            return self._rebuild(child.context.result, results.__getitem__)

    def _recomputed(self, site: Site, given: dict[str, Tensor]) -> tuple[str, Call | None]:
        """The child that backward is recomputing.

        If the arguments are ambiguous, the recorded order decides.
        """
        outputs = self.outcome.outputs
        tags = {child: tag for tag, child in self.call.children.items() if child.context.site is site}
        earlier = {
            child: {name: outputs[port] for name in given if (port := Port(tags[child], name)) in outputs}
            for child in sorted(tags, key=lambda child: (self._remade[child], child.context.remade))
        }
        if (child := repeated_call(self.framework, earlier, given)) is None:
            return "", None
        self._remade[child] += 1
        return tags[child], child

    def _bridged(self, tag: str, given: dict[str, Tensor], results: dict[str, Tensor]) -> dict[str, Tensor]:
        """Reentrant checkpointing builds the graph up to a child only now. Its gradients enter there."""
        framework = self.framework
        ports: dict[str, Tensor] = {
            Port(tag, name): tensor for name, tensor in given.items() if tensor.requires_grad
        }
        ports = {name: port for name, port in ports.items() if name in self._waiting}
        flowing = {name: result for name, result in results.items() if result.requires_grad}
        if not flowing:
            return {}
        self.outcome.connected |= ports.keys()
        if not (cotangents := self._cotangents(ports)):
            return {}
        grads = [
            framework.leaf(cotangent, False, framework.meta_of(ports[name]))
            for name, cotangent in cotangents.items()
        ]
        bridged = framework.bridge(list(flowing.values()), [ports[name] for name in cotangents], grads)
        return dict(zip(flowing, bridged, strict=True))

    def _store(self, tag: str) -> None:
        """Repeat the changes that hooks made to the layer's attributes while this child ran."""
        if not (stored := self.context.stored.get(tag)):
            return
        attributes: Any = vars(self.context.site.module)
        held = leaves(plain_attributes(self.context.site.module), self.framework.tensor_type, "self")
        for key, value in self._rebuild(
            stored,
            lambda placeholder: held[placeholder] if placeholder in held else self._hand_out(placeholder),
        ).items():
            if type(value) is type(attributes.get(key)) and isinstance(value, list | dict):
                attributes[key].clear()  # forward may have it under another name
                attributes[key].__init__(value)
            else:
                attributes[key] = value
