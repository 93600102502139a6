"""The devices that PyTorch has. CuPy is needed for none of them."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, cast

import torch

from gradlab.backend import Config
from gradlab.backend.devices import DeviceError, as_device, best_device, gpu_index, namespace_of
from gradlab.backend.torch_bridge import on_one_stream


def backend_of(device: str) -> Any:
    """`torch.cuda`, `torch.mps` and the like."""
    return getattr(torch, device.partition(":")[0], None)


def has_float64(device: str) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return not device.startswith("xpu") or torch.xpu.get_device_properties(gpu_index(device)).has_fp64


class TorchDevices:
    def require_device(self, config: Config) -> None:
        device, backend = config.device, backend_of(config.device)
        count = 1 if device == "cpu" else backend.device_count() if backend and backend.is_available() else 0
        if gpu_index(device) >= count:
            found = f"{count} of that kind, numbered from 0" if count else "none of that kind"
            raise DeviceError(
                f"Cannot run on {device!r}: there is no such GPU. PyTorch {torch.__version__} finds {found}. "
                "Or use 'cpu'."
            )
        if "float64" in (config.dtype, *config.layers.values()) and not has_float64(device):
            raise DeviceError(f"{device!r} has no float64. Use 'cpu/float64', or '{device}/float32'.")

    def best_device(self, model: torch.nn.Module) -> str:
        weight = next(model.parameters(), None)
        return best_device() if weight is None or weight.is_cpu else as_device(weight.device)

    def device_name(self, device: str) -> str:
        name = getattr(backend_of(device), "get_device_name", None)
        return name(gpu_index(device)) if name else device.upper()

    def sharing_memory(self, device: str) -> AbstractContextManager[Any]:
        if device == "cpu":
            return nullcontext()
        torch.cuda.init()
        if not on_one_stream(gpu_index(device)):
            return nullcontext()
        return namespace_of(device).cuda.using_allocator(_allocator())


@cache
def _allocator() -> Any:
    cuda, pool = namespace_of("cuda").cuda, cast(Any, torch._C)
    raw_free = pool._cuda_cudaCachingAllocator_raw_delete

    def allocate(size: int, index: int) -> int:
        return pool._cuda_cudaCachingAllocator_raw_alloc(size, pool._cuda_getCurrentRawStream(index))

    return cuda.PythonFunctionAllocator(allocate, lambda address, index: raw_free(address)).malloc
