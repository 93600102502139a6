"""The arguments of `compare`, which `assert_close`, `plan_precision` and `shrink` take too."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from gradlab.backend import Config
from gradlab.compare.pipeline import Progress
from gradlab.compare.selection import Accept, Patterns

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Request:
    """
    model: a gradlab or PyTorch module, or a function. It is never changed.
    inputs: an array or tensor, a tuple of them, or a dict of keyword arguments.
    on: the configuration under test, such as "cuda/float16". By default, the best device
        and the model's dtype.
    against: the reference configuration; for `compare`, a recording or its file too.
    loss: `loss(output, target)`. Without one, backward starts from a seeded random cotangent.
    reference_model: a trusted implementation with the same weights.
    include, exclude: patterns such as "encoder.*.norm", for the layers to judge.
    accept: known findings, as {"layer pattern": "cause"}. They become warnings.
    progress: whether a long comparison shows a bar; or a function of (done, total).
    """

    model: Any
    inputs: Any
    on: Config | str | None = None
    against: Config | str = "cpu/float64"
    loss: Any = None
    target: Any = None
    reference_model: Any = None
    seed: int = 0
    _: KW_ONLY
    include: Patterns = None
    exclude: Patterns = None
    accept: Accept = None
    progress: bool | Progress = True


def takes_a_request(function: Function) -> Function:
    """For a function that passes `*args, **options` to `Request`: `help` and completion then show them."""
    signature = inspect.signature(function)
    own = [it for it in signature.parameters.values() if it.kind is it.KEYWORD_ONLY]
    parameters = [*inspect.signature(Request).parameters.values(), *own]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    function.__doc__ = f"{inspect.getdoc(function)}\n\n{inspect.getdoc(Request)}"
    return function
