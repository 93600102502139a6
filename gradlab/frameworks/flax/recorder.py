"""Follow a Flax model's calls. Values come out by callbacks, so it works under `jit` and `grad` too."""

import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import flax
import jax
import numpy as np
from flax import linen, nnx

from gradlab.frameworks.flax.identity import Origin, attributes_of, definition, dotted, parts_of, weights_of
from gradlab.frameworks.flax.primitives import send, tap
from gradlab.frameworks.flax.traced import Result, Results, TracedCall, Unroller
from gradlab.frameworks.settings import Settings, of_arguments
from gradlab.frameworks.tree import leaves, map_leaves, named_arguments
from gradlab.trace import Recording, Value
from gradlab.trace.summaries import summarised

# While an NNX model runs, each layer holds its name, which an inner `remat` or `scan` copies with it.
# The serial number is new each time, so that no cached trace is reused.
_MARK = "_gradlab_layer"
_serials = itertools.count()


class FlaxRecorder:
    def __init__(self, recording: Recording, whole: bool) -> None:
        self._recording, self._whole, self._looking = recording, whole, True
        self._settings = Settings()
        self._known: dict[int, tuple[weakref.ref[Any], Results]] = {}
        self._gradients: list[tuple[Result, tuple[Value, np.ndarray]]] = []
        self._outermost: list[TracedCall] = []
        self._open: list[TracedCall] = []
        self._origins: dict[int, Origin] = {}  # of NNX's outermost calls, by their ids
        self._root_path: tuple[str, ...] | None = None  # of the linen model, while it runs

    @contextmanager
    def attached(self, model: Any) -> Iterator[None]:
        recording, device = self._recording, jax.devices()[0]
        recording.model = type(model).__name__
        recording.environment = {"jax": jax.__version__, "flax": flax.__version__, "device": device.platform}
        recording.environment["tf32"] = str(
            device.platform == "gpu" and not jax.config.values["jax_default_matmul_precision"]
        )
        with ExitStack() as hooks:
            hooks.callback(setattr, self, "_looking", False)
            if isinstance(model, linen.Module):
                hooks.enter_context(linen.intercept_methods(partial(self._around_linen, definition(model))))
            else:
                self._note_weights(weights_of(model))
                kinds = {type(part) for part in parts_of(model).values() if callable(part)}
                # `nnx.grad` and `nnx.jit` run new objects, so the classes are intercepted, not the instances.
                for kind in {
                    next(base for base in kind.__mro__ if "__call__" in vars(base)) for kind in kinds
                }:
                    hooks.callback(setattr, kind, "__call__", call := vars(kind)["__call__"])
                    kind.__call__ = self._tapped(model, call)  # type: ignore[method-assign]
            yield
            jax.effects_barrier()
        self._publish()

    def _publish(self) -> None:
        # A copy with other settings counts as the model only if the model itself did not run.
        exact = any(origin.name(None, True) is not None for origin in self._origins.values())

        def prefix_of(call: TracedCall, run: int) -> str | None:
            return self._origins[id(call)].name(run, exact) if id(call) in self._origins else ""

        unroller = Unroller(self._recording)
        unroller.add(self._outermost, prefix_of)
        for result, gradient in self._gradients:
            if result in unroller.numbers:
                self._recording.gradients[unroller.numbers[result]] = self._recording.add(*gradient)

    def _note_weights(self, weights: dict[str, Any]) -> None:
        for name, weight in weights.items():
            send(weight, partial(self._keep_weight, name))

    def _keep_weight(self, name: str, array: Any) -> None:
        if self._looking and name not in self._recording.weights:
            self._recording.weights[name] = self._recording.add(
                *summarised(np.asarray(array), self._whole, None)
            )

    def _tapped(self, model: nnx.Module, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def tapped(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = types.MethodType(function, module)
            if self._open and (mark := vars(module).get(_MARK)):
                return self._around(mark.partition(":")[2], module, call, args, kwargs)
            if self._open or not (origin := Origin(module, parts_of(model))).is_possible:
                return call(*args, **kwargs)
            with _marked(module):
                result = self._around("", module, call, args, kwargs)
            self._origins[id(self._outermost[-1])] = origin
            return result

        return tapped

    def _around_linen(
        self, wanted: Any, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
    ) -> Any:
        module, method = context.module, context.method_name
        if method == "setup" or module.scope is None or module.is_initializing():
            return call(*args, **kwargs)
        with ExitStack() as cleanup:
            if self._root_path is None and type(module) is wanted[0] and definition(module) == wanted:
                self._root_path = module.path
                cleanup.callback(setattr, self, "_root_path", None)
                weights = jax.tree.leaves_with_path(module.variables.get("params", {}))
                self._note_weights({dotted(path): weight for path, weight in weights})
            if self._root_path is None or method != "__call__":
                return call(*args, **kwargs)
            return self._around(dotted(module.path[len(self._root_path) :]), module, call, args, kwargs)

    def _around(self, name: str, module: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        settings = of_arguments(module.__call__, args, kwargs) | self._settings.of_layer(
            name, attributes_of(module)
        )
        traced = TracedCall(name, type(module).__name__, settings)
        self._open.append(traced)
        try:
            args, kwargs = self._seen((args, kwargs))
            traced.inputs = self._results(leaves(named_arguments(args, kwargs), jax.Array, objects=False))
            is_model = len(self._open) == 1  # whose outputs count even inside objects
            result = self._seen(call(*args, **kwargs), objects=is_model)
            traced.outputs = self._results(leaves(result, jax.Array, "output", objects=is_model))
        finally:
            self._open.pop()
        (self._open[-1].children if self._open else self._outermost).append(traced)
        return result

    def _results(self, arrays: dict[str, Any]) -> dict[str, Results]:
        return {name: found for name, array in arrays.items() if (found := self._lookup(array)) is not None}

    def _lookup(self, array: Any) -> Results | None:
        known = self._known.get(id(array))
        return known[1] if known and known[0]() is array else None

    def _seen(self, tree: Any, objects: bool = False) -> Any:
        """The tree with its traced arrays tapped. One that needs no tap stays the caller's own object."""
        seen = {id(array): (array, self._see(array)) for array in _distinct(tree, objects)}
        if all(array is tapped for array, tapped in seen.values()):
            return tree
        return map_leaves(
            tree, jax.Array, lambda _, array: seen.get(id(array), (None, array))[1], objects=objects
        )

    def _see(self, array: Any) -> Any:
        if self._lookup(array) is not None or jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
            return array  # a typed random key has no values to compare
        results: Results = []
        send(array, partial(self._keep, results))
        if isinstance(array, jax.core.Tracer):
            array = tap(array, partial(self._keep_gradient, results))
        self._known[id(array)] = weakref.ref(array), results
        return array

    def _summary(self, array: Any) -> tuple[Value, np.ndarray]:
        array = np.asarray(array)
        if array.dtype.kind == "c":  # as pairs, like PyTorch's
            array = np.stack([array.real, array.imag], -1)
        return summarised(array, self._whole, -1)

    def _keep(self, results: Results, array: Any) -> None:
        if self._looking:
            results.append(Result(*self._summary(array)))

    def _keep_gradient(self, results: Results, array: Any) -> None:
        # Backward goes through a loop in reverse.
        result = next((result for result in reversed(results) if not result.has_gradient), None)
        if self._looking and result is not None:
            result.has_gradient = True
            gradient = self._summary(array)
            if gradient[0].shape == result.value.shape:  # a Jacobian has one for each of its rows
                self._gradients.append((result, gradient))


def _distinct(tree: Any, objects: bool) -> list[Any]:
    return list({id(array): array for array in leaves(tree, jax.Array, objects=objects).values()}.values())


@contextmanager
def _marked(module: nnx.Module) -> Iterator[None]:
    serial, parts = next(_serials), parts_of(module)
    try:
        for name, part in parts.items():
            vars(part)[_MARK] = f"{serial}:{name}"
        yield
    finally:
        for part in (*parts.values(), *parts_of(module).values()):
            vars(part).pop(_MARK, None)
