"""The random numbers that a comparison draws for itself."""

import numpy as np


def private_generator(seed: int) -> np.random.Generator:
    """A generator that differs from `default_rng(seed)`, which may have produced the user's input."""
    return np.random.default_rng([seed, 0x6C6162])
