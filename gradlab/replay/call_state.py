"""What a replay needs of a call, besides its tensors."""

import math
from dataclasses import dataclass, field
from typing import Any

from gradlab.frameworks.protocols import Module, TensorMeta
from gradlab.replay.instrument import Site

Home = tuple[Module, str, str]  # a module, "_parameters" or "_buffers", and a key


@dataclass(eq=False)
class CallState:
    """In its structures, a `Placeholder` stands for each tensor."""

    site: Site
    keywords: list[str]
    random_state: Any
    random_state_after: Any = None
    random_state_again: Any = None  # the state from which backward recomputed the call
    remade: float = math.inf  # the time of its first recomputation
    arguments: dict[str, Any] = field(default_factory=dict)
    unused: dict[str, Any] = field(
        default_factory=dict
    )  # tensors of a cache that it was given and never read
    result: Any = None
    attributes: list[tuple[Module, dict[str, Any]]] = field(default_factory=list)
    attributes_after: dict[str, Any] = field(default_factory=dict)  # the numbers and generators among them
    hooked: bool = False  # hooks of the layers inside it may write into its attributes
    stored: dict[str, dict[str, Any]] = field(default_factory=dict)  # those attributes, after each child
    metas: dict[str, TensorMeta] = field(default_factory=dict)  # of its tensors, by name
    homes: dict[str, list[Home]] = field(default_factory=dict)  # of its weights and buffers
    in_place: dict[str, str] = field(default_factory=dict)  # results that are arguments modified in place
    writes: bool = True  # it changed an argument in place, as far as autograd knows
