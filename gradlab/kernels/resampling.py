"""Resizing one axis of a widened array, as a sparse linear map: upsampling and adaptive pooling."""

import math
from typing import NamedTuple

import numpy as np

from gradlab.backend.devices import Array, device_of, namespace, to_device
from gradlab.kernels.cast import cast
from gradlab.kernels.indexing import sum_rows


class Resampling(NamedTuple):
    """Term k adds `weights[k]` times input `sources[k]` to output `targets[k]`."""

    targets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray
    size: int
    new_size: int

    def transposed(self) -> "Resampling":
        return Resampling(self.sources, self.targets, self.weights, self.new_size, self.size)


def nearest(size: int, new_size: int, scale: float | None) -> Resampling:
    targets = np.arange(new_size)
    step = np.float32(1 / scale if scale else size / new_size)  # PyTorch picks its pixels in float32
    sources = np.minimum((targets.astype(np.float32) * step).astype(int), size - 1)
    return Resampling(targets, sources, np.ones(new_size), size, new_size)


def linear(size: int, new_size: int, scale: float | None, align_corners: bool) -> Resampling:
    targets = np.arange(new_size)
    if align_corners:
        places = np.linspace(0, size - 1, new_size)
    else:
        places = np.clip((targets + 0.5) / (scale or new_size / size) - 0.5, 0, size - 1)
    left = places.astype(int)
    sources = np.concatenate([left, np.minimum(left + 1, size - 1)])
    weights = np.concatenate([1 - (places - left), places - left])
    return Resampling(np.tile(targets, 2), sources, weights, size, new_size)


def area(size: int, new_size: int) -> Resampling:
    spans = [np.arange(i * size // new_size, -(-(i + 1) * size // new_size)) for i in range(new_size)]
    lengths = np.array([len(span) for span in spans])
    targets = np.repeat(np.arange(new_size), lengths)
    return Resampling(targets, np.concatenate(spans), 1 / lengths[targets], size, new_size)


def resample(x: Array, axis: int, plan: Resampling) -> Array:
    xp = namespace(x)
    targets, sources, weights = (to_device(part, device_of(x)) for part in plan[:3])
    x = xp.moveaxis(x, axis, 0)
    terms = x.reshape(plan.size, math.prod(x.shape[1:]))[sources] * weights[:, None]
    y = cast(sum_rows(terms, targets, plan.new_size), x.dtype)
    return xp.moveaxis(y.reshape(plan.new_size, *x.shape[1:]), 0, axis)
