"""Ready-made models with real data: `load(name)`."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from gradlab.autograd.random import using_generator
from gradlab.examples import faults, mistakes, models
from gradlab.examples.data import digits, photographs
from gradlab.examples.example import Example

__all__ = ["Example", "digits", "load", "names", "photographs"]

BUILDERS: dict[str, Callable[..., Example]] = {
    "conv1d_norm": models.conv1d_norm,
    "unet": models.unet,
    "mlp_batchnorm": models.mlp_batchnorm,
    "mish_mlp": models.mish_mlp,
    "groupnorm_cnn": models.groupnorm_cnn,
    **faults.BUILDERS,
    **mistakes.BUILDERS,
}


def names() -> list[str]:
    """Return the names that `load` accepts.

    Example:
        >>> "unet" in gl.examples.names()
        True
    """
    return list(BUILDERS)


def load(name: str, *, seed: int = 0, **options: Any) -> Example:
    """Build a new copy of an example, on the CPU.

    Args:
        name: One of `names()`.
        seed: The same seed gives the same weights and data.
        **options: The example's own options, such as `batch=` for a model. For a fault, `sound=True` gives
            the corrected version.

    Returns:
        An `Example`, which `gl.compare`, `gl.check` and `gl.Lab` can run.

    Example:
        >>> gl.examples.load("groupnorm_cnn", batch=4).inputs.shape
        (4, 3, 32, 32)
    """
    if name not in BUILDERS:
        raise ValueError(f"There is no example {name!r}. Choose one of {', '.join(BUILDERS)}.")
    known = inspect.signature(BUILDERS[name]).parameters
    if not any(option.kind is option.VAR_KEYWORD for option in known.values()) and options.keys() - known:
        unknown, choices = min(options.keys() - known), ", ".join(dict.fromkeys([*known, "seed"]))
        raise TypeError(f"The example {name!r} has no option {unknown!r}. It takes {choices}.")
    with using_generator(np.random.default_rng(seed)):
        return BUILDERS[name](**options, **{"seed": seed} if "seed" in known else {})
