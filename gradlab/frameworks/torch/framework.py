"""PyTorch as a framework. Imported only when the user has imported PyTorch."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import _pop_mode, _pop_mode_temporarily, _push_mode

from gradlab.backend.devices import Array, gpu_index
from gradlab.backend.dtypes import as_dtype
from gradlab.backend.torch_bridge import (
    array_of,
    tensor_of,
    torch_dtype,
)
from gradlab.frameworks.protocols import Modes, OpHooks, WeightOffload
from gradlab.frameworks.torch import draws, storage, switches
from gradlab.frameworks.torch.audit import AuditMode
from gradlab.frameworks.torch.backward import gradients_of
from gradlab.frameworks.torch.devices import TorchDevices, backend_of
from gradlab.frameworks.torch.graph import TorchAutograd, graph_nodes, is_custom
from gradlab.frameworks.torch.modules import TorchModules
from gradlab.frameworks.torch.offload import ON_DISK, TorchOffload
from gradlab.frameworks.torch.ops import mode_for
from gradlab.frameworks.torch.tensors import TorchTensors
from gradlab.frameworks.torch.training import TorchLive


class Torch(TorchDevices, TorchTensors, TorchModules, TorchLive):
    name = "torch"
    version = str(torch.__version__)
    module_type: type = torch.nn.Module
    tensor_type: type = torch.Tensor
    sees_ops = True
    draws_alike = False
    autograd = TorchAutograd()

    def offload(self, model: torch.nn.Module, recomputes: bool) -> WeightOffload:
        return TorchOffload(model, recomputes)

    def is_on_disk(self, weight: torch.Tensor) -> bool:
        return ON_DISK in vars(weight)

    # Gradients

    def gradients(
        self, outputs: Sequence[torch.Tensor], cotangents: Sequence[Array], leaves: Sequence[torch.Tensor]
    ) -> list[Array | None]:
        grads = gradients_of(outputs, cotangents, leaves)
        return [
            None if grad is None else array_of(grad if grad.layout is torch.strided else grad.to_dense())
            for grad in grads
        ]

    def differentiable_gradients(
        self,
        outputs: Sequence[torch.Tensor],
        cotangents: Sequence[torch.Tensor],
        leaves: Sequence[torch.Tensor],
    ) -> Sequence[torch.Tensor | None]:
        return torch.autograd.grad(outputs, leaves, cotangents, create_graph=True, allow_unused=True)

    def backward(
        self, outputs: Sequence[torch.Tensor], cotangents: Sequence[Array], leaves: Sequence[torch.Tensor]
    ) -> None:
        # Leaves that forward made, as with `x.detach().requires_grad_()`, start graphs of their own.
        made = (getattr(node, "variable", None) for node in graph_nodes(outputs))
        known = set(map(id, leaves))
        leaves = [
            *leaves,
            *(
                leaf
                for leaf in made
                if type(leaf) is torch.Tensor and leaf.grad is None and id(leaf) not in known
            ),
        ]
        with ExitStack() as hooks:
            for leaf in leaves:
                if isinstance(leaf, torch.nn.Parameter):
                    hooks.callback(leaf.register_hook(_nothing_like).remove)
                    hooks.callback(leaf.register_post_accumulate_grad_hook(_drop_gradient).remove)
            gradients_of(outputs, cotangents, leaves)

    def uses_only_library_rules(self, outputs: Sequence[torch.Tensor]) -> bool:
        return not any(map(is_custom, graph_nodes(outputs)))

    def optimizer(self, name: str, parameters: list[torch.Tensor], rate: float) -> Any:
        return getattr(torch.optim, name)(parameters, lr=rate)

    def set_grad(self, parameter: torch.Tensor, grad: Array | None) -> None:
        parameter.grad = None if grad is None else tensor_of(grad, parameter.device)

    # Modes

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
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            stack.enter_context(self.in_modes(Modes(), device))
            stack.enter_context(storage.keeping_memory())
            # Nodes are numbered per thread, and switching to the backward thread takes longer than a layer.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            # TorchScript would fuse a graph after its second run, and round differently from then on.
            stack.callback(torch._C._set_graph_executor_optimize, torch._C._get_graph_executor_optimize())
            torch._C._set_graph_executor_optimize(False)
            stack.enter_context(switches.eagerly() if eager else switches.drawing_as_eager())
            if device.startswith(("cuda", "xpu")):
                stack.enter_context(backend_of(device).device(gpu_index(device)))
            if device.startswith("cuda") and tf32 is not None:
                stack.enter_context(switches.using_tf32(tf32))
            yield

    guarding_switches = staticmethod(switches.guarding_switches)
    seeded = staticmethod(draws.seeded)
    random_state = staticmethod(draws.random_state)
    set_random_state = staticmethod(draws.set_random_state)

    @contextmanager
    def watching(self, hooks: OpHooks) -> Iterator[None]:
        # Keep a reference: PyTorch 2.6 frees a mode while popping it, if only its stack holds it.
        mode = mode_for(hooks, switches.may_compile())
        _push_mode(mode)  # `with` would also set flags that every thread's compiler reads
        try:
            with AuditMode(hooks) if hooks.pure else nullcontext():
                yield
        finally:
            _pop_mode()

    def unwatched(self) -> AbstractContextManager[Any]:
        return _pop_mode_temporarily()


def _nothing_like(grad: torch.Tensor | None) -> torch.Tensor | None:
    """Zeros that take no memory."""
    if grad is None or type(grad) is not torch.Tensor or grad.layout is not torch.strided:
        return None
    with torch._C._DisableTorchDispatch():
        return grad.new_zeros(()).expand(grad.shape)


def _drop_gradient(leaf: torch.Tensor) -> None:
    leaf.grad = None
