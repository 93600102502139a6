"""What is noted of a call so that it can be named and made again."""

import math
from dataclasses import dataclass, field
from typing import Any

from gradlab.frameworks.protocols import Module, TensorMeta
from gradlab.replay.instrument import Site
from gradlab.trace.call import Arrays

Home = tuple[Module, str, str]  # a module, "_parameters" or "_buffers", and a key


@dataclass(eq=False)
class CallState:
    """All that it takes to make a call again. In its structures, a `Placeholder` stands for each tensor."""

    site: Site
    keywords: list[str]
    random_state: Any
    random_state_after: Any = None
    random_state_again: Any = None  # from which backward made the call again
    remade: float = math.inf  # when it first did
    arguments: dict[str, Any] = field(default_factory=dict)
    argument_names: list[str] = field(default_factory=list)
    attributes: list[tuple[Module, dict[str, Any]]] = field(default_factory=list)
    attributes_after: dict[str, Any] = field(default_factory=dict)  # the numbers and generators among them
    hooked: bool = False  # hooks of the layers inside it may write into its attributes
    stored: dict[str, dict[str, Any]] = field(default_factory=dict)  # those attributes, after each child
    forms: dict[str, TensorMeta] = field(default_factory=dict)  # of its tensors, by name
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
