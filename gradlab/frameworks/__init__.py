"""What differs between PyTorch, gradlab's own core and Flax, and tools for their trees of modules."""

import sys
from collections.abc import Collection
from typing import Any

from gradlab.frameworks.native import Native
from gradlab.frameworks.object_graph import ObjectGraph
from gradlab.frameworks.protocols import Framework
from gradlab.frameworks.tree import leaves

OLDEST_TORCH = (2, 6)
_FOREIGN = {
    ("flax.nnx", "Module"): "Flax",
    ("flax.linen", "Module"): "Flax",
    ("jax", "Array"): "JAX",
    ("keras", "Layer"): "Keras",
    ("tensorflow", "Module"): "TensorFlow",
    ("mlx.nn", "Module"): "MLX",
}


def frameworks() -> list[Framework]:
    """The frameworks in use. PyTorch is among them only if the user has imported it."""
    if sys.modules.get("torch") is None:
        return [Native()]
    version = str(sys.modules["torch"].__version__)
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise RuntimeError(f"gradlab needs PyTorch {oldest} or later, and this is {version}. Upgrade it.")
    from gradlab.frameworks.torch import Torch

    return [Native(), Torch()]


def framework_for(model: Any, inputs: Any = None) -> Framework:
    """The framework of a module.

    For a function, it is inferred from the inputs or from the modules that it uses.
    """
    known = frameworks()
    for framework in known:
        if isinstance(model, framework.module_type):
            return framework
    graphs = {framework: ObjectGraph(framework, [model]) for framework in known}
    by_modules = [framework for framework in known if graphs[framework].of_type(framework.module_type)]
    if not by_modules and (reason := why_foreign(inputs, graphs[known[-1]].objects.values())):
        raise TypeError(reason)
    if isinstance(model, type) or not callable(model):
        what = (
            f"the class {model.__name__}: call it" if isinstance(model, type) else f"a {type(model).__name__}"
        )
        raise TypeError(
            f"The model must be a gradlab nn.Module, a torch.nn.Module or a function, not {what}."
        )
    by_inputs = [framework for framework in known if leaves(inputs, framework.tensor_type)]
    return (by_inputs or by_modules or known)[0]


def why_foreign(data: Any, parts: Collection[Any] = ()) -> str | None:
    """Why a model is refused, if its data or its parts belong to a framework that gradlab cannot run."""
    for (module, name), library in _FOREIGN.items():
        kind = getattr(sys.modules.get(module), name, None)
        if kind and (leaves(data, kind) or any(isinstance(part, kind) for part in parts)):
            return (
                f"gradlab can run PyTorch models and its own, but this model uses {library}. To examine a "
                "Flax model, record it in each dtype with `with gl.record(model) as run:`, and pass the two "
                "runs to `gl.diff`. For other frameworks, `gl.diff` takes two dicts of the layers' outputs."
            )
    return None
