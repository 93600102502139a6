"""Models whose weights FSDP or tensor parallelism has spread over several processes."""

import sys
import tempfile
from collections import OrderedDict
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
    """This rank's shard."""
    return tensor.to_local() if is_shard(tensor) else tensor  # type: ignore[attr-defined]


def _is_sharding_hook(hook: Any) -> bool:
    code = getattr(hook, "hook", hook)  # PyTorch wraps some hooks
    return is_from("torch.distributed", code) or is_from("gradlab.frameworks.torch.sharding", code)


def _is_fsdp(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def is_fsdp1(module: torch.nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules


def as_parameter(values: torch.Tensor, requires_grad: bool, on_disk: bool) -> torch.nn.Parameter:
    """With `on_disk`, it is backed by a deleted temporary file, which the system pages in and out."""
    if on_disk and values.numel():
        # If the disk is full, keep it in memory. Raising would leave the other ranks waiting.
        with suppress(OSError), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            values.reshape(-1).view(torch.uint8).numpy().tofile(path := Path(folder, "weight"))
            mapped = torch.from_file(
                str(path), shared=False, size=values.numel(), dtype=values.dtype, device="cpu"
            )
            weight = torch.nn.Parameter(mapped.view(values.shape), requires_grad)
            vars(weight)[ON_DISK] = True
            return weight
    return torch.nn.Parameter(values, requires_grad)


class TorchSharding:
    def is_sharded(self, model: torch.nn.Module) -> bool:
        return any(
            _is_fsdp(type(module))
            or is_fsdp1(module)
            or any(is_shard(weight) for _, weight in entries(module._parameters))
            for _, module in walk(model)
        )

    def whole(self, tensor: Any) -> torch.Tensor:
        return tensor.detach().full_tensor() if is_shard(tensor) else tensor

    def gathered(self, model: torch.nn.Module, keep: bool = True) -> torch.nn.Module:
        copies: dict[int, Any] = {}
        heavy, gathered = is_heavy(model), []

        def gather(weight: Any, dtype: torch.dtype | None) -> Any:
            if weight is not None and id(weight) not in copies:
                gathered.append(weight)  # FSDP1 creates it only temporarily, and its id must not be reused
                whole = self.whole(weight).detach()
                dtype = dtype if whole.is_floating_point() else None
                copies[id(weight)] = (
                    as_parameter(whole.to("cpu", dtype, copy=True), weight.requires_grad, heavy)
                    if keep
                    else None
                )
            return copies.get(id(weight))

        def plain(module: Any, dtype: torch.dtype | None) -> Any:
            if module is None or id(module) in copies:
                return copies.get(id(module))
            if is_fsdp1(module):
                with module.summon_full_params(module, recurse=False, writeback=False):
                    return plain(module._fsdp_wrapped_module, module.mixed_precision.param_dtype)
            kinds = type(module).__mro__
            copy: Any = object.__new__(next(kind for kind in kinds if not _is_fsdp(kind)))
            copies[id(module)] = copy
            if _is_fsdp(kinds[0]):
                dtype = module._get_fsdp_state()._mp_policy.param_dtype  # the dtype that it computes in
            state = vars(copy)
            for key, value in without_taps(vars(module)).items():
                if key.endswith("_hooks") and isinstance(value, dict):
                    state[key] = OrderedDict(item for item in value.items() if not _is_sharding_hook(item[1]))
                elif "composable" not in key:
                    state[key] = value
            state["_parameters"] = {key: gather(weight, dtype) for key, weight in module._parameters.items()}
            state["_modules"] = {key: plain(child, dtype) for key, child in module._modules.items()}
            return copy

        return plain(model, None)
