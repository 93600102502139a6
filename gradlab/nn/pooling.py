"""Pooling and upsampling, over every axis after the batch and the channels."""

import math
from typing import ClassVar

from gradlab.autograd import Tensor, mean
from gradlab.autograd.checks import ShapeError
from gradlab.autograd.ops import pooling
from gradlab.kernels import resampling
from gradlab.kernels.windows import Window
from gradlab.nn.arguments import one_of, per_axis, sizes, within
from gradlab.nn.module import Module

Sizes = int | tuple[int, ...]


class _Spatial(Module):
    rank: ClassVar[int | None] = None  # fixed only for PyTorch's names, which may leave out the batch axis

    def _rank(self, x: Tensor) -> int:
        least = self.rank + 1 if self.rank else 3
        if x.ndim < least:
            raise ShapeError(
                f"Expected an input of shape (N, C, ...) with at least {least} axes, not {x.shape}."
            )
        return self.rank or x.ndim - 2


class _Pool(_Spatial):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool) -> None:
        super().__init__()
        self.kernel_size = sizes("kernel_size", kernel_size)
        self.stride = self.kernel_size if stride is None else sizes("stride", stride)
        self.padding, self.ceil_mode = sizes("padding", padding, 0), ceil_mode
        rank = max(
            len(v) if isinstance(v, tuple) else 1 for v in (self.kernel_size, self.stride, self.padding)
        )
        window = self._window(rank)
        if any(2 * width > size for (width, _), size in zip(window.padding, window.kernel, strict=True)):
            raise ValueError(f"padding ({padding}) must be at most half of kernel_size ({kernel_size}).")

    def _window(self, rank: int, dilation: Sizes = 1) -> Window:
        return Window(
            per_axis("kernel_size", self.kernel_size, rank),
            per_axis("stride", self.stride, rank),
            tuple((width, width) for width in per_axis("padding", self.padding, rank)),
            per_axis("dilation", dilation, rank),
            bool(self.ceil_mode),
        )


class MaxPool(_Pool):
    """Takes the maximum of each window of an (N, C, ...) input. In a tie, the first gets the gradient.

    Args:
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The distance between windows. By default, `kernel_size`.
        padding: The padding on both sides of each axis, at most half of `kernel_size`.
        dilation: The distance between the elements of a window.
        ceil_mode: Whether to keep a last window that extends past the input.

    Example:
        >>> nn.MaxPool(2)(gl.tensor([[[1.0, 2.0, 3.0, 4.0]]]))
        tensor([[[2., 4.]]], dtype=float32)
    """

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = sizes("dilation", dilation)

    def forward(self, x: Tensor) -> Tensor:
        return pooling.MaxPool.apply(x, self._window(self._rank(x), self.dilation))


class AvgPool(_Pool):
    """Takes the average of each window of an (N, C, ...) input.

    Args:
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The distance between windows. By default, `kernel_size`.
        padding: The padding on both sides of each axis, at most half of `kernel_size`.
        ceil_mode: Whether to keep a last window that extends past the input.
        count_include_pad: Whether padding counts as zeros in the average.

    Example:
        >>> nn.AvgPool(2)(gl.tensor([[[1.0, 2.0, 3.0, 4.0]]]))
        tensor([[[1.5, 3.5]]], dtype=float32)
    """

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        return pooling.AvgPool.apply(x, self._window(self._rank(x)), self.count_include_pad)


class AdaptiveAvgPool(_Spatial):
    """Averages an (N, C, ...) input down to a fixed spatial size.

    Args:
        output_size: The new size: one number, or one for each spatial axis. None keeps an axis's size.

    Example:
        >>> nn.AdaptiveAvgPool(1)(gl.randn(2, 3, 8, 8)).shape
        (2, 3, 1, 1)
    """

    def __init__(self, output_size: int | tuple[int | None, ...]) -> None:
        super().__init__()
        for size in output_size if isinstance(output_size, list | tuple) else [output_size]:
            sizes("output_size", 1 if size is None else size)
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        wanted = per_axis("output_size", self.output_size, self._rank(x))
        if set(wanted) == {1}:
            return mean(x, tuple(range(-len(wanted), 0)), keepdims=True)
        plans = [
            resampling.area(size, new or size)
            for size, new in zip(x.shape[-len(wanted) :], wanted, strict=True)
        ]
        return pooling.Resample.apply(x, plans)


class Upsample(_Spatial):
    """Resizes the spatial axes of an (N, C, ...) input. Give either `size` or `scale_factor`.

    Args:
        size: The new size: one number, or one for each spatial axis.
        scale_factor: The factor for the size: one number, or one for each spatial axis.
        mode: "nearest" or "linear". "bilinear" and "trilinear" mean the same as "linear".
        align_corners: In linear mode, whether the first and last elements keep their values.

    Example:
        >>> nn.Upsample(scale_factor=2)(gl.tensor([[[1.0, 2.0]]]))
        tensor([[[1., 1., 2., 2.]]], dtype=float32)
    """

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | tuple[float, ...] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        super().__init__()
        if (size is None) == (scale_factor is None):
            raise ValueError("Give Upsample either size or scale_factor, such as Upsample(scale_factor=2).")
        for factor in scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor]:
            within("scale_factor", 1 if factor is None else factor, 0)
        self.size, self.scale_factor = None if size is None else sizes("size", size), scale_factor
        self.mode = one_of("mode", mode, ("nearest", "linear", "bilinear", "trilinear"))
        self.align_corners = align_corners

    def forward(self, x: Tensor) -> Tensor:
        rank, plans = self._rank(x), []
        wanted, scales = per_axis("size", self.size, rank), per_axis("scale_factor", self.scale_factor, rank)
        for size, new_size, scale in zip(x.shape[2:], wanted, scales, strict=True):
            new_size = new_size or math.floor(size * scale)
            if min(size, new_size) < 1:
                raise ShapeError(
                    f"The output would be empty for an input of shape {x.shape}. Use a larger scale_factor."
                )
            if self.mode == "nearest":
                plans.append(resampling.nearest(size, new_size, scale))
            else:
                plans.append(resampling.linear(size, new_size, scale, bool(self.align_corners)))
        return pooling.Resample.apply(x, plans)


class MaxPool1d(MaxPool):
    """`MaxPool` for an input of shape (N, C, L) or (C, L).

    Args:
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The distance between windows. By default, `kernel_size`.
        padding: The padding on both sides of each axis, at most half of `kernel_size`.
        dilation: The distance between the elements of a window.
        ceil_mode: Whether to keep a last window that extends past the input.

    Example:
        >>> nn.MaxPool1d(2)(gl.randn(1, 3, 6)).shape
        (1, 3, 3)
    """

    rank = 1


class MaxPool2d(MaxPool):
    """`MaxPool` for an input of shape (N, C, H, W) or (C, H, W).

    Args:
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The distance between windows. By default, `kernel_size`.
        padding: The padding on both sides of each axis, at most half of `kernel_size`.
        dilation: The distance between the elements of a window.
        ceil_mode: Whether to keep a last window that extends past the input.

    Example:
        >>> nn.MaxPool2d(2)(gl.randn(1, 3, 6, 6)).shape
        (1, 3, 3, 3)
    """

    rank = 2


class MaxPool3d(MaxPool):
    """`MaxPool` for an input of shape (N, C, D, H, W) or (C, D, H, W).

    Args:
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The distance between windows. By default, `kernel_size`.
        padding: The padding on both sides of each axis, at most half of `kernel_size`.
        dilation: The distance between the elements of a window.
        ceil_mode: Whether to keep a last window that extends past the input.

    Example:
        >>> nn.MaxPool3d(2)(gl.randn(1, 3, 6, 6, 6)).shape
        (1, 3, 3, 3, 3)
    """

    rank = 3


class AvgPool1d(AvgPool):
    """`AvgPool` for an input of shape (N, C, L) or (C, L).

    Args:
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The distance between windows. By default, `kernel_size`.
        padding: The padding on both sides of each axis, at most half of `kernel_size`.
        ceil_mode: Whether to keep a last window that extends past the input.
        count_include_pad: Whether padding counts as zeros in the average.

    Example:
        >>> nn.AvgPool1d(2)(gl.randn(1, 3, 6)).shape
        (1, 3, 3)
    """

    rank = 1


class AvgPool2d(AvgPool):
    """`AvgPool` for an input of shape (N, C, H, W) or (C, H, W).

    Args:
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The distance between windows. By default, `kernel_size`.
        padding: The padding on both sides of each axis, at most half of `kernel_size`.
        ceil_mode: Whether to keep a last window that extends past the input.
        count_include_pad: Whether padding counts as zeros in the average.

    Example:
        >>> nn.AvgPool2d(2)(gl.randn(1, 3, 6, 6)).shape
        (1, 3, 3, 3)
    """

    rank = 2


class AvgPool3d(AvgPool):
    """`AvgPool` for an input of shape (N, C, D, H, W) or (C, D, H, W).

    Args:
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The distance between windows. By default, `kernel_size`.
        padding: The padding on both sides of each axis, at most half of `kernel_size`.
        ceil_mode: Whether to keep a last window that extends past the input.
        count_include_pad: Whether padding counts as zeros in the average.

    Example:
        >>> nn.AvgPool3d(2)(gl.randn(1, 3, 6, 6, 6)).shape
        (1, 3, 3, 3, 3)
    """

    rank = 3


class AdaptiveAvgPool1d(AdaptiveAvgPool):
    """`AdaptiveAvgPool` for an input of shape (N, C, L) or (C, L).

    Args:
        output_size: The new size: one number, or one for each spatial axis. None keeps an axis's size.

    Example:
        >>> nn.AdaptiveAvgPool1d(2)(gl.randn(1, 3, 6)).shape
        (1, 3, 2)
    """

    rank = 1


class AdaptiveAvgPool2d(AdaptiveAvgPool):
    """`AdaptiveAvgPool` for an input of shape (N, C, H, W) or (C, H, W).

    Args:
        output_size: The new size: one number, or one for each spatial axis. None keeps an axis's size.

    Example:
        >>> nn.AdaptiveAvgPool2d(2)(gl.randn(1, 3, 6, 6)).shape
        (1, 3, 2, 2)
    """

    rank = 2


class AdaptiveAvgPool3d(AdaptiveAvgPool):
    """`AdaptiveAvgPool` for an input of shape (N, C, D, H, W) or (C, D, H, W).

    Args:
        output_size: The new size: one number, or one for each spatial axis. None keeps an axis's size.

    Example:
        >>> nn.AdaptiveAvgPool3d(2)(gl.randn(1, 3, 6, 6, 6)).shape
        (1, 3, 2, 2, 2)
    """

    rank = 3
