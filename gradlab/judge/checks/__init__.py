"""One check a file. Each has `check(facts, state)`, which yields alarms.

The state holds the phases of this layer that have an error already, so the order matters: checks that need
no tolerance come first.
"""

from collections.abc import Callable, Iterator

from gradlab.judge.alarm import Alarm
from gradlab.judge.check_state import CheckState
from gradlab.judge.checks import (
    backward_rule,
    ceiling,
    empty_rows,
    float8,
    gain,
    headroom,
    host_transfer,
    integers,
    leak,
    mutation,
    nonfinite,
    own_error,
    recomputation,
    reference_model,
    repeat,
    saturation,
    second_derivative,
    slope,
    state,
    stored,
    tf32,
    underflow,
    wider,
)
from gradlab.judge.measure.measurement import Measurement

Check = Callable[[Measurement, CheckState], Iterator[Alarm]]

CHECKS: list[Check] = [
    module.check
    for module in (
        mutation,
        repeat,
        recomputation,
        leak,
        reference_model,
        backward_rule,
        second_derivative,
        state,
        float8,
        nonfinite,
        own_error,
        integers,
        ceiling,
        stored,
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
# Those that judge a backward rule by the gradient that it is fed. Finite differences bring their own.
OF_THE_GRADIENT: list[Check] = [
    module.check for module in (reference_model, nonfinite, own_error, wider, slope)
]
