"""The kernels as functions of PyTorch's tensors.

Where the tensors lie on a GPU just as a kernel reads them, a cached routine is launched on their addresses.
All others go to the array functions, which make the copies, name what is wrong, and have the CPU's twins.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gradlab.backend import cuda
from gradlab.backend.dtypes import FLOATS
from gradlab.fused.streams import alongside, as_array, as_tensor, place_of, run
from gradlab.kernels import activations, norms, norms_gpu
from gradlab.kernels import softmax as softmaxes
from gradlab.kernels.activations import Activation
from gradlab.kernels.norms import Norm, Stats

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in FLOATS}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_ROW_MAJOR = torch.contiguous_format


def activate(x: Tensor, dy: Tensor | None, activation: Activation) -> Tensor:
    """The value, or with `dy` the gradient."""
    if _format(x, dy) is None:
        with alongside(x):
            if dy is None:
                return as_tensor(activations.activate(as_array(x), activation))
            return as_tensor(activations.activate_backward(as_array(x), as_array(dy), activation))
    routine = activations.activation_routine(x.numel(), _DTYPES[x.dtype], activation, dy is not None)
    out, (device, stream) = torch.empty_like(x), place_of(x)
    with device, stream:
        run(routine, {"out": out, "x": x, "dy": dy})
    return out


def softmax(x: Tensor, dy: Tensor | None, axis: int, log: bool) -> Tensor:
    """The value, or the gradient if `x` is the output and there is a `dy`."""
    if _format(x, dy) is not _ROW_MAJOR or not x.ndim or axis not in (-1, x.ndim - 1):
        with alongside(x):
            if dy is None:
                return as_tensor(softmaxes.softmax(as_array(x), axis, log))
            return as_tensor(softmaxes.softmax_backward(as_array(x), as_array(dy), axis, log))
    out, (device, stream) = torch.empty_like(x), place_of(x)
    with device, stream:
        routine = softmaxes.softmax_routine(
            x.shape, _DTYPES[x.dtype], cuda.current_card(), log, dy is not None
        )
        run(routine, {"out": out, "x": x, "dy": dy})
    return out


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    running: tuple[Tensor, Tensor] | None,
    momentum: float | None,
) -> tuple[Tensor, Stats]:
    """The statistics are tensors too. With no momentum, `running` stands in for them."""
    fixed = running is not None and momentum is None
    key = _norm_key(x, None, weight, bias, norm, fixed)
    if key is None or (running and not _are_packed(running, x, x.shape[1:2], running[0].dtype)):
        with alongside(x):
            moments = running and (as_array(running[0]), as_array(running[1]))
            operands = as_array(x), as_array(weight), as_array(bias)
            y, stats = norms.normalize(*operands, norm, moments if fixed else None)
            if moments and momentum is not None:
                norms.update_running(*moments, stats, momentum)
            return as_tensor(y), replace(stats, mean=as_tensor(stats.mean), var=as_tensor(stats.var))

    samples, groups, channels, positions = norm.layout(x.shape)
    shape = (groups,) if norm.kind == "batch" else (samples, groups)
    count = channels * positions * (samples if norm.kind == "batch" else 1)
    y, wide, (device, stream) = torch.empty_like(x), _widened(x), place_of(x)
    if running and fixed:  # copies: training may update them before this call's backward
        mean, var = running[0].to(wide, copy=True), running[1].to(wide, copy=True)
    else:
        mean, var = x.new_empty(shape, dtype=wide), x.new_empty(shape, dtype=wide)
    tensors = {"y": y, "x": x, "weight": weight, "bias": bias, "mean": mean, "var": var}
    with device, stream:
        run(norms_gpu.forward_routine(norms_gpu.Problem(*key, cuda.current_card())), tensors)
        if running and not fixed:
            run(
                norms_gpu.running_routine(_DTYPES[running[0].dtype], _DTYPES[wide], shape),
                {"running_mean": running[0], "running_var": running[1], "mean": mean, "var": var},
                momentum=np.float64(momentum),
                unbias=np.float64(count / (count - 1)),  # the modules refuse a count of one
            )
    return y, Stats(mean, var, count, fixed)


def normalize_backward(
    x: Tensor, dy: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm, stats: Stats
) -> tuple[Tensor | None, ...]:
    key = _norm_key(x, dy, weight, bias, norm, stats.fixed)
    if key is None:
        with alongside(dy):
            stats = replace(stats, mean=as_array(stats.mean), var=as_array(stats.var))
            operands = as_array(x), as_array(dy), as_array(weight), as_array(bias)
            return tuple(map(as_tensor, norms.normalize_backward(*operands, norm, stats)))
    dx, dweight, dbias = (None if like is None else torch.empty_like(like) for like in (x, weight, bias))
    device, stream = place_of(x)
    tensors = {"x": x, "dy": dy, "weight": weight, "bias": bias, "mean": stats.mean, "var": stats.var}
    tensors |= {"dx": dx, "dweight": dweight, "dbias": dbias}
    with device, stream:
        run(norms_gpu.backward_routine(norms_gpu.Problem(*key, cuda.current_card())), tensors)
    return dx, dweight, dbias


def _norm_key(
    x: Tensor, dy: Tensor | None, weight: Tensor | None, bias: Tensor | None, norm: Norm, fixed: bool
) -> tuple[Norm, tuple[int, ...], np.dtype, np.dtype, bool, bool, bool, bool] | None:
    """A `norms_gpu.Problem` but for its card, if the kernels can take the tensors as they are."""
    form, shape = _format(x, dy), x.shape
    channels_last = form is not _ROW_MAJOR
    if form is None or (channels_last and not norms_gpu.takes_channels_last(norm, fixed)):
        return None
    dtype = (weight if weight is not None else bias if bias is not None else x).dtype
    sizes = shape[len(shape) - norm.size :] if norm.kind in ("layer", "rms") else shape[1:2]
    if dtype not in (x.dtype, _widened(x)) or not _are_packed((weight, bias), x, sizes, dtype):
        return None
    dtypes = _DTYPES[x.dtype], _DTYPES[dtype]
    return norm, shape, *dtypes, weight is not None, bias is not None, fixed, channels_last


def _format(x: Tensor, dy: Tensor | None) -> torch.memory_format | None:
    """The order in which both are packed on one GPU, if there is one."""
    if not x.is_cuda or not x.numel():
        return None
    form = _ROW_MAJOR if x.is_contiguous() else _CHANNELS_LAST.get(x.ndim, _ROW_MAJOR)
    return form if _are_packed((x, dy), x, x.shape, x.dtype, form) else None


def _are_packed(
    tensors: tuple[Tensor | None, ...],
    beside: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    form: torch.memory_format = _ROW_MAJOR,
) -> bool:
    device = beside.device
    return dtype in _DTYPES and all(
        (tensor.shape, tensor.dtype, tensor.device) == (shape, dtype, device)
        and tensor.is_contiguous(memory_format=form)
        and tensor.data_ptr() % cuda.ALIGNMENT == 0
        for tensor in tensors
        if tensor is not None
    )


def _widened(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32
