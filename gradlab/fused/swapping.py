"""Put the drop-in norms into a model, each with the activation that follows it."""

import inspect
from collections import Counter, defaultdict
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from gradlab.fused import norms
from gradlab.fused.activations import as_activation
from gradlab.kernels.activations import IDENTITY, Activation

Model = TypeVar("Model", bound=nn.Module)
_DROP_INS = {
    getattr(nn, name): kind
    for name, kind in vars(norms).items()
    if isinstance(kind, type) and issubclass(kind, nn.Module) and hasattr(nn, name)
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Absorbed(nn.Identity):
    """An activation that the norm before it now applies."""

    is_paired = True


class SharedReLU(nn.ReLU):
    """It follows other layers too. Applying it twice would be right as well, so the mark only saves time."""

    is_paired = True

    def forward(self, input: Tensor) -> Tensor:
        done = not torch.compiler.is_compiling() and vars(input).pop(norms.RECTIFIED, False)
        return input if done else super().forward(input)


def swap(model: Model) -> Model:
    """Change the model in place. Its weights, and their names, stay the same."""
    before, after = _neighbours(model)
    pairs = {
        norm: follower
        for norm, (follower, *others) in after.items()
        if type(norm) in _DROP_INS and follower and not others and _kernel_of(follower)
        if not any(getattr(it, table) for it in (norm, follower) for table in _HOOKS)
    }
    followers: dict[Any, Any] = {}
    for follower in set(pairs.values()):
        if all(pairs.get(it) is follower for it in before[follower]):
            followers[follower] = Absorbed
        elif type(follower) is nn.ReLU:
            followers[follower] = SharedReLU
    norm: Any
    for norm in model.modules():
        if type(norm) in _DROP_INS and "forward" not in vars(norm):
            norm.__class__, norm.is_paired = _DROP_INS[type(norm)], pairs.get(norm) in followers
            norm.activation = _kernel_of(pairs[norm]) if norm.is_paired else IDENTITY
    for follower, kind in followers.items():
        follower.__class__ = kind
    return model


def _kernel_of(module: nn.Module) -> Activation | None:
    if not type(module).__module__.startswith("torch.nn.modules.activation") or "forward" in vars(module):
        return None
    try:
        return as_activation(module)
    except (TypeError, ValueError):
        return None


class _OwnCode(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def _neighbours(model: nn.Module) -> tuple[dict[Any, set[Any]], dict[Any, set[Any]]]:
    """For each layer, those that feed it and those that it feeds. None stands for any other code."""
    before: dict[Any, set[Any]] = defaultdict(set)
    after: dict[Any, set[Any]] = defaultdict(set)
    holders = Counter(child for module in model.modules() for child in module.children())
    for parent in (module for module in model.modules() if module._modules):
        graphs = _graphs(parent)
        for child in parent.children():
            if graphs is None or holders[child] > 1 or "forward" in vars(child):
                before[child].add(None)
                after[child].add(None)
        for graph in graphs or ():
            layers = {
                node: parent.get_submodule(str(node.target))
                for node in graph.nodes
                if node.op == "call_module"
            }
            for node, layer in layers.items():
                before[layer] |= {layers.get(it) for it in node.all_input_nodes}
                after[layer] |= {layers.get(user) for user in node.users}
    return before, {layer: users for layer, users in after.items() if users}


def _graphs(module: nn.Module) -> list[fx.Graph] | None:
    """Its own code in both modes, with and without its optional arguments. None if that may not be all."""
    parameters = inspect.signature(module.forward).parameters.values()
    optional = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.default is not parameter.empty
    }
    if len(optional) > 1 or "forward" in vars(module):
        return None
    graphs = []
    for training in (True, False):
        # Tracing runs the code, which may write to the module.
        twin: Any = object.__new__(type(module))
        vars(twin).update(vars(module), training=training, _buffers={}, _parameters=dict(module._parameters))
        twin._buffers.update(
            {name: buffer.clone() for name, buffer in module._buffers.items() if buffer is not None}
        )
        try:
            graphs += [_OwnCode().trace(twin, given) for given in ({}, optional)[: 1 + len(optional)]]
        except Exception:  # it branches on its input
            return None
    return graphs
