"""Drop-in norms. PyTorch's own classes supply the arguments, parameters and state; only `forward` differs."""

import math
import sys
from typing import Any

import torch
from torch import Tensor, nn

from gradlab.fused import functions, pairing
from gradlab.fused.activations import as_activation
from gradlab.kernels.activations import IDENTITY, Activation

# RMSNorm's default epsilon is float32's for half types, but in older releases their own.
_WIDE_EPS = bool(torch.rms_norm(torch.tensor([0.01], dtype=torch.bfloat16, device="cpu"), [1]) > 0.9)


class _Fused(nn.Module):
    is_paired = False  # `swap` has found that its parent calls an activation on its result

    def __init__(self, *args: Any, activation: str | nn.Module | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = as_activation(activation)

    def _get_name(self) -> str:
        return f"Fused{type(self).__name__}" if type(self).__module__ == __name__ else type(self).__name__

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation.name}" * (self.activation != IDENTITY))

    def _normalize(
        self,
        x: Tensor,
        kind: Any,
        eps: float,
        size: int = 1,
        running: Any = None,
        momentum: float | None = None,
    ) -> Any:
        operands = x, self.weight, None if kind == "rms" else self.bias

        def normalize(activation: Activation, residual: Tensor | None = None) -> Tensor:
            spec = kind, eps, size, activation.name, activation.parameter
            return functions.normalize(*operands, spec, running, momentum, residual=residual)

        if not self.is_paired or torch.compiler.is_compiling() or type(x) is not Tensor:
            return normalize(self.activation)
        found = pairing.coming(self, sys._getframe(2))
        return pairing.Pending(normalize, x, *found) if found else normalize(self.activation)


class _Trailing(_Fused):
    def forward(self: Any, input: Tensor) -> Tensor:
        shape = tuple(self.normalized_shape)
        if input.shape[input.ndim - len(shape) :] != shape:
            raise ValueError(f"Expected an input whose shape ends in {shape}, not {tuple(input.shape)}.")
        if (eps := self.eps) is None:
            eps = torch.finfo(
                torch.promote_types(input.dtype, torch.float32) if _WIDE_EPS else input.dtype
            ).eps
        return self._normalize(input, "rms" if isinstance(self, nn.RMSNorm) else "layer", eps, len(shape))


class LayerNorm(_Trailing, nn.LayerNorm):
    """`torch.nn.LayerNorm` on gradlab's kernels, with an optional fused activation.

    Args:
        *args: As in PyTorch: normalized_shape, eps, elementwise_affine, bias, device, dtype.
        **kwargs: The same arguments, by name.
        activation: An activation to apply in the same kernel, such as "silu" or `torch.nn.LeakyReLU(0.2)`.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.LayerNorm(8, activation="relu")(torch.randn(4, 8)).shape
        torch.Size([4, 8])
    """


class RMSNorm(_Trailing, nn.RMSNorm):
    """`torch.nn.RMSNorm` on gradlab's kernels, with an optional fused activation.

    Args:
        *args: As in PyTorch: normalized_shape, eps, elementwise_affine, device, dtype.
        **kwargs: The same arguments, by name.
        activation: An activation to apply in the same kernel, such as "silu" or `torch.nn.LeakyReLU(0.2)`.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.RMSNorm(8, activation="relu")(torch.randn(4, 8)).shape
        torch.Size([4, 8])
    """


class GroupNorm(_Fused, nn.GroupNorm):
    """`torch.nn.GroupNorm` on gradlab's kernels, with an optional fused activation.

    Args:
        *args: As in PyTorch: num_groups, num_channels, eps, affine, device, dtype.
        **kwargs: The same arguments, by name.
        activation: An activation to apply in the same kernel, such as "silu" or `torch.nn.LeakyReLU(0.2)`.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.GroupNorm(2, 8, activation="relu")(torch.randn(4, 8, 5)).shape
        torch.Size([4, 8, 5])
    """

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input, "group", self.eps, self.num_groups)


class _SyncGuard:
    """`convert_sync_batchnorm` would drop a fused activation.

    Its look at `qconfig` is the only sign of it.
    """

    def __get__(self, norm: Any, owner: type | None = None) -> None:
        is_converting = sys._getframe(1).f_code.co_name == "convert_sync_batchnorm"
        if is_converting and norm.activation != IDENTITY:
            raise TypeError(
                f"SyncBatchNorm cannot keep the fused activation of {norm!r}. Build the model with a "
                "norm and "
                "a separate activation module, convert it, and then call `fused.swap(model)`."
            )
        raise AttributeError("qconfig")


class _Batch(_Fused):
    qconfig = _SyncGuard()

    def forward(self: Any, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        running = None if (mean := self.running_mean) is None else (mean, self.running_var)
        if running and not self.training:
            return self._normalize(input, "batch", self.eps, running=running)
        _require_several(input.numel() // max(input.shape[1], 1), input)
        if not (running and self.track_running_stats):
            return self._normalize(input, "batch", self.eps)
        momentum = 1 / (int(self.num_batches_tracked) + 1) if self.momentum is None else self.momentum
        output = self._normalize(input, "batch", self.eps, running=running, momentum=momentum)
        self.num_batches_tracked.add_(1)
        return output


class BatchNorm1d(_Batch, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on gradlab's kernels, with an optional fused activation.

    Args:
        *args: As in PyTorch: num_features, eps, momentum, affine, track_running_stats, device, dtype.
        **kwargs: The same arguments, by name.
        activation: An activation to apply in the same kernel, such as "silu" or `torch.nn.LeakyReLU(0.2)`.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.BatchNorm1d(8, activation="relu")(torch.randn(4, 8, 5)).shape
        torch.Size([4, 8, 5])
    """


class BatchNorm2d(_Batch, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on gradlab's kernels, with an optional fused activation.

    Args:
        *args: As in PyTorch: num_features, eps, momentum, affine, track_running_stats, device, dtype.
        **kwargs: The same arguments, by name.
        activation: An activation to apply in the same kernel, such as "silu" or `torch.nn.LeakyReLU(0.2)`.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.BatchNorm2d(8, activation="relu")(torch.randn(4, 8, 5, 5)).shape
        torch.Size([4, 8, 5, 5])
    """


class BatchNorm3d(_Batch, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on gradlab's kernels, with an optional fused activation.

    Args:
        *args: As in PyTorch: num_features, eps, momentum, affine, track_running_stats, device, dtype.
        **kwargs: The same arguments, by name.
        activation: An activation to apply in the same kernel, such as "silu" or `torch.nn.LeakyReLU(0.2)`.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.BatchNorm3d(8, activation="relu")(torch.randn(4, 8, 5, 5, 5)).shape
        torch.Size([4, 8, 5, 5, 5])
    """


class _Instance(_Fused):
    def forward(self: Any, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if input.ndim == self._get_no_batch_dim():
            return self.forward(input.unsqueeze(0)).squeeze(0)
        running = None if self.running_mean is None else (self.running_mean, self.running_var)
        if self.track_running_stats and not self.training:
            return self._normalize(input, "instance", self.eps, running=running)
        _require_several(math.prod(input.shape[2:]), input)
        return self._normalize(input, "instance", self.eps, running=running, momentum=self.momentum or 0.0)


class InstanceNorm1d(_Instance, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on gradlab's kernels, with an optional fused activation.

    Args:
        *args: As in PyTorch: num_features, eps, momentum, affine, track_running_stats, device, dtype.
        **kwargs: The same arguments, by name.
        activation: An activation to apply in the same kernel, such as "silu" or `torch.nn.LeakyReLU(0.2)`.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.InstanceNorm1d(8, activation="relu")(torch.randn(4, 8, 5)).shape
        torch.Size([4, 8, 5])
    """


class InstanceNorm2d(_Instance, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on gradlab's kernels, with an optional fused activation.

    Args:
        *args: As in PyTorch: num_features, eps, momentum, affine, track_running_stats, device, dtype.
        **kwargs: The same arguments, by name.
        activation: An activation to apply in the same kernel, such as "silu" or `torch.nn.LeakyReLU(0.2)`.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.InstanceNorm2d(8, activation="relu")(torch.randn(4, 8, 5, 5)).shape
        torch.Size([4, 8, 5, 5])
    """


class InstanceNorm3d(_Instance, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on gradlab's kernels, with an optional fused activation.

    Args:
        *args: As in PyTorch: num_features, eps, momentum, affine, track_running_stats, device, dtype.
        **kwargs: The same arguments, by name.
        activation: An activation to apply in the same kernel, such as "silu" or `torch.nn.LeakyReLU(0.2)`.

    Example:
        >>> import torch
        >>> from gradlab import fused
        >>> fused.InstanceNorm3d(8, activation="relu")(torch.randn(4, 8, 5, 5, 5)).shape
        torch.Size([4, 8, 5, 5, 5])
    """


def _require_several(count: int, input: Tensor) -> None:
    if count == 1:
        raise ValueError(
            f"An input of shape {tuple(input.shape)} has one value to normalise in each channel. "
            "Use a larger input, or running statistics in eval mode."
        )
