"""The random numbers that a comparison draws for itself."""

import numpy as np


def private_generator(seed: int) -> np.random.Generator:
    """Not `default_rng(seed)`, which may be the very stream that the user's input came from."""
    return np.random.default_rng([seed, 0x6C6162])
