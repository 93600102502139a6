"""PyTorch's modes and switches. A process-wide switch is changed for this thread only, where possible."""

import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.modules import module as registry

_backends: Any = torch.backends
_TRACED_OPS = ("torch._higher_order_ops", "torch.nn.attention.flex_attention")
GLOBAL_HOOKS: list[Any] = [
    registry._global_forward_pre_hooks,
    registry._global_parameter_registration_hooks,
    registry._global_buffer_registration_hooks,
]


class _EagerInThisThread:
    """Replaces the compiler's process-wide stance, so that only this thread runs eagerly."""

    def __init__(self, stance: Any) -> None:
        self.others, self._thread = stance, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        if name != "stance" or threading.get_ident() != self._thread:
            return getattr(self.others, name)
        # `torch.cond` and its like need the compiler's tracer.
        frame: Any = sys._getframe()
        for _ in range(6):  # a plain loop, because PyTorch 2.6 would try to compile a generator's frame
            if frame.f_globals.get("__name__", "").startswith(_TRACED_OPS):
                return self.others.stance
            frame = frame.f_back or frame
        return "force_eager"


def _compiler() -> Any:
    return sys.modules.get("torch._dynamo.eval_frame")


def may_compile() -> bool:
    return _compiler() is not None and not isinstance(_compiler()._stance, _EagerInThisThread)


@contextmanager
def eagerly() -> Iterator[None]:
    if (compiler := _compiler()) is None:
        yield
        return
    compiler.skip_code(_EagerInThisThread.__getattr__.__code__)
    stance = compiler._stance = _EagerInThisThread(compiler._stance)
    try:
        yield
    finally:
        if compiler._stance is stance:
            compiler._stance = stance.others


def drawing_as_eager() -> AbstractContextManager[Any]:
    """Make Inductor call PyTorch's random ops. A replay could not repeat Inductor's own random numbers."""
    settings: Any = sys.modules.get("torch._inductor.config")
    return settings.patch(fallback_random=True) if settings else nullcontext()


def _tf32_switches() -> list[Any]:
    if not hasattr(_backends, "fp32_precision"):
        return []
    cudnn = _backends.cudnn
    return [_backends.cuda.matmul, _backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]


def uses_tf32(convolves: bool) -> bool:
    if not (switches := _tf32_switches()):
        return _backends.cuda.matmul.allow_tf32 or (convolves and _backends.cudnn.allow_tf32)
    return any(switch.fp32_precision == "tf32" for switch in (switches if convolves else switches[:1]))


def _tf32_restorer() -> tuple[Callable[[], None], bool]:
    """A function that restores the TF32 settings, and whether the legacy switches are in use.

    PyTorch refuses to read the legacy switches once they disagree with the newer ones.
    """
    newer = [(switch, switch.fp32_precision) for switch in _tf32_switches()]
    try:
        older = torch.get_float32_matmul_precision(), torch._C._get_cudnn_allow_tf32()
    except RuntimeError:
        older = None

    def restore() -> None:
        if older:
            torch.set_float32_matmul_precision(older[0])
            torch._C._set_cudnn_allow_tf32(older[1])
        for switch, precision in newer:
            switch.fp32_precision = precision

    return restore, older is not None


@contextmanager
def using_tf32(enabled: bool) -> Iterator[None]:
    restore, older = _tf32_restorer()
    try:
        if older:
            torch._C._set_cublas_allow_tf32(enabled)
            torch._C._set_cudnn_allow_tf32(enabled)
        for switch in _tf32_switches():
            if switch is not _backends.mkldnn.matmul:
                switch.fp32_precision = "tf32" if enabled else "ieee"
        yield
    finally:
        restore()


@contextmanager
def guarding_switches() -> Iterator[None]:
    """Restore every switch after Ctrl-C, which can arrive just before the `try` that would reset it."""
    dispatch, function = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    restorers: list[Callable[[], object]] = [
        _tf32_restorer()[0],
        partial(torch._C._set_grad_enabled, torch.is_grad_enabled()),
        partial(torch._C._set_multithreading_enabled, torch._C._is_multithreading_enabled()),
        partial(torch._C._set_graph_executor_optimize, torch._C._get_graph_executor_optimize()),
        *(partial(table.pop, "gradlab", None) for table in GLOBAL_HOOKS),
    ]
    for kind in ("cpu", "cuda", "mps", "xpu"):
        restorers.append(partial(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind)))
        restorers.append(partial(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind)))
    try:
        yield
    except KeyboardInterrupt as interrupt:
        # Close interrupted context managers now, not at some later garbage collection.
        traceback.clear_frames(interrupt.__traceback__)
        gc.collect()
        while torch._C._len_torch_dispatch_stack() > dispatch:
            torch._C._pop_torch_dispatch_stack(None)
        while torch._C._len_torch_function_stack() > function:
            torch._C._pop_torch_function_stack()
        while isinstance(getattr(_compiler(), "_stance", None), _EagerInThisThread):
            _compiler()._stance = _compiler()._stance.others
        for restore in restorers:
            restore()
        raise
