"""One check a file. Each has `check(facts, ruling)`, which yields alarms.

The ruling holds the phases of this layer that have an error already, so the order matters: checks that need
no tolerance come first.
"""

from gradlab.diagnose.decide.checks import (
    backward_rule,
    empty_rows,
    gain,
    headroom,
    host_transfer,
    leak,
    mutation,
    nonfinite,
    own_error,
    reference_model,
    repeat,
    saturation,
    slope,
    tf32,
    underflow,
    wider,
)

CHECKS = [
    module.check
    for module in (
        mutation,
        repeat,
        leak,
        reference_model,
        backward_rule,
        nonfinite,
        own_error,
        wider,
        slope,
        saturation,
        underflow,
        gain,
        host_transfer,
        empty_rows,
        tf32,
        headroom,
    )
]
