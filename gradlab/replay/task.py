"""The model, inputs and loss of a comparison, in the form that the engine takes."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradlab.backend.devices import device_of, is_array
from gradlab.frameworks.modules import ITSELF, walk, weights_of
from gradlab.frameworks.object_graph import ObjectGraph
from gradlab.frameworks.protocols import Framework, Module, TensorMeta
from gradlab.frameworks.tree import arrays_in, leaves, map_arrays, map_leaves
from gradlab.kernels.layout import copy_of
from gradlab.trace.call import Start

_LABELS = ("label", "labels", "target", "targets")  # as transformers and torchvision name them
_MAX_CHOICES = 15  # every subset of four inputs. Each choice costs a run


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
    forms: Mapping[int, TensorMeta] = field(default_factory=dict)  # of the inputs, by id
    labels: frozenset[int] = frozenset()  # the inputs, by id, that get no gradient
    tracked_inputs: bool = False  # some input requires grad
    refusal: str | None = None  # as in `Run`
    streams: bool = False  # the weights are on disk, and are fetched one layer at a time
    borrows: bool = False  # it draws from the process's own generators, which a run must then borrow
    recompiles: bool = False  # compiled layers are random, so they are recompiled to draw as eager code does

    @cached_property
    def objects(self) -> ObjectGraph:
        """All that a copy of the model must hold."""
        graph = ObjectGraph(
            self.framework, [root for root in (self.model, self.loss, self.hooks) if root is not None]
        )
        graph.renewed = graph.compiled if self.recompiles else set()
        return graph

    def with_inputs(self, replaced: Mapping[int, Any], **changes: Any) -> "Task":
        """A copy with some inputs, given by id, replaced by other arrays. The object graph is reused."""
        args, kwargs = map_arrays((self.args, self.kwargs), lambda array: replaced.get(id(array), array))
        forms = {id(new): self.forms[old] for old, new in replaced.items() if old in self.forms}
        task = replace(self, args=args, kwargs=kwargs, forms={**self.forms, **forms}, **changes)
        vars(task)["objects"] = self.objects
        return task


class Arguments(NamedTuple):
    """Inputs with both positional and keyword arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_numbers(value: Any) -> bool:
    """Whether it is a list of numbers, or a nested one, which is taken as an array."""
    return (
        isinstance(value, list)
        and bool(value)
        and (isinstance(value[0], int | float) or is_numbers(value[0]))
    )


def as_module(framework: Framework, value: Any, known: Module | None = None) -> Module:
    """Wrap a function in a module that holds the modules and weights it uses, except those of `known`."""
    if value is None or isinstance(value, framework.module_type):
        return value
    module = framework.as_module(value)
    graph = ObjectGraph(framework, [module])
    used = [other for other in graph.of_type(framework.module_type) if other is not module]
    taken = [known] if known is not None else []
    nested = {id(part) for root in used for _, part in walk(root) if part is not root}
    nested |= {id(part) for root in taken for _, part in walk(root)}
    children = [
        root for root in used if id(root) not in nested and all(part is not known for _, part in walk(root))
    ]
    held = {id(weight) for root in used + taken for weight in weights_of(root).values()}
    tensors = graph.of_type(framework.tensor_type)
    weights = [tensor for tensor in tensors if framework.is_weight(tensor) and id(tensor) not in held]
    for table, values in ((module._modules, children), (module._parameters, weights)):
        for value in values:
            name = ITSELF if len(children) == 1 and value is children[0] else graph.name_of(value)
            while name in table or hasattr(module, name):
                name += "_"
            table[name] = value
    module.training = any(child.training for child in children) or not children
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
        records = isinstance(inputs, list) and all(hasattr(item, "keys") for item in inputs)
        several = not records and takes(model, len(inputs))
    return Arguments(tuple(inputs) if several else (inputs,), {})


def takes(module: Module, count: int) -> bool:
    """Whether it may be called with this many positional arguments."""
    function: Callable[..., Any] = vars(module).get("function", module.forward)
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in function has no signature
        return True
    return True


def labels_among(framework: Framework, model: Module, given: Arguments) -> list[Any]:
    """The arguments from which a model computes its own loss. Training needs no gradient for them.

    A custom loss that is compared on its own has none, so that its gradient for the target is tested too.
    """
    args, kwargs = given
    try:
        named = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    except ValueError:  # a built-in function has no signature
        named = kwargs
    found = [value for name, value in named.items() if name in _LABELS]
    return found if len(found) < len(named) and (weights_of(model) or framework.is_builtin(model)) else []


def as_arrays(frameworks: list[Framework], value: Any) -> tuple[Any, dict[int, TensorMeta]]:
    """`value` with a copy of each tensor as an array, and each array's `TensorMeta` by id."""
    made: dict[int, Any] = {}
    forms: dict[int, TensorMeta] = {}
    on_host = {id(part) for framework in frameworks for part in framework.host_parts(value)}

    def convert(path: str, tensor: Any) -> Any:
        if id(tensor) not in made:
            owner = next((each for each in frameworks if isinstance(tensor, each.tensor_type)), None)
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

    return map_leaves(value, (np.ndarray, *(each.tensor_type for each in frameworks)), convert), forms


def with_counts_on_host(task: Task) -> Iterator[Task]:
    """Variants of the task in which some integer inputs, such as lengths, stay on the CPU. Fewest first."""
    arrays = arrays_in((task.args, task.kwargs, task.target))
    counts = [
        array for array in arrays if array.dtype.kind == "i" and array.ndim < 2 and device_of(array) == "cpu"
    ]
    choices = (subset for size in range(len(counts)) for subset in itertools.combinations(counts, size + 1))
    for chosen in itertools.islice(choices, _MAX_CHOICES):
        yield replace(task, forms={**task.forms, **dict.fromkeys(map(id, chosen), TensorMeta("cpu"))})


def require_weights(framework: Framework, model: Module) -> None:
    for name, module in walk(model):
        state = leaves(
            [dict(module._parameters.items()), dict(module._buffers.items())], framework.tensor_type
        )
        if reason := next(filter(None, map(framework.why_empty, state.values())), None):
            raise ValueError(f"{f'Layer `{name}`' if name else 'The model'} has no values yet: {reason}")
