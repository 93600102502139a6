"""Tell a spike from the gradient norms that a run usually has."""

import statistics
from collections import deque

_WARM_UP = 20  # updates before a spike can be told from the start of training
_WINDOW = 100  # updates that a spike is measured against


class Spikes:
    def __init__(self, factor: float | None) -> None:
        self._factor, self._norms, self._record = factor, deque[float](maxlen=_WINDOW), 0.0

    def usual_if_spike(self, norm: float) -> float | None:
        if not (self._factor and norm):
            return None
        is_warm, usual = len(self._norms) >= _WARM_UP, None
        # Against the largest too: to a model that has nearly converged, a hard batch is far above the median.
        if is_warm and norm > max(10 * max(self._norms), 3 * self._record):
            usual = statistics.median(self._norms)
        self._norms.append(norm)
        if usual and norm > self._factor * usual:
            return usual
        self._record = max(self._record, norm * is_warm)
        return None
