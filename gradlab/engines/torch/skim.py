"""Take figures of a PyTorch run's tensors as they pass, and keep none of them.

Nothing is replayed. A call's own share of a gradient is read off the graph: it is what the nodes that the
call made hand to that input or weight.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import float64, is_float
from gradlab.engines.context import child_tag
from gradlab.engines.framework import Edge, Use, Watch, paused
from gradlab.engines.instrument import Instrument, Layer
from gradlab.engines.layout import converted
from gradlab.engines.modules import plain_attributes
from gradlab.engines.protocol import CallKey, Op, Skim, Skimmed, Survey
from gradlab.engines.randomness import impose
from gradlab.engines.replaying import Diverged, reraise_if_fatal, stand_in_constants
from gradlab.engines.torch.arrays import array_of
from gradlab.engines.torch.graph import TorchGraph
from gradlab.engines.tree import leaves, named_arguments
from gradlab.kernels.examination import Examination, examine

Figures = dict[str, Examination]


@dataclass(eq=False)
class _Value:
    """A tensor, until it is changed in place."""

    tensor: weakref.ref[torch.Tensor]
    version: int
    figures: Examination | None
    gradient: Examination | None = None  # the whole of it, from every use


@dataclass(eq=False)
class _Visit:
    skimmed: Skimmed
    module: torch.nn.Module
    draws: Iterator[Array]
    nodes: range = range(0)  # the numbers of those that it made
    arguments: dict[str, _Value] = field(default_factory=dict)
    results: dict[str, _Value] = field(default_factory=dict)
    consumed: set[str] = field(default_factory=set)  # arguments that it changed, or only returned
    children: dict[str, "_Visit"] = field(default_factory=dict)
    sealed: bool = True  # no gradient comes in but through its results, as one through a cache would


def skim(instrument: Instrument, like: dict[CallKey, Survey] | None, scale: float) -> Skim | None:
    framework, config, skimmer = instrument.framework, instrument.config, _Skimmer(instrument, like, scale)
    watch = Watch(instrument.lifted, [skimmer.impose_draws] if like else [], stand_in_constants(set()))
    watch.poison = 0.0 if instrument.lifted else None
    try:
        with instrument.running(
            watch, device=config.device, tf32=config.tf32, eager=True, seed=instrument.problem.seed
        ):
            args, kwargs, target, sources = instrument.begin()
            state, instrument.handler = framework.random_state(config.device), skimmer
            result = instrument.forward(args, kwargs, target)
            if like is None and framework.random_state(config.device) != state:
                return None
            with paused(watch):
                outputs, cotangents = instrument.starting_points(result)
            del args, kwargs, result
            skimmer.share_out(TorchGraph(outputs, cotangents))
            watch.phase, sources = "backward", [*sources, *instrument.parameters().values()]
            if outputs and sources:
                framework.gradients(outputs, cotangents, sources)
    except Exception as error:
        reraise_if_fatal(error)
        return None
    finally:
        instrument.release()
        watch.listeners.clear()  # the graph's hooks lead here, and no collector sees through a node
    return Skim(config, scale, skimmer.finish(), reusable=not like)


class _Skimmer:
    def __init__(self, instrument: Instrument, like: dict[CallKey, Survey] | None, scale: float) -> None:
        self.instrument, self.like, self.scale = instrument, like or {}, scale
        self._visits: list[_Visit] = []
        self._stack: list[_Visit] = []
        self._counts: Counter[str] = Counter()
        self._clock = itertools.count()
        self._values: dict[int, _Value] = {}
        self._edges: dict[_Value, list[Edge]] = {}  # its own, and then that of the tensor that it views
        self._wholes: list[tuple[Figures, str, _Value]] = []  # shares that are the whole gradient

    def impose_draws(self, op: Op) -> None:
        if op.random and self._stack:
            impose(self._stack[-1].draws, op)

    def __call__(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch, module = self.instrument.watch, layer.module
        if watch.phase == "backward":  # gradient checkpointing
            return self._again(layer, args, kwargs)
        skimmed = Skimmed(layer.name, self._counts[layer.name], next(self._clock))
        self._counts[layer.name] += 1
        visit = _Visit(skimmed, module, iter(self.like.get(skimmed.key, Survey()).draws))
        first_node = TorchGraph.next_node()
        with paused(watch):
            given = leaves(named_arguments(args, kwargs), torch.Tensor)
            visit.arguments = self._note(given)
            held = leaves(plain_attributes(module), torch.Tensor, "self", objects=False)
            skimmed.inputs = _figures(self._note(held) | visit.arguments)
        self._stack.append(visit)
        try:
            result = layer.placed(*args, **kwargs)
        finally:
            self._stack.pop()
        with paused(watch):
            visit.nodes = range(first_node, TorchGraph.next_node())
            visit.results = self._note(leaves(result, torch.Tensor, "output"))
            buffers = {name: array_of(it) for name, it in module._buffers.items() if it is not None}
            skimmed.forward = _figures(visit.results) | {
                name: examine(a, at_once=True) for name, a in buffers.items() if _holds_floats(a)
            }
        flowing = {value for value in visit.results.values() if value in self._edges}
        only_returns = flowing <= set(visit.arguments.values())
        visit.consumed = {
            name
            for name, value in visit.arguments.items()
            if _version(given[name]) != value.version or (only_returns and value in flowing)
        }
        self._visits.append(visit)
        if self._stack:
            parent = self._stack[-1]
            parent.children[child_tag(parent.skimmed.layer, layer.name, parent.children)] = visit
        return result

    def _again(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        draws = self.like.get((layer.name, 0), Survey()).draws
        if draws and self._counts[layer.name] > 1:
            raise Diverged("only a recorded run can tell which of the layer's calls is being made again")
        self._stack.append(_Visit(Skimmed(layer.name, 0, 0), layer.module, iter(draws)))
        try:
            return layer.placed(*args, **kwargs)
        finally:
            self._stack.pop()

    def _note(self, tensors: dict[str, torch.Tensor]) -> dict[str, _Value]:
        return {name: self._value_of(tensor) for name, tensor in tensors.items()}

    def _value_of(self, tensor: torch.Tensor) -> _Value:
        value = self._values.get(id(tensor))
        if value is None or value.tensor() is not tensor or value.version != _version(tensor):
            array = array_of(tensor)
            figures = examine(array, at_once=True) if _holds_floats(array) else None
            value = _Value(weakref.ref(tensor), _version(tensor), figures)
            self._values[id(tensor)] = value
            if tensor.requires_grad:
                self._edges[value] = [TorchGraph.edge(it) for it in (tensor, tensor._base) if it is not None]
                self.instrument.framework.on_gradient(tensor, partial(_keep_gradient, value, self.scale))
        return value

    def share_out(self, graph: TorchGraph) -> None:
        """Between forward and backward: arrange for each call's own gradients to be taken."""
        for visit in self._visits:
            skimmed, nodes = visit.skimmed, visit.nodes
            for name, value in visit.results.items():
                outside = [use for use in self._uses(graph, value) if use.number not in nodes]
                self._take(graph, value, outside, skimmed.cotangents, name)
            exits = {edge for value in visit.results.values() for edge in self._edges.get(value, ())}
            others = graph.edges_into(nodes) - exits
            visit.sealed = all(use.number in nodes for edge in others for use in graph.uses[edge])
            if not visit.sealed:  # a replay would not agree
                continue
            for name, value in visit.arguments.items():
                every = self._uses(graph, value)
                own = every if name in visit.consumed else [use for use in every if use.number in nodes]
                if own or name in visit.consumed:
                    self._take(graph, value, own, skimmed.backward, name)
            inner = [child.nodes for child in visit.children.values()]
            for name, weight in visit.module.named_parameters():
                own = [use for use in graph.uses[weight, 0] if use.number in nodes]
                own = [use for use in own if not any(use.number in it for it in inner)]
                graph.add_up(own, partial(_file, skimmed.backward, name, self.scale))

    def _uses(self, graph: TorchGraph, value: _Value) -> list[Use]:
        return graph.uses[self._edges[value][0]] if value in self._edges else []

    def _take(self, graph: TorchGraph, value: _Value, uses: list[Use], into: Figures, name: str) -> None:
        if len(uses) == len(self._uses(graph, value)):
            self._wholes.append((into, name, value))
        else:
            graph.add_up(uses, partial(_file, into, name, self.scale))

    def finish(self) -> dict[CallKey, Skimmed]:
        for into, name, value in self._wholes:
            if value.gradient:
                into[name] = value.gradient
        for visit in self._visits:  # children first
            skimmed = visit.skimmed
            for tag, child in visit.children.items():
                skimmed.forward |= _figures(_tagged(tag, child.arguments))
                skimmed.inputs |= _figures(_tagged(tag, child.results))
                skimmed.backward |= _tagged(tag, child.skimmed.cotangents) if visit.sealed else {}
                skimmed.cotangents |= _tagged(tag, child.skimmed.backward)
        return {visit.skimmed.key: visit.skimmed for visit in self._visits}


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _holds_floats(array: Array) -> bool:
    return array is not None and is_float(array.dtype)


def _keep_gradient(value: _Value, scale: float, array: Array) -> None:
    value.gradient = _examined_gradient(array, scale)


def _file(into: Figures, name: str, scale: float, array: Array) -> None:
    into[name] = _examined_gradient(array, scale)


def _examined_gradient(array: Array, scale: float) -> Examination:
    return examine(array if scale == 1 else converted(array, None, float64) * scale, at_once=True)


def _tagged(tag: str, named: dict[str, Any]) -> dict[str, Any]:
    return {f"{tag}:{name}": it for name, it in named.items()}


def _figures(values: dict[str, _Value]) -> Figures:
    return {name: value.figures for name, value in values.items() if value.figures}
