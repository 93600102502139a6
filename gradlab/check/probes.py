"""A probe replaces a part of the input, and knows which elements of any tensor must then stay as they
were.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from gradlab.backend.devices import Array, device_of, namespace, to_numpy
from gradlab.backend.dtypes import is_float
from gradlab.kernels.layout import converted
from gradlab.report.findings import Cause


@dataclass(frozen=True)
class Probe:
    cause: Cause
    replaced: np.ndarray  # (samples, positions). It has one position if a leak between samples is sought
    protected: np.ndarray  # of the same shape
    axes: tuple[int | None, int | None]  # of samples and positions in the input
    inputs: dict[int, Array] = field(default_factory=dict)  # the new values, by the id of the input
    pools: bool = True  # a result for a whole sample must not move either, if the sample has a protected part
    inside: bool = False  # the input stays, and the first layer's result is changed in its place

    def leaks(self, moved: Array, is_output: bool = False) -> bool | None:
        """Whether protected elements moved, however the axes are read. None if they cannot be read."""
        grids = list(self.grids(moved))
        if grids:
            return all((grid & self.protected).any() for grid in grids)
        samples, shape = len(self.protected), moved.shape
        is_pooled = len(shape) > 0 and shape[0] == samples and sum(size > 1 for size in shape[1:]) <= 1
        if (
            self.cause != "batch_leak"
            and (self.pools if is_output else is_pooled)
            and shape[:1] == (samples,)
        ):
            return bool((_any_but(moved, (0,)) & self.protected.any(1)).any())
        return None

    def grids(self, moved: Array) -> Iterator[np.ndarray]:
        """Which samples and positions of a tensor moved, for each way to read its axes."""
        (samples, positions), shape = self.protected.shape, moved.shape
        if positions == 1 and shape == (samples, samples):  # such as the similarity of each pair
            yield (to_numpy(moved) & self.protected.T).any(1)[:, None]
            return
        if positions == 1:
            yield from (grid[:, None] for grid in self._by_sample(moved, ()))
            return
        of_positions = [axis for axis, size in enumerate(shape) if size == positions]
        for axis in of_positions:
            # Attention scores each pair of positions before it masks them. Only protected pairs count.
            other = [a for a in of_positions if a != axis and a and axis][-1:]
            for grid in self._by_sample(moved, (axis, *other)):
                yield (grid & self.protected[:, None]).any(2) if other else grid
        for axis, size in enumerate(shape[:-1]):
            if size == samples * positions and samples > 1:
                rows = _any_but(moved, (axis,))
                yield from (rows.reshape(samples, positions), rows.reshape(positions, samples).T)
        batch, time = self.axes
        is_laid_out_alike = len(shape) > 2 and (batch is None or shape[batch : batch + 1] == (samples,))
        if self.cause == "future_leak" and not of_positions and is_laid_out_alike and time is not None:
            yield from self._shorter(moved, min(time, len(shape) - 1))

    def _by_sample(self, moved: Array, kept: tuple[int, ...]) -> Iterator[Array]:
        """Reduced to its samples and the `kept` axes. Samples may share an axis with heads or positions."""
        samples, shape = len(self.protected), moved.shape
        if samples == 1:
            yield _any_but(moved, kept)[None]
            return
        exact = [axis for axis, size in enumerate(shape) if size == samples and axis not in kept]
        yield from (_any_but(moved, (axis, *kept)) for axis in exact)
        for axis in range(min(len(shape) - 1, 1 if exact else 2)) if 0 not in exact else ():
            if axis not in kept and shape[axis] > samples and shape[axis] % samples == 0:
                rows = _any_but(moved, (axis, *kept))
                yield rows.reshape(samples, -1, *rows.shape[1:]).any(1)
                yield rows.reshape(-1, samples, *rows.shape[1:]).any(0)

    def best_grid(self, moved: Array) -> np.ndarray | None:
        """The reading in which least has leaked."""
        return min(self.grids(moved), key=lambda grid: int((grid & self.protected).sum()), default=None)

    def _shorter(self, moved: Array, axis: int) -> Iterator[np.ndarray]:
        """After a stride or a convolution without padding, a position stands for the last one that it
        covers.
        """
        length, positions = moved.shape[axis], self.protected.shape[1]
        if 1 < length < positions:
            places = np.arange(length)
            last = np.maximum(
                -(-(places + 1) * positions // length) - 1,
                places + positions - length * (positions // length),
            )
            grid = np.zeros(self.protected.shape, bool)
            grid[:, np.minimum(last, positions - 1)[_any_but(moved, (axis,))]] = True
            yield grid


def _any_but(moved: Array, axes: tuple[int, ...]) -> Array:
    """Reduced to these axes, in this order."""
    others = tuple(axis for axis in range(moved.ndim) if axis not in axes)
    return to_numpy(moved.any(others) if others else moved).transpose(np.argsort(np.argsort(axes)))


def moved_elements(before: Array, after: Array, tolerance: float) -> Array:
    """`tolerance` is relative to the tensor's usual size. Masks, NaN and Inf move only if they come or go."""
    xp, (before, after) = (
        namespace(before),
        (converted(x, None, np.dtype("float64")) for x in (before, after)),
    )
    usual = abs(before) < 1e8
    size = xp.where(usual, abs(before), 0).sum() / xp.maximum(usual.sum(), 1)
    close = abs(after - before) <= tolerance * (size + abs(before))
    return ~(close | (after == before) | (xp.isnan(after) & xp.isnan(before)))


def spread(grid: np.ndarray, axes: tuple[int | None, int | None], shape: tuple[int, ...]) -> np.ndarray:
    """A grid of samples and positions, over all elements of an input."""
    sizes = [1] * len(shape)
    for axis, size in zip(axes, grid.shape, strict=True):
        if axis is not None and size > 1:
            sizes[axis] = size
    swapped = axes[0] is not None and axes[1] is not None and axes[0] > axes[1]
    return np.broadcast_to((grid.T if swapped else grid).reshape(sizes), shape)


def with_other_values(array: Array, where: np.ndarray, allowed: np.ndarray | None, seed: int) -> Array:
    """They are drawn from the array's own, so that the model accepts them. `allowed` leaves out padding."""
    values = to_numpy(array).astype(np.float64 if is_float(array.dtype) else array.dtype)
    generator, pool = np.random.default_rng(seed), values if allowed is None else values[allowed]
    pool, old = pool.ravel(), values[where]
    if (
        is_float(array.dtype)
        and pool.size
        and np.ptp(pool := pool[np.isfinite(pool)] if np.isfinite(pool).any() else pool[:1])
    ):
        new = generator.choice(pool, old.shape)
        new = np.where(new == old, generator.choice(pool, old.shape), new)
    elif is_float(array.dtype):
        new = old + generator.uniform(0.25, 0.5, old.shape)
    else:
        choices = np.unique(pool[pool >= 0] if (pool >= 0).any() else pool)  # a label of -100 is no token
        if len(choices) < 2:
            choices = np.array([choices[0], abs(int(choices[0]) - 1)]).astype(values.dtype)
        picks = generator.integers(len(choices), size=old.shape)
        new = np.where(choices[picks] == old, choices[(picks + 1) % len(choices)], choices[picks])
    values[where] = new
    return converted(values, device_of(array), array.dtype if is_float(array.dtype) else None)
