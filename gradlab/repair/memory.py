"""The memory that a model's tensors take."""

import math

from gradlab.frameworks.modules import entries, walk
from gradlab.frameworks.protocols import Framework, Module, Tensor
from gradlab.frameworks.tree import leaves
from gradlab.repair.quantised import is_packed


def tensor_bytes(tensor: Tensor) -> int:
    if hasattr(tensor, "__tensor_flatten__"):  # a subclass that keeps codes and scales, as torchao's do
        return sum(tensor_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def weight_bytes(framework: Framework, model: Module, gradients: bool) -> int:
    """Of the weights and buffers, and optionally of the weights' gradients. A tied weight counts once."""
    tensors: dict[int, Tensor] = {}
    for _, module in walk(model, enter=lambda parent, _: not is_packed(parent)):
        if is_packed(module):
            found = [*leaves(module.state_dict(), framework.tensor_type).values()]
        else:
            found = [tensor for _, tensor in (*entries(module._parameters), *entries(module._buffers))]
        tensors |= {id(tensor): tensor for tensor in found}
    return sum(tensor_bytes(t) * (2 if gradients and t.requires_grad else 1) for t in tensors.values())


def size_text(count: int) -> str:
    unit, size = ("MB", 1e6) if abs(count) >= 1e6 else ("kB", 1e3)
    return f"{count / size:,.1f} {unit}"
