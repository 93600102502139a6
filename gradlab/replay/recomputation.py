"""Tell which call backward is making again, as under gradient checkpointing, and how faithfully."""

import math
from typing import Any

from gradlab.backend.devices import device_of, to_device
from gradlab.backend.dtypes import is_float
from gradlab.frameworks.protocols import Framework, Tensor
from gradlab.kernels.layout import differing, same_bits
from gradlab.stats.statistics import pair_statistics
from gradlab.trace.call import Arrays, Call


def repeated_call(framework: Framework, earlier: dict[Call, Arrays], given: dict[str, Tensor]) -> Call | None:
    """The first call that has most of these very arguments."""
    if len(earlier) < 2:
        return next(iter(earlier), None)
    arrays = {name: framework.array(tensor) for name, tensor in given.items()}

    def agreement(call: Call) -> int:
        before = earlier[call]
        return sum(
            name in before and a is not None and same_bits(a, before[name]) for name, a in arrays.items()
        )

    return max(earlier, key=agreement)


def recomputed_call(
    framework: Framework, calls: list[Call], given: dict[str, Tensor], state: Any, tracked: bool
) -> Call:
    """The call that is being made again. If a gradient is to be taken, it is told what differs this time."""
    # Two dropouts of one tensor differ only in their random state.
    alike = [call for call in calls if call.context.random_state == state]
    candidates = {it: it.feed.inputs for it in alike + calls}
    arrays = {name: array for name, it in given.items() if (array := framework.array(it)) is not None}
    call = repeated_call(framework, candidates, given) or calls[0]
    if _distance(arrays, call.feed.inputs):  # a reversible block works its inputs out again
        distances = {it: _distance(arrays, before) for it, before in candidates.items()}
        call = min(distances, key=distances.__getitem__)
        call.drift = max(call.drift, distances[call] if tracked else 0.0)
    if tracked and call.random and not alike:
        call.redrawn, call.context.random_state_again = True, state
    return call


def _distance(now: Arrays, before: Arrays) -> float:
    """Of all the floats together, since one of them may be next to zero."""
    pairs = {name: (it, before[name]) for name, it in now.items() if name in before and is_float(it.dtype)}
    if not differing(pairs):
        return 0.0
    if any(a.shape != b.shape or not is_float(b.dtype) for a, b in pairs.values()):
        return math.inf
    parts = [pair_statistics(to_device(a, device_of(b)), b) for a, b in pairs.values()]
    errors, squares = sum(part.error_squares for part in parts), sum(part.squares for part in parts)
    if any(part.disagreements for part in parts) or (errors and not squares):
        return math.inf
    return math.sqrt(errors / squares) if errors else 0.0
