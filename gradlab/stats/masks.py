"""Additive masks: huge negative numbers that stand for minus infinity, and that differ between dtypes."""

import math

import numpy as np

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.backend.dtypes import is_float, limits
from gradlab.stats.arrays import wide
from gradlab.stats.sketch import MASK_VALUE, mask_level
from gradlab.stats.statistics import ValueStatistics, value_statistics

_ROUNDINGS = 8  # two huge numbers within this many roundings count as equal


def may_be_mask(values: ValueStatistics, dtype: np.dtype) -> bool:
    return values.infs > 0 or values.largest >= -mask_level(dtype)


def holds_mask(array: Array) -> bool:
    """Whether it has values like those of a mask."""
    if not is_float(array.dtype) or not array.size:
        return False
    if device_of(array) != "cpu" and not may_be_mask(value_statistics(array), array.dtype):
        return False
    return bool((wide(array) <= mask_level(array.dtype)).any())


def masked_in_both(tested: Array, other: Array, given_mask: bool, harmless: bool) -> Array:
    """Where both arrays are huge and negative, and the difference between them does not matter.

    That is the case where they agree, and where the tested dtype has no lower number. In float16, −40,000 may
    also be an ordinary value, so there the other array must clearly be a mask, or `given_mask` must be true.
    Other huge numbers count as masks only if the caller knows that their difference is `harmless`.
    """
    bounds, level = limits(tested.dtype), mask_level(tested.dtype)
    tested, other, bottom = wide(tested, device_of(other)), wide(other), -0.49 * bounds.largest
    lowest = (tested <= bottom) & (other <= (level if given_mask else min(bottom, MASK_VALUE)))
    agree = (abs(tested - other) <= _ROUNDINGS * bounds.roundoff * abs(tested)) & (tested > -math.inf)
    return (tested <= level) & (lowest | agree | (harmless & (other <= MASK_VALUE)))


def with_masks_alike(tested: Array, other: Array, given_mask: bool, harmless: bool = False) -> Array:
    """`other` in float64, with the tested values wherever both are masked."""
    masked = masked_in_both(tested, other, given_mask, harmless)
    return namespace(masked).where(masked, wide(tested, device_of(other)), wide(other))


def without_masks(
    tested: Array, other: Array, given_mask: bool, harmless: bool = False
) -> tuple[Array, Array]:
    """Both in float64, with zeros where both are masked, so that the masks do not dwarf the other values."""
    masked = masked_in_both(tested, other, given_mask, harmless)
    where = namespace(masked).where
    return where(masked, 0.0, wide(tested, device_of(other))), where(masked, 0.0, wide(other))
