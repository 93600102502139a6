"""Checks of layers' arguments, and initial weights."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from gradlab.autograd.checks import ShapeError
from gradlab.autograd.random import generator
from gradlab.nn.module import Parameter


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def within(name: str, value: Any, low: float, high: float = math.inf) -> float:
    if not isinstance(value, Real) or not low <= float(value) <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a number {span}, not {value!r}.")
    return float(value)


def one_of(name: str, value: Any, choices: Any) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def sizes(name: str, value: Any, least: int = 1) -> Any:
    """A size for all axes, or a tuple of them, as it was given."""
    if isinstance(value, list | tuple):
        return tuple(whole(name, size, least) for size in value)
    return whole(name, value, least)


def per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(values) != rank:
        raise ShapeError(f"{name} must be one number, or one for each of {rank} axes, not {value!r}.")
    return values


def uniform(shape: tuple[int, ...], bound: float) -> Parameter:
    return Parameter((2 * generator().random(shape, np.float32) - 1) * bound)
