"""Engines run a model for the debugger. `protocol` says what they do."""

import sys
from typing import Any

import numpy as np

from gradlab.engines.engine import ModuleEngine
from gradlab.engines.framework import Framework
from gradlab.engines.native import Native
from gradlab.engines.protocol import Engine, Start
from gradlab.engines.reach import Reach
from gradlab.engines.task import (
    Arguments,
    Task,
    as_arguments,
    as_arrays,
    as_module,
    is_numbers,
    labels_among,
    require_weights,
)
from gradlab.engines.tree import arrays_in, leaves

OLDEST_TORCH = (2, 6)


def frameworks() -> list[Framework]:
    """PyTorch counts only once the user has imported it."""
    if sys.modules.get("torch") is None:
        return [Native()]
    version = str(sys.modules["torch"].__version__)
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise RuntimeError(f"gradlab needs PyTorch {oldest} or later, and this is {version}. Upgrade it.")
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
    by_inputs = [it for it in known if leaves(inputs, it.tensor_type)]
    return next(
        iter(by_inputs or (it for it in known if Reach(it, [model]).of_type(it.module_type))), known[0]
    )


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
    given_whole, model = isinstance(model, framework.module_type), as_module(framework, model)
    if framework.is_sharded(model):
        if not given_whole:
            raise TypeError("This function calls a sharded model. Pass that module itself, on every rank.")
        model = framework.gathered(model)
    require_weights(framework, model)
    given, target = (
        as_arguments(framework, model, inputs),
        np.asarray(target) if is_numbers(target) else target,
    )
    (args, kwargs, target), forms = as_arrays(frameworks(), (*given, target))

    def tracked(value: Any) -> bool:
        return any(it.requires_grad for it in leaves(value, framework.tensor_type).values())

    theirs, copies = (labels_among(framework, model, it) for it in (given, Arguments(args, kwargs)))
    labels = frozenset(() if tracked(theirs) else map(id, arrays_in(copies)))
    loss = as_module(framework, loss, model)
    return ModuleEngine(
        Task(framework, model, args, kwargs, loss, target, seed, start, forms, labels, tracked([*given]))
    )
