"""What is noted of a call so that it can be named, told from others and made again."""

from dataclasses import dataclass, field
from typing import Any

from gradlab.engines.framework import Form, Framework, Module, Tensor
from gradlab.engines.instrument import Site
from gradlab.engines.protocol import Arrays, Call
from gradlab.kernels.layout import same_bits

Home = tuple[Module, str, str]  # a module, "_parameters" or "_buffers", and a key


class Diverged(Exception):
    """A call that was made again did not do what it did the first time."""


@dataclass(eq=False)
class CallState:
    """All that it takes to make a call again. In its structures, a `Placeholder` stands for each tensor."""

    site: Site
    keywords: list[str]
    random_state: Any
    random_state_after: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)
    argument_names: list[str] = field(default_factory=list)
    attributes: list[tuple[Module, dict[str, Any]]] = field(default_factory=list)
    attributes_after: dict[str, Any] = field(default_factory=dict)  # the numbers and generators among them
    hooked: bool = False  # hooks of the layers inside it may write into its attributes
    stored: dict[str, dict[str, Any]] = field(default_factory=dict)  # those attributes, after each child
    forms: dict[str, Form] = field(default_factory=dict)  # of its tensors, by name
    homes: dict[str, list[Home]] = field(default_factory=dict)
    spare: Arrays = field(default_factory=dict)  # children's parameters, which a parent may use itself
    rewritten: set[str] = field(default_factory=set)  # frozen weights that it writes to. Replays get copies
    result: Any = None
    result_names: list[str] = field(default_factory=list)
    in_place: dict[str, str] = field(default_factory=dict)  # a result that is a changed argument
    writes: bool = True  # it changed an argument in place, as far as autograd knows
    consumed: set[str] = field(default_factory=set)  # arguments that it changed, or only returned
    flowing: set[str] = field(default_factory=set)  # results that take a gradient
    cotangents: Arrays = field(default_factory=dict)
    nodes: range = range(0)  # the numbers of the graph's nodes that it made


def repeated_call(framework: Framework, earlier: dict[Call, Arrays], given: dict[str, Tensor]) -> Call | None:
    """Which of a layer's calls gradient checkpointing is making again, told by their arguments."""
    if len(earlier) < 2:
        return next(iter(earlier), None)
    arrays = {name: framework.array(tensor) for name, tensor in given.items()}

    def agreement(call: Call) -> int:
        before = earlier[call]
        return sum(
            name in before and a is not None and same_bits(a, before[name]) for name, a in arrays.items()
        )

    return max(earlier, key=agreement)
