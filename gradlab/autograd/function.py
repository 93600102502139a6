"""`Function`: an op as a forward and a backward rule on raw arrays, and how a call of it joins the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gradlab.autograd import observe, tensors
from gradlab.autograd.checks import ShapeError, common_device
from gradlab.autograd.engine import Node, Slot, is_grad_enabled, no_grad
from gradlab.autograd.writes import require_unchanged
from gradlab.backend.devices import Array, DeviceError, device_of, is_array, namespace_of, on_device
from gradlab.backend.dtypes import is_float
from gradlab.kernels.cast import cast
from gradlab.kernels.reductions import sum_to

_SEVERAL = tuple, list


class Context:
    """Holds what an op saves for its backward pass. Any attribute can be set on it."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *values: Any) -> None:
        self.saved_tensors = _unwrap_all(values)


class Function:
    """Base class for an op with its own backward rule.

    Define the static methods `forward(ctx, *args)` and `backward(ctx, *grads)`, and call `.apply(*args)`.
    Both methods receive NumPy or CuPy arrays instead of tensors, so either can launch a kernel.

    `forward` returns an array or a tuple of arrays. `backward` returns a gradient, or None, for each
    positional argument of `forward`, and must not modify the gradients that it receives.
    `ctx.needs_input_grad` says which gradients are needed.

    Example:
        >>> class Cube(gl.Function):
        ...     @staticmethod
        ...     def forward(ctx, x):
        ...         ctx.save_for_backward(x)
        ...         return x**3
        ...
        ...     @staticmethod
        ...     def backward(ctx, dy):
        ...         (x,) = ctx.saved_tensors
        ...         return 3 * x**2 * dy
        >>> x = gl.tensor(2.0, requires_grad=True)
        >>> Cube.apply(x).backward()
        >>> x.grad
        tensor(12., dtype=float32)
    """

    forward: ClassVar[Callable[..., Any]]
    backward: ClassVar[Callable[..., Any]]

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` on `args` and `kwargs`, add the call to the graph, and return tensors.

        A tensor that needs a gradient must be a positional argument.
        """
        builtin = issubclass(cls, Builtin)
        name = cls.label(*args) if issubclass(cls, Builtin) else cls.__name__
        tracking, tensor = is_grad_enabled(), tensors.Tensor
        slots = [arg._slot if tracking and isinstance(arg, tensor) else None for arg in args]
        ctx = Context(tuple([slot is not None for slot in slots]))
        if not builtin and tracking:
            _refuse_hidden_tensors(name, args, kwargs)
        arrays = _unwrap_all(args)
        options = dict(zip(kwargs, _unwrap_all(kwargs.values()), strict=True)) if kwargs else kwargs
        result = observe.run(
            name, partial(_forward, cls, name, ctx), arrays, options, node=ctx, builtin=builtin
        )

        results = result if isinstance(result, tuple) else (result,)
        wrapped = [tensor(value) if is_array(value) else value for value in results]
        if any(ctx.needs_input_grad):
            node = _Call(cls, name, ctx, slots, arrays, results)
            for index, spec in enumerate(node.results):
                if spec is not None:
                    wrapped[index]._slot = Slot(node, index)
        return tuple(wrapped) if isinstance(result, tuple) else wrapped[0]


class Builtin(Function):
    """One of gradlab's own ops. Its backward may leave out trailing Nones, and leaves rounding to `_Call`."""

    name: ClassVar[str]
    mixes_devices: ClassVar[bool] = False

    @classmethod
    def label(cls, *args: Any) -> str:
        return cls.name


def unwrap(value: Any) -> Any:
    return value._data if isinstance(value, tensors.Tensor) else value


def _unwrap_all(values: Iterable[Any]) -> tuple[Any, ...]:
    """`unwrap` without a call for each value, since every op comes through here."""
    tensor = tensors.Tensor
    return tuple([value._data if isinstance(value, tensor) else value for value in values])


def _as_result(value: Any) -> Any:
    """NumPy turns a 0-d result into a scalar."""
    return np.asarray(value) if isinstance(value, np.generic) else unwrap(value)


def _refuse_hidden_tensors(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    hidden = [*kwargs.values(), *(item for arg in args if isinstance(arg, list | tuple) for item in arg)]
    if any(isinstance(value, tensors.Tensor) and value.requires_grad for value in hidden):
        raise TypeError(
            f"{name}.apply computes gradients only for positional arguments, but got a tensor that "
            "requires a "
            "gradient in a list or by keyword. Pass it as a positional argument."
        )


@np.errstate(all="ignore")
def _forward(function: type[Function], name: str, ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    arrays = list(filter(is_array, args))
    if issubclass(function, Builtin):
        with on_device(common_device(name, arrays[:1] if function.mixes_devices else arrays)):
            result = function.forward(ctx, *args, **kwargs)
    else:
        with on_device(common_device(name, arrays[:1])), no_grad():
            result = function.forward(ctx, *args, **kwargs)
    if is_array(result):
        return result
    results = tuple(map(_as_result, result if isinstance(result, _SEVERAL) else [result]))
    if not any(map(is_array, results)):
        raise TypeError(f"{name}.forward must return an array or a tuple of arrays, not {result!r}.")
    return results if isinstance(result, _SEVERAL) else results[0]


@dataclass(slots=True)
class _Spec:
    shape: tuple[int, ...]
    dtype: np.dtype
    device: str

    @classmethod
    def of(cls, value: Any) -> _Spec | None:
        """None for a value that can have no gradient."""
        if is_array(value) and is_float(value.dtype):
            return cls(value.shape, value.dtype, device_of(value))
        return None

    def zeros(self) -> Array:
        with on_device(self.device):
            return namespace_of(self.device).zeros(self.shape, self.dtype)


class _Call(Node):
    def __init__(
        self,
        function: type[Function],
        name: str,
        ctx: Context,
        slots: list[Slot | None],
        args: tuple[Any, ...],
        results: tuple[Any, ...],
    ) -> None:
        super().__init__(slots)
        self.function, self.name, self.ctx = function, name, ctx
        vars(ctx)["_time"] = self.time  # tells an observer which node is running
        self.builtin = issubclass(function, Builtin)
        self.arguments = [_Spec.of(arg) if slot else None for slot, arg in zip(slots, args, strict=True)]
        self.results = [_Spec.of(result) for result in results]

    def backward(self, gradients: dict[int, Array]) -> tuple[Array | None, ...]:
        require_unchanged(self.name, vars(self.ctx).values(), self.time)
        grads = tuple(
            [
                gradients[at] if at in gradients else spec and spec.zeros()
                for at, spec in enumerate(self.results)
            ]
        )
        return observe.run(
            self.name, self._rule, grads, phase="backward", node=self.ctx, builtin=self.builtin
        )

    @np.errstate(all="ignore")
    def _rule(self, *grads: Array | None) -> tuple[Array | None, ...]:
        if not hasattr(self.function, "backward"):
            raise NotImplementedError(f"{self.name} has no gradient. Give it a static backward(ctx, grad).")
        with on_device(next(filter(None, self.results)).device), nullcontext() if self.builtin else no_grad():
            result = self.function.backward(self.ctx, *grads)
            results = list(result) if isinstance(result, _SEVERAL) else [result]
            expected = len(self.arguments)
            if self.builtin:
                results += [None] * (expected - len(results))
            if len(results) < expected or any(extra is not None for extra in results[expected:]):
                raise ValueError(
                    f"{self.name}.backward returned {len(results)} gradient(s), but its forward took "
                    f"{expected} argument(s). Return one for each: None for those that have no gradient."
                )
            for position, spec in enumerate(self.arguments):
                gradient = results[position]
                results[position] = (
                    None if spec is None or gradient is None else self._fit(gradient, spec, position)
                )
            return tuple(results[:expected])

    def _fit(self, gradient: Array, spec: _Spec, position: int) -> Array:
        """Undo broadcasting, and round to the argument's dtype."""
        if not is_array(gradient) and not is_array(gradient := _as_result(gradient)):
            raise TypeError(
                f"{self.name}.backward must return arrays or None, not {type(gradient).__name__}."
            )
        if device_of(gradient) != spec.device:
            raise DeviceError(
                f"{self.name}.backward returned a gradient on {device_of(gradient)} for argument {position}, "
                f"which is on {spec.device}. Compute it with the array module of the incoming gradient."
            )
        if gradient.shape != spec.shape:
            sizes = zip(reversed(spec.shape), reversed(gradient.shape), strict=False)
            if gradient.ndim < len(spec.shape) or any(own not in (1, got) for own, got in sizes):
                raise ShapeError(
                    f"{self.name}.backward returned a gradient of shape {gradient.shape} for argument "
                    f"{position}, which has shape {spec.shape}. Return the gradients in the order of "
                    "forward's arguments, each in its argument's shape."
                )
            gradient = sum_to(gradient, spec.shape)
        return cast(gradient, spec.dtype)
