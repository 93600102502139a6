"""Follow where each tensor of a run comes from, op by op. A tensor is known by its place in memory."""

from dataclasses import dataclass, replace

from gradlab.backend.devices import Array
from gradlab.judge.measure.source import Site, current_site
from gradlab.kernels.layout import place_in_memory
from gradlab.trace.call import Op

_KEEP_VALUES = {"cast", "to_device", "clone", "copy", "contiguous"}
_SQUASHING = {"softmax", "sigmoid"}


@dataclass(frozen=True)
class Squashed:
    """A softmax or a sigmoid."""

    op: str
    layer: str
    site: Site


@dataclass(frozen=True)
class Source:
    layers: int = 0  # a bit for each layer with weights that it depends on
    varies: bool = False  # it depends on an input, or on a random draw
    rank: int | None = None  # the number of its axes before it was broadcast
    squashed: Squashed | None = None  # if it is the result of one


class Provenance:
    def __init__(self) -> None:
        self._sources: dict[object, Source] = {}

    def of(self, array: Array) -> Source:
        return self._sources.get(place_in_memory(array), Source())

    def mark_input(self, array: Array) -> None:
        self._sources[place_in_memory(array)] = Source(varies=True)

    def layers_behind(self, op: Op) -> int:
        layers = 0
        for array in (*op.operands, *(op.results if op.writes else ())):
            layers |= self.of(array).layers
        return layers

    def note(self, op: Op, layer: str, bit: int) -> None:
        """`bit` is that of the layer whose code is running, if it has weights."""
        sources = [self.of(array) for array in (*op.operands, *(op.results if op.writes else ()))]
        made = Source(
            self.layers_behind(op) | bit * (not op.view),
            op.random or any(source.varies for source in sources),
        )
        if op.name in _SQUASHING:
            made = replace(made, squashed=Squashed(op.name, layer, current_site() or Site()))
        elif sources and (op.view or op.name in _KEEP_VALUES):
            made = replace(made, squashed=sources[0].squashed)
        if op.name in ("expand", "broadcast_to") and op.operands:
            made = replace(made, rank=op.operands[0].ndim)
        for array in op.results:
            self._sources[place_in_memory(array)] = made
