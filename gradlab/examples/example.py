"""A model with all that it takes to run it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gradlab import optim
from gradlab.backend import Config


@dataclass
class Example:
    model: Any
    inputs: Any
    target: Any = None
    loss: Callable[[Any, Any], Any] | None = None
    reference_model: Any = None
    description: str = ""
    make_optimizer: Callable[..., optim.Optimizer] = field(default=partial(optim.SGD, lr=0.01), repr=False)
    on: Config | None = None  # for a fault: the configuration in which it shows
    check: dict[str, Any] | None = None  # for a fault that only `gl.check` finds: its further arguments

    def optimizer(self, model: Any = None) -> optim.Optimizer:
        """A new optimizer that trains this example's model, or a copy of it."""
        return self.make_optimizer((self.model if model is None else model).parameters())
