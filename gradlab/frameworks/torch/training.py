"""What watching a live training loop asks of PyTorch."""

import itertools
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradlab.backend.torch_bridge import on_one_stream, shares_memory
from gradlab.frameworks.redirect import preceded, redirected
from gradlab.frameworks.torch import guard, shadow
from gradlab.frameworks.torch.sharding import TorchSharding, local
from gradlab.frameworks.torch.switches import uses_tf32
from gradlab.frameworks.training import Reading, optimized_weights

_form = attrgetter("shape", "dtype")


class _Copies(list[torch.Tensor]):
    """Room for copies of some tensors. It is sorted out once, since the GPU waits while it is filled."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__(map(torch.empty_like, tensors))
        self.forms = list(map(_form, tensors))
        self._groups: dict[Any, tuple[list[torch.Tensor], list[int]]] = {}
        for position, copy in enumerate(self):
            copies, positions = self._groups.setdefault((copy.dtype, copy.device), ([], []))
            copies.append(copy)
            positions.append(position)

    def fill(self, tensors: list[torch.Tensor]) -> None:
        with torch.no_grad():
            for copies, positions in self._groups.values():  # one launch for each
                torch._foreach_copy_(copies, [tensors[position] for position in positions])


class TorchLive(TorchSharding):
    def unwrapped(self, model: torch.nn.Module) -> torch.nn.Module:
        return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model

    def replicated(self, model: torch.nn.Module) -> torch.nn.Module | None:
        return model.module if isinstance(model, torch.nn.DataParallel) else None

    def call_attribute(self, module: torch.nn.Module) -> str:
        return "_call_impl" if module._compiled_call_impl is None else "_compiled_call_impl"

    def is_compiling(self) -> bool:
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        return "compile_wrapper" in callers

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compiler.disable(function)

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
        if self.is_distributed:
            group = torch.distributed
            found |= {"world_size": str(group.get_world_size()), "rank": str(group.get_rank())}
        return found

    def in_backward(self) -> bool:
        return torch._C._current_graph_task_id() != -1

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone()

    def copies(
        self, tensors: list[torch.Tensor], into: list[torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
        if not (isinstance(into, _Copies) and into.forms == list(map(_form, tensors))):
            into = _Copies(tensors)
        into.fill(tensors)
        return into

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

    def peak(self, tensor: torch.Tensor) -> torch.Tensor:
        return local(tensor.detach()).amax()

    @torch.no_grad()
    def norm(self, grads: list[torch.Tensor]) -> torch.Tensor:
        dense = [grad._values() if grad.is_sparse else local(grad) for grad in grads] or [torch.zeros(())]
        wide = torch.float64 if torch.float64 in {grad.dtype for grad in dense} else torch.float32
        norms = torch._foreach_norm(dense, 2, wide)
        if len(set(map(torch.Tensor.get_device, dense))) > 1:
            norms = tuple(norm.to(norms[0].device) for norm in norms)
        return torch.stack(norms).double().norm()

    def peak_and_norm(self, values: list[torch.Tensor], norm: torch.Tensor) -> Reading:
        # A mask of −inf in an output is normal; a loss of −inf shows in the gradients.
        figures = [norm, *(self.peak(value) for value in values if value.numel())]
        stacked = torch.stack([figure.to(norm.device, torch.float64) for figure in figures])
        on_host = stacked.to("cpu", non_blocking=stacked.is_cuda)
        arrival = torch.cuda.current_stream(stacked.device).record_event() if stacked.is_cuda else None

        def read() -> tuple[float, float]:
            if arrival:
                arrival.synchronize()
            norm, *peaks = on_host.tolist()
            return max((math.inf if math.isnan(peak) else peak for peak in peaks), default=0.0), norm

        return Reading(read, stacked)

    @property
    def keeps_own_gradients(self) -> bool:
        return not self.is_distributed

    @property
    def is_distributed(self) -> bool:
        return torch.distributed.is_available() and torch.distributed.is_initialized()

    def after_backward(self, hook: Callable[[], None]) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(hook)

    def before_step(self, optimizer: Any, hook: Callable[[bool, bool], None]) -> Callable[[], None]:
        def before(it: Any, args: Any, kwargs: Any) -> Any:
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            calls = itertools.count()

            def check() -> None:
                # A gradient scaler calls a fused optimizer even for a step that it skips.
                hook(bool(getattr(it, "found_inf", False)), next(calls) > 0)

            def checked() -> Any:
                loss = closure()
                check()
                return loss

            return check() if closure is None else (args[:1], kwargs | {"closure": checked})

        return optimizer.register_step_pre_hook(before).remove

    @contextmanager
    def before_updates(
        self, step: Callable[[list[torch.Tensor]], None], zero_grad: Callable[[], None]
    ) -> Iterator[None]:
        def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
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

    def after_step(self, optimizer: Any, hook: Callable[[], None]) -> Callable[[], None]:
        return optimizer.register_step_post_hook(lambda *_: hook()).remove

    def share(self, number: int, device: str) -> tuple[list[int], int]:
        group = torch.distributed
        if self.keeps_own_gradients:
            return [number], 0
        numbers = torch.zeros(group.get_world_size(), dtype=torch.int32, device=device)
        numbers[group.get_rank()] = number
        group.all_reduce(numbers)
        return numbers.tolist(), group.get_rank()
