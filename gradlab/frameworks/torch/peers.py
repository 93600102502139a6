"""Communicate with the other processes of a distributed job.

Messages go through the job's key-value store. Unlike a collective, that cannot hang a job whose processes
take different paths.
"""

import itertools
import json
import time
from typing import Any

import torch
from torch import distributed

from gradlab.frameworks.torch.sharding import is_shard

_watches = itertools.count()  # each process enters its watches in the same order
_PAUSE = 0.02  # seconds


class TorchPeers:
    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        store = distributed.distributed_c10d._get_default_store()
        self._store = distributed.PrefixStore(f"gradlab/{next(_watches)}", store)
        backend = distributed.get_backend()  # the weights may be offloaded to a device that it cannot reach
        self._device = "cuda" if "nccl" in backend else "cpu" if "gloo" in backend else None
        self.post("watching", True)

    def all_watch(self) -> bool:
        return self._arrive([f"watching/{rank}" for rank in range(self.size)], 5)

    def post(self, key: str, value: Any) -> None:
        self._store.set(f"{key}/{self.rank}", json.dumps(value))

    def _arrive(self, keys: list[str], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (arrived := self._store.check(keys)) and time.monotonic() < deadline:
            time.sleep(_PAUSE)
        return arrived

    def take(self, key: str, rank: int, seconds: float = 0) -> Any:
        if not self._arrive([key := f"{key}/{rank}"], seconds):
            return None
        value = json.loads(self._store.get(key))
        self._store.delete_key(key)
        return value

    def meet(self, key: str, value: Any, seconds: float) -> list[Any] | None:
        self.post(key, value)
        keys = [f"{key}/{rank}" for rank in range(self.size)]
        return [json.loads(self._store.get(key)) for key in keys] if self._arrive(keys, seconds) else None

    def add_up(self, value: Any) -> torch.Tensor:
        total = torch.as_tensor(value, dtype=torch.float64, device=self._device).clone()
        distributed.all_reduce(total)
        return total

    def is_replicated(self, model: torch.nn.Module, name: str, weight: Any) -> bool | None:
        if is_shard(weight):
            spans_job = weight.device_mesh.size() == self.size
            return spans_job and all(placement.is_replicate() for placement in weight.placements)
        ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
        return False if name in ignored or getattr(weight, "_ddp_ignored", False) else None
