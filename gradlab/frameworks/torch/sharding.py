"""Models whose weights FSDP or tensor parallelism has spread over several processes."""

import sys
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from gradlab.frameworks.intercept import without_taps
from gradlab.frameworks.modules import entries, is_from, is_heavy, walk
from gradlab.frameworks.torch.offload import ON_DISK


def is_shard(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This process's part."""
    return tensor.to_local() if is_shard(tensor) else tensor  # type: ignore[attr-defined]


def _is_machinery(code: Any) -> bool:
    return is_from("torch.distributed", code) or is_from("gradlab.frameworks.torch.sharding", code)


def _is_fsdp(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def _kept(values: torch.Tensor, learns: bool, on_disk: bool) -> torch.nn.Parameter:
    """A mapped file takes memory only while there is some to spare, and its name can go at once."""
    if on_disk and values.numel():
        # With the disk full, it stays in memory: the other processes are waiting for this one.
        with suppress(OSError), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            values.reshape(-1).view(torch.uint8).numpy().tofile(path := Path(folder, "weight"))
            mapped = torch.from_file(
                str(path), shared=False, size=values.numel(), dtype=values.dtype, device="cpu"
            )
            weight = torch.nn.Parameter(mapped.view(values.shape), learns)
            vars(weight)[ON_DISK] = True
            return weight
    return torch.nn.Parameter(values, learns)


class TorchSharding:
    def is_sharded(self, model: torch.nn.Module) -> bool:
        return any(
            _is_fsdp(type(module)) or any(is_shard(it) for _, it in entries(module._parameters))
            for _, module in walk(model)
        )

    def whole(self, tensor: Any) -> torch.Tensor:
        return tensor.detach().full_tensor() if is_shard(tensor) else tensor

    def gathered(self, model: torch.nn.Module, keep: bool = True) -> torch.nn.Module:
        twins: dict[int, Any] = {}
        heavy = is_heavy(model)

        def weight(it: Any, dtype: torch.dtype | None) -> Any:
            if it is not None and id(it) not in twins:
                whole = self.whole(it).detach()
                dtype = dtype if whole.is_floating_point() else None
                twins[id(it)] = _kept(whole.to("cpu", dtype), it.requires_grad, heavy) if keep else None
            return twins.get(id(it))

        def plain(module: Any, dtype: torch.dtype | None) -> Any:
            if module is None or id(module) in twins:
                return twins.get(id(module))
            kinds = type(module).__mro__
            twin: Any = object.__new__(next(it for it in kinds if not _is_fsdp(it)))
            twins[id(module)] = twin
            if _is_fsdp(kinds[0]):
                dtype = module._get_fsdp_state()._mp_policy.param_dtype  # the type that it computes in
            state = vars(twin)
            state |= {key: it for key, it in without_taps(vars(module)).items() if "composable" not in key}
            for table in (
                key for key, it in state.items() if key.endswith("_hooks") and isinstance(it, dict)
            ):
                hooks = state[table].items()
                state[table] = OrderedDict(
                    it for it in hooks if not _is_machinery(getattr(it[1], "hook", it[1]))
                )
            state["_parameters"] = {key: weight(it, dtype) for key, it in module._parameters.items()}
            state["_modules"] = {key: plain(it, dtype) for key, it in module._modules.items()}
            return twin

        return plain(model, None)

    def on_own_gradients(self, model: torch.nn.Module, receive: Callable[[Any], None]) -> list[Any]:
        # FSDP swaps whole weights in for forward, and only those get gradients, before they are averaged.
        handles, hooked = [], set()

        def hook_weights(module: torch.nn.Module, args: Any = None) -> None:
            for _, weight in entries(module._parameters):
                if weight.requires_grad and id(weight) not in hooked:
                    hooked.add(id(weight))
                    handles.append(weight.register_hook(receive))

        sharded = self.is_sharded(model)
        for _, module in walk(model):
            hook_weights(module)
            if sharded and entries(module._parameters):
                handles.append(module.register_forward_pre_hook(hook_weights))
        return handles
