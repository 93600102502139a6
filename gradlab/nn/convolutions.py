"""Convolutions and their transposes."""

import math
from typing import Any, ClassVar

from gradlab.autograd import Tensor, pad
from gradlab.autograd.ops import products
from gradlab.kernels.windows import Window
from gradlab.nn.arguments import one_of, per_axis, sizes, uniform, whole
from gradlab.nn.module import Module

Sizes = int | tuple[int, ...]
_PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Convolution(Module):
    rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        dilation: Sizes,
        groups: int,
    ) -> None:
        super().__init__()
        self.in_channels = whole("in_channels", in_channels)
        self.out_channels = whole("out_channels", out_channels)
        self.groups = whole("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"in_channels ({in_channels}) and out_channels ({out_channels}) must both be divisible by "
                f"groups ({groups})."
            )
        self.kernel_size = self._per_axis("kernel_size", kernel_size)
        self.stride = self._per_axis("stride", stride)
        self.dilation = self._per_axis("dilation", dilation)

    def _per_axis(self, name: str, value: Any, least: int = 1) -> tuple[int, ...]:
        return per_axis(name, sizes(name, value, least), self.rank)

    def _initialize(self, rows: int, columns: int, bias: bool) -> None:
        shape = (rows, columns // self.groups, *self.kernel_size)
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.weight = uniform(shape, bound)
        self.register_parameter("bias", uniform((self.out_channels,), bound) if bias else None)

    def forward(self, x: Tensor) -> Tensor:
        unbatched = x.ndim == self.rank + 1 and len(x) == self.in_channels
        return self._convolve(x[None])[0] if unbatched else self._convolve(x)

    def _apply_op(self, op: Any, x: Tensor, padding: Any) -> Tensor:
        window = Window(self.kernel_size, self.stride, tuple(padding), self.dilation)
        return op.apply(x, self.weight, self.bias, window, self.groups)


class _Conv(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if isinstance(padding, str):
            self.padding = one_of("padding", padding, ("same", "valid"))
        else:
            self.padding = self._per_axis("padding", padding, 0)
        if padding == "same" and max(self.stride) > 1:
            raise ValueError("padding='same' needs a stride of 1. Give the padding as a number.")
        self.padding_mode = one_of("padding_mode", padding_mode, _PADDING_MODES)
        self._initialize(out_channels, in_channels, bias)
        self.to(device=device, dtype=dtype)

    def _convolve(self, x: Tensor) -> Tensor:
        none = [(0, 0)] * self.rank
        if self.padding == "same":
            reaches = [d * (k - 1) for k, d in zip(self.kernel_size, self.dilation, strict=True)]
            padding = [(reach // 2, reach - reach // 2) for reach in reaches]
        else:
            padding = none if self.padding == "valid" else [(width, width) for width in self.padding]
        if self.padding_mode != "zeros" and x.ndim == self.rank + 2:
            x, padding = pad(x, [(0, 0), (0, 0), *padding], _PADDING_MODES[self.padding_mode]), none
        return self._apply_op(products.Conv, x, padding)


class _ConvTranspose(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = self._per_axis("padding", padding, 0)
        self.output_padding = self._per_axis("output_padding", output_padding, 0)
        for extra, *steps in zip(self.output_padding, self.stride, self.dilation, strict=True):
            if extra >= max(steps):
                raise ValueError(
                    f"output_padding ({output_padding}) must be less than the stride or dilation."
                )
        self._initialize(in_channels, out_channels, bias)
        self.to(device=device, dtype=dtype)

    def _convolve(self, x: Tensor) -> Tensor:
        widths = zip(self.padding, self.output_padding, strict=True)
        return self._apply_op(products.ConvTranspose, x, [(width, width - extra) for width, extra in widths])


class Conv1d(_Conv):
    """A convolution over an input of shape (N, C, L).

    Args:
        in_channels: The number of input channels, C.
        out_channels: The number of output channels.
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The distance between windows.
        padding: The padding on both sides of each axis, or "same" or "valid".
        dilation: The distance between the elements of a window.
        groups: The number of channel groups that are convolved separately.
        bias: Whether to add a learned bias.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.

    Example:
        >>> nn.Conv1d(3, 8, 3)(gl.randn(2, 3, 10)).shape
        (2, 8, 8)
    """

    rank = 1


class Conv2d(_Conv):
    """A convolution over an input of shape (N, C, H, W).

    Args:
        in_channels: The number of input channels, C.
        out_channels: The number of output channels.
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The distance between windows.
        padding: The padding on both sides of each axis, or "same" or "valid".
        dilation: The distance between the elements of a window.
        groups: The number of channel groups that are convolved separately.
        bias: Whether to add a learned bias.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.

    Example:
        >>> nn.Conv2d(3, 8, 3, padding="same")(gl.randn(2, 3, 6, 6)).shape
        (2, 8, 6, 6)
    """

    rank = 2


class Conv3d(_Conv):
    """A convolution over an input of shape (N, C, D, H, W).

    Args:
        in_channels: The number of input channels, C.
        out_channels: The number of output channels.
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The distance between windows.
        padding: The padding on both sides of each axis, or "same" or "valid".
        dilation: The distance between the elements of a window.
        groups: The number of channel groups that are convolved separately.
        bias: Whether to add a learned bias.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.

    Example:
        >>> nn.Conv3d(3, 8, 3)(gl.randn(2, 3, 4, 4, 4)).shape
        (2, 8, 2, 2, 2)
    """

    rank = 3


class ConvTranspose1d(_ConvTranspose):
    """A transposed convolution over an input of shape (N, C, L).

    Args:
        in_channels: The number of input channels, C.
        out_channels: The number of output channels.
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The upsampling factor.
        padding: How much is removed from both sides of each output axis.
        output_padding: Extra size at the end of each output axis.
        groups: The number of channel groups that are convolved separately.
        bias: Whether to add a learned bias.
        dilation: The distance between the elements of a window.
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.

    Example:
        >>> nn.ConvTranspose1d(3, 8, 2, stride=2)(gl.randn(2, 3, 5)).shape
        (2, 8, 10)
    """

    rank = 1


class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution over an input of shape (N, C, H, W).

    Args:
        in_channels: The number of input channels, C.
        out_channels: The number of output channels.
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The upsampling factor.
        padding: How much is removed from both sides of each output axis.
        output_padding: Extra size at the end of each output axis.
        groups: The number of channel groups that are convolved separately.
        bias: Whether to add a learned bias.
        dilation: The distance between the elements of a window.
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.

    Example:
        >>> nn.ConvTranspose2d(3, 8, 2, stride=2)(gl.randn(2, 3, 5, 5)).shape
        (2, 8, 10, 10)
    """

    rank = 2


class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution over an input of shape (N, C, D, H, W).

    Args:
        in_channels: The number of input channels, C.
        out_channels: The number of output channels.
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The upsampling factor.
        padding: How much is removed from both sides of each output axis.
        output_padding: Extra size at the end of each output axis.
        groups: The number of channel groups that are convolved separately.
        bias: Whether to add a learned bias.
        dilation: The distance between the elements of a window.
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.

    Example:
        >>> nn.ConvTranspose3d(3, 8, 2, stride=2)(gl.randn(2, 3, 2, 2, 2)).shape
        (2, 8, 4, 4, 4)
    """

    rank = 3
