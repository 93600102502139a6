"""Identify which call backward is recomputing, as under gradient checkpointing, and what differs."""

import math
from typing import Any

from gradlab.backend.devices import device_of, to_device
from gradlab.backend.dtypes import is_float
from gradlab.frameworks.protocols import Framework, Tensor
from gradlab.kernels.layout import differing, same_bits
from gradlab.stats.statistics import pair_statistics
from gradlab.trace.call import Arrays, Call


def repeated_call(framework: Framework, earlier: dict[Call, Arrays], given: dict[str, Tensor]) -> Call | None:
    """The first call that shares the most arguments with these, by identity."""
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
    """The call that is being recomputed. If it needs a gradient, what differs this time is recorded on it."""
    # Two dropouts of one tensor differ only in their random state.
    alike = [call for call in calls if call.context.random_state == state]
    candidates = {candidate: candidate.feed.inputs for candidate in alike + calls}
    arrays = {name: array for name, tensor in given.items() if (array := framework.array(tensor)) is not None}
    call = repeated_call(framework, candidates, given) or calls[0]
    if _distance(arrays, call.feed.inputs):  # a reversible block reconstructs its inputs
        distances = {candidate: _distance(arrays, before) for candidate, before in candidates.items()}
        call = min(distances, key=distances.__getitem__)
        call.drift = max(call.drift, distances[call] if tracked else 0.0)
    if tracked and call.random and not alike:
        call.redrawn, call.context.random_state_again = True, state
    return call


def _distance(now: Arrays, before: Arrays) -> float:
    """The relative distance over all float arrays together, because a single one may be almost zero."""
    pairs = {
        name: (array, before[name]) for name, array in now.items() if name in before and is_float(array.dtype)
    }
    if not differing(pairs):
        return 0.0
    if any(a.shape != b.shape or not is_float(b.dtype) for a, b in pairs.values()):
        return math.inf
    parts = [pair_statistics(to_device(a, device_of(b)), b) for a, b in pairs.values()]
    errors, squares = sum(part.error_squares for part in parts), sum(part.squares for part in parts)
    if any(part.disagreements for part in parts) or (errors and not squares):
        return math.inf
    return math.sqrt(errors / squares) if errors else 0.0
