"""What a report keeps of each step: summaries, never the tensors themselves."""

from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["forward", "backward", "update"]  # "update" is an optimizer step, seen by gl.watch
Role = Literal["output", "buffer", "input_grad", "param_grad"]
LIMIT = 8.0  # in budgets. Correct layers seldom exceed 3, and a missing term costs hundreds
LARGE_SHARE = 0.2  # a relative error this large (a wrong first digit) is too much for any budget


@dataclass(frozen=True)
class Summary:
    """One side's values. `rms`, `largest` and the histogram cover the finite ones."""

    dtype: str
    rms: float
    largest: float
    nans: int
    infs: int
    zeros: int
    lowest_exponent: int  # histogram[i] counts 2**(lowest_exponent + i) <= |value| < twice that
    histogram: tuple[int, ...]


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    tested: float
    exact: float | None
    reference: float | None


@dataclass(frozen=True)
class ErrorMap:
    """The largest own error in each cell of a coarse grid that has the tensor's axes.

    Inf marks a cell where the two results disagree about a NaN or an Inf.
    """

    shape: tuple[int, ...]
    cell: tuple[int, ...]  # how many elements a cell spans along each axis
    values: tuple[float, ...]  # in C order


@dataclass(frozen=True)
class TensorStats:
    """One tensor of a step, on both sides.

    Errors and the budget are root mean squares, relative to the size of the values. An error is Inf where
    the two results disagree about a NaN or an Inf, and None where there was nothing to compare with.
    """

    name: str  # "output", "input", "weight", "running_var"; in a parent also "attention:input"
    role: Role
    shape: tuple[int, ...]
    tested: Summary
    reference: Summary | None = None
    total: float | None = None  # tested against the reference run
    own: float | None = None  # tested against the exact replay of this layer
    inherited: float | None = None  # the exact replay against the reference run
    budget: float | None = None  # the error that rounding alone can cause in this layer
    gain: float | None = None  # the inherited error divided by the error of the layer's inputs
    worst: tuple[Element, ...] = ()
    error_map: ErrorMap | None = None

    @property
    def allowed(self) -> float | None:
        """The own error beyond which rounding is ruled out."""
        return None if self.budget is None else LIMIT * self.budget

    @property
    def score(self) -> float | None:
        """The own error as a multiple of the rounding budget."""
        return None if self.own is None or not self.budget else self.own / self.budget


@dataclass(frozen=True)
class OpStats:
    """One op inside a layer."""

    name: str
    phase: Phase
    code: str  # the user's expression, such as "x * x", where it is known
    source: str  # "model.py:12"
    dtype: str
    shape: tuple[int, ...]
    largest: float
    exact_largest: float | None
    error: float | None  # relative, against the same op in the exact replay
    nonfinite: int
    guilty: bool = False


@dataclass(frozen=True)
class Step:
    """The forward or backward pass of one call of one layer. See `Report.steps`.

    The step of a layer that has children covers only its own code, between the calls of its children.

    Attributes:
        layer: The layer's name. "" is the model itself.
        phase: "forward" or "backward".
        kind: The layer's class name.
        call: Which call of the layer, counted from 0.
        dtype: The dtype that the layer computes in.
        tensors: The statistics and errors of each output, buffer or gradient.
        ops: The ops inside the layer, if the step has a finding. `Report.ops` works for any step.
        unjudged: Why this step has no verdict, or None if it has one.
        allowances: The names of the rules that explained an error above the rounding budget.
        twin: In a diff, the layer's name in the reference run.

    Example:
        >>> step = gl.compare(nn.Chain(nn.Linear(4, 2)), gl.randn(3, 4), on="cpu/float32").steps[0]
        >>> step.layer, step.phase, step.output.shape
        ('0', 'forward', (3, 2))
    """

    layer: str  # "" is the model itself
    phase: Phase
    kind: str  # the layer's class
    call: int = 0  # counts the calls of a layer that runs more than once
    dtype: str = ""  # the type that the layer computes in
    tensors: tuple[TensorStats, ...] = ()
    ops: tuple[OpStats, ...] = field(default=(), repr=False)  # kept for steps that have a finding
    unjudged: str | None = None  # why this step has no verdict
    allowances: tuple[str, ...] = ()  # by name, the rules that explained an error above its budget
    twin: str | None = None  # in a diff, the reference's name for the layer

    @property
    def output(self) -> TensorStats | None:
        """The statistics of the first output, or None."""
        return next((t for t in self.tensors if t.role == "output"), None)

    @property
    def input_grad(self) -> TensorStats | None:
        """The statistics of the first input gradient, or None."""
        return next((t for t in self.tensors if t.role == "input_grad"), None)

    @property
    def param_grads(self) -> dict[str, TensorStats]:
        """The statistics of each parameter's gradient, by name."""
        return {t.name: t for t in self.tensors if t.role == "param_grad"}

    @property
    def buffers(self) -> dict[str, TensorStats]:
        """The statistics of each buffer, by name."""
        return {t.name: t for t in self.tensors if t.role == "buffer"}

    @property
    def worst(self) -> TensorStats | None:
        """The tensor whose own error is largest relative to its rounding budget."""
        return max(self.tensors, key=lambda t: t.score or 0.0, default=None)
