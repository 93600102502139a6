"""Record a Flax model, NNX or linen. Values come out by callbacks, so it works under `jit` and `grad` too."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import flax
import jax
import numpy as np
from flax import linen, nnx

from gradlab.frameworks.tree import leaves, map_leaves, named_arguments
from gradlab.trace import Recording, Value
from gradlab.trace.recording import CallStack
from gradlab.trace.summaries import summarised


def _dotted(path: Any) -> str:
    return ".".join(str(getattr(part, "key", part)) for part in path)


class FlaxRecorder:
    def __init__(self, recording: Recording, whole: bool) -> None:
        self._recording, self._whole, self._stack, self._looking = (
            recording,
            whole,
            CallStack(recording),
            True,
        )
        self._known: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._names: dict[int, str] = {}

    @contextmanager
    def attached(self, model: Any) -> Iterator[None]:
        recording, device = self._recording, jax.devices()[0]
        recording.model = type(model).__name__
        recording.environment = {"jax": jax.__version__, "flax": flax.__version__, "device": device.platform}
        recording.environment["tf32"] = str(
            device.platform == "gpu" and not jax.config.values["jax_default_matmul_precision"]
        )
        with ExitStack() as hooks:
            hooks.callback(self._finish)
            if isinstance(model, linen.Module):
                hooks.enter_context(linen.intercept_methods(self._around_linen))
            else:
                self._note_weights(nnx.state(model, nnx.Param).to_pure_dict())
                kinds = {
                    type(it) for _, it in nnx.iter_graph(model) if isinstance(it, nnx.Module) and callable(it)
                }
                # `nnx.grad` and `nnx.jit` run new objects, so it is the classes that are tapped.
                for kind in {next(it for it in kind.__mro__ if "__call__" in vars(it)) for kind in kinds}:
                    hooks.callback(setattr, kind, "__call__", call := vars(kind)["__call__"])
                    kind.__call__ = self._tapped(call)  # type: ignore[method-assign]
            yield

    def _finish(self) -> None:
        jax.effects_barrier()
        self._looking = False
        for call in self._recording.calls:  # traced, but never run
            call.inputs, call.outputs = (
                {name: n for name, n in it.items() if n in self._recording.arrays}
                for it in (call.inputs, call.outputs)
            )

    def _note_weights(self, tree: Any) -> None:
        for path, weight in jax.tree.leaves_with_path(tree):
            jax.debug.callback(partial(self._keep_weight, _dotted(path)), weight)

    def _keep_weight(self, name: str, array: Any) -> None:
        if self._looking and name not in self._recording.weights:
            self._recording.weights[name] = self._recording.add(
                *summarised(np.asarray(array), self._whole, None)
            )

    def _tapped(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(call)
        def tapped(module: Any, *args: Any, **kwargs: Any) -> Any:
            if self._stack.is_empty:
                self._names = {id(it): _dotted(path) for path, it in nnx.iter_graph(module)}
            if (name := self._names.get(id(module))) is None:
                return call(module, *args, **kwargs)
            return self._around(name, module, partial(call, module), args, kwargs)

        return tapped

    def _around_linen(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name != "__call__" or module.is_initializing():
            return call(*args, **kwargs)
        if self._stack.is_empty:
            self._note_weights(module.variables.get("params", {}))
        return self._around(_dotted(module.path), module, call, args, kwargs)

    def _around(self, name: str, module: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._stack.call(name, type(module).__name__) as recorded:
            args, kwargs = self._seen((args, kwargs))
            recorded.inputs = self._numbers(leaves(named_arguments(args, kwargs), jax.Array, objects=False))
            result = self._seen(call(*args, **kwargs))
            recorded.outputs = self._numbers(leaves(result, jax.Array, "output", objects=False))
        return result

    def _numbers(self, arrays: dict[str, Any]) -> dict[str, int]:
        return {name: self._known[id(array)][1] for name, array in arrays.items() if id(array) in self._known}

    def _seen(self, tree: Any) -> Any:
        return map_leaves(tree, jax.Array, lambda _, it: self._see(it), objects=False)

    def _see(self, array: Any) -> Any:
        known = self._known.get(id(array))
        if (known and known[0]() is array) or not jax.numpy.issubdtype(array.dtype, jax.numpy.number):
            return array
        number = len(self._recording.values)
        self._recording.values.append(Value(tuple(array.shape), array.dtype.name))
        jax.debug.callback(partial(self._keep, number), array)
        if isinstance(array, jax.core.Tracer) and jax.numpy.issubdtype(array.dtype, jax.numpy.floating):
            array = self._gradient_tap(number)(array)
        self._known[id(array)] = weakref.ref(array), number
        return array

    def _gradient_tap(self, number: int) -> Any:
        def backward(_: None, gradient: Any) -> tuple[Any]:
            jax.debug.callback(partial(self._keep_gradient, number), gradient)
            return (gradient,)

        tap = jax.custom_vjp(lambda x: x)
        tap.defvjp(lambda x: (x, None), backward)
        return tap

    def _keep(self, number: int, array: Any) -> None:
        recording = self._recording
        if self._looking and number not in recording.arrays:
            recording.values[number], recording.arrays[number] = summarised(
                np.asarray(array), self._whole, -1
            )

    def _keep_gradient(self, number: int, array: Any) -> None:
        if self._looking and number not in self._recording.gradients:
            self._recording.gradients[number] = self._recording.add(
                *summarised(np.asarray(array), self._whole, -1)
            )
