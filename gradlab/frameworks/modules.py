"""Walk a tree of modules, and list its layers and weights."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from gradlab.backend.dtypes import is_float
from gradlab.frameworks.protocols import Framework, Module, Tensor

# Children that add nothing to their layers' names: the one module that a function calls, and the modules
# inside the wrappers of torch.compile and FSDP1.
ITSELF = "_itself"
_TRANSPARENT = (ITSELF, "_orig_mod", "_fsdp_wrapped_module")
HEAVY = 1 << 25  # a model with more weights shares them with its copies, and upcasts each only during use
LARGE_WEIGHT = 1 << 16  # elements. Smaller weights are not worth sharing


def join(prefix: str, name: str) -> str:
    return prefix if name in _TRANSPARENT else f"{prefix}.{name}" if prefix and name else prefix or name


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


def layers_of(framework: Framework, model: Module) -> dict[str, Module]:
    """The modules whose calls can be intercepted separately, by name.

    A compiled or scripted part is one layer.
    """
    layers: dict[str, Module] = {}
    for name, module in walk(
        model, enter=lambda parent, child: not (framework.is_opaque(parent) or is_paired(child))
    ):
        layers.setdefault(name, module)
    return layers


def is_paired(module: Module) -> bool:
    """Whether `fused.swap` runs it in one kernel with a neighbour.

    Intercepting it would prevent that, so it counts as its parent's code.
    """
    return vars(module).get("is_paired") is True


def _stored_items(table: Any) -> Iterable[tuple[str, Tensor | None]]:
    return dict.items(table) if isinstance(table, dict) else table.items()


def as_stored(table: Any) -> dict[str, Tensor | None]:
    """A module's `_parameters` or `_buffers`, without fetching offloaded weights."""
    return dict(_stored_items(table))


def entries(table: Any) -> list[tuple[str, Tensor]]:
    """The items of `as_stored(table)` that are not None."""
    return [(key, tensor) for key, tensor in _stored_items(table) if tensor is not None]


def weights_of(model: Module) -> dict[str, Tensor]:
    """The model's weights by name. A tied weight is listed once."""
    found = {
        id(tensor): (join(name, key), tensor)
        for name, module in walk(model)
        for key, tensor in entries(module._parameters)
    }
    return dict(found.values())


def count_weights(model: Module) -> int:
    return sum(math.prod(weight.shape) for weight in weights_of(model).values())


def is_heavy(model: Module) -> bool:
    return count_weights(model) > HEAVY


def is_large(weight: Tensor) -> bool:
    return math.prod(weight.shape) >= LARGE_WEIGHT


def plain_attributes(module: Module) -> dict[str, Any]:
    """A module's attributes, without those that the framework's base class sets."""
    base: Any = base_class(module)
    internal = _base_attributes(base)
    return {key: value for key, value in vars(module).items() if key not in internal}


def base_class(module: Module) -> type:
    """The framework's `Module`."""
    kind: Any = type(module)
    return _base_class(kind)


@cache
def _base_class(kind: type) -> type:
    return next(base for base in kind.__mro__[::-1] if "_call_impl" in base.__dict__)


@cache
def _base_attributes(base: type) -> frozenset[str]:
    return frozenset(vars(base())) | {"_call_impl"}


def is_from(package: str, function: Any) -> bool:
    """Whether a function or a class is defined in this package."""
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
    for weight in weights_of(model).values():
        outline = framework.outline(weight)
        if outline is not None and is_float(outline.dtype) and framework.meta_of(weight).special is None:
            sizes[outline.dtype] += outline.size
    return sizes.most_common(1)[0][0] if sizes else None
