"""PyTorch as a framework. Imported only when the user has imported PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import _pop_mode, _pop_mode_temporarily, _push_mode

from gradlab.backend.devices import Array, as_device, gpu_index
from gradlab.backend.dtypes import as_dtype, float64
from gradlab.backend.torch_bridge import (
    FLOAT8,
    array_of,
    is_wrapper,
    lazy_copy,
    outline_of,
    special_dtype,
    tensor_of,
    torch_dtype,
)
from gradlab.frameworks.protocols import Modes, OpHooks, TensorMeta, WeightOffload
from gradlab.frameworks.torch import draws, packed, switches
from gradlab.frameworks.torch.audit import AuditMode
from gradlab.frameworks.torch.backward import Activation, Bridge, gradients_of
from gradlab.frameworks.torch.devices import TorchDevices, backend_of
from gradlab.frameworks.torch.graph import TorchGraph, graph_nodes
from gradlab.frameworks.torch.modules import TorchModules
from gradlab.frameworks.torch.offload import ON_DISK, STORED, TorchOffload
from gradlab.frameworks.torch.ops import mode_for
from gradlab.frameworks.torch.training import TorchLive
from gradlab.frameworks.tree import leaves as leaves_of


class Torch(TorchDevices, TorchModules, TorchLive):
    name = "torch"
    version = str(torch.__version__)
    module_type: type = torch.nn.Module
    tensor_type: type = torch.Tensor
    draws_alike = False
    graph = TorchGraph

    def offload(self, model: torch.nn.Module, recomputes: bool) -> WeightOffload:
        return TorchOffload(model, recomputes)

    def is_on_disk(self, weight: torch.Tensor) -> bool:
        return ON_DISK in vars(weight)

    # Tensors

    def array(self, tensor: torch.Tensor) -> Array:
        return array_of(vars(tensor).get(STORED, tensor) if type(tensor) is torch.nn.Parameter else tensor)

    def unpacked(self, weight: torch.Tensor) -> tuple[Array, float] | None:
        values = packed.unpacked(weight) if is_wrapper(weight) else None
        return None if values is None else (array_of(values), packed.relative_step(weight))

    def why_unfit(self, tensor: torch.Tensor) -> str | None:
        if tensor.is_meta:
            return "a tensor on the meta device, which has no values. Give real data"
        if tensor.is_nested:
            return "a nested tensor. Pad it, and build the nested one inside the model"
        if tensor.layout is not torch.strided:
            return "a sparse tensor. Pass `.to_dense()`, and call `.to_sparse()` inside the model"
        return None if type(tensor) is torch.Tensor else f"a {type(tensor).__name__}"

    def why_empty(self, tensor: torch.Tensor) -> str | None:
        if torch.nn.parameter.is_lazy(tensor):
            return "it is a lazy module. Run the model once on a batch first."
        return "it is on the meta device. Load its weights first." if tensor.is_meta else None

    def host_parts(self, inputs: Any, alone: bool = False) -> list[torch.Tensor]:
        found = [inputs] if alone else leaves_of(inputs, PackedSequence).values()
        return [it.batch_sizes for it in found if isinstance(it, PackedSequence)]

    def outline(self, tensor: torch.Tensor) -> Array:
        return outline_of(
            torch.empty((), dtype=tensor.dtype).expand(tensor.shape) if is_wrapper(tensor) else tensor
        )

    def meta_of(self, tensor: torch.Tensor) -> TensorMeta:
        return TensorMeta(tensor.device, special_dtype(tensor), tensor.is_complex())

    def is_weight(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)

    def leaf(self, array: Array, requires_grad: bool, form: TensorMeta) -> torch.Tensor:
        return tensor_of(array, form.device, form.special).requires_grad_(requires_grad)

    def placed(
        self, tensor: torch.Tensor, device: str | None, dtype: np.dtype | None, share: bool = False
    ) -> torch.Tensor:
        with torch.inference_mode(False), torch.no_grad():
            if is_wrapper(tensor):
                return self._placed_wrapper(tensor, device, dtype)
            narrowest = tensor.dtype in FLOAT8 and not _is_widest(dtype)  # chosen by the model's author
            copy = self.convert(tensor, device, None if narrowest else dtype)
            if copy is tensor:
                copy = lazy_copy(tensor) if share and not tensor.is_inference() else tensor.detach().clone()
            if not self.is_weight(tensor):
                return copy
            weight = torch.nn.Parameter(copy, tensor.requires_grad)
        if type(weight) is torch.nn.Parameter:
            vars(weight).update(vars(tensor))
        return weight

    def _placed_wrapper(
        self, tensor: torch.Tensor, device: str | None, dtype: np.dtype | None
    ) -> torch.Tensor:
        if _is_widest(dtype) and (values := packed.unpacked(tensor)) is not None:
            return torch.nn.Parameter(self.convert(values, device, dtype), requires_grad=False)
        moved = self.convert(tensor, device, dtype) if self._must_move(tensor, device, dtype) else tensor
        try:
            return deepcopy(tensor) if moved is tensor else moved
        except Exception:  # a subclass that has no way to copy itself has none to write either
            return tensor

    def _must_move(self, tensor: torch.Tensor, device: str | None, dtype: np.dtype | None) -> bool:
        retyped = dtype is not None and tensor.is_floating_point() and tensor.dtype != torch_dtype(dtype)
        return retyped or (device is not None and as_device(tensor.device) != device)

    def writable(self, leaf: torch.Tensor, values: Array = None) -> torch.Tensor:
        return Activation.apply(leaf, values)

    def freeze(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    def overwrite(self, tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return tensor.copy_(value)

    def bridge(
        self, results: list[torch.Tensor], sources: list[torch.Tensor], grads: list[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        return Bridge.apply(grads, *results, *sources)

    def history(self, tensor: torch.Tensor) -> object:
        return tensor.grad_fn if tensor.requires_grad else self.version_of(tensor)

    def version_of(self, tensor: torch.Tensor) -> int:
        return 0 if tensor.is_inference() else tensor._version

    def convert(self, tensor: torch.Tensor, device: str | None, dtype: np.dtype | None) -> torch.Tensor:
        if tensor.is_complex() and _is_widest(dtype):
            return tensor.to(device=device).to(torch.complex128)
        if dtype is None or not tensor.is_floating_point():
            return tensor.to(device=device)
        if _is_widest(dtype):  # the device that it leaves may have no float64
            tensor = tensor.to(device=device)
        return tensor.to(dtype=torch_dtype(dtype)).to(device=device)

    def relocate(self, value: Any, device: str) -> Any:
        return torch.device(device) if isinstance(value, torch.device) else value

    # Gradients

    def gradients(
        self, outputs: Sequence[torch.Tensor], cotangents: Sequence[Array], leaves: Sequence[torch.Tensor]
    ) -> list[Array | None]:
        grads = gradients_of(outputs, cotangents, leaves)
        return [
            None if it is None else array_of(it if it.layout is torch.strided else it.to_dense())
            for it in grads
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
        with ExitStack() as hooks:
            for leaf in leaves:
                if isinstance(leaf, torch.nn.Parameter):
                    hooks.callback(leaf.register_hook(_nothing_like).remove)
                    hooks.callback(leaf.register_post_accumulate_grad_hook(_drop_gradient).remove)
            gradients_of(outputs, cotangents, leaves)

    def on_gradient(self, tensor: torch.Tensor, receive: Callable[[Array], None]) -> None:
        def hand_over(grad: torch.Tensor) -> None:
            if (array := array_of(grad)) is not None:
                receive(array)

        self.on_gradient_tensor(tensor, hand_over)

    def uses_only_library_rules(self, outputs: Sequence[torch.Tensor]) -> bool:
        custom = (node for node in graph_nodes(outputs) if isinstance(node, BackwardCFunction))
        return all(type(node).__name__ == "ActivationBackward" for node in custom)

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
        # Held here, since PyTorch 2.6 frees a mode that only its stack holds while popping it.
        mode = mode_for(hooks, switches.may_compile())
        _push_mode(mode)  # `with` would also set flags that every thread's compiler reads
        try:
            with AuditMode(hooks) if hooks.pure else nullcontext():
                yield
        finally:
            _pop_mode()

    def unwatched(self) -> AbstractContextManager[Any]:
        return _pop_mode_temporarily()


def _is_widest(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype == float64  # to NumPy, None is float64 too


def _nothing_like(grad: torch.Tensor | None) -> torch.Tensor | None:
    """Zeros that take no memory."""
    if grad is None or type(grad) is not torch.Tensor or grad.layout is not torch.strided:
        return None
    with torch._C._DisableTorchDispatch():
        return grad.new_zeros(()).expand(grad.shape)


def _drop_gradient(leaf: torch.Tensor) -> None:
    leaf.grad = None
