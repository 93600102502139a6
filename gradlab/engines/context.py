"""What is noted of a call so that it can be named, told from others and made again."""

import itertools
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from gradlab.engines.framework import Framework, Module, Tensor
from gradlab.engines.instrument import Layer
from gradlab.engines.layout import same_bits
from gradlab.engines.protocol import Arrays, Call

Home = tuple[Module, str, str]  # a module, "_parameters" or "_buffers", and a key


@dataclass(eq=False)
class Context:
    """All that it takes to make a call again. Tensors in its structures are Slots."""

    layer: Layer
    keywords: list[str]
    random_state: Any
    random_state_after: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)
    argument_names: list[str] = field(default_factory=list)
    attributes: list[tuple[Module, dict[str, Any]]] = field(default_factory=list)
    attributes_after: dict[str, Any] = field(
        default_factory=dict
    )  # the numbers and random generators among them
    homes: dict[str, list[Home]] = field(default_factory=dict)
    spare: Arrays = field(default_factory=dict)  # children's parameters, which a parent may use itself
    result: Any = None
    result_names: list[str] = field(default_factory=list)
    in_place: dict[str, str] = field(default_factory=dict)  # a result that is a changed argument
    writes: bool = True  # it changed an argument in place, as far as autograd knows
    flowing: set[str] = field(default_factory=set)  # results that take a gradient
    cotangents: Arrays = field(default_factory=dict)
    nodes: range = range(0)  # the numbers of the graph's nodes that it made


def child_tag(parent: str, child: str, taken: Container[str]) -> str:
    """What a parent calls one call of a child, in the names of its tensors."""
    name = child.removeprefix(f"{parent}.") if parent else child
    return next(tag for n in itertools.count() if (tag := f"{name}#{n}" if n else name) not in taken)


def repeated_call(framework: Framework, earlier: dict[Call, Arrays], given: dict[str, Tensor]) -> Call | None:
    """Which of a layer's calls gradient checkpointing is making again, told by their arguments."""
    arrays = {name: framework.array(tensor) for name, tensor in given.items()}

    def agreement(call: Call) -> int:
        before = earlier[call]
        return sum(
            name in before and a is not None and same_bits(a, before[name]) for name, a in arrays.items()
        )

    return max(earlier, key=agreement, default=None)
