"""Models that Accelerate has spread over devices or offloaded, as `device_map` does.

Its hooks move inputs and weights on every call. A comparison places the model itself, so it takes them off
its copy, and reads the offloaded weights from where they are kept.
"""

import sys
from typing import Any

import torch

from gradlab.frameworks.modules import entries, is_heavy, join, walk
from gradlab.frameworks.torch.offload import ON_DISK
from gradlab.frameworks.torch.sharding import as_parameter


def _hooks(module: torch.nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def _places_tensors(hook: Any) -> bool:
    library = sys.modules["accelerate.hooks"]
    return isinstance(hook, library.AlignDevicesHook | library.CpuOffload)


def is_dispatched(module: torch.nn.Module) -> bool:
    return any(map(_places_tensors, _hooks(module)))


def remove_hooks(copy: torch.nn.Module) -> None:
    """Make a copy of a model an ordinary one. Its tensors are the original's, and are not changed."""
    loaded: dict[object, torch.Tensor] = {}
    heavy = is_heavy(copy)
    for _, module in walk(copy):
        if not is_dispatched(module):
            continue
        for hook in _hooks(module):
            if getattr(hook, "offload", False):
                _load(module, hook, heavy, loaded)
        library = sys.modules["accelerate.hooks"]
        others = [hook for hook in _hooks(module) if not _places_tensors(hook)]
        module._hf_hook = library.SequentialHook(*others)
        if not others:
            library.remove_hook_from_module(module)


def _load(module: torch.nn.Module, hook: Any, heavy: bool, loaded: dict[object, torch.Tensor]) -> None:
    """Replace the placeholders on the meta device. `loaded` keeps tied weights tied."""
    for prefix, part in walk(module, enter=lambda *_: hook.place_submodules):
        for table in (part._parameters, part._buffers):
            for key, placeholder in entries(table):
                if placeholder.is_meta and id(placeholder) not in loaded:
                    name = join(prefix, key)
                    value = hook.weights_map[name].to(placeholder.dtype)
                    if table is part._parameters:
                        on_disk = heavy and _is_on_disk(hook.weights_map, name)
                        value = as_parameter(value, placeholder.requires_grad, on_disk)
                        vars(value)[ON_DISK] = True  # a run then moves one layer's weights at a time
                    memory = value.data_ptr(), value.shape, value.stride()
                    loaded[id(placeholder)] = loaded.setdefault(memory, value)
                table[key] = loaded.get(id(placeholder), placeholder)


def _is_on_disk(weights: Any, name: str) -> bool:
    """Accelerate reads such a weight into memory, where a whole model may not fit."""
    index = getattr(getattr(weights, "dataset", None), "index", {})
    return getattr(weights, "prefix", "") + name in index
