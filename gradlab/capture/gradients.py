"""Read each call's gradients off the real backward pass.

A tensor's gradient is a sum, with one term from each graph node that used the tensor. Nodes are numbered in
the order in which they are made, so every node belongs to one call. A call's gradient for an input is the
sum of the terms from its own nodes, and the gradient that reaches its output is the sum of the terms from
outside.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradlab.backend.devices import Array, device_of, namespace, on_device
from gradlab.capture.policy import CapturePolicy
from gradlab.frameworks.autograd import Autograd, Edge, Gradient, Hook, Node, Tensor, View
from gradlab.frameworks.protocols import OpHooks, paused
from gradlab.kernels.cast import cast, widen
from gradlab.kernels.layout import copy_of, place_in_memory
from gradlab.trace.call import Arrays, Call, Port, Value

_UNKNOWN = -1  # the node number for a term that no known node computes, such as backward's first gradient
Receiver = Callable[[Array | None], None]


@dataclass(eq=False)
class Link:
    """A tensor that receives a gradient."""

    edge: Edge
    view: View | None
    layer: str  # the layer that first had it, or a parameter's name
    leaf: Tensor  # the tensor itself, if it is a leaf
    table: Any = None  # the tensor's hook table
    own_hook: Hook | None = None
    handle: Any = None  # removes that hook
    hooks: list[Hook] = field(default_factory=list)  # the user's hooks, once removed from the table
    before: list[Receiver] = field(default_factory=list)  # receive the total gradient, before those hooks run
    after: list[Receiver] = field(default_factory=list)
    sums: dict[object, "_Sum"] = field(default_factory=dict)
    dtype: np.dtype | None = None  # of a parameter
    # A parameter's terms since its last total.
    terms: list[tuple[object, Value]] = field(default_factory=list)

    @property
    def edges(self) -> set[Edge]:
        return {self.edge, self.view.base} if self.view else {self.edge}


@dataclass(eq=False)
class Frame:
    """One execution of a call. Under checkpointing, backward executes a call again."""

    call: Call
    parent: "Frame | None"
    nodes: range = range(0)
    arguments: dict[str, Link] = field(default_factory=dict)
    results: dict[str, Link] = field(default_factory=dict)
    children: list["Frame"] = field(default_factory=list)
    unread: dict[int, tuple[str, Tensor]] = field(
        default_factory=dict
    )  # tensors in a cache, with their names
    wanted: bool = True

    def walk(self) -> Iterator["Frame"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def takes(self, edge: Edge) -> bool:
        return any(edge in link.edges for link in self.arguments.values())

    def returns(self, edge: Edge) -> bool:
        return any(edge in link.edges for link in self.results.values())


class Use(NamedTuple):
    """One term of a gradient."""

    number: int
    node: Node | None = None
    place: int = 0  # among the node's inputs


class _Sum:
    """Sums terms as backward computes them, and stores the result under each of its names."""

    def __init__(self, count: int, keep: Callable[[Array], Value]) -> None:
        self.sinks: list[tuple[Arrays, str]] = []
        self._missing, self._keep, self._total, self._begun = count, keep, None, False

    def add(self, term: Array | None) -> None:
        self._missing, self._begun = self._missing - 1, True
        if term is not None and self._total is not None:
            with on_device(device_of(term)):
                self._total = cast(namespace(term).asarray(widen(self._total) + widen(term)), term.dtype)
        elif term is not None:
            self._total = copy_of(term) if self._missing else term  # autograd may reuse its memory
        if not self._missing:
            self.finish()

    def subtract(self, term: Array | None) -> None:
        with on_device("cpu" if term is None else device_of(term)):
            self.add(None if term is None else cast(namespace(term).asarray(-widen(term)), term.dtype))

    def finish(self) -> None:
        if self._begun:
            value = None if self._total is None else self._keep(self._total)
            for table, name in self.sinks:
                table[name] = value
        self._total, self._begun = None, False


class Gradients:
    def __init__(self, autograd: Autograd, hooks: OpHooks, policy: CapturePolicy, recorder: Any) -> None:
        self._autograd, self._hooks, self._policy, self._recorder = autograd, hooks, policy, recorder
        self._links: dict[Edge, Link] = {}
        self._starts: list[int] = []  # where the nodes of each of `_owners` begin
        self._owners: list[Frame | None] = []
        self._uses: dict[Edge, list[Use]] = {}
        # Each parameter's final gradient, with one part for each backward pass.
        self.parameters: dict[str, list[Value]] = {}
        self.planned: set[str] = set()  # the parameters whose terms can be told apart
        self.last_reached: Call | None = None

    def switch_to(self, frame: Frame | None) -> int:
        """Attribute the graph nodes created from now on to this frame. Returns the next node's number."""
        self._starts.append(self._autograd.next_node())
        self._owners.append(frame)
        return self._starts[-1]

    def owner(self, number: int) -> Frame | None:
        index = bisect.bisect_right(self._starts, number)
        return self._owners[index - 1] if index else None

    def follow(self, tensor: Tensor, layer: str) -> Link:
        edge = self._autograd.edge(tensor)
        if edge not in self._links:
            leaf = tensor if edge[0] < 0 else None
            link = self._links[edge] = Link(edge, self._autograd.view(tensor), layer, leaf)
            link.own_hook = partial(self._receive, edge)
            link.handle = tensor.register_hook(link.own_hook)
            link.table = self._autograd.hook_table(tensor)
        return self._links[edge]

    def follow_parameter(self, weight: Tensor, name: str, dtype: np.dtype, hooks: list[Hook]) -> None:
        link = self.follow(weight, name)
        link.dtype, link.hooks = dtype, list(hooks)
        link.after.append(partial(self._keep_final, link))

    @property
    def leaves(self) -> list[Tensor]:
        return [link.leaf for link in self._links.values() if link.leaf is not None]

    # Before backward

    def plan(self, top: Frame, outputs: list[Tensor]) -> None:
        """Install hooks that capture the gradients of all frames below `top`, whose graph ends in
        `outputs`.
        """
        self._uses = uses = defaultdict[Edge, list[Use]](list)
        for node in self._autograd.nodes(outputs, top.nodes.start):
            if node.kind == "custom" and (frame := self.owner(node.number)):
                frame.call.summary.own_rules = True
            for place, edge in enumerate(node.inputs):
                if edge is not None:
                    uses[edge].append(Use(node.number, node, place))
        for edge in {*map(self._autograd.edge, outputs), *(link.edge for link in top.arguments.values())}:
            uses[edge].append(Use(_UNKNOWN))

        for link in [link for edge in uses if (link := self._links.get(edge))]:
            if link.dtype is not None:
                self._plan_parameter(link, top)
            elif link.edge[0] >= self._starts[0]:  # any other tensor may be the user's own
                link.hooks += self._autograd.take_hooks(link.table, link.own_hook)
        self._find_side_paths()
        for frame in top.walk():
            if frame.wanted:
                self._plan_frame(frame)
        # A hook must not refer to the nodes: the garbage collector cannot follow cycles through them.
        self._uses = {}

    def _plan_frame(self, frame: Frame) -> None:
        call, nodes = frame.call, frame.nodes
        for name, link in frame.results.items():
            made = name not in call.passes  # or else its hooks run after this call's backward
            self._read(link, lambda number: number not in nodes, call.feed.cotangents, name, after=made)
        children = {child.call.tag: child.nodes for child in frame.children}
        # A port among the arguments is a tensor that a hook stored while that child ran.
        inputs = [
            (name, link, children[name.child] if isinstance(name, Port) else range(0))
            for name, link in frame.arguments.items()
        ]
        inputs += [
            (Port(child.call.tag, name), link, child.nodes)
            for child in frame.children
            for name, link in child.results.items()
            if name not in child.call.passes and not call.only_routes
        ]
        if len({link for _, link, _ in inputs}) < len(inputs):
            call.unread = (
                "it receives the same tensor from two places, so their gradients cannot be separated"
            )
        exits = {link for name, link in frame.results.items() if call.is_identity or name not in call.passes}
        # An in-place op on a view sends its gradient straight to the base, past the ops that made the view.
        bypassed = {link.view.base for link in exits if link.view and self._rewrites(link)}
        for name, link, maker in inputs:

            def counts(number: int, maker: range = maker, returned: bool = link in exits) -> bool:
                return number not in maker and (returned or number in nodes)

            if link.edges & bypassed and link not in exits:
                call.bypassed.add(name)
            else:
                self._read(link, counts, call.gradients, name)

    def _plan_parameter(self, link: Link, top: Frame) -> None:
        uses = self._uses[link.edge]
        self.planned.add(link.layer)
        for use in [use for use in uses if use.node and use.node.kind == "cast"]:
            # Autocast casts a weight once, and gives that copy to every call.
            copy = use.number, 0
            owners = {self.owner(user.number) for user in self._uses.get(copy, ())}
            if copy not in self._links and owners - {self.owner(use.number)}:
                uses.remove(use)
                uses += self._uses.pop(copy)
        by_frame: dict[Frame, list[Use]] = defaultdict(list)
        for use in uses:
            frame = self.owner(use.number) or top
            while frame.parent and frame.takes(link.edge):
                frame = frame.parent
            while source := next((child for child in frame.children if _supplies(child, link)), None):
                frame = source
            by_frame[frame].append(use)
        for frame, own in by_frame.items():
            if frame.wanted and (name := self._recorder.parameter_name(frame.call, link.leaf)):
                total = link.sums[frame] = _Sum(len(own), partial(self._keep_term, link))
                total.sinks.append((frame.call.gradients, name))
                frame.call.weights[name] = link.layer
                for use in own:
                    if use.node:
                        self._on_term(use, total.add)
                    else:
                        link.before.append(total.add)

    def _find_side_paths(self) -> None:
        """Mark the calls that a gradient reaches other than through their outputs.

        A replay cannot reproduce that.
        """
        for edge, uses in self._uses.items():
            maker = self.owner(edge[0])
            for use in uses:
                if (user := self.owner(use.number)) is maker:
                    continue
                if maker and use.number not in maker.nodes and not maker.returns(edge):
                    maker.call.unread = "part of its gradient comes through a tensor that it does not return"
                while user and user.parent and edge[0] not in user.nodes:
                    parent = user.parent
                    if not user.takes(edge) and (
                        parent is maker
                        or parent.takes(edge)
                        or (edge[0] >= 0 and any(child.returns(edge) for child in parent.children))
                    ):
                        parent.call.unread = (
                            "a layer inside it uses one of its tensors without receiving it as an argument"
                        )
                    user = parent

    def _rewrites(self, link: Link) -> list[Use]:
        uses = self._uses.get(link.view.base, []) if link.view else []
        return [use for use in uses if use.node and use.node.kind == "rewrite" and not use.place]

    def _read(
        self, link: Link, counts: Callable[[int], bool], table: Arrays, name: str, after: bool = False
    ) -> None:
        """Store under `name` the sum of the link's terms from the nodes that `counts` accepts."""
        every = self._uses.get(link.edge, [])
        added = [use for use in every if counts(use.number)]
        rewrites = [use for use in self._rewrites(link) if counts(use.number)]
        if not (added or rewrites):
            return
        key = after and bool(link.hooks), *((use.number, use.place) for use in added + rewrites)
        if key not in link.sums:
            # Prefer the total gradient where it applies, because autograd really passed that one on.
            whole = bool(added) and (len(added) == len(every) or any(use.node is None for use in added))
            others = [use for use in every if use not in added] if whole else []
            terms = 1 + len(others) if whole else len(added)
            total = link.sums[key] = _Sum(terms + len(rewrites), self._policy.gradient)
            (link.after if after else link.before).extend([total.add] * whole)
            for use in others if whole else added:
                self._on_term(use, total.subtract if whole else total.add)
            for use in rewrites:
                self._on_term(use, total.add, link.view)
        link.sums[key].sinks.append((table, name))

    def _on_term(self, use: Use, receive: Receiver, view: View | None = None) -> None:
        def hook(gradient: Gradient | None) -> None:
            if self._links:
                with paused(self._hooks):
                    self._deliver(
                        [receive], view.select(gradient) if view and gradient is not None else gradient
                    )

        assert use.node is not None
        self._autograd.on_term(use.node, use.place, hook)

    # During backward

    def _deliver(self, receivers: list[Receiver], gradient: Gradient | None) -> None:
        array = None if gradient is None or not receivers else self._autograd.array(gradient)
        for receive in receivers:
            receive(array)

    def _receive(self, edge: Edge, gradient: Gradient | None) -> Gradient | None:
        if (link := self._links.get(edge)) is None or gradient is None:
            return None
        maker = self.owner(edge[0])
        if self._hooks.phase == "forward":
            self._recorder.note_gradient_in_forward(maker and maker.call)
            return None
        self.last_reached = maker.call if maker else self.last_reached
        if not link.hooks:
            with paused(self._hooks):
                self._deliver(link.before + link.after, gradient)
            return None
        with paused(self._hooks):
            self._deliver(link.before, gradient)
        gradient = self._recorder.run_hooks(link, gradient)
        with paused(self._hooks):
            self._deliver(link.after, gradient)
        return gradient

    def _keep_term(self, link: Link, term: Array) -> Value:
        with on_device(device_of(term)):
            term = cast(term, link.dtype or term.dtype)
        link.terms.append((place_in_memory(term), self._policy.weight_gradient(term)))
        return link.terms[-1][1]

    def _keep_final(self, link: Link, gradient: Array | None) -> None:
        if gradient is not None:
            terms, link.terms = link.terms, []
            only = len(terms) == 1 and not link.hooks and terms[0][0] == place_in_memory(gradient)
            value = terms[0][1] if only else self._policy.weight_gradient(gradient)
            self.parameters.setdefault(link.layer, []).append(value)

    def flush(self) -> None:
        """Complete the sums that still wait for a node that backward skipped, such as that of an unused
        result.
        """
        for link in self._links.values():
            for total in link.sums.values():
                total.finish()

    def close(self) -> None:
        """Break every cycle, so that the run's memory is freed as soon as it is dropped."""
        for frame in filter(None, self._owners):
            frame.children.clear()
        for link in self._links.values():
            for total in link.sums.values():
                total.sinks.clear()
            link.sums.clear()
            link.before.clear()
            link.after.clear()
            link.handle.remove()
        self._links.clear()
        self._owners.clear()
        del self._policy, self._recorder


def _supplies(frame: Frame, link: Link) -> bool:
    """Whether a call returns a parameter as it is."""
    return link in frame.results.values() and not frame.takes(link.edge)
