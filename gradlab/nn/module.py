"""`Module` and `Parameter`, laid out like PyTorch's."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Self

import numpy as np

from gradlab.autograd import Tensor, tensor
from gradlab.autograd.checks import DTypeError, ShapeError
from gradlab.autograd.creation import as_array
from gradlab.autograd.function import unwrap
from gradlab.autograd.tensors import destination
from gradlab.autograd.writes import mark_written
from gradlab.backend.devices import Array, DeviceError, device_of, is_array, on_device, to_device
from gradlab.backend.dtypes import as_float, is_float
from gradlab.kernels.cast import cast

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_before_call: ContextVar[tuple[Callable[[Module], None], set[int]] | None] = ContextVar(
    "before_call", default=None
)


@contextmanager
def before_each_call(hook: Callable[[Module], None]) -> Iterator[None]:
    """Call `hook` with each module that runs in this block, except modules created inside the block."""
    token = _before_call.set((hook, set()))
    try:
        yield
    finally:
        _before_call.reset(token)


class Parameter(Tensor):
    """A tensor that a module learns. Assigning it to an attribute of a module registers it.

    Args:
        data: The initial values. The memory of a tensor or an array is shared, not copied.
        requires_grad: False freezes the parameter.

    Example:
        >>> nn.Parameter(gl.zeros(2))
        tensor([0., 0.], dtype=float32, requires_grad=True)
    """

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data if is_array(unwrap(data)) else tensor(data), requires_grad)


class Module:
    """Base class for layers and models, with the interface of `torch.nn.Module`.

    In a subclass, call `super().__init__()`, assign parameters and layers to attributes, and define
    `forward`.

    Example:
        >>> class Scale(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.weight = nn.Parameter([2.0])
        ...
        ...     def forward(self, x):
        ...         return self.weight * x
        >>> Scale()(gl.tensor([3.0])).item()
        6.0
    """

    forward: Callable[..., Any]
    _counters: ClassVar[tuple[str, ...]] = ()  # integer attributes that belong in the state dict

    def __init__(self) -> None:
        self._parameters: dict[str, Any]
        self._buffers: dict[str, Any]
        self._modules: dict[str, Any]
        vars(self).update({registry: {} for registry in _REGISTRIES}, training=True)
        if watched := _before_call.get():
            watched[1].add(id(self))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (watched := _before_call.get()) and id(self) not in watched[1]:
            watched[0](self)
        try:
            return self._call_impl(*args, **kwargs)
        except (DeviceError, DTypeError, ShapeError) as error:
            # Each enclosing module rewrites the message, so it ends up with the layer's full name.
            layer, message = vars(error).setdefault("_origin", (self, str(error)))
            name = next((name for name, module in self.named_modules() if module is layer), "")
            place = f"layer {name!r} ({type(layer).__name__})" if name else type(layer).__name__
            error.args = (f"In {place}: {message}",)
            raise

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    # Attributes

    def _registry(self, name: str) -> dict[str, Any] | None:
        state = vars(self)
        for key in _REGISTRIES:
            if name in state.get(key, ()):
                return state[key]
        return None

    def __getattr__(self, name: str) -> Any:
        if (registry := self._registry(name)) is not None:
            return registry[name]
        if name in _REGISTRIES:
            raise AttributeError(f"Call super().__init__() first in {type(self).__name__}.__init__.")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        registry = self._registry(name)
        if isinstance(value, Parameter):
            self._register(self._parameters, name, value)
        elif isinstance(value, Module):
            self._register(self._modules, name, value)
        elif registry is None:
            object.__setattr__(self, name, value)
        elif registry is self._buffers:
            self.register_buffer(name, value)
        elif value is None:
            registry[name] = None
        else:
            kind = "nn.Parameter" if registry is self._parameters else "nn.Module"
            raise TypeError(
                f"{name!r} holds an {kind}, so it cannot become a {type(value).__name__}. Use {kind}."
            )

    def __delattr__(self, name: str) -> None:
        if (registry := self._registry(name)) is None:
            object.__delattr__(self, name)
        else:
            del registry[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._parameters, *self._buffers, *self._modules]

    def _register(self, registry: dict[str, Any], name: str, value: Any) -> None:
        if not name or "." in name or (hasattr(type(self), name) and name != "forward"):
            raise ValueError(
                f"Cannot register {name!r}: a name must not be empty, contain a dot or be the name of a "
                "method."
            )
        if name not in registry and (name in vars(self) or self._registry(name) is not None):
            delattr(self, name)
        registry[name] = value

    def register_parameter(self, name: str, value: Parameter | None) -> None:
        """Add `value` as the parameter `name`. None reserves the name for an optional parameter."""
        if not isinstance(value, Parameter | None):
            raise TypeError(
                f"Parameter {name!r} must be an nn.Parameter or None, not {type(value).__name__}."
            )
        self._register(self._parameters, name, value)

    def register_buffer(self, name: str, value: Any) -> None:
        """Add `value` as the buffer `name`: state that is converted and saved, but not learned."""
        self._register(self._buffers, name, value if isinstance(value, Tensor | None) else tensor(value))

    def add_module(self, name: str, module: Module | None) -> None:
        """Add `module` as the child `name`."""
        if not isinstance(module, Module | None):
            raise TypeError(f"Layer {name!r} must be a gradlab nn.Module, not {module!r}.")
        self._register(self._modules, name, module)

    # Walking the tree

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Yield the name and the module of each direct child."""
        return _distinct((name, child) for name, child in self._modules.items() if child is not None)

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        """Yield the name and the module of this module and of each descendant.

        Args:
            prefix: Put before each name.
            remove_duplicate: Whether to list a shared object only under its first name.
        """
        seen, stack = set(), [(prefix, self)]
        while stack:
            name, module = stack.pop()
            if module is not None and not (remove_duplicate and id(module) in seen):
                seen.add(id(module))
                yield name, module
                stack += [(_join(name, key), child) for key, child in reversed(module._modules.items())]

    def _named(self, registry: str, prefix: str, recurse: bool, distinct: bool) -> Iterator[tuple[str, Any]]:
        members = (
            (_join(path, name), value)
            for path, module in (self.named_modules(prefix, distinct) if recurse else [(prefix, self)])
            for name, value in getattr(module, registry).items()
            if value is not None
        )
        return _distinct(members) if distinct else members

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yield the name and the tensor of each parameter.

        Args:
            prefix: Put before each name.
            recurse: Whether to include those of submodules.
            remove_duplicate: Whether to list a shared object only under its first name.
        """
        return self._named("_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and the tensor of each buffer.

        Args:
            prefix: Put before each name.
            recurse: Whether to include those of submodules.
            remove_duplicate: Whether to list a shared object only under its first name.
        """
        return self._named("_buffers", prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        """Yield each direct child."""
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        """Yield this module and each descendant."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Yield each parameter once. With `recurse`, those of submodules are included."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Yield each buffer once. With `recurse`, those of submodules are included."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, name: str) -> Module:
        """Return the descendant with the dotted `name`, such as "encoder.0"."""
        module = self
        for part in name.split(".") if name else ():
            if (module := module._modules.get(part)) is None:  # type: ignore[assignment]
                raise AttributeError(f"{type(self).__name__} has no layer {name!r}.")
        return module

    def apply(self, function: Callable[[Module], Any]) -> Self:
        """Call `function` on each descendant and then on this module. Returns this module."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    # State

    def train(self, mode: bool = True) -> Self:
        """Set training mode, or eval mode if `mode` is False, in all submodules. Returns this module."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Set eval mode in all submodules. Returns this module."""
        return self.train(False)

    def requires_grad_(self, wanted: bool = True) -> Self:
        """Set `requires_grad` of every parameter to `wanted`. Returns this module."""
        for parameter in self.parameters():
            parameter.requires_grad = wanted
        return self

    def zero_grad(self) -> None:
        """Set every parameter's `.grad` to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def to(self, *args: Any, device: Any = None, dtype: Any = None) -> Self:
        """Convert the parameters, their gradients and the buffers in place. Returns this module.

        Args:
            *args: A device, a dtype, both as in "cuda/float16", or a tensor to match.
            device: "cpu", "cuda" or "cuda:1".
            dtype: A float dtype. Integer buffers keep theirs.

        Example:
            >>> nn.Linear(2, 2).to("float16").weight.dtype
            dtype('float16')
        """
        device, dtype = destination(args, device, dtype)
        dtype = None if dtype is None else as_float(dtype)
        state = [*self.parameters(), *self.buffers()]
        for value in state + [value.grad for value in state if value.grad is not None]:
            kept = dtype is None or not is_float(value.dtype)
            value.data = _converted(value.data, device or value.device, value.dtype if kept else dtype)
        return self

    def cpu(self) -> Self:
        """Move this module to the CPU, and return it."""
        return self.to("cpu")

    def cuda(self, index: int = 0) -> Self:
        """Move this module to the GPU with the given `index`, and return it."""
        return self.to(f"cuda:{index}")

    def double(self) -> Self:
        """Convert this module to float64, and return it."""
        return self.to("float64")

    def float(self) -> Self:
        """Convert this module to float32, and return it."""
        return self.to("float32")

    def half(self) -> Self:
        """Convert this module to float16, and return it."""
        return self.to("float16")

    def bfloat16(self) -> Self:
        """Convert this module to bfloat16, and return it."""
        return self.to("bfloat16")

    def _state(self) -> dict[str, tuple[Module, str]]:
        return {
            _join(path, name): (module, name)
            for path, module in self.named_modules(remove_duplicate=False)
            for name in (*module._parameters, *module._buffers, *module._counters)
            if getattr(module, name) is not None
        }

    def state_dict(self) -> dict[str, Tensor]:
        """Return the parameters and buffers by name. As in PyTorch, they share the model's memory."""
        return {key: Tensor(as_array(getattr(*place))) for key, place in self._state().items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Copy values into the parameters and buffers. If any does not fit, nothing is changed.

        Args:
            state: Tensors or arrays by name. A PyTorch state dict works too.
            strict: Whether a missing or unexpected name is an error.

        Example:
            >>> model = nn.Linear(2, 2)
            >>> model.load_state_dict({"bias": np.ones(2)}, strict=False)
            >>> model.bias.tolist()
            [1.0, 1.0]
        """
        places = self._state()
        arrays = {key: as_array(value) for key, value in state.items() if key in places}
        problems = [
            f"{key!r} has shape {array.shape}, not {shape}"
            for key, array in arrays.items()
            if array.shape != (shape := np.shape(getattr(*places[key])))
        ]
        if strict:
            problems += [f"{key!r} is missing" for key in places if key not in state]
            problems += [f"{key!r} is not in the model" for key in state if key not in places]
        if problems:
            raise ValueError(f"This state does not fit the {type(self).__name__}: {'; '.join(problems)}.")
        for key, array in arrays.items():
            if isinstance(own := getattr(*places[key]), Tensor):
                with on_device(own.device):
                    own.data[...] = _converted(array, own.device, own.dtype)
                mark_written(own.data, "load_state_dict()")
            else:
                setattr(*places[key], int(array))

    # Printing

    def extra_repr(self) -> str:
        """The constructor's arguments that the layer keeps, and that differ from their defaults."""
        shown = []
        for name, argument in inspect.signature(type(self)).parameters.items():
            if name == "bias" and name in self._parameters and isinstance(argument.default, bool):
                value: Any = self.bias is not None
            elif isinstance(value := vars(self).get(name, argument.empty), Tensor) or is_array(value):
                continue
            if value is not argument.empty and not _same(value, argument.default):
                text = getattr(value, "__name__", None) or repr(value)
                shown.append(text if argument.default is argument.empty else f"{name}={text}")
        return ", ".join(shown)

    def __repr__(self) -> str:
        extra, children = self.extra_repr(), [f"({name}): {child!r}" for name, child in self._modules.items()]
        if not children:
            return f"{type(self).__name__}({extra})"
        body = textwrap.indent("\n".join(filter(None, [extra, *children])), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


def _same(value: Any, default: Any) -> bool:
    return value == default or (
        isinstance(value, tuple) and len(value) > 0 and all(v == default for v in value)
    )


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _distinct(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for name, value in pairs:
        first.setdefault(id(value), (name, value))
    return iter(first.values())


def _converted(array: Array, device: str, dtype: Any) -> Array:
    with on_device(device_of(array)):
        return to_device(cast(array, dtype), device)
