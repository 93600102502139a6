"""Give PyTorch's random ops a run's own generators, so that the process's are left to other threads."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from gradlab.backend.devices import gpu_index
from gradlab.backend.torch_bridge import tensor_of
from gradlab.frameworks.redirect import Attribute, original, redirected
from gradlab.frameworks.torch.devices import backend_of

_ACCELERATORS = ("cuda", "mps", "xpu")
# In older releases, these ops take no generator.
_FILLS: dict[str, Any] = {"rand_like": torch.Tensor.uniform_, "randn_like": torch.Tensor.normal_}


class _Generators(dict[str, torch.Generator]):
    """A run's generators, by device type.

    A layer may run on another device than the rest, as a GPU kernel does in a reference on the CPU. It gets a
    spare generator, which is not part of the run's state, since the tested run's draws replace its own.
    """

    def __init__(self, seed: int, device: str) -> None:
        super().__init__({_kind(name): torch.Generator(name).manual_seed(seed) for name in ("cpu", device)})
        self._spare = cache(lambda kind: torch.Generator(kind).manual_seed(seed))

    def __missing__(self, kind: str) -> torch.Generator:
        return self._spare(kind)


class _DefaultGenerator:
    """The process's generator on an accelerator."""

    def __init__(self, device: str) -> None:
        self._backend, self._device = backend_of(device), torch.device(_kind(device), gpu_index(device))

    def get_state(self) -> torch.Tensor:
        return original(self._backend, "get_rng_state")(self._device)

    def set_state(self, state: torch.Tensor) -> None:
        original(self._backend, "set_rng_state")(state, self._device)


_private: ContextVar[_Generators | None] = ContextVar("generators", default=None)


def _kind(device: str) -> str:
    return device.partition(":")[0]


def _default(device: str) -> Any:
    return torch.default_generator if device == "cpu" else _DefaultGenerator(device)


def generators(device: str) -> dict[str, Any]:
    """The run's generators by device type, or the process's outside a run."""
    return _private.get() or {_kind(name): _default(name) for name in ("cpu", device)}


@contextmanager
def seeded(seed: int, device: str) -> Iterator[None]:
    """Make new generators for `draw_privately`, `torch.manual_seed`, checkpointing and the like."""
    if rules := sys.modules.get("torch._dynamo.trace_rules"):
        rules.is_numpy(None)  # the compiler lists NumPy's functions once, and must see the originals
    private, outer = _Generators(seed, device), _private.get()
    replacements: dict[Attribute, Any] = {(torch.random, "default_generator"): private["cpu"]}
    for kind in _ACCELERATORS:
        replacements |= _state_functions(private, kind)
    if "cuda" in private:
        replacements[torch.cuda.CUDAGraph, "replay"] = partial(_replay_graph, private["cuda"], device)
    try:
        _private.set(private)
        with redirected(replacements):
            yield
    finally:
        _private.set(outer)


def _state_functions(private: _Generators, kind: str) -> dict[Attribute, Callable[..., Any]]:
    """Replacements for `torch.cuda.get_rng_state` and its like."""

    def manual_seed(seed: int) -> None:
        if kind in private:
            private[kind].manual_seed(int(seed))

    functions: dict[str, Callable[..., Any]] = {
        "get_rng_state": lambda device=None: private[kind].get_state(),
        "set_rng_state": lambda new_state, device=None: private[kind].set_state(new_state),
        "manual_seed": manual_seed,
        "manual_seed_all": manual_seed,
    }
    backend = backend_of(kind)
    return {(backend, name): function for name, function in functions.items() if hasattr(backend, name)}


def _replay_graph(generator: torch.Generator, device: str, graph: Any) -> None:
    with _as_default(generator, device):
        original(torch.cuda.CUDAGraph, "replay")(graph)


def random_state(device: str) -> list[bytes]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return [generator.get_state().numpy().tobytes() for generator in generators(device).values()]


def set_random_state(state: list[bytes], device: str) -> None:
    # The CPU's state comes first, so that a step that was caught on one device can be run on another.
    for generator, data in zip(generators(device).values(), state, strict=False):
        generator.set_state(tensor_of(np.frombuffer(bytearray(data), np.uint8)))


def draw_privately(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a random op with the run's own generator."""
    values = (*args, *kwargs.values())
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    device = torch.device(kwargs.get("device") or next(devices, "cpu"))
    if (
        (private := _private.get()) is None
        or any(isinstance(value, torch.Generator) for value in values)
        or device.type == "meta"
    ):
        return func(*args, **kwargs)
    generator = private[device.type]
    if (overload := _overload_with_generator(func)) is not None:
        names = [argument.name for argument in overload._schema.arguments]
        return overload(*args[: names.index("generator")], **kwargs | {"generator": generator})
    if fill := _FILLS.get(func.overloadpacket.__name__):
        return fill(torch.empty_like(*args, **kwargs), generator=generator)
    if func is torch.ops.aten.native_dropout.default and device.type == "cpu":
        x, probability = args[:2]
        mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - probability, generator=generator)
        return (x * mask).mul_(1 / (1 - probability) if probability < 1 else 0.0), mask
    with _as_default(generator, "cpu" if device.type == "cpu" else str(device)):
        return func(*args, **kwargs)


@contextmanager
def _as_default(generator: torch.Generator, device: str) -> Iterator[None]:
    """For a fused kernel that takes no generator: give the process's generator the run's state during the
    launch.
    """
    default = _default(device)
    before = default.get_state()
    try:
        default.set_state(generator.get_state())
        yield
    finally:
        generator.set_state(default.get_state())
        default.set_state(before)


@cache
def _overload_with_generator(func: Any) -> Any:
    """The overload that has the same parameters plus a generator, or None."""

    def parameters(overload: Any) -> list[tuple[str, str]]:
        return [(arg.name, str(arg.type)) for arg in overload._schema.arguments if arg.name != "generator"]

    packet = func.overloadpacket
    for overload in (func, *(getattr(packet, name) for name in packet.overloads())):
        if parameters(overload) == parameters(func) and len(overload._schema.arguments) > len(
            parameters(func)
        ):
            return overload
    return None
