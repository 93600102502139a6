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
from gradlab.autograd.function import Builtin
from gradlab.autograd.observe import OpCall, Proceed, observing
from gradlab.autograd.random import generator, using_generator
from gradlab.backend.devices import Array, device_of, is_array, namespace
from gradlab.backend.dtypes import float64, is_float, limits
from gradlab.backend.host_reads import counting_reads
from gradlab.backend.tf32 import use_tf32
from gradlab.engines.framework import Modes, Watch
from gradlab.engines.layout import converted, copy_of
from gradlab.engines.modules import function_name, is_from, plain_attributes
from gradlab.engines.native.live import NativeLive
from gradlab.engines.protocol import Op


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
    """An identity whose result is no leaf."""

    name = "identity"

    @staticmethod
    def forward(ctx: Any, x: Array) -> Array:
        return x

    @staticmethod
    def backward(ctx: Any, grad: Array) -> Array:
        return grad


class Native(NativeLive):
    name = "gradlab"
    module_type: type = nn.Module
    tensor_type: type = Tensor
    draws_alike = True
    graph = skim = None

    def __init__(self) -> None:
        self.version = _version()

    def array(self, tensor: Tensor) -> Array:
        return tensor.data

    def leaf(self, array: Array, requires_grad: bool) -> Tensor:
        return Tensor(array, requires_grad=requires_grad)

    def parameter(self, array: Array, like: Tensor) -> Tensor:
        return nn.Parameter(Tensor(array), requires_grad=like.requires_grad)

    # A change in place that autograd records replaces a tensor's array, so sharing the array is safe.

    def writable(self, leaf: Tensor, values: Array = None) -> Tensor:
        return _Activation.apply(leaf)

    def freeze(self, tensor: Tensor) -> Tensor:
        return _Activation.apply(tensor) if tensor.requires_grad else Tensor(copy_of(tensor.data))

    def overwrite(self, tensor: Tensor, value: Tensor) -> Tensor:
        return tensor._update(value)

    def history(self, tensor: Tensor) -> object:
        return tensor._slot or object()  # outside the graph, writing in place is ordinary

    def convert(self, tensor: Tensor, device: str | None, dtype: np.dtype | None) -> Tensor:
        return tensor.to(device=device, dtype=dtype if is_float(tensor.dtype) else None)

    def relocate(self, value: Any, device: str) -> Any:
        return value

    def gradients(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Array], leaves: Sequence[Tensor]
    ) -> list[Array | None]:
        return engine.grad(outputs, leaves, cotangents)

    def on_gradient(self, tensor: Tensor, receive: Callable[[Array], None]) -> None:
        tensor.register_hook(receive)

    def as_module(self, function: Callable[..., Any]) -> nn.Module:
        return Lambda(function)

    def kind(self, module: nn.Module) -> str:
        if type(module) is nn.Lambda:
            return function_name(module.fn)
        return function_name(module.function) if isinstance(module, Lambda) else type(module).__name__

    def is_stock(self, module: nn.Module) -> bool:
        code = [*filter(callable, plain_attributes(module).values())] + [type(module)] * (
            type(module) is not Lambda
        )
        return all(is_from("gradlab.nn", it) for it in code)

    def is_compiled(self, module: nn.Module) -> bool:
        return False

    def compile_like(self, copy: nn.Module, original: nn.Module) -> None:
        pass

    def optimizer(self, name: str, parameters: list[Tensor], rate: float) -> Any:
        return getattr(optim, name)(parameters, lr=rate)

    def set_grad(self, parameter: Tensor, grad: Array | None) -> None:
        parameter.grad = grad

    def modes(self, device: str) -> Modes:
        return Modes(engine.is_grad_enabled())

    def in_modes(self, modes: Modes, device: str) -> AbstractContextManager[Any]:
        if modes.autocast is not None:
            raise ValueError(
                "Autocast is PyTorch's. For a gradlab model, give layers their dtype with Config(layers=...)."
            )
        return engine.set_grad_enabled(modes.grad)

    @contextmanager
    def running(self, device: str, tf32: bool | None, eager: bool) -> Iterator[None]:
        with (
            engine.set_grad_enabled(True),
            nullcontext() if device == "cpu" or tf32 is None else use_tf32(tf32),
        ):
            yield

    def seeded(self, seed: int, device: str) -> AbstractContextManager[Any]:
        return using_generator(np.random.default_rng(seed))

    def random_state(self, device: str) -> Any:
        return generator().bit_generator.state

    def set_random_state(self, state: Any, device: str) -> None:
        generator().bit_generator.state = state

    def watching(self, watch: Watch) -> AbstractContextManager[Any]:
        return observing(partial(_observe, watch))

    def unwatched(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def uses_only_library_rules(self, outputs: Sequence[Tensor]) -> bool:
        return False  # not known: a layer can take `.data` out of the graph unseen


def _observe(watch: Watch, call: OpCall, proceed: Proceed) -> Any:
    if watch.paused:
        return proceed(call)
    if watch.lifted:
        call = _lifted(call, watch.constants)
    if not watch.listeners:
        return _widened(proceed(call), watch)

    if watch.lifted and call.name == "cast":  # it does nothing now, but its result must stay one of its own
        proceed = partial(_copying, proceed)
    values = [*call.args, *call.kwargs.values()]
    saved = getattr(call.node, "saved_tensors", ()) if call.phase == "backward" else ()
    operands = [value for value in (*values, *saved) if is_array(value)]
    # A user's rule works on raw arrays, whose reads are no ops of ours.
    with counting_reads("cpu" if call.builtin or not operands else device_of(operands[0])) as reads:
        result = _widened(proceed(call), watch)
    for _ in reads:
        _tell(watch, Op("item", watch.phase, [operands[0][(slice(1),) * operands[0].ndim]], [], []))
    results = [value for value in (result if isinstance(result, tuple) else (result,)) if is_array(value)]
    scalars = [float(value) for value in values if isinstance(value, int | float | np.floating)]
    view = call.builtin and any(_shares_memory(a, b) for a in results for b in operands)
    _tell(watch, Op(call.name, watch.phase, operands, results, scalars, call.node, call.builtin, view=view))
    return result


def _copying(proceed: Proceed, call: OpCall) -> Any:
    result = proceed(call)
    return copy_of(result) if is_array(result) else result


def _tell(watch: Watch, op: Op) -> None:
    for listener in watch.listeners:
        listener(op)


def _shares_memory(a: Array, b: Array) -> bool:
    return device_of(a) == device_of(b) and bool(namespace(a).may_share_memory(a, b))


def _widened(result: Any, watch: Watch) -> Any:
    """A user's own rule may round whatever it is given."""
    if not watch.lifted:
        return result
    if isinstance(result, tuple):
        return tuple(_widened(value, watch) for value in result)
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
