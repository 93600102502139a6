"""A model with all that it takes to run it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gradlab import optim
from gradlab.backend import Config


@dataclass
class Example:
    """A model together with its data, loss and optimizer.

    Args:
        model: The module.
        inputs: Its inputs, as `gl.compare` takes them.
        target: The second argument of `loss`.
        loss: A function `loss(output, target)`.
        reference_model: Another implementation to compare the model with.
        description: One sentence about the example.
        make_optimizer: Creates an optimizer from the parameters. By default, SGD with a rate of 0.01.
        on: For a fault, the configuration in which it appears.
        check: For a fault that only `gl.check` finds, the further arguments to pass to it.

    Example:
        >>> example = gl.examples.Example(nn.Linear(4, 2), gl.randn(3, 4))
        >>> example.model(example.inputs).shape
        (3, 2)
    """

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
        """Return a new optimizer for `model`, which by default is this example's own."""
        return self.make_optimizer((self.model if model is None else model).parameters())
