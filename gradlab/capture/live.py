"""Record the user's own run of a live model, whatever code drives it. The results stay bit-identical."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradlab.capture.summariser import TensorSummariser
from gradlab.capture.weight_gradients import WeightGradients
from gradlab.frameworks.intercept import Tap
from gradlab.frameworks.modules import entries, join, layers_of, plain_attributes, walk, weights_of
from gradlab.frameworks.protocols import Framework, Module, Tensor
from gradlab.frameworks.settings import LONGEST_LIST, Settings, of_arguments
from gradlab.frameworks.tree import leaves, named_arguments
from gradlab.trace import Recording, Value
from gradlab.trace.recording import CallStack


class _Layer(NamedTuple):
    name: str
    kind: str
    module: Module


class LiveRecorder:
    def __init__(self, framework: Framework, recording: Recording, whole: bool) -> None:
        self._framework, self._recording = framework, recording
        self._summariser = TensorSummariser(framework, recording, whole)
        self._weight_gradients = WeightGradients(framework, recording, whole)
        self._stack, self._settings, self._looking = CallStack(recording), Settings(), True
        self._known: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}
        self._unread: dict[str, Tensor] = {}  # weights that had no values
        self._handles: list[Any] = []  # of taps and hooks

    @contextmanager
    def attached(self, model: Module) -> Iterator[None]:
        framework, recording = self._framework, self._recording
        root = framework.unwrapped(model)
        is_parallel = root is not model or framework.is_sharded(model)
        replicated = framework.replicated(root)
        model = root if replicated is None else replicated
        recording.model, recording.environment = framework.kind(model), framework.environment(model)
        recording.environment |= {"data_parallel": "True"} if is_parallel else {}
        with ExitStack() as hooks:
            hooks.callback(self._finish)
            hooks.enter_context(self._weight_gradients.attached(framework.is_sharded(model)))
            self._add_weights(weights_of(model) | self._other_tensors(model))
            # Calls of replicas are not intercepted, so their wrapper is recorded as the model.
            for name, module in (layers_of(framework, model) | {"": root}).items():
                layer = _Layer(name, framework.kind(module if name else model), module if name else model)
                self._handles.append(
                    Tap(module, partial(self._around, layer), framework.call_attribute(module))
                )
            if not framework.is_opaque(model):
                layer = _Layer("", recording.model, model)
                self._handles.append(Tap(model, partial(self._around_forward, layer), "forward"))
            yield

    def _finish(self) -> None:
        self._looking = False
        while self._handles:
            self._handles.pop().remove()
        self._summariser.finish()

    def _other_tensors(self, model: Module) -> dict[str, Tensor]:
        """The buffers, and the tensors in plain attributes."""
        found, kind = dict[str, Tensor](), self._framework.tensor_type
        for name, module in walk(model):
            tensors = dict(entries(module._buffers))
            for key, value in plain_attributes(module).items():
                if isinstance(value, kind) or (
                    type(value) in (list, tuple, dict) and len(value) <= LONGEST_LIST
                ):
                    # A result that the layer has kept from an earlier pass is not a part of the model.
                    tensors |= {
                        path: tensor
                        for path, tensor in leaves(value, kind, key, objects=False).items()
                        if tensor.is_leaf and type(tensor).__name__ != "Parameter"
                    }
            found |= {join(name, key): tensor for key, tensor in tensors.items()}
        return found

    def _add_weights(self, weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            if (number := self._summariser.add(self._framework.whole(weight), True)) is None:
                self._unread[name] = weight
                continue
            self._recording.weights[name] = number
            if weight.requires_grad and weight.is_leaf:
                self._weight_gradients.follow(name, weight)

    def _around_forward(
        self, layer: _Layer, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """For `model.forward(x)`, which does not go through the model's `__call__`."""
        if self._framework.is_tracing() or not self._stack.is_empty:
            return call(*args, **kwargs)
        return self._around(layer, call, args, kwargs)

    def _around(
        self, layer: _Layer, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        framework, module = self._framework, layer.module
        if framework.is_tracing() or framework.in_backward():  # checkpointing repeats a call
            return call(*args, **kwargs)
        with self._stack.call(layer.name, layer.kind) as recorded:
            recorded.settings = of_arguments(module.forward, args, kwargs)
            recorded.settings |= self._settings.of_layer(layer.name, plain_attributes(module))
            recorded.settings["self.training"] = repr(module.training)
            recorded.inputs = self._numbers(
                leaves(named_arguments(args, kwargs), framework.tensor_type, objects=False)
            )
            result = call(*args, **kwargs)
            if recorded.parent is None:
                recorded.outputs = self._ends(result)
            else:
                recorded.outputs = self._numbers(
                    leaves(result, framework.tensor_type, "output", objects=False)
                )
        if self._unread and recorded.parent is None:  # a lazy layer has its weights now
            unread, self._unread = self._unread, {}
            self._add_weights(unread)
        return result

    def _ends(self, result: Any) -> dict[str, int]:
        """Record the model's outputs, including those inside objects and those whose values cannot be
        read.
        """
        numbers = {}
        for name, tensor in self._without_caches(result).items():
            if (number := self._number(tensor)) is None:
                value = Value(*self._framework.shape_and_dtype(tensor), kept="sample", negative_infs=0)
                number = self._recording.add(value, np.empty(0, np.float32))
            numbers[name] = number
        return numbers

    def _without_caches(self, result: Any) -> dict[str, Tensor]:
        """The result's tensors. Of a cache, which repeats all earlier passes, only the place is recorded."""
        kind, known = self._framework.tensor_type, self._recording.caches
        cache_type = getattr(sys.modules.get("transformers.cache_utils"), "Cache", kind)
        found = leaves(result, (kind, cache_type), "output")
        if tensors := {path: leaf for path, leaf in found.items() if isinstance(leaf, kind)}:
            known += [path for path in found if path not in tensors and path not in known]
        return tensors or leaves(result, kind, "output")

    def _numbers(self, tensors: dict[str, Tensor]) -> dict[str, int]:
        return {
            name: number for name, tensor in tensors.items() if (number := self._number(tensor)) is not None
        }

    def _number(self, tensor: Tensor) -> int | None:
        framework = self._framework
        known, version = self._known.get(id(tensor)), framework.version_of(tensor)
        if known and known[0]() is tensor and known[1] == version:
            return known[2]
        if (number := self._summariser.add(tensor, False)) is not None:
            self._known[id(tensor)] = weakref.ref(tensor), version, number
            if tensor.requires_grad:
                self._handles += framework.on_gradient_tensor(tensor, partial(self._gradient, number))
        return number

    def _gradient(self, number: int, gradient: Tensor) -> None:
        if not self._looking:
            return
        self._weight_gradients.note_backward()
        gradients = self._recording.gradients
        if number not in gradients and (added := self._summariser.add(gradient, False)) is not None:
            gradients[number] = added
