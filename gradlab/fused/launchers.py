"""The launches for tensors of given forms, worked out once. None if a kernel cannot take them as they lie."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlab.backend import cuda
from gradlab.backend.devices import on_device, require_device
from gradlab.backend.dtypes import FLOATS
from gradlab.kernels import norms_gpu
from gradlab.kernels.activations import Activation, activation_routine
from gradlab.kernels.launcher import Launcher
from gradlab.kernels.norms import Norm
from gradlab.kernels.routines import Routine
from gradlab.kernels.softmax import softmax_routine

# Shape, strides, dtype, the GPU's index or -1, and the bytes past a boundary. A plain tuple is quickest.
TensorMeta = tuple[torch.Size, tuple[int, ...], torch.dtype, int, int]
Spec = tuple[Any, float, int, str, float]  # a Norm's kind, eps, size and activation, quicker to make and hash

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in FLOATS}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_ROW_MAJOR = torch.contiguous_format


class NormLaunch(NamedTuple):
    launcher: Launcher
    moments: tuple[tuple[int, ...], tuple[int, ...], torch.dtype, int]  # shape, strides, dtype and GPU
    variances_at: int  # bytes into them
    elements: int  # behind each mean


def norm_of(spec: Spec) -> Norm:
    return Norm(*spec[:3], Activation(*spec[3:]))


def meta_of(tensor: Tensor | None) -> TensorMeta | None:
    if tensor is None:
        return None
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.get_device(),
        tensor.data_ptr() % cuda.ALIGNMENT,
    )


@lru_cache(maxsize=4096)
def for_activation(x: TensorMeta, dy: TensorMeta | None, name: str, parameter: float) -> Launcher | None:
    if _format(x, dy) is None:
        return None
    activation = Activation(name, parameter)
    return _loaded(
        x, "out x dy", lambda _: activation_routine(x[0].numel(), _DTYPES[x[2]], activation, bool(dy))
    )


@lru_cache(maxsize=4096)
def for_softmax(x: TensorMeta, dy: TensorMeta | None, axis: int, log: bool) -> Launcher | None:
    if _format(x, dy) is not _ROW_MAJOR or not x[0] or axis not in (-1, len(x[0]) - 1):
        return None
    return _loaded(x, "out x dy", lambda card: softmax_routine(x[0], _DTYPES[x[2]], card, log, bool(dy)))


@lru_cache(maxsize=4096)
def for_norm(
    x: TensorMeta,
    dy: TensorMeta | None,
    weight: TensorMeta | None,
    bias: TensorMeta | None,
    running: tuple[TensorMeta, TensorMeta] | None,
    spec: Spec,
    fixed: bool,
    residual: TensorMeta | None = None,
) -> NormLaunch | None:
    """With `dy`, backward. Forward updates `running`, unless the statistics are `fixed`."""
    form, shape, norm = _format(x, dy or residual), x[0], norm_of(spec)
    channels_last = form is not _ROW_MAJOR
    if form is None or (channels_last and not norms_gpu.takes_channels_last(norm, fixed)):
        return None
    dtype, wide = (weight or bias or x)[2], torch.promote_types(x[2], torch.float32)
    sizes = shape[len(shape) - norm.size :] if norm.kind in ("layer", "rms") else shape[1:2]
    if dtype not in (x[2], wide) or not _are_packed((weight, bias), x, sizes, dtype):
        return None
    if running and not _are_packed(running, x, shape[1:2], running[0][2]):
        return None
    samples, groups, channels, positions = norm.layout(shape)
    sets = (groups,) if norm.kind == "batch" or fixed else (samples, groups)
    flags = bool(weight), bool(bias), fixed, channels_last

    def routine(card: cuda.Card) -> Routine:
        problem = norms_gpu.Problem(norm, shape, _DTYPES[x[2]], _DTYPES[dtype], *flags, card)
        if dy:
            return norms_gpu.backward_routine(problem)
        forward = norms_gpu.forward_routine(problem, adds=bool(residual))
        if running and not fixed:
            return forward.then(norms_gpu.running_routine(_DTYPES[running[0][2]], _DTYPES[wide], sets))
        return forward

    rest = "dy dx dweight dbias" if dy else "y residual running_mean running_var"
    elements = channels * positions * (samples if norm.kind == "batch" else 1)
    launcher = _loaded(x, f"x weight bias mean var {rest}", routine, "" if dy else "momentum unbias")
    moments = (2, *sets), torch.empty(2, *sets, device="meta").stride(), wide, x[3]
    return NormLaunch(launcher, moments, math.prod(sets) * wide.itemsize, elements)


def _loaded(
    x: TensorMeta, names: str, routine: Callable[[cuda.Card], Routine], doubles: str = ""
) -> Launcher:
    require_device(device := f"cuda:{x[3]}")
    with on_device(device):
        return Launcher(routine(cuda.current_card()), names, doubles)


def _format(x: TensorMeta, dy: TensorMeta | None) -> torch.memory_format | None:
    """The order in which both are packed on one GPU, if there is one."""
    shape, _, dtype, *_ = x
    forms = (_ROW_MAJOR, _CHANNELS_LAST.get(len(shape), _ROW_MAJOR)) if shape.numel() else ()
    return next((form for form in forms if _are_packed((x, dy), x, shape, dtype, form)), None)


def _are_packed(
    forms: tuple[TensorMeta | None, ...],
    beside: TensorMeta,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    order: torch.memory_format = _ROW_MAJOR,
) -> bool:
    return dtype in _DTYPES and all(
        (sizes, *rest) == (shape, dtype, beside[3], 0)
        and torch.empty_strided(sizes, strides, device="meta").is_contiguous(memory_format=order)
        for sizes, strides, *rest in filter(None, forms)
    )
