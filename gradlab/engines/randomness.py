"""The random state that a layer may draw from: its framework's, NumPy's and Python's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradlab.backend.devices import Array, device_of, on_device
from gradlab.engines.framework import Framework
from gradlab.engines.layout import converted
from gradlab.engines.protocol import Op


def private_generator(seed: int) -> np.random.Generator:
    """Not `default_rng(seed)`, which may be the very stream that the user's input came from."""
    return np.random.default_rng([seed, 0x6C6162])


def random_state(framework: Framework, device: str) -> tuple[Any, ...]:
    name, key, *position = np.random.get_state()
    return framework.random_state(device), (name, np.asarray(key).tobytes(), *position), random.getstate()


def set_random_state(framework: Framework, device: str, state: tuple[Any, ...]) -> None:
    own, (name, key, position, has_gauss, gauss), python = state
    framework.set_random_state(own, device)
    np.random.set_state((name, np.frombuffer(key, np.uint32), position, has_gauss, gauss))
    random.setstate(python)


@contextmanager
def seeded(framework: Framework, device: str, seed: int) -> Iterator[None]:
    numpy, python = np.random.get_state(), random.getstate()
    try:
        np.random.seed(seed % 2**32)
        random.seed(seed)
        with framework.seeded(seed, device):
            yield
    finally:
        np.random.set_state(numpy)
        random.setstate(python)


def impose(draws: Iterator[Array], op: Op) -> bool:
    """Replace what a random op drew by the next of `draws`. False if they do not line up."""
    draw = next(draws, None)
    if draw is None or not op.results or draw.shape != op.results[0].shape:
        return False
    target = op.results[0]
    with on_device(device_of(target)):
        target[...] = converted(draw, device_of(target), None).astype(target.dtype)
    return True
