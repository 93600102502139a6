"""Functions that NumPy and CuPy each leave to their SciPy."""

import numpy as np

from gradlab.backend.devices import Array


def erf(x: Array) -> Array:
    if isinstance(x, np.ndarray):
        from scipy import special
    else:
        from cupyx.scipy import special
    return special.erf(x)
