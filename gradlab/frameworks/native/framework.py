"""gradlab's own autograd core as a framework."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

from gradlab import nn, optim
from gradlab.autograd import Tensor, engine
from gradlab.autograd.function import Builtin, unwrap
from gradlab.autograd.observe import OpCall, Proceed, observing
from gradlab.autograd.random import generator, using_generator
from gradlab.backend import Config
from gradlab.backend.devices import (
    Array,
    best_device,
    device_name,
    device_of,
    is_array,
    namespace,
    require_device,
)
from gradlab.backend.dtypes import float64, is_float, limits
from gradlab.backend.host_reads import counting_reads
from gradlab.backend.tf32 import use_tf32
from gradlab.frameworks.modules import function_name, is_from, plain_attributes
from gradlab.frameworks.native.graph import NativeAutograd
from gradlab.frameworks.native.training import NativeLive
from gradlab.frameworks.protocols import Modes, OpHooks, TensorMeta
from gradlab.kernels.layout import converted, copy_of
from gradlab.nn.module import before_each_call
from gradlab.trace.call import Op, Refusal


@cache
def _version() -> str:
    try:
        return version("gradlab")
    except PackageNotFoundError:  # run from a checkout
        return "unknown"


class Lambda(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _Activation(Builtin):
    """An identity op whose result is not a leaf."""

    name = "identity"

    @staticmethod
    def forward(ctx: Any, x: Array) -> Array:
        return x

    @staticmethod
    def backward(ctx: Any, grad: Array) -> Array:
        return grad


class _Bridge(Builtin):
    """Returns its first tensors unchanged. Its backward sends the given gradients to the other tensors."""

    name = "identity"

    @staticmethod
    def forward(ctx: Any, *arrays: Array, grads: list[Array]) -> tuple[Array, ...]:
        ctx.grads = grads
        return arrays[: -len(grads)]

    @staticmethod
    def backward(ctx: Any, *grads: Array) -> tuple[Array, ...]:
        return *grads, *ctx.grads


class Native(NativeLive):
    name = "gradlab"
    module_type: type = nn.Module
    tensor_type: type = Tensor
    sees_ops = False
    draws_alike = True
    autograd = NativeAutograd()

    def __init__(self) -> None:
        self.version = _version()

    def array(self, tensor: Tensor) -> Array:
        return tensor.data

    def offload(self, model: nn.Module, recomputes: bool) -> None:
        return None

    def is_on_disk(self, weight: Tensor) -> bool:
        return False

    def require_device(self, config: Config) -> None:
        require_device(config.device)
        if config.autocast:
            raise ValueError("Autocast is PyTorch's. For a gradlab model, use Config(layers={name: dtype}).")

    def best_device(self, model: nn.Module) -> str:
        return best_device()

    def device_name(self, device: str) -> str:
        return device_name(device)

    def sharing_memory(self, device: str) -> AbstractContextManager[Any]:
        return nullcontext()

    def why_unfit(self, tensor: Tensor) -> None:
        return None

    def why_empty(self, tensor: Tensor) -> None:
        return None

    def host_parts(self, inputs: Any, alone: bool = False) -> list[Tensor]:
        return []

    def unpacked(self, weight: Tensor) -> None:
        return None

    outline = readable = array

    def gpu_memory(self, tensor: Tensor) -> None:
        return None  # it has its array already

    def shape_and_dtype(self, tensor: Tensor) -> tuple[tuple[int, ...], str]:
        return tuple(tensor.shape), tensor.dtype.name

    def meta_of(self, tensor: Tensor) -> TensorMeta:
        return TensorMeta(tensor.device)

    def is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)

    def leaf(self, array: Array, requires_grad: bool, form: TensorMeta) -> Tensor:
        return Tensor(array, requires_grad=requires_grad)

    def placed(
        self, tensor: Tensor, device: str | None, dtype: np.dtype | None, share: bool = False
    ) -> Tensor:
        copy = Tensor(converted(tensor.data, device, dtype, copy=True))
        return nn.Parameter(copy, requires_grad=tensor.requires_grad) if self.is_weight(tensor) else copy

    def version_of(self, tensor: Tensor) -> int:
        return 0

    # A change in place that autograd records replaces a tensor's array, so sharing the array is safe.

    def writable(self, leaf: Tensor, values: Array = None) -> Tensor:
        return _Activation.apply(leaf)

    def freeze(self, tensor: Tensor) -> Tensor:
        return _Activation.apply(tensor) if tensor.requires_grad else Tensor(copy_of(tensor.data))

    def overwrite(self, tensor: Tensor, value: Tensor) -> Tensor:
        return tensor._update(value)

    def bridge(self, results: list[Tensor], sources: list[Tensor], grads: list[Tensor]) -> Sequence[Tensor]:
        return _Bridge.apply(*results, *sources, grads=[grad.data for grad in grads])

    def history(self, tensor: Tensor) -> object:
        return tensor._slot or object()  # outside the graph, writing in place is ordinary

    def convert(self, tensor: Tensor, device: str | None, dtype: np.dtype | None) -> Tensor:
        return tensor.to(device=device, dtype=dtype if is_float(tensor.dtype) else None)

    def relocate(self, value: Any, device: str) -> Any:
        return value

    def gradients(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Array], leaves: Sequence[Tensor]
    ) -> list[Array | None]:
        return engine.grad(outputs, leaves, list(map(unwrap, cotangents)))

    def differentiable_gradients(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor], leaves: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        raise NotImplementedError("gradlab's own core has no second derivatives.")

    def backward(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Array], leaves: Sequence[Tensor]
    ) -> None:
        engine.grad(outputs, leaves, cotangents)

    def as_module(self, function: Callable[..., Any]) -> nn.Module:
        return Lambda(function)

    def kind(self, module: nn.Module) -> str:
        if type(module) is nn.Lambda:
            return function_name(module.fn)
        return function_name(module.function) if isinstance(module, Lambda) else type(module).__name__

    def is_builtin(self, module: nn.Module) -> bool:
        code = [*filter(callable, plain_attributes(module).values())] + [type(module)] * (
            type(module) is not Lambda
        )
        return all(is_from("gradlab.nn", part) for part in code)

    def is_compiled(self, module: nn.Module) -> bool:
        return False

    is_opaque = has_hooks = is_compiled

    def without_backward_hooks(self, module: nn.Module) -> dict[str, Any]:
        return {}

    def is_tracing(self) -> bool:
        return False

    def needs_adapting(self, module: Any) -> bool:
        return False

    def adapt(self, copy: Any) -> None:
        pass

    def is_shared(self, value: Any) -> bool:
        return False

    def eager_function(self, function: Any) -> None:
        return None

    def state_of(self, module: nn.Module) -> dict[str, Any]:
        return dict(vars(module))

    def shell_of(self, module: nn.Module) -> nn.Module:
        return object.__new__(type(module))

    def set_state(self, shell: nn.Module, state: dict[str, Any]) -> None:
        vars(shell).update(state)

    @contextmanager
    def refusing_others(self, ours: set[int], model: nn.Module) -> Iterator[None]:
        def refuse(module: nn.Module) -> None:
            if id(module) not in ours and (module._parameters or module._buffers):
                raise Refusal.of(type(module).__name__)

        with before_each_call(refuse):
            yield

    def compile_like(self, copy: nn.Module, original: nn.Module, runs: bool, afresh: bool) -> None:
        pass

    def optimizer(self, name: str, parameters: list[Tensor], rate: float) -> Any:
        return getattr(optim, name)(parameters, lr=rate)

    def set_grad(self, parameter: Tensor, grad: Array | None) -> None:
        parameter.grad = grad

    def modes(self, device: str) -> Modes:
        return Modes(engine.is_grad_enabled())

    def in_modes(self, modes: Modes, device: str) -> AbstractContextManager[Any]:
        return engine.set_grad_enabled(modes.grad)

    @contextmanager
    def running(self, device: str, tf32: bool | None, eager: bool) -> Iterator[None]:
        with (
            engine.set_grad_enabled(True),
            nullcontext() if device == "cpu" or tf32 is None else use_tf32(tf32),
        ):
            yield

    def guarding_switches(self) -> AbstractContextManager[Any]:
        return nullcontext()  # they are context variables

    def seeded(self, seed: int, device: str) -> AbstractContextManager[Any]:
        return using_generator(np.random.default_rng(seed))

    def random_state(self, device: str) -> Any:
        return generator().bit_generator.state

    def set_random_state(self, state: Any, device: str) -> None:
        generator().bit_generator.state = state

    def watching(self, hooks: OpHooks) -> AbstractContextManager[Any]:
        return observing(partial(_observe, hooks))

    def unwatched(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def uses_only_library_rules(self, outputs: Sequence[Tensor]) -> bool:
        return False  # unknown: a layer can read `.data` without the graph showing it


def _observe(hooks: OpHooks, call: OpCall, proceed: Proceed) -> Any:
    if hooks.paused:
        return proceed(call)
    if hooks.lifted:
        call = _lifted(call, hooks.constants)
    if not hooks.listeners:
        return _widened(proceed(call), hooks)

    # The cast is now a no-op, but its result must still be a separate array.
    if hooks.lifted and call.name == "cast":
        proceed = partial(_copying, proceed)
    values = [*call.args, *call.kwargs.values()]
    saved = getattr(call.node, "saved_tensors", ()) if call.phase == "backward" else ()
    operands = [value for value in (*values, *saved) if is_array(value)]
    # A user's rule works on raw arrays, so its reads do not appear as ops.
    with counting_reads("cpu" if call.builtin or not operands else device_of(operands[0])) as reads:
        result = _widened(proceed(call), hooks)
    number = getattr(call.node, "_time", -1) if call.phase == "backward" else -1
    for _ in reads:
        _tell(
            hooks,
            Op(
                "item",
                hooks.phase,
                [operands[0][(slice(1),) * operands[0].ndim]],
                [],
                [],
                number=number,
                host_read=device_of(operands[0]),
            ),
        )
    results = [value for value in (result if isinstance(result, tuple) else (result,)) if is_array(value)]
    scalars = [float(value) for value in values if isinstance(value, int | float | np.floating)]
    view = call.builtin and any(_shares_memory(a, b) for a in results for b in operands)
    op = Op(call.name, hooks.phase, operands, results, scalars, call.node, builtin=call.builtin, view=view)
    op.number = number
    source = device_of(operands[0]) if operands else "cpu"
    leaves_gpu = (
        call.name == "to_device" and source != "cpu" and any(device_of(result) == "cpu" for result in results)
    )
    op.untracked = call.name == "detach"
    op.host_read = source if leaves_gpu or call.name in ("item", "numpy") else None
    _tell(hooks, op)
    return result


def _copying(proceed: Proceed, call: OpCall) -> Any:
    result = proceed(call)
    return copy_of(result) if is_array(result) else result


def _tell(hooks: OpHooks, op: Op) -> None:
    for listener in hooks.listeners:
        listener(op)


def _shares_memory(a: Array, b: Array) -> bool:
    return device_of(a) == device_of(b) and bool(namespace(a).may_share_memory(a, b))


def _widened(result: Any, hooks: OpHooks) -> Any:
    """Upcast a result to float64, because a user's rule may return a narrower dtype than it received."""
    if not hooks.lifted:
        return result
    if isinstance(result, tuple):
        return tuple(_widened(value, hooks) for value in result)
    return converted(result, None, float64) if is_array(result) else result


def _lifted(call: OpCall, constants: dict[float, float]) -> OpCall:
    def lift(value: Any) -> Any:
        if is_array(value):
            return converted(value, None, float64)
        if isinstance(value, np.dtype):
            return float64 if is_float(value) else value
        return constants.get(value, value) if isinstance(value, float) else value

    kwargs = {key: lift(value) for key, value in call.kwargs.items()}
    if kwargs.get("eps", 0) is None:  # the default follows the dtype
        kwargs["eps"] = constants[2 * limits(float64).roundoff]
    return replace(call, args=tuple(map(lift, call.args)), kwargs=kwargs)
