"""The five norms, at any rank, each with an optional fused activation."""

import math
from typing import Any, ClassVar

from gradlab.autograd import Tensor, ones, tensor, zeros
from gradlab.autograd.checks import ShapeError
from gradlab.autograd.function import unwrap
from gradlab.autograd.ops.fused import Normalize
from gradlab.kernels.norms import Norm
from gradlab.nn.activations import as_activation
from gradlab.nn.arguments import sizes, whole, within
from gradlab.nn.module import Module, Parameter


class _Norm(Module):
    kind: ClassVar[Any]

    def __init__(
        self, shape: tuple[int, ...], eps: float | None, weight: bool, bias: bool, activation: Any
    ) -> None:
        super().__init__()
        self.eps = None if eps is None and self.kind == "rms" else within("eps", eps, 0)
        as_activation(activation)
        vars(self)["activation"] = activation  # a fused layer is never called, so it is not a child
        self.register_parameter("weight", Parameter(ones(shape)) if weight else None)
        self.register_parameter("bias", Parameter(zeros(shape)) if weight and bias else None)

    def _normalize(self, x: Tensor, size: int = 1, running: Any = (None, None), **options: Any) -> Tensor:
        norm = Norm(self.kind, 0.0, size, as_activation(self.activation))
        return Normalize.apply(x, self.weight, self.bias, *running, norm, eps=self.eps, **options)

    def extra_repr(self) -> str:
        text = super().extra_repr()
        return text.replace(", bias=False", "") if self.weight is None else text


def _check_channels(x: Tensor, name: str, channels: int) -> None:
    if x.shape[1:2] != (channels,):
        raise ShapeError(
            f"Expected an input of shape (N, {channels}, ...), not {x.shape}. Set {name} to match axis 1."
        )


class _RunningNorm(_Norm):
    _counters = ("num_batches_tracked",)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: Any = None,
    ) -> None:
        super().__init__((whole("num_features", num_features),), eps, affine, bias, activation)
        self.num_features, self.affine, self.track_running_stats = num_features, affine, track_running_stats
        self.momentum = None if momentum is None else within("momentum", momentum, 0, 1)
        self.register_buffer("running_mean", zeros(num_features) if track_running_stats else None)
        self.register_buffer("running_var", ones(num_features) if track_running_stats else None)
        # A Python integer needs no kernel launch. It is a buffer only if the results depend on it.
        self.num_batches_tracked: Any = 0 if track_running_stats else None
        if track_running_stats and momentum is None:
            self.register_buffer("num_batches_tracked", tensor(0))
        self.to(device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        _check_channels(x, "num_features", self.num_features)
        running = (self.running_mean, self.running_var)
        if not self.training and self.running_mean is not None:
            return self._normalize(x, running=running)
        if self._population(x.shape) == 1:
            raise ShapeError(
                f"An input of shape {x.shape} has only one value for each mean, so there is no variance. "
                "Use a larger input, or running statistics in eval mode."
            )
        if not self.track_running_stats or self.running_mean is None:
            return self._normalize(x)
        y = self._normalize(x, running=running, momentum=self._step())
        if self.kind == "batch":
            self.num_batches_tracked += 1
        return y

    def _population(self, shape: tuple[int, ...]) -> int:
        return shape[0] * math.prod(shape[2:])

    def _step(self) -> float:
        return 1 / (int(unwrap(self.num_batches_tracked)) + 1) if self.momentum is None else self.momentum


class BatchNorm(_RunningNorm):
    """Normalizes each channel of an (N, C, ...) input over the batch and all spatial axes.

    It works at any rank. `BatchNorm1d`, `BatchNorm2d` and `BatchNorm3d` are aliases.

    Args:
        num_features: The number of channels, C.
        eps: Added to the variance.
        momentum: The weight of each new batch in the running statistics. None gives a cumulative average.
        affine: Whether to learn a scale and a shift for each channel.
        track_running_stats: Whether to keep running statistics, and to use them in eval mode.
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.
        bias: False leaves out the learned shift.
        activation: An activation to apply in the same kernel, such as "relu" or `nn.LeakyReLU(0.2)`.

    Example:
        >>> nn.BatchNorm(1)(gl.tensor([[0.0], [10.0]])).T.round().tolist()
        [[-1.0, 1.0]]
    """

    kind = "batch"


class InstanceNorm(_RunningNorm):
    """Normalizes each channel of each sample of an (N, C, ...) input over its spatial axes.

    It works at any rank. `InstanceNorm1d`, `InstanceNorm2d` and `InstanceNorm3d` are aliases.

    Args:
        num_features: The number of channels, C.
        eps: Added to the variance.
        momentum: The weight of each new batch in the running statistics.
        affine: Whether to learn a scale and a shift for each channel.
        track_running_stats: Whether to keep running statistics, and to use them in eval mode.
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.
        bias: False leaves out the learned shift.
        activation: An activation to apply in the same kernel, such as "relu" or `nn.LeakyReLU(0.2)`.

    Example:
        >>> nn.InstanceNorm(1)(gl.tensor([[[0.0, 10.0]]])).round().tolist()
        [[[-1.0, 1.0]]]
    """

    kind = "instance"

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: Any = None,
    ) -> None:
        super().__init__(
            num_features,
            eps,
            momentum,
            affine,
            track_running_stats,
            device,
            dtype,
            bias=bias,
            activation=activation,
        )

    def _population(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[2:])

    def _step(self) -> float:
        return self.momentum or 0.0


class GroupNorm(_Norm):
    """Normalizes each group of channels in each sample of an (N, C, ...) input.

    Args:
        num_groups: The number of groups. It must divide `num_channels`.
        num_channels: The number of channels, C.
        eps: Added to the variance.
        affine: Whether to learn a scale and a shift for each channel.
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.
        bias: False leaves out the learned shift.
        activation: An activation to apply in the same kernel, such as "relu" or `nn.LeakyReLU(0.2)`.

    Example:
        >>> nn.GroupNorm(2, 8, activation="relu")(gl.randn(4, 8, 5)).shape
        (4, 8, 5)
    """

    kind = "group"

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: Any = None,
    ) -> None:
        if whole("num_channels", num_channels) % whole("num_groups", num_groups):
            raise ValueError(f"num_channels ({num_channels}) must be divisible by num_groups ({num_groups}).")
        super().__init__((num_channels,), eps, affine, bias, activation)
        self.num_groups, self.num_channels, self.affine = num_groups, num_channels, affine
        self.to(device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        _check_channels(x, "num_channels", self.num_channels)
        return self._normalize(x, self.num_groups)


class _TrailingNorm(_Norm):
    def __init__(
        self, normalized_shape: Any, eps: float | None, affine: bool, bias: bool, activation: Any
    ) -> None:
        shape = sizes("normalized_shape", normalized_shape)
        shape = shape if isinstance(shape, tuple) else (shape,)
        super().__init__(shape, eps, affine, bias, activation)
        self.normalized_shape, self.elementwise_affine = shape, affine

    def forward(self, x: Tensor) -> Tensor:
        rank = len(self.normalized_shape)
        if x.shape[-rank:] != self.normalized_shape:
            raise ShapeError(
                f"Expected an input whose shape ends in {self.normalized_shape}, not {x.shape}. "
                "Set normalized_shape to the sizes of the last axes."
            )
        return self._normalize(x, rank)


class LayerNorm(_TrailingNorm):
    """Normalizes the last axes to a mean of 0 and a variance of 1.

    Args:
        normalized_shape: The size of the last axis, or the sizes of the last few axes.
        eps: Added to the variance.
        elementwise_affine: Whether to learn a scale and a shift for each element.
        bias: False leaves out the learned shift.
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.
        activation: An activation to apply in the same kernel, such as "relu" or `nn.LeakyReLU(0.2)`.

    Example:
        >>> nn.LayerNorm(2)(gl.tensor([0.0, 10.0])).round().tolist()
        [-1.0, 1.0]
    """

    kind = "layer"

    def __init__(
        self,
        normalized_shape: int | tuple[int, ...],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Any = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, activation)
        self.to(device=device, dtype=dtype)


class RMSNorm(_TrailingNorm):
    """Divides the last axes by their root mean square.

    Args:
        normalized_shape: The size of the last axis, or the sizes of the last few axes.
        eps: Added to the mean square. By default, float32's machine epsilon, or float64's for a float64
            input.
        elementwise_affine: Whether to learn a scale for each element.
        device: Where the weights are created. By default, the CPU.
        dtype: The dtype of the weights. By default, float32.
        activation: An activation to apply in the same kernel, such as "relu" or `nn.LeakyReLU(0.2)`.

    Example:
        >>> nn.RMSNorm(2)(gl.tensor([-5.0, 5.0])).round().tolist()
        [-1.0, 1.0]
    """

    kind = "rms"

    def __init__(
        self,
        normalized_shape: int | tuple[int, ...],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Any = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, False, activation)
        self.to(device=device, dtype=dtype)


BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm
InstanceNorm1d = InstanceNorm2d = InstanceNorm3d = InstanceNorm
