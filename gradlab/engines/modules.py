"""Look into a tree of modules, and copy it, without touching the original."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from gradlab.backend.dtypes import float32, is_float
from gradlab.engines.framework import Framework, Module, Tensor
from gradlab.engines.layout import converted
from gradlab.engines.tree import leaves

Placement = tuple[str, np.dtype | None]  # a device, and a dtype unless floats stay as they are


def join(prefix: str, name: str) -> str:
    # torch.compile keeps the model under `_orig_mod`; names must match the eager model's.
    return prefix if name == "_orig_mod" else f"{prefix}.{name}" if prefix and name else prefix or name


def walk(
    module: Module, prefix: str = "", enter: Callable[[Module, Module], bool] = lambda parent, child: True
) -> Iterator[tuple[str, Module]]:
    """The module and its descendants, each once, as far as `enter(parent, child)` allows."""
    seen, pending = {id(module)}, [(prefix, module)]
    while pending:
        name, parent = pending.pop()
        yield name, parent
        children = []
        for key, child in parent._modules.items():
            if child is not None and id(child) not in seen and enter(parent, child):
                seen.add(id(child))
                children.append((join(name, key), child))
        pending += reversed(children)


def plain_attributes(module: Module) -> dict[str, Any]:
    internal = _bookkeeping(
        next(base for base in type(module).__mro__[::-1] if "_call_impl" in base.__dict__)
    )
    return {key: value for key, value in vars(module).items() if key not in internal}


@cache
def _bookkeeping(base: type) -> frozenset[str]:
    return frozenset(vars(base())) | {"_call_impl"}


def is_from(package: str, function: Any) -> bool:
    """Whether a function, or a layer's class, is a package's own."""
    function = getattr(function, "func", function)  # a partial
    return f"{getattr(function, '__module__', None)}.".startswith(f"{package}.")


def function_name(function: Any) -> str:
    function = getattr(function, "func", function)  # a partial
    owner = getattr(function, "__self__", None)
    named = owner if isinstance(owner, type) else function  # MyFunction.apply
    return getattr(named, "__name__", type(named).__name__).replace("<lambda>", "Lambda")


def main_dtype(framework: Framework, model: Module) -> np.dtype | None:
    """The float type that holds most of the model's weights."""
    sizes: Counter[np.dtype] = Counter()
    for _, module in walk(model):
        for tensor in module._parameters.values():
            array = None if tensor is None else framework.array(tensor)
            if array is not None and is_float(array.dtype):
                sizes[array.dtype] += array.size
    return sizes.most_common(1)[0][0] if sizes else None


def placed_copy(
    framework: Framework,
    model: Module,
    placement: Callable[[str], Placement],
    strays: bool,
    substitutes: Iterable[tuple[Tensor, Tensor]] = (),
) -> Module:
    """A deep copy, with each layer's weights and buffers where `placement(name)` says.

    Tensors in plain attributes stay behind, as they do under `.to()`, unless `strays` is set.
    """
    memo: dict[int, Any] = {}
    values = {id(tensor): value for tensor, value in substitutes}

    def place(tensor: Tensor, device: str | None, dtype: np.dtype | None, parameter: bool = False) -> None:
        if (
            tensor is not None
            and id(tensor) not in memo
            and (array := framework.array(values.get(id(tensor), tensor))) is not None
        ):
            array = converted(array, device, dtype, copy=True)
            memo[id(tensor)] = (
                framework.parameter(array, tensor) if parameter else framework.leaf(array, False)
            )

    layers = list(walk(model))
    # The widest first, so that a weight tied to a layer in a wider type is wide.
    for name, module in sorted(layers, key=lambda layer: -(placement(layer[0])[1] or float32).itemsize):
        for tensor in module._parameters.values():
            place(tensor, *placement(name), parameter=True)
        for tensor in module._buffers.values():
            place(tensor, *placement(name))
    for name, module in layers:
        where = placement(name) if strays else (None, None)
        for tensor in leaves(plain_attributes(module), framework.tensor_type, objects=False).values():
            place(tensor, *where)
        # Most of a deep copy's time would go into each module's dozen empty tables of hooks.
        memo |= {id(it): OrderedDict() for it in vars(module).values() if type(it) is OrderedDict and not it}
        if "dynamo_ctx" in vars(module):
            memo[id(module.dynamo_ctx)] = module.dynamo_ctx
    try:
        return copy.deepcopy(model, dict(memo))
    except Exception:
        # Locks, open files and compiled kernels cannot be copied, and need not be.
        stand_ins = memo | {id(module): module for _, module in layers}
        for value in (value for _, module in layers for value in plain_attributes(module).values()):
            try:
                copy.deepcopy(value, dict(stand_ins))
            except Exception:
                memo[id(value)] = value
        return copy.deepcopy(model, memo)
