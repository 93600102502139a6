"""The constants that a layer keeps when its ops are lifted to float64."""

from functools import cache

from gradlab.backend.dtypes import bfloat16, float16, float32, float64, limits


def stand_in_constants(scalars: set[float]) -> dict[float, float]:
    """Code that takes its epsilon from its input's dtype must keep that epsilon when it is lifted."""
    tables = _epsilons()
    return next((table for table in tables if not scalars.isdisjoint(table.values())), tables[1])


@cache
def _epsilons() -> list[dict[float, float]]:
    wide = limits(float64)
    return [
        {2 * wide.roundoff: 2 * narrow.roundoff, 1 - 2 * wide.roundoff: 1 - 2 * narrow.roundoff}
        | {wide.smallest_normal: narrow.smallest_normal}
        for narrow in map(limits, (float64, float32, float16, bfloat16))
    ]
