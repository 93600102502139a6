"""Support for `gl.watch` in PyTorch."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradlab.backend.torch_bridge import on_one_stream, shares_memory
from gradlab.frameworks.events import in_private_run
from gradlab.frameworks.redirect import preceded, redirected
from gradlab.frameworks.torch import events, guard, shadow
from gradlab.frameworks.torch.figures import TorchFigures
from gradlab.frameworks.torch.sharding import TorchSharding, is_fsdp1
from gradlab.frameworks.torch.switches import uses_tf32
from gradlab.frameworks.training import Peers, optimized_weights

_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


class TorchLive(TorchSharding, TorchFigures):
    optimizer_type: type = torch.optim.Optimizer
    listening = staticmethod(events.audience.listening)
    op_recorder = staticmethod(events.OpMode)
    snapshot = staticmethod(guard.TorchSnapshot)

    def unwrapped(self, model: torch.nn.Module) -> torch.nn.Module:
        return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model

    def replicated(self, model: torch.nn.Module) -> torch.nn.Module | None:
        return model.module if isinstance(model, torch.nn.DataParallel) else None

    def call_attribute(self, module: torch.nn.Module) -> str:
        return "_call_impl" if module._compiled_call_impl is None else "_compiled_call_impl"

    def innermost(self, model: Any) -> torch.nn.Module:
        while isinstance(model, _PARALLEL) or _is_deepspeed(model) or "_orig_mod" in model._modules:
            model = model._modules["_orig_mod" if "_orig_mod" in model._modules else "module"]
        return model

    def is_redirected(self, module: torch.nn.Module) -> bool:
        # Lightning calls a distributed wrapper with `training_step` instead of `forward`.
        state = vars(module._fsdp_wrapped_module if is_fsdp1(module) else module)
        by_lightning = "_ForwardRedirection" in getattr(state.get("forward"), "__qualname__", "")
        return by_lightning or state.get("_is_replica", False)

    def steps_with_peers(self, model: torch.nn.Module) -> bool:
        return _is_deepspeed(model) or self.is_sharded(model)

    def peers(self) -> Peers | None:
        if not (_is_distributed() and torch.distributed.get_world_size() > 1):
            return None
        from gradlab.frameworks.torch.peers import TorchPeers

        return TorchPeers()

    def is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def stepping_optimizers(self, optimizer: Any) -> list[Any]:
        found, pending = [], [optimizer]
        for wrapper in pending:
            state = getattr(wrapper, "__dict__", {})
            found += [wrapper] * ("_optimizer_step_pre_hooks" in state)
            inner = (value for value in state.values() if hasattr(type(value), "zero_grad"))
            pending += [
                value
                for value in inner
                if hasattr(type(value), "step") and all(value is not other for other in pending)
            ]
        return found

    shadow_step = staticmethod(shadow.shadow_step)
    guard_step = staticmethod(guard.guard_step)

    def gradient_scales(self, optimizer: Any) -> tuple[float, float]:
        scale = shadow.loss_scale()
        return scale, scale if getattr(optimizer, "grad_scale", None) is None else 1.0

    def restore(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        if tensor.shape == value.shape:
            tensor.data.copy_(value)
        else:
            tensor.data = value

    def environment(self, model: torch.nn.Module) -> dict[str, str]:
        device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        found = {"torch": str(torch.__version__), "device": str(device), "training": str(model.training)}
        if device.type == "cuda":
            convolves = any(
                isinstance(module, torch.nn.modules.conv._ConvNd | torch.nn.RNNBase)
                for module in model.modules()
            )
            found |= {"gpu": torch.cuda.get_device_name(device), "tf32": str(uses_tf32(convolves))}
        if _is_distributed():
            group = torch.distributed
            found |= {"world_size": str(group.get_world_size()), "rank": str(group.get_rank())}
        return found

    def in_backward(self) -> bool:
        return torch._C._current_graph_task_id() != -1

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone()

    def on_gradient_tensor(
        self, tensor: torch.Tensor, receive: Callable[[torch.Tensor], object]
    ) -> list[Any]:
        def hand_over(grad: torch.Tensor | None) -> None:
            if grad is not None:
                receive(grad)

        handle = tensor.register_hook(hand_over)
        base, version = tensor._base, tensor._version
        if base is None or not base.requires_grad or base.numel() != tensor.numel():
            return [handle]
        # Changing a view in place rewrites its history and loses its hook. Its base still gets the gradient.
        counter, shape, stride = tensor.detach(), tensor.shape, tensor.stride()
        layout = base.stride()

        def from_base(grad: torch.Tensor | None) -> None:
            if grad is not None and counter._version != version:
                receive(grad.new_empty_strided(grad.shape, layout).copy_(grad).as_strided(shape, stride))

        return [handle, base.register_hook(from_base)]

    def shares_stream(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu or not shares_memory(tensor) or on_one_stream(tensor.get_device())

    @contextmanager
    def before_updates(
        self, step: Callable[[list[torch.Tensor]], None], zero_grad: Callable[[], None]
    ) -> Iterator[None]:
        def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or in_private_run():
                return None
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            if not callable(closure):
                return step(optimized_weights(optimizer))

            def followed() -> Any:  # backward runs inside the step
                loss = closure()
                step(optimized_weights(optimizer))
                return loss

            if len(args) > 1:
                return (args[0], followed, *args[2:]), kwargs
            return args, kwargs | {"closure": followed}

        resets = preceded(torch.nn.Module, "zero_grad", lambda _: zero_grad())
        resets |= preceded(torch.optim.Optimizer, "zero_grad", lambda _: zero_grad())
        with register_optimizer_step_pre_hook(before_step), redirected(resets):
            yield


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _is_deepspeed(model: torch.nn.Module) -> bool:
    return isinstance(model, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))
