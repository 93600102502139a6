"""`Tensor`: an array with a place in the graph, and NumPy's operators and names."""

# The ops import this module in turn, so mypy has not yet inferred their types when it reads Tensor.
# mypy: disable-error-code="has-type"

from __future__ import annotations

import builtins
import copy
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gradlab.autograd import creation, engine, observe
from gradlab.autograd.checks import DTypeError, ShapeError
from gradlab.autograd.function import unwrap
from gradlab.autograd.ops import elementwise, fused, products, reductions, shapes
from gradlab.autograd.writes import mark_written
from gradlab.backend.devices import Array, as_device, device_of, is_array, on_device, require_device, to_numpy
from gradlab.backend.dtypes import as_dtype, bfloat16, float16, float32, float64, is_float
from gradlab.kernels import dlpack
from gradlab.kernels.cast import widen


def destination(args: tuple[Any, ...], device: Any, dtype: Any) -> tuple[str | None, np.dtype | None]:
    """The device and dtype in the arguments of a `.to(...)`."""
    for arg in args:
        if isinstance(arg, Tensor):
            device, dtype = arg.device, arg.dtype
        elif isinstance(arg, str) and "/" in arg:
            device, dtype = arg.split("/", 1)
        elif str(arg).strip().lower().startswith(("cpu", "cuda", "gpu")):
            device = arg
        elif arg is not None:
            dtype = arg
    return None if device is None else require_device(device), None if dtype is None else as_dtype(dtype)


@dataclass
class HookHandle:
    hooks: list[Any]
    hook: Any

    def remove(self) -> None:
        if self.hook in self.hooks:
            self.hooks.remove(self.hook)


def _operator(op: type[elementwise.Elementwise], reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Tensor, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return op.of(other, self) if reflected else op.of(self, other)

    return method


def _operators(op: type[elementwise.Elementwise]) -> tuple[Callable[[Any, Any], Any], ...]:
    """`x + y`, `y + x` and `x += y`."""
    return _operator(op), _operator(op, reflected=True), lambda self, other: self._update(op.of(self, other))


class Tensor:
    """A NumPy or CuPy array that records the ops applied to it, so that gradients can be computed.

    It has NumPy's operators, indexing and method names. To create a tensor from other data, use `gl.tensor`.

    `x += y` and `x[i] = y` work in place. If an earlier op saved the overwritten values for its backward
    pass, `backward` raises a RuntimeError. Writes to the raw array, `x.data`, are not checked.

    Args:
        data: A NumPy or CuPy array. It is shared, not copied.
        requires_grad: Whether `backward` fills this tensor's `.grad`.

    Example:
        >>> x = gl.Tensor(np.array([1.0, 2.0]), requires_grad=True)
        >>> (x * x).sum().backward()
        >>> x.grad
        tensor([2., 4.], dtype=float64)
    """

    __array_priority__ = 1000  # so that `array * tensor` is a tensor

    def __init__(self, data: Array, requires_grad: bool = False) -> None:
        self.data = data
        self._slot: engine.Slot | None = None
        self._grad: Tensor | None = None
        if requires_grad:
            self.requires_grad = True

    @property
    def data(self) -> Array:
        """The raw NumPy or CuPy array. Ops on it are not recorded."""
        return self._data

    @data.setter
    def data(self, value: Any) -> None:
        if not is_array(value):
            value = np.asarray(value) if isinstance(value, np.generic) else unwrap(value)
            if not is_array(value):
                raise TypeError(f"A Tensor wraps an array, not {type(value).__name__}. Use gl.tensor(data).")
        self._data = value

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._data.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._data.ndim

    @property
    def size(self) -> int:
        """The number of elements, as in NumPy."""
        return self._data.size

    @property
    def dtype(self) -> np.dtype:
        """The NumPy dtype of the elements."""
        return self._data.dtype

    @property
    def device(self) -> str:
        """Where the values are stored: "cpu", "cuda" for the first GPU, or a name such as "cuda:1"."""
        return device_of(self._data)

    # Gradients

    @property
    def is_leaf(self) -> bool:
        """Whether this tensor is not the result of a recorded op."""
        return self._slot is None or self._slot.node is None

    @property
    def requires_grad(self) -> bool:
        """Whether `backward` computes a gradient for this tensor."""
        return self._slot is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and not is_float(self.dtype):
            raise DTypeError(f"Only floats have gradients, and this is {self.dtype}. Pass dtype='float32'.")
        if not wanted and not self.is_leaf:
            raise RuntimeError(
                "requires_grad can be turned off only on a leaf, but this tensor is the result of an op. "
                "Use .detach()."
            )
        self._slot = (self._slot or engine.Slot()) if wanted else None
        if wanted and self.is_leaf:
            self.retain_grad()

    def requires_grad_(self, wanted: bool = True) -> Self:
        """Set `requires_grad` to `wanted`, and return this tensor.

        Example:
            >>> gl.ones(2).requires_grad_().requires_grad
            True
        """
        self.requires_grad = wanted
        return self

    @property
    def grad(self) -> Any:
        """The gradient as a tensor, or None before the first `backward`."""
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        self._grad = value if value is None or isinstance(value, Tensor) else Tensor(value)

    def _tracked(self, action: str) -> engine.Slot:
        if self._slot is None:
            raise RuntimeError(
                f"Cannot {action}: this tensor depends on nothing that needs a gradient. Pass "
                "requires_grad=True to an input, and look for a detach(), numpy() or no_grad() on the way."
            )
        return self._slot

    def retain_grad(self) -> None:
        """Make `backward` fill `.grad` even though this tensor is not a leaf.

        Example:
            >>> y = 2 * gl.ones(2, requires_grad=True)
            >>> y.retain_grad()
            >>> y.sum().backward()
            >>> y.grad
            tensor([1., 1.], dtype=float32)
        """
        self._tracked("keep the gradient").keeper = weakref.ref(self)

    def register_hook(self, hook: Callable[[Array], Any]) -> HookHandle:
        """Call a function with this tensor's total gradient in each backward pass.

        Args:
            hook: Receives the gradient as a raw array. If it returns an array, that replaces the gradient.

        Returns:
            A handle whose `remove()` removes the hook.

        Example:
            >>> x = gl.ones(2, requires_grad=True)
            >>> handle = x.register_hook(lambda grad: 10 * grad)
            >>> x.sum().backward()
            >>> x.grad
            tensor([10., 10.], dtype=float32)
        """
        hooks = self._tracked("register a hook").hooks
        hooks.append(hook)
        return HookHandle(hooks, hook)

    def backward(self, grad: Any = None, retain_graph: bool = True) -> None:
        """Compute this tensor's gradient with respect to each leaf, and add it to the leaf's `.grad`.

        Args:
            grad: The gradient to start from, in this tensor's shape. Optional if there is only one element.
            retain_graph: Ignored. The graph always lives as long as this tensor does.

        Raises:
            RuntimeError: If a tensor that an op saved has since been modified in place, for example by `x +=
                y` or `optimizer.step()`.

        Example:
            >>> x = gl.tensor(3.0, requires_grad=True)
            >>> (x * x).backward()
            >>> x.grad
            tensor(6., dtype=float32)
        """
        self._tracked("run backward")
        if grad is None and self.size != 1:
            raise ShapeError(
                f"backward() needs a gradient for a result of shape {self.shape}. Pass one, or reduce the "
                "result to a number first."
            )
        engine.backward(self, np.ones(self.shape, self.dtype) if grad is None else creation.as_array(grad))

    def detach(self) -> Tensor:
        """Return a tensor that shares this one's memory, but is outside the graph.

        Example:
            >>> gl.ones(2, requires_grad=True).detach().requires_grad
            False
        """
        return Tensor(observe.run("detach", lambda array: array, (self._data,)))

    # Conversion

    def astype(self, dtype: Any) -> Tensor:
        """Return this tensor cast to `dtype`. Gradients flow back through the cast.

        Example:
            >>> gl.ones(2).astype("float16")
            tensor([1., 1.], dtype=float16)
        """
        return shapes.Cast.apply(self, as_dtype(dtype))

    def to(self, *args: Any, device: Any = None, dtype: Any = None) -> Tensor:
        """Return this tensor on another device or in another dtype. Gradients flow back through it.

        Args:
            *args: A device, a dtype, both as in "cuda/float16", or another tensor to match.
            device: "cpu", "cuda" or "cuda:1".
            dtype: Such as "float16".

        Example:
            >>> gl.ones(2).to("cpu", "float64")
            tensor([1., 1.], dtype=float64)
        """
        device, dtype = destination(args, device, dtype)
        moved = self if device in (None, self.device) else shapes.ToDevice.apply(self, device)
        return moved if dtype is None else moved.astype(dtype)

    def cpu(self) -> Tensor:
        """Return this tensor on the CPU.

        Example:
            >>> gl.ones(2).cpu().device
            'cpu'
        """
        return self.to("cpu")

    def cuda(self, index: int = 0) -> Tensor:
        """Return this tensor on the GPU with the given `index`.

        Example:
            >>> x = gl.ones(2).cuda()  # doctest: +SKIP
        """
        return self.to(as_device(f"cuda:{index}"))

    def copy(self) -> Tensor:
        """Return a copy with its own memory. Gradients flow back through it.

        Example:
            >>> gl.ones(2).copy()
            tensor([1., 1.], dtype=float32)
        """
        return shapes.Copy.apply(self, "K")

    def contiguous(self) -> Tensor:
        """Return this tensor if its memory is in C order, and otherwise a copy that is.

        Example:
            >>> gl.ones(2, 3).T.contiguous().data.flags.c_contiguous
            True
        """
        return self if self._data.flags.c_contiguous else shapes.Copy.apply(self, "C")

    def numpy(self) -> np.ndarray:
        """Return the values as a NumPy array. For a CPU tensor, it shares the tensor's memory.

        Example:
            >>> gl.ones(2).numpy()
            array([1., 1.], dtype=float32)
        """
        return observe.run("numpy", to_numpy, (self._data,))

    def tolist(self) -> Any:
        """Return the values as nested Python lists.

        Example:
            >>> gl.arange(3).tolist()
            [0, 1, 2]
        """
        return widen(self.numpy()).tolist()

    def item(self) -> Any:
        """Return the value of a one-element tensor as a Python number.

        Example:
            >>> gl.ones(3).sum().item()
            3.0
        """
        if self.size != 1:
            raise ShapeError(
                f"A tensor of shape {self.shape} is not one number. Reduce it with sum(), any() or all()."
            )
        return observe.run("item", lambda array: widen(to_numpy(array)).item(), (self._data,))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        with on_device(self.device):
            return dlpack.export(self._data, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or is_float(self.dtype):
            raise TypeError(
                f"Only a 0-d integer tensor can be used as an index, not {self.dtype} of shape {self.shape}."
            )
        return int(self)

    def __float__(self) -> builtins.float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        values = np.array2string(widen(to_numpy(self._data)), precision=4, separator=", ", prefix="tensor(")
        device = "" if self.device == "cpu" else f", device={self.device!r}"
        return f"tensor({values}, dtype={self.dtype}{device}{', requires_grad=True' * self.requires_grad})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or unpickled tensor is a leaf, with no graph and no hooks."""
        return type(self), (self._data, self.requires_grad and self.is_leaf), {"_grad": self._grad}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        with on_device(self.device):
            twin = type(self)(self._data.copy("K"), self.requires_grad and self.is_leaf)
        twin.grad = copy.deepcopy(self._grad, memo)
        return twin

    # Indexing, and changes in place

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return shapes.GetItem.apply(self, *shapes.as_key(key))

    def __setitem__(self, key: Any, values: Any) -> None:
        if (
            self._update(shapes.SetItem.apply(self, elementwise.operand(values), *shapes.as_key(key)))
            is not self
        ):
            raise RuntimeError(
                "Cannot write into a leaf that needs a gradient. Write into x.copy(), or under gl.no_grad()."
            )

    def _update(self, result: Tensor) -> Tensor:
        """Assign `result` in place. If it has a graph, the array is replaced instead of overwritten."""
        if result.shape != self.shape or is_float(result.dtype) != is_float(self.dtype):
            raise ShapeError(
                f"Cannot store a {result.dtype} result of shape {result.shape} in a {self.dtype} tensor of "
                f"shape {self.shape}. Write x = x + y instead of x += y."
            )
        result = result if result.dtype == self.dtype else result.astype(self.dtype)
        if result.requires_grad and self.requires_grad and self.is_leaf:
            return result
        if result.requires_grad:
            self._data, self._slot = result._data, result._slot
        elif result.dtype != self.dtype:  # an observer chose the dtype
            self._data = result._data
        else:
            with on_device(self.device):
                self._data[...] = result._data
            mark_written(self._data, "an assignment such as `x += y` or `x[i] = y`")
        return self

    # Ops

    @property
    def T(self) -> Tensor:
        """A view with the axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return self.swapaxes(-1, -2)

    def masked_fill(self, mask: Any, value: Any) -> Tensor:
        """Return a copy that has `value` wherever `mask` is true.

        Example:
            >>> gl.ones(2).masked_fill([True, False], 0)
            tensor([0., 1.], dtype=float32)
        """
        return elementwise.where(mask, value, self)

    def __rmatmul__(self, other: Any) -> Tensor:
        return products.matmul(other, self)

    def __pos__(self) -> Tensor:
        return self

    __hash__ = object.__hash__
    __add__, __radd__, __iadd__ = _operators(elementwise.Add)
    __sub__, __rsub__, __isub__ = _operators(elementwise.Sub)
    __mul__, __rmul__, __imul__ = _operators(elementwise.Mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(elementwise.Div)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(elementwise.FloorDiv)
    __mod__, __rmod__, __imod__ = _operators(elementwise.Mod)
    __pow__, __rpow__, __ipow__ = _operators(elementwise.Pow)
    __and__, __rand__, __iand__ = _operators(elementwise.And)
    __or__, __ror__, __ior__ = _operators(elementwise.Or)
    __xor__, __rxor__, __ixor__ = _operators(elementwise.Xor)
    __eq__, __ne__ = _operator(elementwise.Equal), _operator(elementwise.NotEqual)
    __lt__, __le__ = _operator(elementwise.Less), _operator(elementwise.LessEqual)
    __gt__, __ge__ = _operator(elementwise.Greater), _operator(elementwise.GreaterEqual)
    __neg__, __invert__, __matmul__ = elementwise.neg, elementwise.invert, products.matmul

    abs = __abs__ = elementwise.absolute
    clamp = clip = elementwise.clamp
    sign, floor, ceil, round = elementwise.sign, elementwise.floor, elementwise.ceil, elementwise.rint
    pow, square, reciprocal = elementwise.power, elementwise.square, elementwise.reciprocal
    sqrt, rsqrt, erf = elementwise.sqrt, elementwise.rsqrt, elementwise.erf
    exp, expm1 = elementwise.exp, elementwise.expm1
    log, log2, log10, log1p = elementwise.log, elementwise.log2, elementwise.log10, elementwise.log1p
    sin, cos, tan = elementwise.sin, elementwise.cos, elementwise.tan
    arcsin, arccos, arctan = elementwise.arcsin, elementwise.arccos, elementwise.arctan
    sinh, cosh, tanh = elementwise.sinh, elementwise.cosh, fused.tanh
    maximum, minimum, atan2 = elementwise.maximum, elementwise.minimum, elementwise.atan2
    isnan, isinf, isfinite = elementwise.isnan, elementwise.isinf, elementwise.isfinite
    relu, sigmoid, softmax, log_softmax = fused.relu, fused.sigmoid, fused.softmax, fused.log_softmax

    sum, mean, var, std = reductions.sum, reductions.mean, reductions.var, reductions.std
    max, min, argmax, argmin = reductions.amax, reductions.amin, reductions.argmax, reductions.argmin
    any, all, cumsum, logsumexp = (
        reductions.any_of,
        reductions.all_of,
        reductions.cumsum,
        reductions.logsumexp,
    )

    reshape, flatten, ravel = shapes.reshape, shapes.flatten, shapes.flatten
    squeeze, unsqueeze, broadcast_to = shapes.squeeze, shapes.expand_dims, shapes.broadcast_to
    transpose, permute, swapaxes = shapes.transpose, shapes.transpose, shapes.swapaxes
    take, repeat, flip, tril, triu = shapes.take, shapes.repeat, shapes.flip, shapes.tril, shapes.triu
    clone = copy

    def double(self) -> Tensor:
        """Return this tensor in float64.

        Example:
            >>> gl.ones(2).double()
            tensor([1., 1.], dtype=float64)
        """
        return self.astype(float64)

    def float(self) -> Tensor:
        """Return this tensor in float32.

        Example:
            >>> gl.arange(2).float()
            tensor([0., 1.], dtype=float32)
        """
        return self.astype(float32)

    def half(self) -> Tensor:
        """Return this tensor in float16.

        Example:
            >>> gl.ones(2).half()
            tensor([1., 1.], dtype=float16)
        """
        return self.astype(float16)

    def bfloat16(self) -> Tensor:
        """Return this tensor in bfloat16.

        Example:
            >>> gl.ones(2).bfloat16()
            tensor([1., 1.], dtype=bfloat16)
        """
        return self.astype(bfloat16)
