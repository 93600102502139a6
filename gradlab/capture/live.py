"""Record the user's own run of a live model, whatever code makes it. Nothing here changes its bits."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from gradlab.backend.devices import Array
from gradlab.capture.summariser import Summariser
from gradlab.frameworks.intercept import Tap
from gradlab.frameworks.modules import entries, join, layers_of, walk, weights_of
from gradlab.frameworks.protocols import Framework, Module, Tensor
from gradlab.frameworks.tree import leaves, named_arguments
from gradlab.trace import Recording
from gradlab.trace.recording import CallStack


class LiveRecorder:
    def __init__(self, framework: Framework, recording: Recording, whole: bool) -> None:
        self._framework, self._recording, self._summariser = (
            framework,
            recording,
            Summariser(recording, whole),
        )
        self._stack, self._looking = CallStack(recording), True
        self._known: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}

    @contextmanager
    def attached(self, model: Module) -> Iterator[None]:
        framework, recording = self._framework, self._recording
        model = framework.unwrapped(model)
        recording.model, recording.environment = framework.kind(model), framework.environment(model)
        buffers = {
            join(name, key): entry for name, part in walk(model) for key, entry in entries(part._buffers)
        }
        sharded = framework.is_sharded(model)
        with ExitStack() as hooks:
            hooks.callback(self._summariser.finish)
            hooks.callback(setattr, self, "_looking", False)
            for name, weight in (weights_of(model) | buffers).items():
                if (number := self._add(framework.whole(weight), True)) is not None:
                    recording.weights[name] = number
                    if weight.requires_grad and not sharded:
                        hooks.callback(weight.register_hook(partial(self._gradient, number, True)).remove)
            for name, module in layers_of(framework, model).items():
                hooks.callback(Tap(module, partial(self._around, name, framework.kind(module))).remove)
            yield
            for name, weight in weights_of(model).items() if sharded else ():  # once they are averaged
                if weight.grad is not None:
                    self._gradient(recording.weights[name], True, framework.whole(weight.grad))

    def _around(
        self, name: str, kind: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        framework = self._framework
        if framework.is_tracing() or framework.in_backward():  # checkpointing makes a call again
            return call(*args, **kwargs)
        with self._stack.call(name, kind) as recorded:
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
        if (number := self._add(tensor, False)) is not None:
            self._known[id(tensor)] = weakref.ref(tensor), version, number
            if tensor.requires_grad:
                framework.on_gradient_tensor(tensor, partial(self._gradient, number, False))
        return number

    def _gradient(self, number: int, of_weight: bool, gradient: Tensor | Array) -> None:
        wanted = self._looking and gradient is not None and number not in self._recording.gradients
        if wanted and (added := self._add(gradient, of_weight)) is not None:
            self._recording.gradients[number] = added

    def _add(self, tensor: Tensor | Array, of_weight: bool) -> int | None:
        is_tensor = isinstance(tensor, self._framework.tensor_type)
        if (array := self._framework.array(tensor) if is_tensor else tensor) is None:
            return None
        axis = None if of_weight else 1 if array.ndim > 3 else -1  # images have their channels first
        number = self._summariser.add(array, axis)
        if is_tensor and not self._framework.shares_stream(tensor):  # it could be overwritten first
            self._summariser.finish()
        return number
