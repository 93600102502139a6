"""Classify and copy PyTorch modules."""

import copy
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch

from gradlab.frameworks.intercept import Tap
from gradlab.frameworks.modules import ITSELF, entries, function_name, is_from, plain_attributes, walk
from gradlab.frameworks.torch import dispatched, quantized
from gradlab.frameworks.torch.switches import GLOBAL_HOOKS
from gradlab.trace.call import Refusal

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TABLES = ("_parameters", "_buffers")


class Lambda(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self)["function"] = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["function"](*args, **kwargs)


def _is_script(module: Any) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def _is_from_pytorch(code: Any) -> bool:
    return is_from("torch.nn", code) or is_from("torch._C", code)


def _uncached(compiler: Any) -> Any:
    """The compiler with `fallback_random`. Graphs are cached by options, so it reuses none of the user's."""
    frames = sys.modules["torch._dynamo.eval_frame"]
    backend = getattr(frames, "innermost_backend", frames.innermost_fn)(compiler.callback)
    if not isinstance(backend, torch._TorchCompileInductorWrapper):
        return compiler
    options = backend.config | {"fallback_random": True}
    compiled: Any = torch.compile(torch.nn.Identity(), options=options, dynamic=backend.dynamic)
    return compiled.dynamo_ctx


class TorchModules:
    def as_module(self, function: Callable[..., Any]) -> torch.nn.Module:
        return Lambda(function)

    def kind(self, module: Any) -> str:
        if _is_script(module):
            return f"scripted {module.original_name}"
        eager = module._modules.get("_orig_mod", module)
        kind = function_name(eager.function) if isinstance(eager, Lambda) else type(eager).__name__
        return f"compiled {kind}" if self.is_compiled(module) else kind

    def is_builtin(self, module: torch.nn.Module) -> bool:
        if self.is_opaque(module) or not (type(module) is Lambda or _is_from_pytorch(type(module))):
            return False
        hooks = [hook for table in _HOOKS for hook in vars(module)[table].values()]  # spectral_norm is one
        return all(map(_is_from_pytorch, [*hooks, *filter(callable, plain_attributes(module).values())]))

    def has_hooks(self, module: torch.nn.Module) -> bool:
        return any(
            not _is_from_pytorch(hook) for table in _HOOKS[:2] for hook in vars(module)[table].values()
        )

    def without_backward_hooks(self, module: torch.nn.Module) -> dict[str, Any]:
        return {table: {} for table in _HOOKS[2:] if vars(module)[table]}

    def is_compiled(self, module: Any) -> bool:
        inner = module._modules.get(ITSELF) if type(module) is Lambda else None
        compiled = "_orig_mod" in module._modules or module._compiled_call_impl is not None
        return compiled or (inner is not None and self.is_compiled(inner))

    def is_opaque(self, module: torch.nn.Module) -> bool:
        return _is_script(module) or self.is_compiled(module)

    def is_tracing(self) -> bool:
        return (
            torch.compiler.is_dynamo_compiling()
            or torch._C._is_tracing()
            or torch._C._functorch.maybe_current_level() is not None
            or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        )

    # Copying

    def needs_adapting(self, module: torch.nn.Module) -> bool:
        return dispatched.is_dispatched(module) or quantized.is_layer(module)

    def adapt(self, copy: torch.nn.Module) -> None:
        dispatched.remove_hooks(copy)
        for _, module in walk(copy):
            if quantized.is_layer(module):
                quantized.adapt(module)

    def is_shared(self, value: Any) -> bool:
        kind = type(value)
        machinery = kind.__module__.startswith(("torch._dynamo", "torch._inductor", "torch._ops"))
        return kind in (torch.dtype, torch.device) or (machinery and not issubclass(kind, torch.nn.Module))

    def eager_function(self, function: Any) -> Any:
        marks = vars(function)
        return None if marks.get("_torchdynamo_disable") else marks.get("_torchdynamo_orig_callable")

    def state_of(self, module: Any) -> dict[str, Any]:
        if _is_script(module):  # PyTorch copies the rest
            return {
                f"{name} {table} {key}": tensor
                for name, part in walk(module)
                for table in _TABLES
                for key, tensor in entries(getattr(part, table))
            }
        # Compiled functions are bound to the original. Lightning's trainer holds the whole data set.
        left_out = {"_compiled_call_impl", *["forward"] * ("_orig_mod" in module._modules)}
        state = {key: value for key, value in vars(module).items() if key not in left_out}
        return state | ({"_trainer": None} if "_trainer" in state else {})

    def shell_of(self, module: Any) -> Any:
        if not _is_script(module):
            return object.__new__(type(module))
        with torch.no_grad():
            return copy.deepcopy(module)

    def set_state(self, shell: Any, state: dict[str, Any]) -> None:
        if not _is_script(shell):
            vars(shell).update(state)
            if "_orig_mod" in state["_modules"]:
                shell._initialize()  # torch.compile's wrapper compiles its child anew
            return
        parts = dict(walk(shell))
        for path, tensor in state.items():
            name, table, key = path.split(" ")
            getattr(parts[name], table)[key] = tensor

    def compile_like(self, copy: Any, original: Any, runs: bool, afresh: bool) -> None:
        if afresh and "_orig_mod" in copy._modules:
            copy.dynamo_ctx = _uncached(copy.dynamo_ctx)
            copy._initialize()
        if original._compiled_call_impl is None:
            return
        call: Any = original._compiled_call_impl
        call = call.earlier if isinstance(call, Tap) else call
        # Only the compiled function's closure knows the options that `compile()` was given.
        compiler = (
            call.compiler if isinstance(call, _Compiled) else inspect.getclosurevars(call).nonlocals["self"]
        )
        copy._compiled_call_impl = _Compiled(weakref.ref(copy), compiler)
        if runs:
            copy._call_impl = (_uncached(compiler) if afresh else compiler)(copy._call_impl)

    @contextmanager
    def refusing_others(self, ours: set[int], model: torch.nn.Module) -> Iterator[None]:
        if any(self.is_compiled(module) for _, module in walk(model)):  # the compiler would trace the hook
            yield
            return
        thread, made = threading.get_ident(), set()

        def refuse(module: torch.nn.Module, args: object) -> None:
            if torch.compiler.is_compiling() or id(module) in ours or threading.get_ident() != thread:
                return
            if id(module) not in made and any(entries(getattr(module, table)) for table in _TABLES):
                raise Refusal.of(type(module).__name__)

        def note(module: torch.nn.Module, name: str, tensor: object) -> None:
            made.add(id(module))  # a layer that is built during forward is not the user's

        try:
            for table, hook in zip(GLOBAL_HOOKS, (refuse, note, note), strict=True):
                table["gradlab"] = hook
            yield
        finally:
            for table in GLOBAL_HOOKS:
                table.pop("gradlab", None)


@dataclass(frozen=True)
class _Compiled:
    """Replaces `_compiled_call_impl`, which would bypass the interception in `_call_impl`."""

    module: weakref.ref[Any]
    compiler: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return cast(Any, self.module())._call_impl(*args, **kwargs)
