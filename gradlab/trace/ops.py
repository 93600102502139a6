"""The ops inside a layer, and what kind each is. An `OpSummary` notes what they did, without their values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import float16, float64, is_float, limits
from gradlab.kernels.layout import copy_of
from gradlab.report.steps import Phase

LOWEST_HALF = -limits(float16).largest
_PRODUCTS = {
    "matmul",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "mv",
    "addmv",
    "dot",
    "linear",
    "grouped_mm",
    "scaled_mm",
}
_COPIES = {"stack", "cat", "clone", "copy"}
_SWITCHING = ("relu", "threshold", "hardtanh", "max", "clamp")
_SORTS = {"sort", "topk", "kthvalue", "median", "mode"}
_DECOMPOSITIONS = {"linalg_eigh", "linalg_eig", "linalg_svd"}
_IMPLICIT_GRADIENTS = {"standard_gamma_grad", "dirichlet_grad"}
_KINKED = ("where", "relu", "clamp", "abs", "sign", "maximum", "minimum", "masked_scatter", "index_put")
_STEPS = {
    "round",
    "floor",
    "ceil",
    "trunc",
    "sign",
    "sgn",
    "gt",
    "ge",
    "lt",
    "le",
    "eq",
    "argmax",
    "argmin",
    "bucketize",
}


class _Kinds:
    name: str
    builtin: bool

    @property
    def is_product(self) -> bool:
        """Whether a GPU may run it in TF32."""
        return self.name in _PRODUCTS or any(word in self.name for word in ("conv", "attention", "rnn"))

    @property
    def is_decomposition(self) -> bool:
        return self.builtin and self.name in _DECOMPOSITIONS

    @property
    def is_step(self) -> bool:
        return self.name in _STEPS

    @property
    def only_copies(self) -> bool:
        return self.name in _COPIES

    @property
    def is_fused_attention(self) -> bool:
        return self.builtin and "attention" in self.name


@dataclass
class Op(_Kinds):
    """An op that has just run. A listener may write into its results."""

    name: str
    phase: Phase
    operands: list[Array]
    results: list[Array]
    scalars: list[float]
    node: object = None  # equal for a forward op and the ops of its backward rule
    number: int = -1  # of the graph node that is running, if one is
    latest: int = -1  # the number of the newest node, for a framework with second derivatives
    call: Any = None  # the call whose code is running, in a recorded run
    writes: bool = False  # in place, or into memory that it does not initialise
    builtin: bool = True  # False for a kernel of the user's, whose inside cannot be seen
    random: bool = False
    recomputed: bool = False  # backward runs it with gradients on, as checkpointing does
    view: bool = False  # its result shares memory with an operand
    host_read: str | None = None  # the device that it brought a value to the host from
    untracked: bool = False  # it detached a tracked value, or read one with gradients switched off
    in_function: bool = False  # in the forward of a Function, which runs with gradients switched off
    format: str | None = (
        None  # the float8 type that it makes or takes. Its arrays hold such values in bfloat16
    )

    @property
    def longest_sum(self) -> int:
        """How many terms it may add up for one element, judged from the shapes."""
        operands = [array for array in self.operands if is_float(array.dtype) and array.size]
        results = [array for array in self.results if is_float(array.dtype) and array.size]
        if self.view or not operands or not results:
            return 1
        terms = max(array.size for array in operands) // min(array.size for array in results)
        if self.name == "cumsum" or "softmax" in self.name or "norm" in self.name:
            terms = max(terms, *operands[0].shape, 1)
        if self.is_product:
            terms = max(terms, *(length for array in operands for length in (*array.shape, 1)))
        if "conv" in self.name:
            kernels = [array for array in operands if array.ndim > 2]
            lengths = [math.prod(kernels[-1].shape[1:])] if kernels else []
            if self.phase == "backward":
                lengths += [array.size // array.shape[1] for array in kernels]
            terms = max([terms, *lengths])
        return max(terms, 1)


Listener = Callable[[Op], None]


@dataclass(frozen=True)
class OpNote(_Kinds):
    """What an `OpSummary` keeps of an op."""

    name: str
    phase: Phase
    dtypes: tuple[np.dtype, ...]  # of its float results
    terms: int  # the length of its longest sum; for a read by the host, the elements read
    builtin: bool
    host_read: str | None


@dataclass
class OpSummary:
    """What a call's own ops did in the real run."""

    ops: list[OpNote] = field(default_factory=list)
    draws: list[Array] = field(default_factory=list)
    scalars: set[float] = field(default_factory=set)
    code: list[tuple[str, tuple[float, ...]]] = field(default_factory=list)  # as in `Outcome`
    formats: dict[Phase, set[str]] = field(default_factory=dict)  # the float8 types in use
    hidden_draws: bool = False  # a fused op drew random numbers that it does not expose
    draws_again: bool = False  # backward recomputed an op that draws
    pure: bool = False  # as in `Outcome`
    own_rules: bool = False  # its graph has a backward rule of the user's
    writes: bool = False  # as in `Op`
    rewrites: set[str] = field(default_factory=set)  # weights. Their gradient is that of their new values

    def note(self, op: Op, keep_draws: bool) -> None:
        self.writes |= op.writes
        dtypes = tuple(result.dtype for result in op.results if is_float(result.dtype))
        read = op.host_read if op.operands else None
        terms = op.operands[0].size if read else op.longest_sum
        self.ops.append(OpNote(op.name, op.phase, dtypes, terms, op.builtin, read))
        self.scalars.update(op.scalars)
        if op.phase == "forward" and not op.view:
            self.code.append((op.name, tuple(op.scalars)))
        if op.format:
            self.formats.setdefault(op.phase, set()).add(op.format)
        if op.random and keep_draws:
            self.draws += map(copy_of, op.results[:1])
            self.hidden_draws |= not op.results

    @property
    def sorts(self) -> bool:
        return any(op.name in _SORTS for op in self.ops)

    @property
    def differentiates_draws(self) -> bool:
        """Whether a sampler passes on a gradient, as a gamma distribution's `rsample` does."""
        return any(op.name in _IMPLICIT_GRADIENTS for op in self.ops)

    @property
    def has_kinks(self) -> bool:
        return any(word in op.name for op in self.ops for word in _KINKED)

    @property
    def steps(self) -> bool:
        """Whether its forward pass rounds or selects values, which gives a zero derivative."""
        return self.quantises or any(op.is_step for op in self.ops if op.phase == "forward")

    @property
    def quantises(self) -> bool:
        """With the library's fake quantisation, whose rule is a straight-through estimator."""
        return any(op.builtin and "fake_quant" in op.name for op in self.ops)

    @property
    def switches(self) -> bool:
        """Whether its gradient is switched on and off by its input, as a ReLU's or a max pool's is."""
        return any(word in op.name and "softmax" not in op.name for op in self.ops for word in _SWITCHING)

    @property
    def has_fused_attention(self) -> bool:
        return any(op.is_fused_attention for op in self.ops)

    @property
    def has_attention_dropout(self) -> bool:
        """The mask of a fused attention's dropout is listed just before that op."""
        return any(a.name == "dropout_mask" and b.is_fused_attention for a, b in pairwise(self.ops))

    @property
    def stand_in_masks(self) -> dict[float, float]:
        """Float16's lowest number is a weak mask in fused attention. An exact replay must use it too."""
        if LOWEST_HALF not in self.scalars or not self.has_fused_attention:
            return {}
        # For cuDNN, PyTorch turns boolean masks into that number.
        cudnn = any(op.is_fused_attention and "cudnn" in op.name for op in self.ops)
        return dict.fromkeys([-limits(float64).largest, *[-math.inf] * cudnn], LOWEST_HALF)
