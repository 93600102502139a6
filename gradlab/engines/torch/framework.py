"""PyTorch as a framework. Imported only when the user has imported PyTorch."""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _pop_mode_temporarily

from gradlab.backend.devices import Array, gpu_index
from gradlab.backend.dtypes import as_dtype
from gradlab.engines.framework import Modes, Watch
from gradlab.engines.modules import function_name, is_from, plain_attributes
from gradlab.engines.torch.arrays import array_of, tensor_of, torch_dtype
from gradlab.engines.torch.audit import AuditMode
from gradlab.engines.torch.graph import TorchGraph, graph_nodes
from gradlab.engines.torch.live import TorchLive
from gradlab.engines.torch.ops import WatchMode
from gradlab.engines.torch.skim import skim

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Lambda(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _Activation(torch.autograd.Function):
    """An identity whose result is no leaf and no view, so it may be changed in place."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, values: Array) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return leaf.data if values is None else tensor_of(values)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


class Torch(TorchLive):
    name = "torch"
    version = str(torch.__version__)
    module_type: type = torch.nn.Module
    tensor_type: type = torch.Tensor
    draws_alike = False
    graph = TorchGraph
    skim = staticmethod(skim)

    def array(self, tensor: torch.Tensor) -> Array:
        return array_of(tensor)

    def leaf(self, array: Array, requires_grad: bool) -> torch.Tensor:
        return tensor_of(array).requires_grad_(requires_grad)

    def parameter(self, array: Array, like: torch.Tensor) -> torch.Tensor:
        parameter = torch.nn.Parameter(tensor_of(array), like.requires_grad)
        vars(parameter).update(vars(like))
        return parameter

    def writable(self, leaf: torch.Tensor, values: Array = None) -> torch.Tensor:
        return _Activation.apply(leaf, values)

    def freeze(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    def overwrite(self, tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return tensor.copy_(value)

    def history(self, tensor: torch.Tensor) -> object:
        return tensor.grad_fn if tensor.requires_grad else tensor._version

    def convert(self, tensor: torch.Tensor, device: str | None, dtype: np.dtype | None) -> torch.Tensor:
        floats = dtype is not None and tensor.is_floating_point()
        return tensor.to(device=device, dtype=torch_dtype(dtype) if floats else None)

    def relocate(self, value: Any, device: str) -> Any:
        return torch.device(device) if isinstance(value, torch.device) else value

    def gradients(
        self, outputs: Sequence[torch.Tensor], cotangents: Sequence[Array], leaves: Sequence[torch.Tensor]
    ) -> list[Array | None]:
        seeds = [tensor_of(cotangent) for cotangent in cotangents]
        grads: Sequence[torch.Tensor | None]
        # Reentrant checkpointing refuses autograd.grad.
        if any(node.name() == "CheckpointFunctionBackward" for node in graph_nodes(outputs)):
            torch.autograd.backward(outputs, seeds)
            grads = [leaf.grad for leaf in leaves]
            for leaf in leaves:
                leaf.grad = None
        else:
            with torch.autograd.set_multithreading_enabled(False):  # handing over takes longer than a layer
                grads = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
        return [
            None if grad is None else array_of(grad.to_dense() if grad.is_sparse else grad) for grad in grads
        ]

    def on_gradient(self, tensor: torch.Tensor, receive: Callable[[Array], None]) -> None:
        def hand_over(grad: torch.Tensor) -> None:
            if (array := array_of(grad)) is not None:
                receive(array)

        self.on_gradient_tensor(tensor, hand_over)

    def as_module(self, function: Callable[..., Any]) -> torch.nn.Module:
        return Lambda(function)

    def kind(self, module: Any) -> str:
        eager = module._modules.get("_orig_mod", module)
        kind = function_name(eager.function) if isinstance(eager, Lambda) else type(eager).__name__
        return f"compiled {kind}" if self.is_compiled(module) else kind

    def is_stock(self, module: torch.nn.Module) -> bool:
        hooks = [hook for table in _HOOKS for hook in vars(module)[table].values()]  # spectral_norm is one
        code = [*hooks, *filter(callable, plain_attributes(module).values())]
        code += [type(module)] * (type(module) is not Lambda)
        return not self.is_compiled(module) and all(
            is_from("torch.nn", it) or is_from("torch._C", it) for it in code
        )

    def is_compiled(self, module: torch.nn.Module) -> bool:
        return "_orig_mod" in module._modules or module._compiled_call_impl is not None

    def compile_like(self, copy: Any, original: Any) -> None:
        if original._compiled_call_impl is None:
            return
        # Only the compiled function's closure knows the options that `compile()` was given.
        compiler = inspect.getclosurevars(original._compiled_call_impl).nonlocals["self"]
        copy._call_impl = compiler(copy._call_impl)
        copy._compiled_call_impl = partial(_call_through, weakref.ref(copy))

    def optimizer(self, name: str, parameters: list[torch.Tensor], rate: float) -> Any:
        return getattr(torch.optim, name)(parameters, lr=rate)

    def set_grad(self, parameter: torch.Tensor, grad: Array | None) -> None:
        parameter.grad = None if grad is None else tensor_of(grad)

    def modes(self, device: str) -> Modes:
        kind = device.partition(":")[0]
        half = as_dtype(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
        return Modes(torch.is_grad_enabled(), half)

    @contextmanager
    def in_modes(self, modes: Modes, device: str) -> Iterator[None]:
        kind, half = device.partition(":")[0], None if modes.autocast is None else torch_dtype(modes.autocast)
        casting = half is not None or torch.is_autocast_enabled(kind)
        with (
            torch.set_grad_enabled(modes.grad),
            torch.autocast(kind, half, half is not None) if casting else nullcontext(),
        ):
            yield

    @contextmanager
    def running(self, device: str, tf32: bool | None, eager: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(self.in_modes(Modes(), device))
            if eager and "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if device != "cpu":
                stack.enter_context(torch.cuda.device(gpu_index(device)))
            if device != "cpu" and tf32 is not None:
                backends: Any = torch.backends
                for switch in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
                    stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                    switch.fp32_precision = "tf32" if tf32 else "ieee"
            yield

    @contextmanager
    def seeded(self, seed: int, device: str) -> Iterator[None]:
        before = self.random_state(device)
        try:
            for generator in _generators(device):
                generator.manual_seed(seed)
            yield
        finally:
            self.set_random_state(before, device)

    def random_state(self, device: str) -> list[bytes]:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return [generator.get_state().numpy().tobytes() for generator in _generators(device)]

    def set_random_state(self, state: list[bytes], device: str) -> None:
        for generator, data in zip(_generators(device), state, strict=True):
            generator.set_state(tensor_of(np.frombuffer(bytearray(data), np.uint8)))

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        with WatchMode(watch), AuditMode(watch) if watch.pure else nullcontext():
            yield

    def unwatched(self) -> AbstractContextManager[Any]:
        return _pop_mode_temporarily()

    def uses_only_library_rules(self, outputs: Sequence[torch.Tensor]) -> bool:
        custom = (node for node in graph_nodes(outputs) if isinstance(node, BackwardCFunction))
        return all(type(node).__name__ == "_ActivationBackward" for node in custom)


def _call_through(module: weakref.ref[Any], /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch would go round `_call_impl`, which is where a call is intercepted."""
    return cast(Any, module())._call_impl(*args, **kwargs)


def _generators(device: str) -> list[torch.Generator]:
    if device == "cpu":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[gpu_index(device)]]
