"""Give PyTorch's random ops a run's own generators, so that the process's are left to other threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch

from gradlab.backend.devices import gpu_index
from gradlab.backend.torch_bridge import tensor_of
from gradlab.frameworks.torch.devices import backend_of

Generators = dict[str, Any]  # by the kind of device
_own: ContextVar[Generators | None] = ContextVar("generators", default=None)
# In older releases, these take no generator.
_FILLS: dict[str, Any] = {"rand_like": torch.Tensor.uniform_, "randn_like": torch.Tensor.normal_}


class _DefaultGenerator:
    """That of an accelerator, by the functions that all of them have."""

    def __init__(self, device: str) -> None:
        self._backend, self._device = (
            backend_of(device),
            torch.device(device.partition(":")[0], gpu_index(device)),
        )

    def get_state(self) -> torch.Tensor:
        return self._backend.get_rng_state(self._device)

    def set_state(self, state: torch.Tensor) -> None:
        self._backend.set_rng_state(state, self._device)


class _OwnGenerators(Generators):
    """A layer may leave its run's device, as a GPU's kernel does in a reference on the CPU.

    It then gets a spare generator, which is no part of the run's state: the tested run's draws are imposed.
    """

    def __init__(self, seed: int, device: str) -> None:
        super().__init__(
            {it.partition(":")[0]: torch.Generator(it).manual_seed(seed) for it in ("cpu", device)}
        )
        self._spare = cache(lambda kind: torch.Generator(kind).manual_seed(seed))

    def __missing__(self, kind: str) -> torch.Generator:
        return self._spare(kind)


def _defaults(device: str) -> Generators:
    others = {} if device == "cpu" else {device.partition(":")[0]: _DefaultGenerator(device)}
    return {"cpu": torch.default_generator} | others


def generators(device: str) -> Generators:
    return _own.get() or _defaults(device)


@contextmanager
def seeded(seed: int, device: str, borrows: bool) -> Iterator[None]:
    fresh = _OwnGenerators(seed, device)
    if borrows:
        for kind, default in _defaults(device).items():
            default.set_state(fresh[kind].get_state())
    token = _own.set(None if borrows else fresh)
    try:
        yield
    finally:
        _own.reset(token)


def random_state(device: str) -> list[bytes]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return [generator.get_state().numpy().tobytes() for generator in generators(device).values()]


def set_random_state(state: list[bytes], device: str) -> None:
    for generator, data in zip(generators(device).values(), state, strict=True):
        generator.set_state(tensor_of(np.frombuffer(bytearray(data), np.uint8)))


def draw_privately(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a random op from the run's own generator."""
    tensors = (it for it in (*args, *kwargs.values()) if isinstance(it, torch.Tensor))
    device = torch.device(kwargs.get("device") or next((it.device for it in tensors), "cpu"))
    given = any(isinstance(it, torch.Generator) for it in (*args, *kwargs.values()))
    if (owned := _own.get()) is None or given or device.type == "meta":
        return func(*args, **kwargs)
    own = owned[device.type]
    if (overload := _with_generator(func)) is not None:
        names = [it.name for it in overload._schema.arguments]
        return overload(*args[: names.index("generator")], **kwargs | {"generator": own})
    if fill := _FILLS.get(func.overloadpacket.__name__):
        return fill(torch.empty_like(*args, **kwargs), generator=own)
    # A fused op takes none. It has the process's for as long as it takes to launch.
    default = _defaults("cpu" if device.type == "cpu" else str(device))[device.type]
    before = default.get_state()
    try:
        default.set_state(own.get_state())
        return func(*args, **kwargs)
    finally:
        own.set_state(default.get_state())
        default.set_state(before)


@cache
def _with_generator(func: Any) -> Any:
    """The overload that has the same parameters, and a generator."""

    def parameters(overload: Any) -> list[tuple[str, str]]:
        return [(it.name, str(it.type)) for it in overload._schema.arguments]

    wanted, packet = [it for it in parameters(func) if it[0] != "generator"], func.overloadpacket
    for overload in (func, *(getattr(packet, name) for name in packet.overloads())):
        others = [it for it in parameters(overload) if it[0] != "generator"]
        if others == wanted and len(others) < len(parameters(overload)):
            return overload
    return None
