"""Record what each layer was given and what it returned. Nothing is added to the autograd graph."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from gradlab.backend.devices import Array
from gradlab.engines.context import Context, child_tag, repeated_call
from gradlab.engines.framework import Edge, Module, Tensor, paused
from gradlab.engines.instrument import Instrument, Layer
from gradlab.engines.layout import copy_of, differing, place_in_memory, same_bits
from gradlab.engines.modules import join, plain_attributes, walk
from gradlab.engines.protocol import Arrays, Call, CallKey, Op, Survey
from gradlab.engines.randomness import impose, random_state
from gradlab.engines.tree import Slot, is_generator, leaves, map_leaves, named_arguments


class Recorder:
    def __init__(self, instrument: Instrument, like: dict[CallKey, Survey]) -> None:
        self.instrument, self.framework, self.like = instrument, instrument.framework, like
        self.calls: list[Call] = []
        self.failed: tuple[Exception, Call] | None = None
        self.last_reached: Call | None = None  # by backward
        self.listening = True
        self._stack: list[tuple[Call, Iterator[Array]]] = []
        self._counts: Counter[str] = Counter()
        self._clock = itertools.count()
        self._snapshots: dict[int, tuple[weakref.ref[Tensor], Array]] = {}
        self._gradients: dict[object, Array] = {}
        self._edges: dict[tuple[Call, str], Edge] = {}  # of the results of calls that have several
        self._receivers: dict[int, list[tuple[Call, str]]] = {}

    def impose_draws(self, op: Op) -> None:
        if op.random and self._stack:
            impose(self._stack[-1][1], op)

    def __call__(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch, arguments = self.instrument.watch, named_arguments(args, kwargs)
        repeating = watch.phase == "backward"
        with paused(watch):
            given = leaves(arguments, self.framework.tensor_type)
            if repeating:
                earlier = {it: it.feed.inputs for it in self.calls if it.context.layer is layer}
                call = repeated_call(self.framework, earlier, given)
            else:
                call = self._enter(layer, arguments, list(kwargs))
                histories = {name: self.framework.history(tensor) for name, tensor in given.items()}
        if call is None:
            return layer.placed(*args, **kwargs)
        self._stack.append((call, iter(self.like.get(call.key, Survey()).draws)))
        graph = self.framework.graph
        first_node = graph.next_node() if graph else 0
        try:
            result = layer.placed(*args, **kwargs)
        except Exception as error:
            if not repeating and (self.failed is None or self.failed[0] is not error):
                self.failed = error, call
            raise
        finally:
            self._stack.pop()
        with paused(watch):
            if not repeating:
                untouched = {
                    name for name, it in given.items() if self.framework.history(it) == histories[name]
                }
                self._leave(call, given, untouched, result)
                if graph and len(call.context.flowing) > 1:
                    call.context.nodes = range(first_node, graph.next_node())
                    results = leaves(result, self.framework.tensor_type, "output")
                    self._edges |= {(call, name): graph.edge(results[name]) for name in call.context.flowing}
            elif not call.context.flowing:
                self._adopt_graph(call, given, result)
        return result

    def leave_out_own_uses(self, outputs: list[Tensor], cotangents: list[Array]) -> None:
        """A call may make one result from another, as a loss from logits. A replay adds that term itself."""
        if not (self._edges and self.framework.graph):
            return
        graph = self.framework.graph(outputs, cotangents)
        for (call, name), edge in self._edges.items():
            outside = [use for use in graph.uses[edge] if use.number not in call.context.nodes]
            if len(outside) < len(graph.uses[edge]):
                self._receivers[id(call.outputs[name])].remove((call, name))
                graph.add_up(outside, self._receiver([(call, name)]))

    def origins_of_gradient(self) -> list[Tensor]:
        """The weights without which backward would not reach every call."""
        origins = {}
        for call in self.calls:
            # Backward reaches a call on its way to its inputs. If those take no gradient, it needs a reason.
            if call.children or not call.differentiable & call.feed.inputs.keys():
                for name in call.differentiable & call.feed.params.keys():
                    module, table, key = call.context.homes[name][0]
                    origins[id(getattr(module, table)[key])] = getattr(module, table)[key]
        return list(origins.values())

    def finish(self) -> None:
        self.listening = False
        self._snapshots.clear()
        self._gradients.clear()
        self._edges.clear()
        for call in self.calls:
            for tag, child in call.children.items():
                call.differentiable |= {f"{tag}:{name}" for name in child.context.flowing}

    def _snapshot(self, tensor: Tensor, array: Array) -> Array:
        known = self._snapshots.get(id(tensor))
        if known is None or known[0]() is not tensor or not same_bits(known[1], array):
            known = self._snapshots[id(tensor)] = weakref.ref(tensor), copy_of(array)
        return known[1]

    def _keeper(self, call: Call, into: Arrays, names: dict[int, str]) -> Callable[[str, Tensor], Any]:
        """A function that files a tensor under its path, once, and returns its Slot."""

        def keep(path: str, tensor: Tensor) -> Any:
            if id(tensor) not in names:
                if (array := self.framework.array(tensor)) is None:
                    return tensor
                while path in call.feed.arguments and into is not call.outputs:
                    path += "'"
                names[id(tensor)], into[path] = path, self._snapshot(tensor, array)
                call.times[path] = next(self._clock)
                if tensor.requires_grad and into is not call.outputs:
                    call.differentiable.add(path)
            return Slot(names[id(tensor)])

        return keep

    def _note_state(
        self, call: Call, prefix: str, module: Module, params: Arrays, names: dict[int, str]
    ) -> None:
        for table in ("_parameters", "_buffers")[: 1 if params is call.context.spare else 2]:
            for key, tensor in getattr(module, table).items():
                if tensor is None or (array := self.framework.array(tensor)) is None:
                    continue
                if id(tensor) not in names:
                    name = names[id(tensor)] = join(prefix, key)
                    if table == "_buffers":
                        call.feed.buffers[name] = self._snapshot(tensor, array)
                    else:
                        params[name] = array
                    if tensor.requires_grad:
                        call.differentiable.add(name)
                call.context.homes.setdefault(names[id(tensor)], []).append((module, table, key))

    def _enter(self, layer: Layer, arguments: dict[str, Any], keywords: list[str]) -> Call:
        framework, module, device = self.framework, layer.module, self.instrument.config.device
        inside = list(walk(module, enter=lambda _, child: id(child) not in self.instrument.layers))
        context, modes = Context(layer, keywords, random_state(framework, device)), framework.modes(device)
        call = Call(
            layer.name,
            self._counts[layer.name],
            framework.kind(module),
            training=module.training,
            stock=all(framework.is_stock(part) for _, part in inside),
            compiled=framework.is_compiled(module),
            is_loss=module is self.instrument.loss,
            tracked=modes.grad,
            autocast=modes.autocast,
            started=next(self._clock),
            context=context,
        )
        self._counts[layer.name] += 1
        names: dict[int, str] = {}
        for prefix, part in inside:
            self._note_state(call, prefix, part, call.feed.params, names)
        keep = self._keeper(call, call.feed.inputs, names)
        context.arguments = map_leaves(arguments, framework.tensor_type, keep)
        context.argument_names = list(call.feed.inputs)
        for prefix, part in inside:
            attributes = plain_attributes(part)
            template = map_leaves(
                attributes, framework.tensor_type, keep, join("self", prefix), objects=False
            )
            context.attributes.append((part, template))
        return call

    def _leave(self, call: Call, given: dict[str, Tensor], untouched: set[str], result: Any) -> None:
        framework, context = self.framework, call.context
        module = context.layer.module
        state = random_state(framework, self.instrument.config.device)
        context.random_state_after = context.random_state if state == context.random_state else state
        states = [context.random_state]
        for child in call.children.values():
            states += [child.context.random_state, child.context.random_state_after]
        call.random = states[::2] != [*states[1::2], context.random_state_after]
        attributes, before = plain_attributes(module), context.attributes[0][1]
        context.attributes_after = {
            k: v for k, v in attributes.items() if isinstance(v, int | float) or is_generator(v)
        }
        # A cache, with its position, is meant to move on.
        caches = leaves(attributes, framework.tensor_type, objects=False)
        call.counts = not caches and any(
            is_generator(v) or before.get(k) != v for k, v in context.attributes_after.items()
        )

        # A descendant that was never called only holds weights, which this layer may have used itself.
        called = {id(child.context.layer.module) for child in call.children.values()}
        holders = {id(part) for _, part in walk(module, enter=lambda _, child: id(child) not in called)}
        names = {id(getattr(m, table)[key]): name for name, [(m, table, key), *_] in context.homes.items()}
        noted = {id(part) for part, _ in context.attributes}
        for prefix, part in walk(module):
            if id(part) not in noted:
                self._note_state(
                    call, prefix, part, call.feed.params if id(part) in holders else context.spare, names
                )

        names = {}
        context.result = map_leaves(
            result, framework.tensor_type, self._keeper(call, call.outputs, names), "output"
        )
        context.result_names, context.writes = list(names.values()), len(untouched) < len(given)
        kept = {}  # arguments that it did not return
        for name, tensor in given.items():
            if id(tensor) in names and call.outputs[names[id(tensor)]] is not call.feed.inputs.get(name):
                context.in_place.setdefault(names[id(tensor)], name)
            elif id(tensor) in names and name in untouched:
                call.passes.setdefault(names[id(tensor)], name)
            elif not call.stock and name in call.differentiable:
                kept[name] = framework.array(tensor), call.feed.inputs[name]
        call.changed = differing(kept)
        self._await_gradients(call, result)
        call.is_identity = (
            bool(call.passes) and (context.flowing or set(names.values())) <= call.passes.keys()
        )
        call.ended = next(self._clock)
        self.calls.append(call)
        if self._stack:
            self._report_to(self._stack[-1][0], call)

    def _report_to(self, parent: Call, child: Call) -> None:
        tag = child_tag(parent.layer, child.layer, parent.children)
        parent.children[tag] = child
        for name in child.context.argument_names:
            parent.outputs[f"{tag}:{name}"] = child.feed.inputs[name]
            parent.times[f"{tag}:{name}"] = child.started
        for name in child.context.result_names:
            parent.feed.inputs[f"{tag}:{name}"] = child.outputs[name]
            parent.times[f"{tag}:{name}"] = child.ended

    def _adopt_graph(self, call: Call, given: dict[str, Tensor], result: Any) -> None:
        """Reentrant checkpointing builds a layer's graph only when it runs it the second time."""
        call.differentiable |= {name for name, tensor in given.items() if tensor.requires_grad}
        call.tracked = self.framework.modes(self.instrument.config.device).grad
        self._await_gradients(call, result)

    def _await_gradients(self, call: Call, result: Any) -> None:
        for name, tensor in leaves(result, self.framework.tensor_type, "output").items():
            if name not in call.outputs or not tensor.requires_grad:
                continue
            call.context.flowing.add(name)
            # One hook and one copy serve a layer and every parent that returns its result.
            key = id(call.outputs[name])
            if key not in self._receivers:
                self._receivers[key] = []
                self.framework.on_gradient(tensor, self._receiver(self._receivers[key]))
            self._receivers[key].append((call, name))

    def _receiver(self, calls: list[tuple[Call, str]]) -> Callable[[Array], None]:
        def receive(gradient: Array) -> None:
            if self.listening and calls:
                # A sum hands the same gradient to each of its terms.
                place = place_in_memory(gradient)
                if place not in self._gradients or not same_bits(self._gradients[place], gradient):
                    self._gradients[place] = copy_of(gradient)
                for call, name in calls:
                    call.context.cotangents[name] = self._gradients[place]
                self.last_reached = calls[0][0]

        return receive
