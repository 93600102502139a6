"""Warnings of dead units, and of gradients that vanish or explode with depth."""

import math
from collections.abc import Iterator

import numpy as np

from gradlab.backend.devices import Array
from gradlab.check.runner import Visit
from gradlab.report import Finding
from gradlab.report.notation import number
from gradlab.report.steps import TensorStats
from gradlab.report.text import percent
from gradlab.stats.arrays import wide
from gradlab.trace.call import CallKey

_FEWEST_ROWS = 8
_DEAD_SHARE = 1 / 3
_SPREADS = 3  # a unit is dead if its input lies this far below zero, so other batches would not wake it
_VANISHED, _EXPLODED, _ONSET = 1e-5, 1e4, 100  # ratios of a gradient's norm to that of the last layers


def _others(array: Array) -> list[tuple[int, ...]]:
    """The axes to reduce over, for each axis that may hold the channels."""
    channels = {1, array.ndim - 1} if array.ndim > 1 else set()
    fitting = (axis for axis in sorted(channels) if array.size // array.shape[axis] >= _FEWEST_ROWS)
    return [tuple(other for other in range(array.ndim) if other != axis) for axis in fitting]


def channel_bounds(array: Array | None) -> list[Array]:
    """For each way to read an input's channels, those that stay negative. An activation may overwrite it."""
    if array is None:
        return []
    values = wide(array)
    return [values.mean(axes) + _SPREADS * values.std(axes) < 0 for axes in _others(values)]


def dead_units(
    visit: Visit, negative: list[Array] | None, output: Array, stats: TensorStats
) -> Iterator[Finding]:
    if not negative or stats.tested.zeros < _DEAD_SHARE * output.size:
        return
    for axes, below in zip(_others(output), negative, strict=False):
        silent = ~(wide(output) != 0).any(axes)
        if silent.shape == below.shape and (count := int((silent & below).sum())) >= _DEAD_SHARE * below.size:
            evidence = (
                f"{count:,} of its {below.size:,} units ({percent(count / below.size)}) are dead: their "
                "inputs are "
                "far below zero for the whole batch, so they pass no gradient back."
            )
            fix = (
                "Check the bias and the scale of the layer before it, or use an activation such as LeakyReLU."
            )
            yield Finding(visit.layer, "forward", "warning", "dead_units", evidence, fix, visit.index)
            return


def depth(visits: list[Visit], incoming: dict[CallKey, TensorStats]) -> Iterator[Finding]:
    """`visits` are the calls of the layers that have weights, in running order."""
    measured = [(visit, incoming[visit.key]) for visit in visits if visit.key in incoming]
    measured = [(visit, stats) for visit, stats in measured if stats.tested.rms]
    if len(measured) < 4:
        return
    norms = np.array([stats.tested.rms * math.sqrt(math.prod(stats.shape)) for _, stats in measured])
    ratios = norms / norms[-max(len(norms) // 8, 1) :].max()
    # A side branch may have any size. What counts is the most that reaches a depth.
    reaching = np.maximum.accumulate(ratios)
    if reaching[len(norms) // 8] < _VANISHED:
        place, cause, trend = np.flatnonzero(reaching < 1 / _ONSET)[-1], "vanishing_gradient", "shrinks"
        fix = "Use residual connections, normalisation, or an activation that does not saturate."
    elif reaching[len(norms) // 8] > _EXPLODED:
        place, cause, trend = np.flatnonzero(ratios > _ONSET)[-1], "exploding_gradient", "grows"
        fix = "Use a smaller initialisation, or add normalisation."
    else:
        return
    visit = measured[place][0]
    evidence = (
        f"The gradient {trend} during the backward pass. At this layer its norm is "
        f"{number(ratios[place], 2)} times that of the last "
        f"layers, and at `{measured[0][0].layer}` it is {number(ratios[0], 2)} times as large."
    )
    yield Finding(visit.layer, "backward", "warning", cause, evidence, fix, visit.index)  # type: ignore[arg-type]
