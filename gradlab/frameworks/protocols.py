"""What a framework must provide. Recording and replay are written once, on top of these protocols."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gradlab.backend import Config
from gradlab.backend.devices import Array
from gradlab.frameworks.autograd import Autograd
from gradlab.frameworks.training import Live
from gradlab.report.steps import Phase
from gradlab.stats.summary_queue import GpuMemory
from gradlab.trace.call import Listener

Module: TypeAlias = Any  # has `_parameters`, `_buffers`, `_modules`, `training` and `_call_impl`
Tensor: TypeAlias = Any


class TensorMeta(NamedTuple):
    """The properties of a tensor that its array lacks."""

    device: Any
    special: Any = None  # the tensor's dtype, if its array has a different one
    is_complex: bool = False
    marks: tuple[
        tuple[str, Any], ...
    ] = ()  # plain attributes, by which one layer may tell the next something


class Modes(NamedTuple):
    grad: bool = True
    autocast: np.dtype | None = None


@dataclass
class OpHooks:
    """What to do with each op. The run changes these fields as it goes."""

    lifted: bool = False
    listeners: list[Listener] = field(default_factory=list)
    constants: dict[float, float] = field(default_factory=dict)  # scalars to replace, while lifted
    poison: float | None = None  # fills uninitialised memory
    pure: bool = False  # if set, the framework clears it when a tracked value leaves the graph
    # The listeners need only shapes and dtypes, except for random draws and reads by the host.
    outlines: bool = False
    met_narrow: bool = False  # the framework sets it when lifting changes an op
    phase: Phase = "forward"
    paused: bool = False  # True while gradlab's own code is running
    failure: BaseException | None = None  # what that code raised
    private_draws: bool = False  # random ops are given the run's own generators
    # By tensor id: called before an op reads that tensor.
    awaited: dict[int, Callable[[], None]] = field(default_factory=dict)
    names: list[tuple[str, tuple[float, ...]]] | None = (
        None  # if set, each forward op is appended, with its scalars
    )
    imposes: bool = False  # a listener replaces the results of random ops
    # The running statistics of norms, collected while there are listeners.
    statistics: list[Tensor] = field(default_factory=list)

    @property
    def needed(self) -> bool:
        return self.lifted or bool(self.listeners) or self.poison is not None or self.private_draws


class paused:
    """Suspends the hooks while gradlab's own code runs. A class is faster than `contextmanager`."""

    def __init__(self, hooks: OpHooks) -> None:
        self._hooks = hooks

    def __enter__(self) -> None:
        self._before, self._hooks.paused = self._hooks.paused, True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._hooks.paused, self._hooks.failure = self._before, error or self._hooks.failure


class WeightOffload(Protocol):
    """Runs a large model in a wider dtype, using little more memory than its weights take."""

    def placed(self, weight: Tensor, device: str | None, dtype: np.dtype | None) -> Tensor:
        """A placeholder, which is replaced by a converted copy whenever a layer reads it."""

    def prepare(self, copy: Module) -> None: ...

    def fetched(self, weight: Tensor) -> Tensor | None:
        """The converted copy, or None if the weight is not a placeholder."""

    def is_unread(self, module: Module, weight: Tensor) -> bool:
        """Whether it is a placeholder that the layer's own code has not read."""

    def call(
        self, module: Module, function: Callable[..., Any], randomness: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a layer. Backward may recompute the call instead of keeping its activations."""


class Framework(Live, Protocol):
    name: str
    version: str
    module_type: type
    tensor_type: type
    sees_ops: bool  # every read and write of a tensor is an op, unless a kernel of the user's makes it
    draws_alike: bool  # one seed gives the same numbers on every device and in every dtype

    @property
    def autograd(self) -> Autograd: ...

    def offload(self, model: Module, recomputes: bool) -> WeightOffload | None: ...

    def is_on_disk(self, weight: Tensor) -> bool: ...

    # Devices

    def require_device(self, config: Config) -> None: ...

    def best_device(self, model: Module) -> str: ...

    def device_name(self, device: str) -> str: ...

    def sharing_memory(self, device: str) -> AbstractContextManager[Any]:
        """Allocate arrays from the framework's memory pool. Two pools would each hold on to their peak."""

    # Tensors

    def array(self, tensor: Tensor) -> Array:
        """The tensor's memory, or None for a kind that has no array, such as a sparse one."""

    def readable(self, tensor: Tensor) -> Array:
        """Like `array`, but only for reading, so that a sparse tensor can be given as a dense copy."""

    def gpu_memory(self, tensor: Tensor) -> GpuMemory | None:
        """A fast alternative to `readable`, for a tensor that a kernel can read directly. None for others."""

    def shape_and_dtype(self, tensor: Tensor) -> tuple[tuple[int, ...], str]:
        """The shape and dtype of any tensor, even one that has no array. A ragged axis has length 0."""

    def why_unfit(self, tensor: Tensor) -> str | None:
        """For an error message: what kind of tensor this is, if it has no array, and the remedy."""

    def why_empty(self, tensor: Tensor) -> str | None:
        """For an error message: why a weight has no values, and the remedy. None if it has values."""

    def host_parts(self, inputs: Any, alone: bool = False) -> list[Tensor]:
        """The inputs that must stay on the CPU. With `alone`, containers are not searched."""

    def unpacked(self, weight: Tensor) -> tuple[Array, float] | None:
        """A quantised weight's values, and its format's step relative to the largest value.

        The values are None if the layer dequantises the weight itself.
        """

    def outline(self, tensor: Tensor) -> Array:
        """An array with the shape and dtype of `array(tensor)` that takes no memory, or None."""

    def meta_of(self, tensor: Tensor) -> TensorMeta: ...

    def is_weight(self, tensor: Tensor) -> bool: ...

    def leaf(self, array: Array, requires_grad: bool, form: TensorMeta) -> Tensor: ...

    def placed(
        self, tensor: Tensor, device: str | None, dtype: np.dtype | None, share: bool = False
    ) -> Tensor:
        """A copy with no history. With `share`, it takes no memory until one of the two is written to."""

    def writable(self, leaf: Tensor, values: Array = None) -> Tensor:
        """A non-leaf alias that a layer may change in place. It uses the memory of `values`, if given."""

    def freeze(self, tensor: Tensor) -> Tensor:
        """The tensor's present value and history, safe from later changes in place."""

    def overwrite(self, tensor: Tensor, value: Tensor) -> Tensor:
        """Copy `value` into `tensor`, as an in-place layer would."""

    def bridge(self, results: list[Tensor], sources: list[Tensor], grads: list[Tensor]) -> Sequence[Tensor]:
        """Aliases of `results`, whose backward also sends `grads` to `sources`."""

    def history(self, tensor: Tensor) -> object:
        """A token that changes with every in-place op that autograd sees."""

    def convert(self, tensor: Tensor, device: str | None, dtype: np.dtype | None) -> Tensor: ...

    def relocate(self, value: Any, device: str) -> Any:
        """A device object becomes `device`; other values stay."""

    def gradients(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Array], leaves: Sequence[Tensor]
    ) -> list[Array | None]:
        """A cotangent may be an array or a tensor."""

    def differentiable_gradients(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor], leaves: Sequence[Tensor]
    ) -> Sequence[Tensor | None]: ...

    def backward(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Array], leaves: Sequence[Tensor]
    ) -> None:
        """Run backward only for its hooks. Each gradient is dropped as it arrives."""

    def version_of(self, tensor: Tensor) -> int:
        """The number of in-place ops on the tensor that autograd has seen."""

    # Modules

    def needs_adapting(self, module: Module) -> bool:
        """Whether another library manages this layer's weights, by offloading or quantising them."""

    def adapt(self, copy: Module) -> None:
        """Prepare such layers to be cast and moved, in a copy that shares the original's tensors."""

    def is_shared(self, value: Any) -> bool:
        """Whether it is an internal object of the framework, which copies of a model share."""

    def eager_function(self, function: Any) -> Any:
        """The function that a compiled one was made from. None for any other."""

    def state_of(self, module: Module) -> dict[str, Any]: ...

    def shell_of(self, module: Module) -> Module:
        """An empty module of the same class, for `set_state` to fill."""

    def set_state(self, shell: Module, state: dict[str, Any]) -> None: ...

    def refusing_others(self, ours: set[int], model: Module) -> AbstractContextManager[Any]:
        """Raise `Refusal` before running a module that has weights, unless its id is in `ours`."""

    def is_tracing(self) -> bool: ...

    def has_hooks(self, module: Module) -> bool:
        """Whether the user has registered forward hooks on it."""

    def without_backward_hooks(self, module: Module) -> dict[str, Any]:
        """The attributes that switch the user's backward hooks on it off. Empty if it has none."""

    def is_opaque(self, module: Module) -> bool:
        """Whether its children's calls cannot be intercepted."""

    def as_module(self, function: Callable[..., Any]) -> Module: ...

    def kind(self, module: Module) -> str: ...

    def is_builtin(self, module: Module) -> bool: ...

    def is_compiled(self, module: Module) -> bool: ...

    def compile_like(self, copy: Module, original: Module, runs: bool, afresh: bool) -> None:
        """Mark the copy of a module that was compiled in place, and compile it if it `runs`.

        With `afresh`, it reuses none of the original's compiled graphs.
        """

    def optimizer(self, name: str, parameters: list[Tensor], rate: float) -> Any: ...

    def set_grad(self, parameter: Tensor, grad: Array | None) -> None: ...

    def modes(self, device: str) -> Modes: ...

    def in_modes(self, modes: Modes, device: str) -> AbstractContextManager[Any]: ...

    def running(self, device: str, tf32: bool | None, eager: bool) -> AbstractContextManager[Any]: ...

    def guarding_switches(self) -> AbstractContextManager[Any]:
        """Restore this thread's modes and the process's switches afterwards, even after Ctrl-C."""

    def seeded(self, seed: int, device: str) -> AbstractContextManager[Any]:
        """In this thread, draw from new generators instead of the process's."""

    def random_state(self, device: str) -> Any:
        """A value that can be compared with ==."""

    def set_random_state(self, state: Any, device: str) -> None: ...

    # For ops

    def watching(self, hooks: OpHooks) -> AbstractContextManager[Any]: ...

    def unwatched(self) -> AbstractContextManager[Any]:
        """Suspend `watching`, so that ops run at full speed."""

    def uses_only_library_rules(self, outputs: Sequence[Tensor]) -> bool: ...
