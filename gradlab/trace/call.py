"""What the debugger asks of an engine: record a run, replay one layer of it, and show the ops inside.

Everything that crosses this boundary is a NumPy or CuPy array, under a name.

A call of a layer that has children stands for that layer's own code. What it hands to a child is one of its
outputs ("attention:input"), and what the child returns is one of its inputs ("attention:output"). In a
replay the children do not run, so a parent is never blamed for them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from gradlab.backend import Config
from gradlab.backend.devices import Array
from gradlab.backend.dtypes import is_float
from gradlab.report.steps import Phase
from gradlab.stats.array_stats import ArrayStats
from gradlab.trace.ops import LOWEST_HALF as LOWEST_HALF
from gradlab.trace.ops import Listener as Listener
from gradlab.trace.ops import Op as Op
from gradlab.trace.ops import OpSummary as OpSummary

Arrays = dict[str, Array]
StepHook = Callable[[Any, Any, dict[str, Any]], None]  # given the framework, the optimizer and the weights
CallKey = tuple[str, int]
LOSS = "loss"


class Port(str):
    """The name of a tensor that passes between a parent and its child. Reports show it as "child:name"."""

    child: str
    name: str

    def __new__(cls, child: str, name: str) -> "Port":
        port = super().__new__(cls, f"{child}:{name}")
        port.child, port.name = child, name
        return port

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.child, self.name


class Diverged(Exception):
    """A call that was made again did not do what it did the first time."""


class Refusal(ValueError):
    """The model cannot be run without risk to the user's own."""

    @classmethod
    def of(cls, kind: str) -> "Refusal":
        return cls(
            f"The model calls a {kind} that gradlab cannot find from it, and so cannot copy. Running that "
            "could change it, and it would not be cast. Make it an attribute of the model, or a variable of "
            "the function that calls it."
        )


@dataclass(frozen=True)
class Start:
    """A pass out of a training loop starts from this, not from a seed."""

    random_state: Any
    cotangents: Arrays | None  # by output
    buffers: list[tuple[Any, Any]]  # each of the model's, and the value that it had then


@dataclass(frozen=True)
class CallInputs:
    """Everything that one call was given."""

    inputs: Arrays = field(default_factory=dict)
    params: Arrays = field(default_factory=dict)
    buffers: Arrays = field(default_factory=dict)
    cotangents: Arrays = field(default_factory=dict)  # by output

    @property
    def arguments(self) -> Arrays:
        """What forward reads."""
        return self.inputs | self.params | self.buffers

    def map(self, change: Callable[[str, Array], Array], *, cotangents: bool = True) -> "CallInputs":
        """Apply `change(name, array)` to every float array."""

        def each(arrays: Arrays) -> Arrays:
            return {name: change(name, a) if is_float(a.dtype) else a for name, a in arrays.items()}

        flowing = each(self.cotangents) if cotangents else self.cotangents
        return CallInputs(each(self.inputs), each(self.params), each(self.buffers), flowing)

    def updated(self, other: "CallInputs") -> "CallInputs":
        """This feed with the values of `other`, where they fit, and with its cotangents."""

        def merge(mine: Arrays, theirs: Arrays) -> Arrays:
            return mine | {n: a for n, a in theirs.items() if n in mine and _kind(a) == _kind(mine[n])}

        return replace(
            other,
            inputs=merge(self.inputs, other.inputs),
            params=merge(self.params, other.params),
            buffers=merge(self.buffers, other.buffers),
        )


def _kind(array: Array) -> object:
    """A mask of booleans cannot stand in for one that is added."""
    return array.shape, is_float(array.dtype)


@dataclass(eq=False)
class Call:
    """One recorded call of one layer. A value that was passed on unchanged is the same array in each call."""

    layer: str
    index: int  # counts the calls of this layer
    kind: str
    training: bool
    builtin: bool  # one of the framework's own layers, with nothing of the user's in it
    compiled: bool  # watching its ops would switch the compiler off
    tracked: bool = True  # gradients were switched on
    autocast: np.dtype | None = None
    placed: np.dtype | None = None  # the dtype that the configuration gives this layer, if not the model's
    feed: CallInputs = field(default_factory=CallInputs)
    outputs: Arrays = field(default_factory=dict)
    differentiable: set[str] = field(default_factory=set)  # inputs and parameters that take a gradient
    children: dict[str, "Call"] = field(default_factory=dict)
    random: bool = False  # it drew random numbers
    redrawn: bool = False  # backward made it again, from another random state
    drift: float = 0.0  # backward made it again, on arguments that are so far off, relative to their size
    counts: bool = False  # it changed a number among its attributes, and no tensor
    is_loss: bool = False
    differentiated_twice: bool = False  # the loss took a gradient through it
    packed: dict[str, float] = field(
        default_factory=dict
    )  # quantised weights: their step over their largest value
    unseen: dict[Phase, str] = field(default_factory=dict)  # a tensor that no array can stand for, in words
    changed: list[str] = field(default_factory=list)  # arguments that it changed in place, and did not return
    carried: set[str] = field(default_factory=set)  # outputs that a child left in a cache
    passes: dict[str, str] = field(default_factory=dict)  # results that are arguments, untouched
    is_identity: bool = False  # gradients flow through those alone
    times: dict[str, int] = field(default_factory=dict)  # when each input and output appeared
    started: int = 0
    ended: int = 0
    context: Any = None  # the engine's own notes

    @property
    def key(self) -> CallKey:
        return self.layer, self.index

    @cached_property
    def made(self) -> list[str]:
        """The float outputs that this call's own code computed."""
        given = {id(array) for array in self.feed.inputs.values()} if self.children else set()
        own = (name for name, a in self.outputs.items() if is_float(a.dtype) and id(a) not in given)
        return [name for name in own if name not in self.carried]

    @property
    def exits(self) -> list[str]:
        """The outputs that a gradient comes back through. A value that is only passed on counts once."""
        idle = set() if self.is_identity else set(self.passes)
        for tag, child in self.children.items():
            idle |= {Port(tag, name) for name in child.feed.inputs} if child.is_identity else set()
        return [name for name in self.outputs if name not in idle]

    @property
    def is_idle(self) -> bool:
        """True of a builtin layer that only returns its input, as a dropout does in eval mode."""
        bare = self.builtin and not (self.children or self.feed.params or self.feed.buffers)
        return bare and self.passes == {"output": "input"} and len(self.outputs) == 1

    @property
    def only_routes(self) -> bool:
        """True of a container that only hands each value to one child after another."""
        watched = {id(self.feed.inputs[name]) for name in self.differentiable & self.feed.inputs.keys()}
        uses = [id(array) for array in map(self.outputs.get, self.exits) if id(array) in watched]
        return bool(self.children) and not (self.made or self.unseen) and len(uses) == len(set(uses))


@dataclass(frozen=True)
class Crash:
    phase: Phase
    error: Exception
    call: Call | None = None

    @property
    def summary(self) -> str:
        message = str(self.error).strip().partition("\n")[0]
        return f"{type(self.error).__name__}: {message[:300]}"


@dataclass(frozen=True)
class ReplayOptions:
    """How a replay differs from the recorded call."""

    device: str | None = None
    dtype: np.dtype | None = None  # for every float that the call is given
    lifted: bool = False  # casts and constants inside the layer become float64 too
    backward: bool = True
    tf32: bool | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)  # set on the layer, such as `eps`
    again: bool = False  # as a second call would run: later random state, and attributes as they were left
    # Forward starts from the random state of its recomputation, or backward from that of forward.
    redraw: Phase | None = None
    like: OpSummary | None = None  # draw the random numbers, and use the epsilons, of another run's call
    listener: Listener | None = None
    compiled: bool = False  # code stays compiled, so the listener hears only the ops that it calls
    outlines: bool = False  # the listener wants only shapes and dtypes, but for draws and reads by the host
    guard: bool = False  # look for writes into the feed, and for cuts and custom rules in the gradient
    along: Arrays | None = None  # differentiate the gradients of these arguments, weighted so, once more
    poison: float | None = None  # fills the memory that the layer allocates without initialising it


class Overwrite(NamedTuple):
    """A part of the feed was written to behind autograd's back."""

    phase: Phase
    change: float  # the largest
    values: Array  # afterwards


@dataclass
class Outcome:
    outputs: Arrays = field(default_factory=dict)
    buffers: Arrays = field(default_factory=dict)
    input_grads: Arrays = field(default_factory=dict)
    param_grads: Arrays = field(default_factory=dict)
    cotangent_grads: Arrays = field(
        default_factory=dict
    )  # with `ReplayOptions.along`, as the other two are then
    connected: set[str] = field(default_factory=set)  # outputs that a gradient can flow back from
    overwritten: dict[str, Overwrite] = field(default_factory=dict)
    pure: bool = False  # a guarded replay saw that its gradient is the library's work throughout
    own_rules: bool = False  # it saw a backward rule of the user's in the graph
    crash: Crash | None = None

    @property
    def grads(self) -> Arrays:
        return self.input_grads | self.param_grads

    def of(self, phase: Phase) -> Arrays:
        return self.outputs | self.buffers if phase == "forward" else self.grads


@dataclass(frozen=True)
class Figures:
    """Of one call's tensors in the reference run, under the names that a recorded call has. Some may lack."""

    inputs: dict[str, ArrayStats]
    cotangents: dict[str, ArrayStats]
    forward: dict[str, ArrayStats]
    backward: dict[str, ArrayStats]

    def of(self, phase: Phase) -> dict[str, ArrayStats]:
        return self.forward if phase == "forward" else self.backward


class Reference(Protocol):
    """The run that the tested one is measured against. Its gradients are in the tested run's loss scale."""

    config: Config
    order: list[CallKey]  # in which its calls began
    crash: Crash | None
    fallbacks: dict[str, tuple[Crash, str]]  # layers that could not run as its config says: why, and where
    reusable: bool  # it owes nothing to the tested run
    run: "Run | None"  # None for a large model, of which only figures were kept

    def figures(self, key: CallKey) -> Figures | None: ...

    def feed(self, call: Call, tested: "Run") -> CallInputs:
        """What the tested call's twin was given. For a large model, that may take another run."""

    def outcome(self, call: Call, tested: "Run") -> Outcome: ...


class Run(Protocol):
    """A recorded run of a private copy of the model."""

    config: Config
    calls: list[Call]  # finished calls, in the order in which they returned
    crash: Crash | None
    training: bool  # the whole model's mode
    departures: dict[str, str]  # layers that ran elsewhere than on the config's device and dtype, and where
    refusal: str | None  # what the model raised when its inputs took gradients. In this run they take none

    def find(self, key: CallKey) -> Call | None: ...

    def observe(self, call: Call) -> tuple[CallInputs, Outcome]:
        """The call as it ran, backward included: its whole feed, and what came of it."""

    def survey(self, call: Call) -> OpSummary: ...

    def replay(self, call: Call, feed: CallInputs, setting: ReplayOptions) -> Outcome: ...

    def arguments(self, call: Call, feed: CallInputs) -> tuple[Any, ...] | dict[str, Any]:
        """What the layer is called with under this feed, as `compare` takes its inputs."""

    def attributes(self, call: Call) -> Mapping[str, Any]:
        """The layer's plain attributes."""


class Engine(Protocol):
    """A model, its inputs and its loss, in one framework."""

    name: str
    version: str
    kind: str  # the model's class

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def best_device(self) -> str: ...

    def require(self, config: Config) -> None:
        """Raise an error that says why the model cannot run like this here."""

    def device_name(self, device: str) -> str: ...

    def guarded(self, devices: set[str]) -> AbstractContextManager[Any]:
        """Round all work with runs. However that ends, it leaves no mode or switch changed."""

    def layer_names(self) -> list[str]: ...

    def paired_layers(self) -> set[str]:
        """Those that have traded work with a neighbour, and so are unlike their namesakes elsewhere."""

    def layer(self, call: Call) -> Any:
        """The user's own layer, or function, that goes by this call's name."""

    def with_attributes(self, layer: str, attributes: Mapping[str, Any]) -> "Engine":
        """For a copy of the model in which one layer has other attributes."""

    def with_plan(self, config: Config) -> Config:
        """`config`, with the wide layers that the model brings along from a precision plan."""

    def record(self, config: Config, only: set[str] | None = None) -> Run:
        """Run under exactly `config`. Layers outside `only` count as their parent's code."""

    def run_inside(
        self, config: Config, block: Callable[[Any], AbstractContextManager[Any]], backward: bool
    ) -> Any:
        """Run a copy plainly inside `with block(copy) as it`, and return `it`."""

    def skim(self, config: Config, scale: float) -> Reference | None:
        """`reference`, before the tested run takes memory. None if the model is small, or needs that run."""

    def reference(self, config: Config, tested: Run, only: set[str] | None = None) -> Reference:
        """Run with the random numbers of `tested`, each layer as close to `config` as it can go."""

    def train(
        self, config: Config, optimizer: str, rate: float, tested: bool, before_step: StepHook | None = None
    ) -> Iterator[tuple[float, Arrays]]:
        """Take optimizer steps on a copy. Yields the loss and the weights, at the start and after each."""
