"""A recording as tracks: each tensor of a pass, with the same tensor of later passes joined on, as rows."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gradlab.backend.dtypes import FLOATS, limits
from gradlab.trace import Recording, Value
from gradlab.trace.summaries import rows_of, sketch_rows

Key = tuple[str, int]  # a layer, and which of its calls within a pass
HEADS = 99  # in place of an axis: (batch, heads, positions, features), with the heads side by side
_FLOAT_NAMES = {dtype.name for dtype in FLOATS}


@dataclass(eq=False)
class Node:
    """One call of a layer within a pass."""

    key: Key
    kind: str
    parent: "Node | None"
    children: list["Node"] = field(default_factory=list)
    inputs: dict[str, "Track"] = field(default_factory=dict)
    outputs: dict[str, "Track"] = field(default_factory=dict)
    # The integers that it makes from floats: how many tracks came before them, and their value in each pass.
    indices: dict[tuple[Key, str], tuple[int, list[int]]] = field(default_factory=dict)


@dataclass(eq=False)
class Track:
    recording: Recording
    maker: Node | None  # None for what the model was given
    name: str  # as its maker's step calls it
    place: int = 0
    numbers: list[int] = field(default_factory=list)
    labels: set[tuple[Key, str]] = field(default_factory=set)  # each call and port that has it
    readers: list[Node] = field(default_factory=list)

    @property
    def values(self) -> list[Value]:
        return [self.recording.values[number] for number in self.numbers]

    @cached_property
    def bulk(self) -> tuple[int, float]:
        """Its count of elements, and their norm."""
        counts = [math.prod(it.shape) for it in self.values]
        return sum(counts), math.hypot(*(it.rms * n**0.5 for it, n in zip(self.values, counts, strict=True)))

    @cached_property
    def has_nans(self) -> bool:
        return any(value.nans for value in self.values)

    @cached_property
    def is_whole(self) -> bool:
        return all(value.kept == "whole" for value in self.values)

    @cached_property
    def widths(self) -> dict[int, int]:
        """For each way to cut it into rows."""
        values, found = self.values, {}
        axes = [-1, 1, HEADS][: max(1, min(3, len(values[0].shape) - 1))]
        for axis in axes if self.is_whole else [next(it.axis for it in values if it.kept != "whole")]:
            widths = {_width(it.shape or (1,), axis) for it in values}
            if len(widths) == 1 and (width := widths.pop()):
                found[axis] = width
        return found

    def rows(self, axis: int, sketched: bool) -> np.ndarray:
        parts = []
        for number, value in zip(self.numbers, self.values, strict=True):
            array = self.recording.arrays[number]
            if value.kept == "whole":
                array = array.transpose(0, 2, 1, 3).reshape(-1, self.widths[axis]) if axis == HEADS else array
                array = rows_of(array, -1 if axis == HEADS else axis)
            parts.append(sketch_rows(array) if sketched and value.kept == "whole" else array)
        return np.concatenate(parts, dtype=np.float64)

    @property
    def consequences(self) -> list["Track"]:
        """What its readers return, and the layers around it."""
        later, node = [track for reader in self.readers for track in reader.outputs.values()], self.maker
        while node := node and node.parent:
            later += node.outputs.values()
        return [track for track in later if track.place > self.place]

    @cached_property
    def gradient(self) -> "Track | None":
        numbers = [self.recording.gradients.get(number, -1) for number in self.numbers]
        return None if -1 in numbers else Track(self.recording, self.maker, self.name, self.place, numbers)


def _width(shape: tuple[int, ...], axis: int) -> int:
    if axis == HEADS:
        return shape[1] * shape[3] if len(shape) == 4 else 0
    return shape[axis] if axis < len(shape) else 0


class Tracks:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.nodes: dict[Key, Node] = {}
        self._tracks: dict[object, Track] = {}
        self._of_value: dict[int, Track] = {}
        self._integers: set[int] = set()
        counts: Counter[tuple[int, str]] = Counter()
        nodes: list[Node] = []
        inside = defaultdict(list)
        for place, call in enumerate(recording.calls):
            key, parent = (
                (call.layer, counts[call.run, call.layer]),
                None if call.parent is None else nodes[call.parent],
            )
            counts[call.run, call.layer] += 1
            if key not in self.nodes:
                self.nodes[key] = Node(key, call.kind, parent)
                (parent.children if parent else []).append(self.nodes[key])
            nodes.append(self.nodes[key])
            inside[call.parent].append(place)

        def visit(place: int) -> None:
            call, node = recording.calls[place], nodes[place]
            child = node.key[0].removeprefix(f"{node.parent.key[0]}.") if node.parent else ""
            for port, number in call.inputs.items():
                if track := self._track(
                    number, node, port, node.parent, f"{child}:{port}" if child else port
                ):
                    node.inputs.setdefault(port, track)
                    track.readers += [node] * (node not in track.readers)
            for inner in inside[place]:
                visit(inner)
            for port, number in call.outputs.items():
                if track := self._track(number, node, port, node, port):
                    node.outputs.setdefault(port, track)

        for place in inside[None]:
            visit(place)
        self.all = list(self._tracks.values())  # in running order

    @cached_property
    def roundoff(self) -> float:
        """Of its coarsest type."""
        return max(limits(it.values[0].dtype).roundoff for it in self.all)

    def _track(self, number: int, node: Node, port: str, maker: Node | None, name: str) -> Track | None:
        value = self.recording.values[number]
        if "int" in value.dtype and 0 not in value.shape and number not in self._integers:
            self._integers.add(number)
            # What a layer hands its first child comes before any scores: positions or a mask.
            if maker and maker.inputs and node not in maker.children[:1]:
                maker.indices.setdefault((node.key, port), (len(self._tracks), []))[1].append(number)
        if value.dtype not in _FLOAT_NAMES or 0 in value.shape:
            return None
        if number not in self._of_value:
            fresh = Track(self.recording, maker, name, len(self._tracks))
            self._of_value[number] = self._tracks.setdefault((node.key, port), fresh)
            self._of_value[number].numbers.append(number)
        self._of_value[number].labels.add((node.key, port))
        return self._of_value[number]
