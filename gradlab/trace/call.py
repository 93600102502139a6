"""A recorded call of one layer, as plain data: NumPy or CuPy arrays, each under a name.

The call of a layer that has children stands for that layer's own code. What it passes to a child is one of
its outputs, and what the child returns is one of its inputs. In a replay the children do not run, so a
parent is never blamed for them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import is_float
from gradlab.report.steps import Phase
from gradlab.trace.ops import LOWEST_HALF as LOWEST_HALF
from gradlab.trace.ops import Listener as Listener
from gradlab.trace.ops import Op as Op
from gradlab.trace.ops import OpSummary as OpSummary

Value = Any  # an array, or what a capture policy keeps in its place. It has a shape and a dtype
Arrays = dict[str, Array]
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


class Cotangent(str):
    """The name of an incoming gradient, where it is listed among a call's arguments."""


class Diverged(Exception):
    """A repeated call behaved differently from its first run."""


class Refusal(ValueError):
    """The model cannot be run without the risk of modifying the user's original."""

    @classmethod
    def of(cls, kind: str) -> "Refusal":
        return cls(
            f"The model calls a {kind} that gradlab cannot find from it, and so cannot copy. Running that "
            "could change it, and it would not be cast. Make it an attribute of the model, or a variable of "
            "the function that calls it."
        )


@dataclass(frozen=True)
class Start:
    """The state that a pass taken from a training loop starts from, instead of a seed."""

    random_state: Any
    cotangents: Arrays | None  # by output
    buffers: list[tuple[Any, Any]]  # each of the model's buffers, with its value at that time


@dataclass(frozen=True)
class CallInputs:
    """Everything that one call was given."""

    inputs: Arrays = field(default_factory=dict)
    params: Arrays = field(default_factory=dict)
    buffers: Arrays = field(default_factory=dict)
    cotangents: Arrays = field(default_factory=dict)  # the gradients of its outputs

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
        """These inputs with the values of `other`, where they fit, and with its cotangents."""

        def merge(mine: Arrays, theirs: Arrays) -> Arrays:
            return mine | {n: a for n, a in theirs.items() if n in mine and _kind(a) == _kind(mine[n])}

        return replace(
            other,
            inputs=merge(self.inputs, other.inputs),
            params=merge(self.params, other.params),
            buffers=merge(self.buffers, other.buffers),
        )


def _kind(array: Array) -> object:
    """The kind of an array. A boolean mask cannot replace an additive one."""
    return array.shape, is_float(array.dtype)


@dataclass(eq=False)
class Call:
    """A tensor that is passed on unchanged is the same array in every call that has it."""

    layer: str
    index: int  # counts the calls of this layer
    kind: str
    training: bool = False
    builtin: bool = False  # one of the framework's own layers, with no user code in it
    compiled: bool = False
    is_loss: bool = False
    is_hook: bool = False  # the user's hooks on one gradient, as an identity layer with that backward rule
    unhooked: dict[str, Any] = field(default_factory=dict)  # attributes that switch its backward hooks off
    tracked: bool = True  # gradients were switched on
    autocast: np.dtype | None = None
    placed: np.dtype | None = None  # the dtype that the configuration gives this layer, if not the model's
    tag: str = ""  # its name among its parent's children
    children: dict[str, "Call"] = field(default_factory=dict)
    summary: OpSummary = field(default_factory=OpSummary)

    # Its tensors, as the real run had them
    feed: CallInputs = field(default_factory=CallInputs)
    outputs: Arrays = field(default_factory=dict)
    buffers: Arrays = field(default_factory=dict)  # after the call
    gradients: Arrays = field(default_factory=dict)  # of inputs and parameters. None if a rule returned None
    arguments: list[str] = field(default_factory=list)  # the inputs that it was called with
    results: list[str] = field(default_factory=list)  # the outputs that it returned
    differentiable: set[str] = field(default_factory=set)  # inputs and parameters that take a gradient
    passes: dict[str, str] = field(default_factory=dict)  # results that are unchanged arguments
    is_identity: bool = False  # gradients flow only through those results
    carried: set[str] = field(default_factory=set)  # outputs that a child left in a cache
    changed: list[str] = field(default_factory=list)  # arguments that it changed in place, and did not return
    weights: dict[str, str] = field(default_factory=dict)  # the full names of the parameters that it used
    packed: dict[str, float] = field(default_factory=dict)  # quantised weights, and their relative step

    # What could not be recorded
    # Describes a tensor that cannot be represented as an array.
    unseen: dict[Phase, str] = field(default_factory=dict)
    unread: str | None = None  # why its real gradients cannot be compared with a replay's
    # Inputs whose gradient autograd never computed separately.
    bypassed: set[str] = field(default_factory=set)

    random: bool = False  # it drew random numbers
    counts: bool = False  # it changed a number among its attributes, and no tensor
    redrawn: bool = False  # backward recomputed it from a different random state
    drift: float = 0.0  # the relative difference of the arguments on which backward recomputed it
    differentiates: bool = False  # its forward takes a gradient through other layers
    differentiated_twice: bool = False  # another call's forward took a gradient through it

    times: dict[str, int] = field(default_factory=dict)  # when each input and output appeared
    started: int = 0
    ended: int = 0
    context: Any = None  # anything else that a replay needs

    @property
    def key(self) -> CallKey:
        return self.layer, self.index

    @cached_property
    def made(self) -> list[str]:
        """The float outputs that this call's own code computed."""
        return [name for name in self.computed if is_float(self.outputs[name].dtype)]

    @property
    def computed(self) -> list[str]:
        """The outputs in `made`, and the integer outputs."""
        given = {id(array) for array in self.feed.inputs.values()} if self.children else set()
        return [name for name, a in self.outputs.items() if id(a) not in given and name not in self.carried]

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
        """True of a container that only passes each value to one child after another."""
        if not self.children or self.computed or self.unseen:
            return False
        tracked = {id(self.feed.inputs[name]) for name in self.differentiable & self.feed.inputs.keys()}
        uses = [id(array) for array in map(self.outputs.get, self.exits) if id(array) in tracked]
        return len(uses) == len(set(uses))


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
    compiled: bool = False  # code stays compiled, so the listener sees only the ops that it calls
    audit: bool = False  # check whether the gradient comes entirely from autograd's built-in rules
    guard: bool = False  # look for writes into the inputs, the weights and the incoming gradients
    along: Arrays | None = None  # weights for these arguments' gradients, whose sum is differentiated again
    poison: float | None = None  # fills the memory that the layer allocates without initialising it


class Overwrite(NamedTuple):
    """One of a call's inputs was written to, without autograd's knowledge."""

    phase: Phase
    change: float  # the largest change
    values: Array  # the values after the write


@dataclass
class Outcome:
    """The results of a call, in the real run or in a replay."""

    outputs: Arrays = field(default_factory=dict)
    buffers: Arrays = field(default_factory=dict)
    input_grads: Arrays = field(default_factory=dict)
    param_grads: Arrays = field(default_factory=dict)
    cotangent_grads: Arrays = field(default_factory=dict)  # with `ReplayOptions.along`
    connected: set[str] = field(default_factory=set)  # outputs that a gradient can flow back from
    overwritten: dict[str, Overwrite] = field(default_factory=dict)
    pure: bool = False  # an audit found that its gradient comes entirely from autograd's built-in rules
    code: list[tuple[str, tuple[float, ...]]] | None = None  # the ops that an audit saw, with their scalars
    crash: Crash | None = None

    @property
    def grads(self) -> Arrays:
        return self.input_grads | self.param_grads

    def of(self, phase: Phase) -> Arrays:
        return self.outputs | self.buffers if phase == "forward" else self.grads
