"""Modules that hold or wrap others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from gradlab.autograd import Function, Tensor, concatenate
from gradlab.autograd.checks import ShapeError
from gradlab.nn.module import Module


class Identity(Module):
    """Returns its input unchanged. As in PyTorch, the constructor ignores its `args` and `kwargs`.

    Example:
        >>> nn.Identity()(gl.ones(2))
        tensor([1., 1.], dtype=float32)
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, x: Any) -> Any:
        return x


def _is_autograd_function(value: Any) -> bool:
    return issubclass(value if isinstance(value, type) else type(value), Function)


class Lambda(Module):
    """Wraps a function as a layer.

    Args:
        fn: A function of tensors, or a `gl.Function`, whose `apply` is then called.

    Example:
        >>> nn.Lambda(lambda x: 2 * x)(gl.ones(2))
        tensor([2., 2.], dtype=float32)
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        if _is_autograd_function(fn):
            fn = fn.apply  # type: ignore[attr-defined]
        if not callable(fn):
            raise TypeError(f"Expected a layer or a function, not {fn!r}.")
        self.fn = fn

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)


def _as_layer(layer: Any) -> Module:
    if isinstance(layer, type) and not _is_autograd_function(layer):
        raise TypeError(f"Expected a layer, not the class {layer.__name__}. Write {layer.__name__}(...).")
    if any(base.__module__.startswith("torch.") for base in type(layer).__mro__):
        raise TypeError(
            f"{type(layer).__name__} is PyTorch's, not a gradlab layer. Put it in a torch.nn.Sequential."
        )
    return layer if isinstance(layer, Module) else Lambda(layer)


class ModuleList(Module):
    """A list of layers, named "0", "1" and so on. It registers their parameters, but has no `forward`.

    Args:
        modules: The initial layers. A plain function is wrapped in a `Lambda`.

    Example:
        >>> layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        >>> len(list(layers.parameters()))
        6
    """

    def __init__(self, modules: Iterable[Any] = ()) -> None:
        super().__init__()
        self.extend(modules)

    def _renumber(self, layers: list[Module]) -> None:
        self._modules = {str(index): layer for index, layer in enumerate(layers)}

    def append(self, layer: Any) -> Self:
        """Add `layer` at the end, and return this container."""
        self.add_module(str(len(self)), _as_layer(layer))
        return self

    def extend(self, layers: Iterable[Any]) -> Self:
        """Add `layers` at the end, and return this container."""
        for layer in list(layers):
            self.append(layer)
        return self

    def insert(self, index: int, layer: Any) -> None:
        """Insert `layer` before position `index`, and renumber all layers."""
        layers = list(self)
        layers.insert(index, _as_layer(layer))
        self._renumber(layers)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._modules.values())

    def __getitem__(self, index: int | slice | str) -> Any:
        if isinstance(index, str):
            return self._modules[index]
        if isinstance(index, slice):
            part = Chain() if isinstance(self, Chain) else ModuleList()
            return part.extend(list(self)[index])
        return list(self)[index]

    def __setitem__(self, index: int, layer: Any) -> None:
        self._modules[list(self._modules)[index]] = _as_layer(layer)

    def __delitem__(self, index: int | slice) -> None:
        layers = list(self)
        del layers[index]
        self._renumber(layers)


class Chain(ModuleList):
    """Runs layers one after another. Also available as `Sequential`.

    Args:
        *layers: Modules or functions, which run in this order. Pass one dict instead to name them.

    Example:
        >>> nn.Chain(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 2))(gl.randn(3, 8)).shape
        (3, 2)
    """

    def __init__(self, *layers: Any) -> None:
        super().__init__()
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            for name, layer in layers[0].items():
                self.add_module(name, _as_layer(layer))
        else:
            self.extend(layers[0] if len(layers) == 1 and isinstance(layers[0], list | tuple) else layers)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


class Residual(Chain):
    """Computes `x + layers(x)`. The layers must keep the input's shape.

    Args:
        *layers: Modules or functions, which run in this order. Pass one dict instead to name them.

    Example:
        >>> nn.Residual(nn.ReLU())(gl.tensor([-1.0, 2.0]))
        tensor([-1.,  4.], dtype=float32)
    """

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        if y.shape != x.shape:
            raise ShapeError(f"A residual block must keep its input's shape, {x.shape}, but gives {y.shape}.")
        return x + y


class SkipConcat(Chain):
    """Concatenates `layers(x)` and `x`, in that order, along the axis `dim`.

    Args:
        *layers: Modules or functions, which run in this order. Pass one dict instead to name them.

    Example:
        >>> nn.SkipConcat(nn.Linear(8, 2))(gl.randn(3, 8)).shape
        (3, 10)
    """

    def __init__(self, *layers: Any, dim: int = 1) -> None:
        super().__init__(*layers)
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return concatenate([super().forward(x), x], self.dim)


Sequential = Chain
