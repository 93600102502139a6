"""A recording as tracks: each tensor of a pass, with the same tensor of later passes joined on, as rows."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gradlab.backend import Config
from gradlab.backend.dtypes import FLOATS, as_dtype, limits
from gradlab.diff.layout import Layout
from gradlab.stats.sketch import mask_level
from gradlab.trace import RecordedCall, Recording, Value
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
    calls: list[RecordedCall] = field(default_factory=list)  # one for each pass
    inputs: dict[str, "Track"] = field(default_factory=dict)
    outputs: dict[str, "Track"] = field(default_factory=dict)
    # The integers that it makes from floats: how many tracks came before them, and their value in each pass.
    indices: dict[tuple[Key, str], tuple[int, list[int]]] = field(default_factory=dict)

    @property
    def is_idle(self) -> bool:
        """Whether it returns its input unchanged."""
        return not self.children and next(iter(self.outputs.values()), self) in self.inputs.values()

    def settings_unlike(self, twin: "Node") -> dict[str, tuple[str, str]]:
        """Both values of each setting that differs, in the first pass where it does."""
        found: dict[str, tuple[str, str]] = {}
        alike = len(self.calls) == len(twin.calls)
        for mine, theirs in zip(self.calls if alike else self.calls[:1], twin.calls, strict=False):
            for name, value in mine.settings.items():
                if theirs.settings.get(name, value) != value and "generation_config" not in name:
                    found.setdefault(name, (value, theirs.settings[name]))
        return found


@dataclass(eq=False)
class Track:
    owner: "Tracks"
    maker: Node | None  # None for what the model was given
    name: str  # as its maker's step calls it
    place: int = 0
    numbers: list[int] = field(default_factory=list)
    labels: set[tuple[Key, str]] = field(default_factory=set)  # each call and port that has it
    readers: list[Node] = field(default_factory=list)
    runs: list[int] = field(default_factory=list)  # the pass of each value
    is_gradient: bool = False

    @property
    def recording(self) -> Recording:
        return self.owner.recording

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(value.shape) for value in self.values]

    def nonfinite_unlike(self, other: "Track") -> str | None:
        """A kind of value that only this one holds. A huge negative number may stand for a mask's −Inf."""
        if self.has_nans and not other.has_nans:
            return "NaN"
        mine, theirs = ([value for value in track.values if value.infs] for track in (self, other))
        if any(map(self._rises, self.numbers)) and not any(map(other._rises, other.numbers)):
            return "Inf"
        huge = any(value.largest >= -mask_level(as_dtype(value.dtype)) for value in other.values)
        return "−Inf" if mine and not (theirs or huge) else None

    def _rises(self, number: int) -> bool:
        """Whether a value holds +Inf."""
        value = self.recording.values[number]
        if value.infs and value.kept == "whole":
            return bool((self.recording.arrays[number].astype(np.float64) == math.inf).any())
        return value.negative_infs is not None and value.infs > value.negative_infs

    def flags(self, kind: str, axis: int) -> np.ndarray | None:
        """One of `Layout`'s arrays, with one flag for each row."""
        parts = []
        for run, shape in zip(self.runs, self.shapes, strict=True) if self.owner.layouts else ():
            leading, layout = _leading(shape, axis), self.owner.layouts.get(run)
            flags = layout.flags(kind, leading) if layout else None
            parts.append(np.zeros(math.prod(leading), bool) if flags is None else flags)
        return np.concatenate(parts) if any(part.any() for part in parts) else None

    def run_of_rows(self, axis: int) -> np.ndarray:
        return np.repeat(self.runs, [math.prod(_leading(shape, axis)) for shape in self.shapes])

    @property
    def values(self) -> list[Value]:
        return [self.recording.values[number] for number in self.numbers]

    @cached_property
    def bulk(self) -> tuple[int, float]:
        """Its count of elements, and their norm."""
        counts = [math.prod(value.shape) for value in self.values]
        return sum(counts), math.hypot(
            *(value.rms * n**0.5 for value, n in zip(self.values, counts, strict=True))
        )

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
        for axis in (
            axes if self.is_whole else [next(value.axis for value in values if value.kept != "whole")]
        ):
            widths = {_width(value.shape or (1,), axis) for value in values}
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
        rows = np.concatenate(parts, dtype=np.float64)
        if self.is_gradient and (scales := self.owner.gradient_scales):
            rows *= np.array([scales.get(run, 1.0) for run in self.run_of_rows(axis).tolist()])[:, None]
        if (padding := self.flags("padding", axis)) is not None:
            rows[padding] = 0  # each kernel leaves something else there
        return rows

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
        if -1 in numbers:
            return None
        return Track(self.owner, self.maker, self.name, self.place, numbers, runs=self.runs, is_gradient=True)


@dataclass(frozen=True)
class Output:
    """One of a model's results, over all passes."""

    name: str
    values: list[Value]
    arrays: list[np.ndarray]
    track: Track | None  # if it holds floats

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(value.shape) for value in self.values]

    @property
    def form(self) -> str:
        return f"{self.values[0].dtype} of shape {self.shapes[0]}"


def _leading(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """The axes that count the rows."""
    if axis == HEADS:
        return shape[0], shape[2]
    return shape[:-1] if axis == -1 else shape[:axis] + shape[axis + 1 :]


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
        self.gradient_scales: dict[int, float] = {}  # by pass
        self.order: dict[Node, int] = {}  # in which they returned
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
            nodes[-1].calls.append(call)
            inside[call.parent].append(place)

        def visit(place: int) -> None:
            call, node = recording.calls[place], nodes[place]
            child = node.key[0].removeprefix(f"{node.parent.key[0]}.") if node.parent else ""
            for port, number in call.inputs.items():
                if track := self._track(
                    number, call.run, node, port, node.parent, f"{child}:{port}" if child else port
                ):
                    node.inputs.setdefault(port, track)
                    track.readers += [node] * (node not in track.readers)
            for inner in inside[place]:
                visit(inner)
            for port, number in call.outputs.items():
                if track := self._track(number, call.run, node, port, node, port):
                    node.outputs.setdefault(port, track)
            self.order.setdefault(node, len(self.order))

        for place in inside[None]:
            visit(place)
        self.all = list(self._tracks.values())  # in running order
        self.returned = list(self.order)
        self.root = nodes[inside[None][-1]]
        roots = [recording.calls[place] for place in inside[None]]
        firsts = {call.run: call for call in reversed(roots)}
        self._lasts = list({call.run: call for call in roots}.values())
        self.layouts = {run: found for run, call in firsts.items() if (found := Layout.of(recording, call))}
        self.arguments = {port for call in firsts.values() for port in call.inputs}
        given = (next(iter(firsts[run].inputs.values()), None) for run in sorted(firsts))
        self.first_inputs = [number for number in given if number is not None]
        self.ranks = int(recording.environment.get("world_size", 1))

    @cached_property
    def outputs(self) -> dict[str, Output]:
        """What the last of each pass's outermost calls returned."""
        numbers, recording = defaultdict(list), self.recording
        for call in self._lasts:
            for port, number in call.outputs.items():
                numbers[port].append((call.run, number))
        outputs = {}
        for port, found in numbers.items():
            runs, places = map(list, zip(*found, strict=True))
            track = self._of_value.get(places[0])
            if track and track.numbers != places:
                track = Track(self, track.maker, port, track.place, places, runs=runs)
            values, arrays = [recording.values[n] for n in places], [recording.arrays[n] for n in places]
            outputs[port] = Output(port, values, arrays, track)
        return outputs

    def name_of(self, track: Track) -> str:
        return next(name for name, output in self.outputs.items() if output.track is track)

    def owner_of(self, weight: str) -> Node:
        """The innermost layer around a weight that was called."""
        while weight:
            weight = weight.rpartition(".")[0]
            if node := self.nodes.get((weight, 0)):
                return node
        return self.root

    @cached_property
    def weights_of(self) -> dict[Node, list[str]]:
        owned = defaultdict(list)
        for name in self.recording.weights:
            owned[self.owner_of(name)].append(name)
        return owned

    @cached_property
    def config(self) -> Config:
        dtypes = Counter(track.values[0].dtype for track in self.all)
        device = self.recording.environment.get("device", "cpu")
        return Config(
            "xla" if device == "tpu" else device, max(dtypes, key=dtypes.__getitem__, default="float32")
        )

    @cached_property
    def roundoff(self) -> float:
        """Of its coarsest type."""
        return max((limits(track.values[0].dtype).roundoff for track in self.all), default=0.0)

    def _track(
        self, number: int, run: int, node: Node, port: str, maker: Node | None, name: str
    ) -> Track | None:
        value = self.recording.values[number]
        if "int" in value.dtype and 0 not in value.shape and number not in self._integers:
            self._integers.add(number)
            # What a layer passes to its first child comes before any scores: positions or a mask.
            if maker and maker.inputs and node not in maker.children[:1]:
                maker.indices.setdefault((node.key, port), (len(self._tracks), []))[1].append(number)
        if value.dtype not in _FLOAT_NAMES or not self.recording.arrays[number].size:
            return None
        if number not in self._of_value:
            fresh = Track(self, maker, name, len(self._tracks))
            self._of_value[number] = self._tracks.setdefault((node.key, port), fresh)
            self._of_value[number].numbers.append(number)
            self._of_value[number].runs.append(run)
        self._of_value[number].labels.add((node.key, port))
        return self._of_value[number]
