"""Listen to the module calls, ops, backward passes and optimizer steps of gradlab's own core."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from gradlab import nn
from gradlab.autograd import Function, Tensor
from gradlab.frameworks.events import Audience, OpListener, replaced
from gradlab.optim.optimizer import Optimizer

_recorders: list["NativeOpRecorder"] = []


def _install(stack: ExitStack) -> None:
    stack.enter_context(replaced(nn.Module, "__call__", _calling))
    stack.enter_context(replaced(Function, "apply", _applying))
    stack.enter_context(replaced(Tensor, "backward", _running_backward))
    stack.enter_context(replaced(Optimizer, "step", _stepping))


audience = Audience(_install)


def _calling(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not audience.is_waiting():
            return original(self, *args, **kwargs)
        return audience.call(partial(original, self), self, args, kwargs)

    return call


def _applying(original: Any) -> Any:
    def apply(cls: type[Function], /, *args: Any, **kwargs: Any) -> Any:
        if not _recorders:
            return original.__func__(cls, *args, **kwargs)
        recorder = _recorders.pop()  # as PyTorch does with a mode, so that the next recorder sees the op too
        try:
            return recorder.listener(cls.apply, args, kwargs)
        finally:
            _recorders.append(recorder)

    return classmethod(apply)


def _running_backward(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def backward(self: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        roots = [self] * self.requires_grad
        return audience.backward(partial(original, self, *args, **kwargs), roots, retains=True)

    return backward


def _stepping(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def step(self: Optimizer) -> None:
        for listener in audience.present():
            listener.begin_step(self, False)
        original(self)
        for listener in audience.present():
            listener.end_step(self)

    return step


class NativeOpRecorder:
    def __init__(self, listener: OpListener) -> None:
        self.listener = listener

    def start(self) -> None:
        if self not in _recorders:
            _recorders.append(self)

    def stop(self) -> None:
        if self in _recorders:
            _recorders.remove(self)
