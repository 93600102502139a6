"""The little that differs between frameworks. Recording and replay are written once, on top of this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gradlab.backend.devices import Array
from gradlab.engines.live import Live
from gradlab.engines.protocol import Listener, Skim
from gradlab.report.steps import Phase

Module: TypeAlias = Any  # has `_parameters`, `_buffers`, `_modules`, `training` and `_call_impl`
Tensor: TypeAlias = Any
Edge: TypeAlias = tuple[Any, int]  # where a tensor's gradient goes: a node and its input, or a leaf and 0


class Use(NamedTuple):
    """One of the terms of a tensor's gradient."""

    number: int  # nodes are numbered as forward makes them
    node: Any  # None for a cotangent that backward starts from
    part: Any  # which of the node's gradients; or that cotangent


class Graph(Protocol):
    """The autograd graph, between forward and backward."""

    uses: dict[Edge, list[Use]]

    def __init__(self, outputs: Sequence[Tensor], cotangents: Sequence[Array]) -> None: ...

    @staticmethod
    def next_node() -> int: ...

    @staticmethod
    def edge(tensor: Tensor) -> Edge: ...

    @staticmethod
    def add_up(uses: list[Use], receive: Callable[[Array], None]) -> None:
        """Hand over the sum of these terms, once backward has made them all."""


class Modes(NamedTuple):
    grad: bool = True
    autocast: np.dtype | None = None


@dataclass
class Watch:
    """What to do with each op. The run changes these fields as it goes."""

    lifted: bool = False
    listeners: list[Listener] = field(default_factory=list)
    constants: dict[float, float] = field(default_factory=dict)  # scalars to replace, while lifted
    poison: float | None = None  # fills uninitialised memory
    pure: bool = False  # if set, the framework clears it when a tracked value leaves the graph
    outlines: bool = False  # as in `Setting`
    met_narrow: bool = False  # the framework sets it when lifting changes an op
    phase: Phase = "forward"
    paused: bool = False

    @property
    def needed(self) -> bool:
        return self.lifted or bool(self.listeners) or self.poison is not None


@contextmanager
def paused(watch: Watch) -> Iterator[None]:
    before, watch.paused = watch.paused, True
    try:
        yield
    finally:
        watch.paused = before


class Framework(Live, Protocol):
    name: str
    version: str
    module_type: type
    tensor_type: type
    draws_alike: bool  # one seed gives the same numbers on every device and in every dtype

    @property
    def graph(self) -> type[Graph] | None: ...

    @property
    def skim(self) -> Callable[..., Skim | None] | None:
        """A function of an instrument, the draws to impose and a gradient scale, if the framework has one."""

    def array(self, tensor: Tensor) -> Array:
        """The tensor's memory, or None for a kind that has no array, such as a sparse one."""

    def leaf(self, array: Array, requires_grad: bool) -> Tensor: ...

    def parameter(self, array: Array, like: Tensor) -> Tensor: ...

    def writable(self, leaf: Tensor, values: Array = None) -> Tensor:
        """The leaf as an activation, which a layer may change in place, over `values` or its own memory."""

    def freeze(self, tensor: Tensor) -> Tensor:
        """The tensor's present value and history, safe from later changes in place."""

    def overwrite(self, tensor: Tensor, value: Tensor) -> Tensor:
        """Do to `tensor` what an in-place layer with the result `value` did."""

    def history(self, tensor: Tensor) -> object:
        """Something that changes when autograd is told of a change in place."""

    def convert(self, tensor: Tensor, device: str | None, dtype: np.dtype | None) -> Tensor: ...

    def relocate(self, value: Any, device: str) -> Any:
        """A device object becomes `device`; other values stay."""

    def gradients(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Array], leaves: Sequence[Tensor]
    ) -> list[Array | None]: ...

    def on_gradient(self, tensor: Tensor, receive: Callable[[Array], None]) -> None: ...

    def as_module(self, function: Callable[..., Any]) -> Module: ...

    def kind(self, module: Module) -> str: ...

    def is_stock(self, module: Module) -> bool: ...

    def is_compiled(self, module: Module) -> bool: ...

    def compile_like(self, copy: Module, original: Module) -> None:
        """A copy of a module that was compiled in place is not compiled. Make it so."""

    def optimizer(self, name: str, parameters: list[Tensor], rate: float) -> Any: ...

    def set_grad(self, parameter: Tensor, grad: Array | None) -> None: ...

    def modes(self, device: str) -> Modes: ...

    def in_modes(self, modes: Modes, device: str) -> AbstractContextManager[Any]: ...

    def running(self, device: str, tf32: bool | None, eager: bool) -> AbstractContextManager[Any]: ...

    def seeded(self, seed: int, device: str) -> AbstractContextManager[Any]:
        """Seed the framework's generators, and put them back afterwards."""

    def random_state(self, device: str) -> Any:
        """A value that can be compared with ==."""

    def set_random_state(self, state: Any, device: str) -> None: ...

    # For ops

    def watching(self, watch: Watch) -> AbstractContextManager[Any]: ...

    def unwatched(self) -> AbstractContextManager[Any]:
        """Let ops run at full speed. A framework whose `watching` costs little need not."""

    def uses_only_library_rules(self, outputs: Sequence[Tensor]) -> bool: ...
