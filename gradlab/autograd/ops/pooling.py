"""Pooling and resizing."""

from typing import Any

from gradlab.autograd.checks import require_float
from gradlab.autograd.function import Builtin
from gradlab.autograd.ops.products import check_fit
from gradlab.backend.devices import Array, namespace
from gradlab.kernels import windows
from gradlab.kernels.cast import cast, widen
from gradlab.kernels.resampling import Resampling, resample
from gradlab.kernels.windows import Window


class MaxPool(Builtin):
    name = "max_pool"

    @staticmethod
    def forward(ctx: Any, x: Array, window: Window) -> Array:
        require_float("max_pool", x)
        check_fit("max_pool", x, window)
        y = cast(windows.max_pool(widen(x), window), x.dtype)
        ctx.save_for_backward(x, y, window)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Array:
        x, y, window = ctx.saved_tensors
        return windows.max_pool_backward(widen(x), widen(y), widen(dy), window)


class AvgPool(Builtin):
    name = "avg_pool"

    @staticmethod
    def forward(ctx: Any, x: Array, window: Window, count_padding: bool) -> Array:
        require_float("avg_pool", x)
        check_fit("avg_pool", x, window)
        ctx.save_for_backward(x.shape, window, count_padding)
        return cast(windows.avg_pool(widen(x), window, count_padding), x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Array:
        return windows.avg_pool_backward(widen(dy), *ctx.saved_tensors)


def _resample_all(x: Array, plans: list[Resampling]) -> Array:
    y = widen(x)
    for axis, plan in enumerate(plans, start=x.ndim - len(plans)):
        y = resample(y, axis, plan)
    return cast(namespace(y).ascontiguousarray(y), x.dtype)


class Resample(Builtin):
    """Resizes the trailing axes, one for each plan."""

    name = "resample"

    @staticmethod
    def forward(ctx: Any, x: Array, plans: list[Resampling]) -> Array:
        require_float("resample", x)
        ctx.plans = plans
        return _resample_all(x, plans)

    @staticmethod
    def backward(ctx: Any, dy: Array) -> Array:
        return _resample_all(dy, [plan.transposed() for plan in ctx.plans])
