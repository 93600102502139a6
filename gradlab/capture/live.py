"""Record the user's own run of a live model, whatever code makes it. Nothing here changes its bits."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from gradlab.capture.settings import LONGEST_LIST, Settings, of_arguments
from gradlab.capture.summariser import TensorSummariser
from gradlab.capture.weight_gradients import WeightGradients
from gradlab.frameworks.intercept import Tap
from gradlab.frameworks.modules import entries, join, layers_of, plain_attributes, walk, weights_of
from gradlab.frameworks.protocols import Framework, Module, Tensor
from gradlab.frameworks.tree import leaves, named_arguments
from gradlab.trace import Recording
from gradlab.trace.recording import CallStack


class LiveRecorder:
    def __init__(self, framework: Framework, recording: Recording, whole: bool) -> None:
        self._framework, self._recording = framework, recording
        self._summariser = TensorSummariser(framework, recording, whole)
        self._weight_gradients = WeightGradients(framework, recording, whole)
        self._stack, self._settings, self._looking = CallStack(recording), Settings(), True
        self._known: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}

    @contextmanager
    def attached(self, model: Module) -> Iterator[None]:
        framework, recording = self._framework, self._recording
        model = framework.unwrapped(model)
        recording.model, recording.environment = framework.kind(model), framework.environment(model)
        with ExitStack() as hooks:
            hooks.callback(self._summariser.finish)
            hooks.callback(setattr, self, "_looking", False)
            hooks.enter_context(self._weight_gradients.attached(framework.is_sharded(model)))
            for name, weight in (weights_of(model) | self._other_tensors(model)).items():
                self._add_weight(name, weight)
            for name, module in layers_of(framework, model).items():
                hooks.callback(
                    Tap(module, partial(self._around, name, framework.kind(module), module)).remove
                )
            yield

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

    def _add_weight(self, name: str, weight: Tensor) -> None:
        if (number := self._summariser.add(self._framework.whole(weight), True)) is not None:
            self._recording.weights[name] = number
            if weight.requires_grad and weight.is_leaf:
                self._weight_gradients.follow(name, weight)

    def _around(
        self,
        name: str,
        kind: str,
        module: Module,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        framework = self._framework
        if framework.is_tracing() or framework.in_backward():  # checkpointing makes a call again
            return call(*args, **kwargs)
        with self._stack.call(name, kind) as recorded:
            attributes = plain_attributes(module) | {"training": module.training}
            recorded.settings = of_arguments(module.forward, args, kwargs)
            recorded.settings |= self._settings.of_layer(name, attributes)
            recorded.inputs = self._numbers(
                leaves(named_arguments(args, kwargs), framework.tensor_type, objects=False)
            )
            result = call(*args, **kwargs)
            recorded.outputs = self._numbers(leaves(result, framework.tensor_type, "output", objects=False))
        return result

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
                framework.on_gradient_tensor(tensor, partial(self._gradient, number))
        return number

    def _gradient(self, number: int, gradient: Tensor) -> None:
        if not self._looking:
            return
        self._weight_gradients.note_backward()
        gradients = self._recording.gradients
        if number not in gradients and (added := self._summariser.add(gradient, False)) is not None:
            gradients[number] = added
