"""What differs between PyTorch, gradlab's own core and Flax, and tools for their trees of modules."""

import sys
from typing import Any

from gradlab.frameworks.native import Native
from gradlab.frameworks.object_graph import ObjectGraph
from gradlab.frameworks.protocols import Framework
from gradlab.frameworks.tree import leaves

OLDEST_TORCH = (2, 6)


def frameworks() -> list[Framework]:
    """PyTorch counts only once the user has imported it."""
    if sys.modules.get("torch") is None:
        return [Native()]
    version = str(sys.modules["torch"].__version__)
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise RuntimeError(f"gradlab needs PyTorch {oldest} or later, and this is {version}. Upgrade it.")
    from gradlab.frameworks.torch import Torch

    return [Native(), Torch()]


def framework_for(model: Any, inputs: Any = None) -> Framework:
    known = frameworks()
    for framework in known:
        if isinstance(model, framework.module_type):
            return framework
    if isinstance(model, type) or not callable(model):
        what = (
            f"the class {model.__name__}: call it" if isinstance(model, type) else f"a {type(model).__name__}"
        )
        raise TypeError(
            f"The model must be a gradlab nn.Module, a torch.nn.Module or a function, not {what}."
        )
    by_inputs = [it for it in known if leaves(inputs, it.tensor_type)]
    return next(
        iter(by_inputs or (it for it in known if ObjectGraph(it, [model]).of_type(it.module_type))), known[0]
    )
