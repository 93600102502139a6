"""What the user handed over, in the one form that the engine takes. It is only ever read."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gradlab.backend.devices import device_of, is_array
from gradlab.frameworks.modules import ITSELF, walk, weights_of
from gradlab.frameworks.object_graph import ObjectGraph
from gradlab.frameworks.protocols import Framework, Module, TensorMeta
from gradlab.frameworks.tree import arrays_in, leaves, map_leaves
from gradlab.kernels.layout import copy_of
from gradlab.trace.call import Start

_LABELS = ("label", "labels", "target", "targets")  # as transformers and torchvision name them
_MOST_CHOICES = 15  # all that four lists give. Each takes a run


@dataclass(frozen=True)
class Task:
    framework: Framework
    model: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Module | None
    target: Any
    seed: int
    start: Start | None = None
    hooks: Mapping[str, Any] = field(default_factory=dict)  # those on its parameters, by their names
    forms: Mapping[int, TensorMeta] = field(
        default_factory=dict
    )  # of the inputs, by id. Without a device, they move
    labels: frozenset[int] = frozenset()  # the inputs, by id, that get no gradient
    tracked_inputs: bool = False  # the user asked for the gradient of one
    refusal: str | None = None  # as in `Run`
    borrows: bool = False  # see randomness.py
    streams: bool = False  # the weights wait on disk, and only those of one layer are fetched at a time
    recompiles: bool = False  # compiled layers draw numbers, which the user's graphs do in a way of their own


class Arguments(NamedTuple):
    """Inputs with both positional and keyword arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_numbers(value: Any) -> bool:
    """A list of numbers, or of such lists, is an array as people type one."""
    return (
        isinstance(value, list)
        and bool(value)
        and (isinstance(value[0], int | float) or is_numbers(value[0]))
    )


def as_module(framework: Framework, value: Any, known: Module | None = None) -> Module:
    """A function becomes a module. Its children and weights are those that it uses, but for `known`'s."""
    if value is None or isinstance(value, framework.module_type):
        return value
    module = framework.as_module(value)
    reach = ObjectGraph(framework, [module])
    found = [it for it in reach.of_type(framework.module_type) if it is not module]
    taken = [known] if known is not None else []
    inner = {id(part) for it in found for _, part in walk(it) if part is not it}
    inner |= {id(part) for it in taken for _, part in walk(it)}
    children = [it for it in found if id(it) not in inner and all(part is not known for _, part in walk(it))]
    held = {id(weight) for it in found + taken for weight in weights_of(it).values()}
    weights = [
        it for it in reach.of_type(framework.tensor_type) if framework.is_weight(it) and id(it) not in held
    ]
    for table, values in ((module._modules, children), (module._parameters, weights)):
        for it in values:
            name = ITSELF if len(children) == 1 and it is children[0] else reach.name_of(it)
            while name in table or hasattr(module, name):
                name += "_"
            table[name] = it
    module.training = any(it.training for it in children) or not children
    return module


def as_arguments(framework: Framework, model: Module, inputs: Any) -> Arguments:
    if isinstance(inputs, Arguments):
        return inputs
    if hasattr(inputs, "keys"):  # a dict, or a tokenizer's batch
        return Arguments((), dict(inputs))
    if is_numbers(inputs):
        return Arguments((np.asarray(inputs),), {})
    several = isinstance(inputs, tuple | list) and not framework.host_parts(inputs, alone=True)
    if several and takes(model, 1):
        records = isinstance(inputs, list) and all(hasattr(it, "keys") for it in inputs)
        several = not records and takes(model, len(inputs))
    return Arguments(tuple(inputs) if several else (inputs,), {})


def takes(module: Module, count: int) -> bool:
    """Whether it may be called with so many positional arguments."""
    function: Callable[..., Any] = vars(module).get("function", module.forward)
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in function has no signature
        return True
    return True


def labels_among(framework: Framework, model: Module, given: Arguments) -> list[Any]:
    """The arguments from which a model works out its own loss. Training asks for no gradient of those.

    A loss of the user's, compared by itself, has none: its rule for the target is worth a test too.
    """
    args, kwargs = given
    try:
        named = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    except ValueError:  # a built-in function has no signature
        named = kwargs
    found = [it for name, it in named.items() if name in _LABELS]
    return found if len(found) < len(named) and (weights_of(model) or framework.is_builtin(model)) else []


def as_arrays(frameworks: list[Framework], value: Any) -> tuple[Any, dict[int, TensorMeta]]:
    """`value` with a copy of each tensor as an array, and the forms of those."""
    made: dict[int, Any] = {}
    forms: dict[int, TensorMeta] = {}
    on_host = {id(part) for it in frameworks for part in it.host_parts(value)}

    def convert(path: str, tensor: Any) -> Any:
        if id(tensor) not in made:
            owner = next((it for it in frameworks if isinstance(tensor, it.tensor_type)), None)
            array: Any = owner.array(tensor) if owner else tensor
            if not is_array(array) or array.dtype.kind in "cOSU":
                why = owner and owner.why_unfit(tensor)
                raise TypeError(
                    f"Inputs must be dense arrays of real numbers or booleans, not {why or tensor.dtype}."
                )
            made[id(tensor)] = copy_of(array)
            form = owner.meta_of(tensor) if owner else TensorMeta(None)
            forms[id(made[id(tensor)])] = form._replace(device="cpu" if id(tensor) in on_host else None)
        return made[id(tensor)]

    return map_leaves(value, (np.ndarray, *(it.tensor_type for it in frameworks)), convert), forms


def with_counts_on_host(task: Task) -> Iterator[Task]:
    """The task with each choice of its lists of integers left where they came from, the fewest first."""
    arrays = arrays_in((task.args, task.kwargs, task.target))
    counts = [it for it in arrays if it.dtype.kind == "i" and it.ndim < 2 and device_of(it) == "cpu"]
    choices = (it for size in range(len(counts)) for it in itertools.combinations(counts, size + 1))
    for chosen in itertools.islice(choices, _MOST_CHOICES):
        yield replace(task, forms={**task.forms, **dict.fromkeys(map(id, chosen), TensorMeta("cpu"))})


def require_weights(framework: Framework, model: Module) -> None:
    for name, module in walk(model):
        state = leaves(
            [dict(module._parameters.items()), dict(module._buffers.items())], framework.tensor_type
        )
        if reason := next(filter(None, map(framework.why_empty, state.values())), None):
            raise ValueError(f"{f'Layer `{name}`' if name else 'The model'} has no values yet: {reason}")
