"""Weights that all ranks share must be equal on all of them after an update."""

import weakref
import zlib
from collections import deque
from typing import Any

from gradlab.frameworks.modules import weights_of
from gradlab.judge.measure.source import Site
from gradlab.report.text import listed
from gradlab.watch.checks.base import Check, Context
from gradlab.watch.records import Step
from gradlab.watch.tape import Call

_AT_THE_END = 2  # seconds to wait for a slower rank
_MOST_WAITING = 16  # updates


class ReplicaDrift(Check):
    """Each rank compares checksums with the next one's, whenever those arrive."""

    subject = "replicas that drift apart"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._waiting: deque[tuple[str, dict[str, Any], Site, int]] = deque(maxlen=_MOST_WAITING)
        self._shared: dict[str, bool] = {}  # by layer

    def after_step(self, step: Step) -> None:
        if not (peers := self.peers()):
            return
        if step.inspection:
            mine = self._checksums(step)
            key = f"weights{self._numbers.setdefault(step.optimizer, len(self._numbers))}-{step.number}"
            peers.post(key, mine)
            self._waiting.append((key, mine, step.site, step.label))
        self._compare(0)

    def finish(self, first_call: Call | None) -> None:
        try:
            self._compare(_AT_THE_END)
        except RuntimeError:  # the store is gone with the rank that held it
            return

    def _checksums(self, step: Step) -> dict[str, Any]:
        peers, inspection, names = self.peers(), step.inspection, self.models.weight_names()
        assert peers and inspection
        known = {
            id(weight): peers.is_replicated(root, name, weight)
            for root in self.models.named_roots().values()
            for name, weight in weights_of(root).items()
        }
        return {
            names[id(weight)]: [zlib.crc32(before.tobytes()), zlib.crc32(after.tobytes())]
            for weight, before, after in zip(step.weights, inspection.before, inspection.after, strict=True)
            if (is_shared := known.get(id(weight), False))
            or (is_shared is None and not self.models.step_with_peers)
        }

    def _compare(self, seconds: float) -> None:
        if not (peers := self.peers()):
            return
        other = (peers.rank + 1) % peers.size
        for item in list(self._waiting):
            key, mine, site, label = item
            if (theirs := peers.take(key, other, seconds)) is None:
                seconds = 0
                continue
            self._waiting.remove(item)
            names = [name for name in mine if name in theirs]
            # A layer that starts with different weights is a shard or an expert.
            apart = {_layer(name) for name in names if mine[name][0] != theirs[name][0]}
            self._shared = {_layer(name): _layer(name) not in apart for name in names} | self._shared
            if drifted := [n for n in names if self._shared[_layer(n)] and mine[n][1] != theirs[n][1]]:
                evidence = (
                    f"After update {label}, ranks {peers.rank} and {other} hold different values of "
                    f"{listed([f'`{name}`' for name in drifted], 3)}. They started equal, so their gradients "
                    "are not being averaged."
                )
                fix = (
                    "Call the DistributedDataParallel wrapper, not its `.module`, and run the last backward "
                    "pass of each update outside `no_sync()`."
                )
                self.found(_layer(drifted[0]), "replica_drift", evidence, fix, site)


def _layer(name: str) -> str:
    return name.rpartition(".")[0]
