"""Catch the gradients of a recorded run. Nothing is added to the autograd graph.

A tensor's hook gives its whole gradient. Where one call's share of that is wanted, it is read off the graph:
it is what the nodes that the call made hand back.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from gradlab.backend.devices import Array
from gradlab.capture.policy import CapturePolicy, Value
from gradlab.frameworks.modules import weights_of
from gradlab.frameworks.protocols import Edge, Framework, Graph, OpHooks, Tensor, Use, paused
from gradlab.trace.call import Arrays, Call

Sink = tuple[Call, Arrays, str]  # where a gradient is filed


class Gradients:
    def __init__(self, framework: Framework, hooks: OpHooks, policy: CapturePolicy) -> None:
        self._framework, self._hooks, self._policy = framework, hooks, policy
        self._sinks: dict[int, list[Sink]] = {}  # by value
        self._edges: dict[int, list[Edge]] = {}  # its own, and then that of the tensor that it views
        self._open = True
        self.complete = True  # every call's own gradients can be told
        self.last_reached: Call | None = None
        self.shares: dict[Call, Arrays] = defaultdict(dict)  # by argument and weight

    def follow(self, tensor: Tensor, value: Value) -> list[Sink]:
        """One hook and one copy serve a layer and every parent that returns its result."""
        if self._hooks.phase == "backward":  # a recomputed tensor. The hook of its first self may be spent
            sinks: list[Sink] = []
            self._framework.on_gradient(tensor, self._receiver(sinks))
            return self._sinks.setdefault(id(sinks), sinks)
        if id(value) not in self._sinks:
            self._sinks[id(value)] = []
            self._framework.on_gradient(tensor, self._receiver(self._sinks[id(value)]))
            if graph := self._framework.graph:
                self._edges[id(value)] = graph.edges(tensor)
        return self._sinks[id(value)]

    def share_out(
        self, calls: list[Call], outputs: list[Tensor], cotangents: list[Array], weights: bool
    ) -> None:
        """Between forward and backward. Calls that cannot be replayed get their own gradients here too."""
        replayable, kind = self._policy.replayable, self._framework.graph
        several = [call for call in calls if len(call.context.flowing) > 1]
        if kind is None or (replayable and not several):
            return
        graph = kind(outputs, cotangents)
        for call in several:
            self._leave_out_own_uses(graph, call)
        for call in () if replayable else calls:
            if not self._is_sealed(graph, call):
                self.complete = False
            else:
                self._share_arguments(graph, call)
                if weights and (call.made or not call.children):
                    self._share_weights(graph, call)

    def close(self) -> None:
        """The graph's hooks lead here, and no collector sees through a node."""
        self._open = False
        self._edges.clear()
        for sinks in self._sinks.values():
            sinks.clear()
        del self._policy

    def _uses(self, graph: Graph, value: Value) -> list[Use]:
        return graph.uses[self._edges[id(value)][0]] if id(value) in self._edges else []

    def _leave_out_own_uses(self, graph: Graph, call: Call) -> None:
        """A call may make one result from another, as a loss from logits. That term is its own work."""
        for name in call.context.flowing:
            every = self._uses(graph, call.outputs[name])
            if len(outside := [use for use in every if use.number not in call.context.nodes]) < len(every):
                sinks = self._sinks[id(call.outputs[name])]
                sinks[:] = [it for it in sinks if it[1] is not call.context.cotangents or it[2] != name]
                graph.add_up(outside, self._receiver([(call, call.context.cotangents, name)]))

    def _is_sealed(self, graph: Graph, call: Call) -> bool:
        """Whether no gradient comes in but through its results, as one through a cache would."""
        nodes, results = call.context.nodes, map(call.outputs.get, call.context.result_names)
        exits = {edge for value in results for edge in self._edges.get(id(value), ())}
        return all(
            use.number in nodes for edge in graph.edges_into(nodes) - exits for use in graph.uses[edge]
        )

    def _share_arguments(self, graph: Graph, call: Call) -> None:
        context, shares = call.context, self.shares[call]
        for name in context.argument_names:
            if id(value := call.feed.inputs[name]) in self._sinks:
                every = self._uses(graph, value)
                own = [use for use in every if use.number in context.nodes]
                if name in context.consumed or (own and len(own) == len(every)):
                    self._sinks[id(value)].append((call, shares, name))
                elif own:
                    graph.add_up(own, self._receiver([(call, shares, name)]))

    def _share_weights(self, graph: Graph, call: Call) -> None:
        nodes, inner = call.context.nodes, [child.context.nodes for child in call.children.values()]
        for name, weight in weights_of(call.context.site.module).items():
            own = [use for use in graph.uses[weight, 0] if use.number in nodes]
            if own := [use for use in own if not any(use.number in it for it in inner)]:
                graph.add_up(own, self._receiver([(call, self.shares[call], name)]))

    def _receiver(self, sinks: list[Sink]) -> Callable[[Array], None]:
        return partial(self._receive, sinks)

    def _receive(self, sinks: list[Sink], gradient: Array) -> None:
        if self._open and sinks:
            with paused(self._hooks):
                value = self._policy.gradient(gradient)
            for call, table, name in sinks:
                table[name] = value
                call.differentiated_twice |= self._hooks.phase == "forward"
            self.last_reached = sinks[0][0]
