"""Listen to PyTorch's module calls, backward passes and optimizer steps, without affecting compiled code."""

import itertools
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling
from torch.optim import optimizer as optimizers
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from gradlab.frameworks.events import Audience, OpListener, in_private_run, replaced

_STEP = "profile_hook_step.<locals>.wrapper"  # PyTorch wraps every optimizer's step in this


def _install(stack: ExitStack) -> None:
    _hide_from_compiler(OpMode.__torch_function__)
    for owner, name, wrap in (
        (torch.nn.Module, "__call__", _calling),
        (torch.Tensor, "backward", _ending_forward),
        (torch.autograd, "backward", _running_backward),
        (torch.amp.GradScaler, "scale", _scaling),
        (torch.amp.GradScaler, "step", _stepping_or_skipping),
        (torch.nn.utils.clip_grad, "_clip_grads_with_norm_", _clipping),
    ):
        stack.enter_context(replaced(owner, name, wrap))
    stack.callback(_steps.close)
    stack.enter_context(optimizers.register_optimizer_step_pre_hook(torch.compiler.disable(_steps.before)))
    stack.enter_context(optimizers.register_optimizer_step_post_hook(torch.compiler.disable(_steps.after)))


audience = Audience(_install)


def _hide_from_compiler(function: Any) -> Any:
    """Its own frame is not compiled, but those that it calls still are."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


# The wrappers are cached, because compiled code checks a function's identity.


@cache
def _calling(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not audience.is_waiting() or get_eval_frame_callback() is not None:
            return original(self, *args, **kwargs)
        return audience.call(partial(original, self), self, args, kwargs)

    _hide_from_compiler(Audience.is_waiting)
    return _hide_from_compiler(call)


@cache
def _ending_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        for listener in audience.present():
            listener.before_backward()
        return original(*args, **kwargs)

    return torch.compiler.disable(backward)


@cache
def _running_backward(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(("grad_tensors", "retain_graph", "create_graph"), args, strict=False)) | kwargs
        given = tensors if isinstance(tensors, list | tuple) else [tensors]
        roots = [root for root in given if isinstance(root, torch.Tensor) and root.requires_grad]
        retains = bool(options.get("retain_graph") or options.get("create_graph"))
        return audience.backward(partial(original, tensors, *args, **kwargs), roots, retains)

    return torch.compiler.disable(backward)


@cache
def _scaling(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def scale(self: Any, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if not is_dynamo_compiling() and isinstance(scaled, torch.Tensor) and scaled is not outputs:
            for listener in audience.present():
                listener.on_scale(outputs, scaled, self._scale.clone())
        return scaled

    return scale


@cache
def _stepping_or_skipping(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        before, result = _steps.count, original(self, optimizer, *args, **kwargs)
        for listener in audience.present() if _steps.count == before else ():
            listener.on_skip(optimizer)
        return result

    return torch.compiler.disable(step)


@cache
def _clipping(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def clip(parameters: Any, max_norm: float, total_norm: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and type(total_norm) is torch.Tensor:
            for listener in audience.present():
                listener.on_clip(total_norm)
        return original(parameters, max_norm, total_norm, *args, **kwargs)

    return clip


def _step_frames() -> list[int]:
    """The ids of the optimizers' steps that are running, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [id(frame) for frame in frames if frame.f_code.co_qualname.endswith(_STEP)]


class _Steps:
    """PyTorch's global optimizer hooks. A step nested in another, as in a wrapper, is reported once."""

    def __init__(self) -> None:
        self.count = 0
        self._open: tuple[int, int] | None = None  # the optimizer's id, and its frame's
        self._last_hooks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def close(self) -> None:
        self._open = None
        while self._last_hooks:
            self._last_hooks.popitem()[1].remove()

    def before(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if in_private_run():
            return None
        if not (hooks := optimizer._optimizer_step_pre_hooks):
            return self._after_hooks(optimizer, args, kwargs)
        if optimizer not in self._last_hooks:  # the user's hooks run after this one, and may change gradients
            self._last_hooks[optimizer] = optimizer.register_step_pre_hook(self._after_hooks)
        hooks.move_to_end(self._last_hooks[optimizer].id)
        return None

    def _after_hooks(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        frames = _step_frames() or [0]
        if self._open and self._open[1] in frames[1:]:
            return None
        self._open, calls = None, itertools.count()

        def begin() -> None:
            # A gradient scaler calls a fused optimizer even for a step that it skips.
            if bool(getattr(optimizer, "found_inf", False)):
                return
            self.count += 1
            # A wrapper that has no gradients has not yet copied them to its master weights.
            if any(w.grad is not None for group in optimizer.param_groups for w in group["params"]):
                self._open = id(optimizer), frames[0]
            again = next(calls) > 0
            for listener in audience.present():
                listener.begin_step(optimizer, again)

        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return begin()

        @wraps(closure)
        def followed(*given: Any, **options: Any) -> Any:  # backward runs inside the step
            loss = closure(*given, **options)
            begin()
            return loss

        return (
            ((args[0], followed, *args[2:]), kwargs) if args[1:] else (args, kwargs | {"closure": followed})
        )

    def after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if in_private_run() or (self._open and self._open[1] in _step_frames()[1:]):
            return
        self._open = None
        for listener in audience.present():
            listener.end_step(optimizer)


_steps = _Steps()


class OpMode(TorchFunctionMode):
    """Observes the ops between the model's forward pass and backward.

    Its lifetime does not nest with the user's `with` blocks, so it stays below their modes on the stack.
    """

    def __init__(self, listener: OpListener) -> None:
        super().__init__()
        self._listener, self._is_on, self._is_pushed = listener, False, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or not self._is_on or get_eval_frame_callback() is not None:
            return func(*args, **(kwargs or {}))
        return self._listener(func, args, kwargs or {})

    def start(self) -> None:
        self._is_on = True
        if not self._is_pushed:
            modes = _pop_modes()
            # The default device's mode must be the lowest on the stack.
            modes.insert(int(bool(modes) and isinstance(modes[0], DeviceContext)), self)
            _push_modes(modes)
            self._is_pushed = True

    def stop(self) -> None:
        self._is_on = False
        if self._is_pushed:
            modes = _pop_modes()
            self._is_pushed = self not in modes  # it is off the stack while it handles an op
            _push_modes([mode for mode in modes if mode is not self])


def _pop_modes() -> list[Any]:
    return [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]


def _push_modes(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
