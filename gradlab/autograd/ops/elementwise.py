"""Broadcasting arithmetic and math. Each op is one formula for its value and one for each gradient."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gradlab.autograd.checks import DTypeError, ShapeError
from gradlab.autograd.function import Builtin, unwrap
from gradlab.backend.devices import Array, is_array, namespace
from gradlab.backend.dtypes import float32, is_float, promote, widened
from gradlab.kernels import special
from gradlab.kernels.cast import cast, widen

if TYPE_CHECKING:
    from gradlab.autograd.tensors import Tensor

Formula = Callable[..., Any]


def operand(value: Any) -> Any:
    """An array, a tensor or a Python scalar. A NumPy scalar, such as `np.sqrt(2)`, counts as a Python one."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, int | float) or is_array(unwrap(value)):
        return value
    if isinstance(value, list | tuple):
        array = np.asarray(value)
        return array.astype(float32) if is_float(array.dtype) else array
    kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
    raise DTypeError(
        f"Expected a tensor, an array or a number, not {kind}. Convert it with gl.tensor(value)."
    )


def result_dtype(*operands: Any) -> np.dtype:
    """PyTorch's rule: a scalar or a 0-d array counts only if it is of a higher kind (bool, int, float)."""

    def kind(dtype: np.dtype) -> int:
        return 2 if is_float(dtype) else int(dtype.kind != "b")

    ranked = [
        (kind(x.dtype), 1 + (x.ndim > 0), x.dtype)
        if is_array(x)
        else (kind(dtype := float32 if isinstance(x, float) else np.dtype(type(x))), 0, dtype)
        for x in operands
    ]
    top = max(rank[:2] for rank in ranked)
    return reduce(promote, [rank[2] for rank in ranked if rank[:2] == top])


def _module(values: Any) -> Any:
    return next((namespace(value) for value in values if is_array(value)), np)


def _working(values: Any, dtype: np.dtype) -> list[Any]:
    return [cast(value, widened(dtype)) if is_array(value) else value for value in values]


def _check_shapes(name: str, values: Any) -> None:
    shapes = [value.shape for value in values if is_array(value)]
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(
            f"`{name}` cannot broadcast shapes {' and '.join(map(str, shapes))} together."
        ) from None


class Elementwise(Builtin):
    value: ClassVar[Formula]  # of the array module and the operands
    gradients: ClassVar[tuple[Formula, ...]]  # of the array module, the incoming gradient and the operands
    returns: ClassVar[str]  # "same", "float" (for integers too) or "bool"

    @classmethod
    def of(cls, *operands: Any) -> Tensor:
        return cls.apply(*map(operand, operands))

    @classmethod
    def forward(cls, ctx: Any, *operands: Any) -> Array:
        _check_shapes(cls.name, operands)
        xp, dtype = _module(operands), result_dtype(*operands)
        if cls.returns == "float" and not is_float(dtype):
            dtype = float32
        ctx.save_for_backward(*operands)
        ctx.dtype = dtype
        y = xp.asarray(cls.value(xp, *_working(operands, dtype)))
        return y if cls.returns == "bool" else cast(y, dtype)

    @classmethod
    def backward(cls, ctx: Any, dy: Array) -> list[Array | None]:
        xp, dy, operands = namespace(dy), widen(dy), _working(ctx.saved_tensors, ctx.dtype)
        rules = zip(cls.gradients, ctx.needs_input_grad, strict=False)
        return [gradient(xp, dy, *operands) if needed else None for gradient, needed in rules]


def _op(name: str, value: Formula, *gradients: Formula, returns: str = "same") -> type[Elementwise]:
    members = {"name": name, "value": value, "gradients": gradients, "returns": returns}
    return type(name.title(), (Elementwise,), members)


# The docstrings of the unary functions: what each returns, an example input, and the output for it.
_DOCS = {
    "abs": ("the absolute value", "[-1.0, 2.0]", "[1., 2.]"),
    "square": ("the square", "[-1.0, 2.0]", "[1., 4.]"),
    "sqrt": ("the square root", "[4.0, 9.0]", "[2., 3.]"),
    "rsqrt": ("the reciprocal square root", "[4.0, 16.0]", "[0.5 , 0.25]"),
    "reciprocal": ("the reciprocal", "[2.0, 4.0]", "[0.5 , 0.25]"),
    "exp": ("the exponential", "[0.0, 1.0]", "[1.    , 2.7183]"),
    "expm1": ("`exp(x) - 1`, accurately near 0", "[0.0, 1.0]", "[0.    , 1.7183]"),
    "log": ("the natural logarithm", "[1.0, 2.0]", "[0.    , 0.6931]"),
    "log2": ("the base-2 logarithm", "[1.0, 8.0]", "[0., 3.]"),
    "log10": ("the base-10 logarithm", "[1.0, 2.0]", "[0.   , 0.301]"),
    "log1p": ("`log(1 + x)`, accurately near 0", "[0.0, 1.0]", "[0.    , 0.6931]"),
    "sin": ("the sine", "[0.0, 1.0]", "[0.    , 0.8415]"),
    "cos": ("the cosine", "[0.0, 1.0]", "[1.    , 0.5403]"),
    "tan": ("the tangent", "[0.0, 1.0]", "[0.    , 1.5574]"),
    "sinh": ("the hyperbolic sine", "[0.0, 1.0]", "[0.    , 1.1752]"),
    "cosh": ("the hyperbolic cosine", "[0.0, 1.0]", "[1.    , 1.5431]"),
    "arcsin": ("the inverse sine", "[0.0, 1.0]", "[0.    , 1.5708]"),
    "arccos": ("the inverse cosine", "[0.0, 1.0]", "[1.5708, 0.    ]"),
    "arctan": ("the inverse tangent", "[0.0, 1.0]", "[0.    , 0.7854]"),
    "erf": ("the error function", "[0.0, 1.0]", "[0.    , 0.8427]"),
    "sign": ("the sign (-1, 0 or 1)", "[-3.0, 2.0]", "[-1.,  1.]"),
    "floor": ("the floor", "[-1.5, 1.5]", "[-2.,  1.]"),
    "ceil": ("the ceiling", "[-1.5, 1.5]", "[-1.,  2.]"),
    "round": ("the nearest integer, with ties to even", "[0.5, 1.5]", "[0., 2.]"),
    "isnan": ("whether the value is NaN", "[1.0, np.nan]", "[False,  True]"),
    "isinf": ("whether the value is infinite", "[1.0, np.inf]", "[False,  True]"),
    "isfinite": ("whether the value is finite", "[1.0, np.inf]", "[ True, False]"),
}


def _unary(name: str, gradient: Formula, value: Formula | None = None, returns: str = "float") -> Formula:
    """Make a unary function of a tensor. `value` defaults to NumPy's function of the same name."""
    op = _op(name, value or (lambda xp, x: getattr(xp, name)(x)), gradient, returns=returns)

    def function(x: Any) -> Tensor:
        return op.of(x)

    function.__name__ = function.__qualname__ = name
    if name in _DOCS:
        result, example, output = _DOCS[name]
        function.__doc__ = (
            f"For each element of `x`, return {result}.\n\n"
            f"Example:\n    >>> gl.{name}(gl.tensor({example}))\n"
            f"    tensor({output}, dtype={'bool' if returns == 'bool' else 'float32'})\n"
        )
    return function


def _flat(xp: Any, dy: Array, *operands: Any) -> Array:
    return xp.zeros(dy.shape, dy.dtype)


def _predicate(name: str, test: Formula) -> type[Elementwise]:
    return _op(name, lambda xp, *operands: test(*operands), returns="bool")


def _power_by_base(xp: Any, dy: Array, x: Array, p: Any) -> Array:
    if not is_array(p):
        return dy * (p * x ** (p - 1)) if p else _flat(xp, dy)
    return xp.where(p == 0, 0, dy * (p * x ** (p - 1)))


def _power_by_exponent(xp: Any, dy: Array, x: Any, p: Array) -> Array:
    x = xp.asarray(x, p.dtype)
    return dy * xp.where((x == 0) & (p >= 0), 0, x**p * xp.log(x))


def _share(xp: Any, dy: Array, loses: Array, ties: Array) -> Array:
    return xp.where(loses, 0, xp.where(ties, dy / 2, dy))


def _over_squared_radius(xp: Any, top: Any, a: Any, b: Any) -> Array:
    radius = xp.hypot(a, b)
    return xp.where(radius == 0, 0, top / radius / radius)


class Add(_op("add", lambda xp, a, b: a + b)):  # type: ignore[misc]
    @classmethod
    def forward(cls, ctx: Any, *operands: Any) -> Array:
        y = super().forward(ctx, *operands)
        ctx.save_for_backward()
        return y

    @classmethod
    def backward(cls, ctx: Any, dy: Array) -> list[Array | None]:
        return [dy, dy]


class Sub(Add):
    name = "sub"

    @staticmethod
    def value(xp: Any, a: Any, b: Any) -> Array:
        return a - b

    @classmethod
    def backward(cls, ctx: Any, dy: Array) -> list[Array | None]:
        return [dy, -widen(dy) if ctx.needs_input_grad[1] else None]


Mul = _op("mul", lambda xp, a, b: a * b, lambda xp, dy, a, b: dy * b, lambda xp, dy, a, b: dy * a)
Div = _op(
    "div",
    lambda xp, a, b: a / b,
    lambda xp, dy, a, b: dy / b,
    lambda xp, dy, a, b: -dy * (a / b / b),
    returns="float",
)
Pow = _op("pow", lambda xp, x, p: x**p, _power_by_base, _power_by_exponent)
FloorDiv = _op("floor_div", lambda xp, a, b: a // b, _flat, _flat)
Mod = _op("mod", lambda xp, a, b: a % b, lambda xp, dy, a, b: dy, lambda xp, dy, a, b: -dy * (a // b))
Maximum = _op(
    "maximum",
    lambda xp, a, b: xp.maximum(a, b),
    lambda xp, dy, a, b: _share(xp, dy, a < b, a == b),
    lambda xp, dy, a, b: _share(xp, dy, b < a, a == b),
)
Minimum = _op(
    "minimum",
    lambda xp, a, b: xp.minimum(a, b),
    lambda xp, dy, a, b: _share(xp, dy, a > b, a == b),
    lambda xp, dy, a, b: _share(xp, dy, b > a, a == b),
)
Atan2 = _op(
    "atan2",
    lambda xp, a, b: xp.arctan2(a, b),
    lambda xp, dy, a, b: dy * _over_squared_radius(xp, b, a, b),
    lambda xp, dy, a, b: dy * _over_squared_radius(xp, -a, a, b),
    returns="float",
)
Dropout = _op(
    "dropout", lambda xp, x, keep, scale: x * keep * scale, lambda xp, dy, x, keep, scale: dy * keep * scale
)

Equal, NotEqual = _predicate("eq", operator.eq), _predicate("ne", operator.ne)
Less, LessEqual = _predicate("lt", operator.lt), _predicate("le", operator.le)
Greater, GreaterEqual = _predicate("gt", operator.gt), _predicate("ge", operator.ge)
And, Or, Xor = (
    _predicate("and", operator.and_),
    _predicate("or", operator.or_),
    _predicate("xor", operator.xor),
)

neg = _unary("neg", lambda xp, dy, x: -dy, lambda xp, x: -x, returns="same")
absolute = _unary("abs", lambda xp, dy, x: dy * xp.sign(x), returns="same")
square = _unary("square", lambda xp, dy, x: dy * (2 * x), returns="same")
sqrt = _unary("sqrt", lambda xp, dy, x: dy / (2 * xp.sqrt(x)))
rsqrt = _unary("rsqrt", lambda xp, dy, x: -0.5 * dy / xp.sqrt(x) / x, lambda xp, x: 1 / xp.sqrt(x))
reciprocal = _unary("reciprocal", lambda xp, dy, x: -dy / x / x)
exp = _unary("exp", lambda xp, dy, x: dy * xp.exp(x))
expm1 = _unary("expm1", lambda xp, dy, x: dy * xp.exp(x))
log = _unary("log", lambda xp, dy, x: dy / x)
log2 = _unary("log2", lambda xp, dy, x: dy / (x * math.log(2)))
log10 = _unary("log10", lambda xp, dy, x: dy / (x * math.log(10)))
log1p = _unary("log1p", lambda xp, dy, x: dy / (1 + x))
sin = _unary("sin", lambda xp, dy, x: dy * xp.cos(x))
cos = _unary("cos", lambda xp, dy, x: -dy * xp.sin(x))
tan = _unary("tan", lambda xp, dy, x: dy / xp.cos(x) ** 2)
sinh = _unary("sinh", lambda xp, dy, x: dy * xp.cosh(x))
cosh = _unary("cosh", lambda xp, dy, x: dy * xp.sinh(x))
arcsin = _unary("arcsin", lambda xp, dy, x: dy / xp.sqrt((1 - x) * (1 + x)))
arccos = _unary("arccos", lambda xp, dy, x: -dy / xp.sqrt((1 - x) * (1 + x)))
arctan = _unary("arctan", lambda xp, dy, x: dy / (1 + x * x))
erf = _unary("erf", lambda xp, dy, x: dy * xp.exp(-x * x) * (2 / math.pi**0.5), lambda xp, x: special.erf(x))
sign = _unary("sign", _flat, returns="same")
floor = _unary("floor", _flat, returns="same")
ceil = _unary("ceil", _flat, returns="same")
rint = _unary("round", _flat, lambda xp, x: xp.rint(x), returns="same")
isnan = _unary("isnan", _flat, returns="bool")
isinf = _unary("isinf", _flat, returns="bool")
isfinite = _unary("isfinite", _flat, returns="bool")
invert = _unary("invert", _flat, returns="bool")


class Where(Builtin):
    name = "where"

    @staticmethod
    def forward(ctx: Any, condition: Array, a: Any, b: Any) -> Array:
        _check_shapes("where", (condition, a, b))
        xp, dtype = _module((condition, a, b)), result_dtype(a, b)
        ctx.condition = cast(xp.asarray(condition), bool)
        return cast(xp.where(ctx.condition, *_working((a, b), dtype)), dtype)

    @staticmethod
    def backward(ctx: Any, dy: Array) -> tuple[Array | None, ...]:
        xp, dy = namespace(dy), widen(dy)
        _, needs_a, needs_b = ctx.needs_input_grad
        return (
            None,
            xp.where(ctx.condition, dy, 0) if needs_a else None,
            xp.where(ctx.condition, 0, dy) if needs_b else None,
        )


class Clamp(Builtin):
    name = "clamp"

    @staticmethod
    def forward(ctx: Any, x: Array, low: float | None, high: float | None) -> Array:
        ctx.save_for_backward(x, -math.inf if low is None else low, math.inf if high is None else high)
        xp, dtype = namespace(x), result_dtype(*(value for value in (x, low, high) if value is not None))
        y = cast(x, widened(dtype))
        y = y if low is None else xp.maximum(y, low)
        y = y if high is None else xp.minimum(y, high)
        return cast(xp.asarray(y), dtype)

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Array:
        x, low, high = ctx.saved_tensors
        x = widen(x)
        return namespace(x).where((x >= low) & (x <= high), widen(dy), 0)


def where(condition: Any, a: Any, b: Any) -> Tensor:
    """Return `a` where `condition` is true, and `b` elsewhere. All three are broadcast together.

    Example:
        >>> x = gl.tensor([-1.0, 2.0])
        >>> gl.where(x > 0, x, 0)
        tensor([0., 2.], dtype=float32)
    """
    return Where.apply(operand(condition), operand(a), operand(b))


def clamp(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """Limit each element of `x` to the range from `min` to `max`. Also available as `clip`.

    Each bound is a number or a tensor. One of them may be None.

    Example:
        >>> gl.clamp(gl.tensor([-1.0, 0.5, 2.0]), 0, 1)
        tensor([0. , 0.5, 1. ], dtype=float32)
    """
    if min is None and max is None:
        raise ValueError("clamp needs `min`, `max` or both.")
    low, high = (None if bound is None else operand(bound) for bound in (min, max))
    if not any(is_array(unwrap(bound)) for bound in (low, high)):
        return Clamp.apply(x, low, high)
    x = x if low is None else where(Less.of(x, low), low, x)
    return x if high is None else where(Greater.of(x, high), high, x)


def power(x: Any, exponent: Any) -> Tensor:
    """Return `x` raised to `exponent`, which is a number or a tensor. The same as `x ** exponent`.

    Example:
        >>> gl.power(gl.tensor([2.0, 3.0]), 2)
        tensor([4., 9.], dtype=float32)
    """
    return Pow.of(x, exponent)


def maximum(a: Any, b: Any) -> Tensor:
    """Return the elementwise maximum of `a` and `b`. Where they are equal, each gets half of the gradient.

    Example:
        >>> gl.maximum(gl.tensor([-1.0, 2.0]), 0)
        tensor([0., 2.], dtype=float32)
    """
    return Maximum.of(a, b)


def minimum(a: Any, b: Any) -> Tensor:
    """Return the elementwise minimum of `a` and `b`. Where they are equal, each gets half of the gradient.

    Example:
        >>> gl.minimum(gl.tensor([-1.0, 2.0]), 0)
        tensor([-1.,  0.], dtype=float32)
    """
    return Minimum.of(a, b)


def atan2(a: Any, b: Any) -> Tensor:
    """Return the angle, in radians, of the point whose y is `a` and whose x is `b`.

    Example:
        >>> gl.atan2(gl.tensor([1.0]), gl.tensor([1.0]))
        tensor([0.7854], dtype=float32)
    """
    return Atan2.of(a, b)
