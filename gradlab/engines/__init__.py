"""Engines run a model for the debugger. `protocol` says what they do."""

import sys
from typing import Any, NamedTuple

import numpy as np

from gradlab.backend.devices import is_array
from gradlab.engines.engine import ModuleEngine
from gradlab.engines.framework import Framework
from gradlab.engines.instrument import Problem, Start
from gradlab.engines.native import Native
from gradlab.engines.protocol import Engine
from gradlab.engines.tree import leaves, map_leaves


def frameworks() -> list[Framework]:
    """PyTorch counts only once the user has imported it."""
    if "torch" not in sys.modules:
        return [Native()]
    from gradlab.engines.torch import Torch

    return [Native(), Torch()]


def framework_for(model: Any, inputs: Any = None) -> Framework:
    known = frameworks()
    for framework in known:
        if isinstance(model, framework.module_type):
            return framework
    if isinstance(model, type) or not callable(model):
        what = (
            f"the class {model.__name__}: call it" if isinstance(model, type) else f"a {type(model).__name__}"
        )
        raise TypeError(
            f"The model must be a gradlab nn.Module, a torch.nn.Module or a function, not {what}."
        )
    return next((it for it in known if leaves(inputs, it.tensor_type)), known[0])


class Arguments(NamedTuple):
    """Inputs with both positional and keyword arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def engine_for(
    model: Any, inputs: Any, loss: Any, target: Any, seed: int, start: Start | None = None, name: str = ""
) -> Engine:
    """`name` picks the framework for a plain function whose inputs are arrays."""
    framework = framework_for(model, inputs)
    if not isinstance(model, framework.module_type):
        framework = next((it for it in frameworks() if it.name == name), framework)
    if loss is None and target is not None:
        raise ValueError("A target was given without a loss. Pass `loss` too, such as nn.cross_entropy.")
    if loss is not None and (isinstance(loss, type) or not callable(loss)):
        raise TypeError(f"`loss` must be a function loss(output, target) or a loss object, not {loss!r}.")

    def as_module(value: Any) -> Any:
        return (
            value if value is None or isinstance(value, framework.module_type) else framework.as_module(value)
        )

    if is_numbers(inputs):
        inputs = np.asarray(inputs)
    if isinstance(inputs, Arguments):
        args, kwargs = inputs
    elif hasattr(inputs, "keys"):  # a dict, or a tokenizer's batch
        args, kwargs = (), dict(inputs)
    else:
        args, kwargs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    args, kwargs, target = _as_arrays((args, kwargs, np.asarray(target) if is_numbers(target) else target))
    return ModuleEngine(
        Problem(framework, as_module(model), args, kwargs, as_module(loss), target, seed, start)
    )


def is_numbers(value: Any) -> bool:
    """A list of numbers, or of such lists, is an array as people type one."""
    return (
        isinstance(value, list)
        and bool(value)
        and (isinstance(value[0], int | float) or is_numbers(value[0]))
    )


def _as_arrays(value: Any) -> Any:
    known, made = frameworks(), {}

    def convert(path: str, tensor: Any) -> Any:
        if id(tensor) not in made:
            owner = next((it for it in known if isinstance(tensor, it.tensor_type)), None)
            array: Any
            array = made[id(tensor)] = owner.array(tensor) if owner else tensor
            if not is_array(array) or array.dtype.kind in "cOSU":
                raise TypeError(
                    f"Inputs must be dense arrays of real numbers or booleans, not {tensor.dtype}."
                )
        return made[id(tensor)]

    return map_leaves(value, (np.ndarray, *(it.tensor_type for it in known)), convert)
