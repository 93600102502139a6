"""Put the drop-in norms into a model."""

import inspect
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from gradlab.fused import handwritten, norms, pairing
from gradlab.fused.sites import sites_of
from gradlab.kernels.activations import IDENTITY

Model = TypeVar("Model", bound=nn.Module)
_DROP_INS = {
    getattr(nn, name): kind
    for name, kind in vars(norms).items()
    if isinstance(kind, type) and issubclass(kind, nn.Module) and hasattr(nn, name)
}


def swap(model: Model) -> Model:
    """Run a model's norms on gradlab's kernels, each fused with the residual and the activation after it.

    Every module still computes what it did when it is called alone, sliced out, hooked or replaced.

    Args:
        model: A PyTorch module. It is changed in place, and keeps its weights and their names.

    Returns:
        The same model.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> model = fused.swap(torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.SiLU()))
        >>> isinstance(model[0], fused.GroupNorm)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"swap takes a torch.nn.Module, not a {type(model).__name__}.")
    module: Any
    for module in model.modules():
        if type(module) in _DROP_INS and "forward" not in vars(module):
            # torch.fx looks at `__module__` to tell the layers that it does not trace into.
            vars(module).update(activation=IDENTITY, __module__=type(module).__module__)
            module.__class__ = _DROP_INS[type(module)]
        elif epsilon := handwritten.epsilon_of(module):
            module.__class__ = handwritten.fused_class(module.__class__, epsilon)
    for parent in model.modules():
        for norm, follower in _pairs(parent):
            if type(norm) in _DROP_INS.values() and norm.activation == IDENTITY:
                norm.is_paired = True
                if isinstance(follower, nn.Module):
                    vars(follower)["is_paired"] = True
    return model


def _pairs(parent: nn.Module) -> Iterator[tuple[Any, Any]]:
    if type(parent).forward is nn.Sequential.forward:
        pairs = ((child, pairing.follower_in(parent, child)) for child in parent.children())
        yield from ((child, follower) for child, follower in pairs if pairing.kernel_of(follower))
    for kind in type(parent).__mro__ if parent._modules else ():
        for method in map(inspect.unwrap, filter(inspect.isfunction, vars(kind).values())):
            for site in sites_of(method.__code__).values() if inspect.isfunction(method) else ():
                follower = pairing.follower_at(site, parent, method.__globals__)
                if (kernel := pairing.kernel_of(follower)) and (pairing.can_add(kernel) or not site.adds):
                    yield parent._modules.get(site.norm), follower
