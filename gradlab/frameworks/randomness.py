"""The random numbers that a model may draw, kept apart from those of the rest of the process.

A run gives the framework's ops generators of its own. Some code goes round those: it calls `np.random`, or
saves and restores the state as checkpointing does. For such a model the run *borrows* the process's
generators, and puts them back afterwards.
"""

import pickle
import random
import threading
import time
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from gradlab.backend.devices import Array, device_of, on_device
from gradlab.frameworks.object_graph import ObjectGraph, globals_of, nested_code
from gradlab.frameworks.protocols import Framework
from gradlab.kernels.layout import converted
from gradlab.trace.ops import Op

State = dict[object, Any]
_GLOBAL = {"numpy": np.random.mtrand._rand, "python": random.random.__self__}  # type: ignore[attr-defined]
_TELLING_NAMES = {"random", "manual_seed", "set_rng_state", "fork_rng"}
_FRAMEWORKS = ("torch", "gradlab", "numpy", "builtins", "collections", "functools", "typing")


class Randomness:
    def __init__(self, framework: Framework, device: str, own: list[Any], borrows: bool) -> None:
        """`own` are the generators that the model's copy holds."""
        self._framework, self._device, self.borrows = framework, device, borrows
        self._generators: dict[object, Any] = dict(enumerate(own))
        self._generators.update(_GLOBAL if borrows else {})

    def add(self, generator: Any) -> None:
        self._generators[len(self._generators)] = generator

    def state(self) -> State:
        states = {key: _state_of(generator) for key, generator in self._generators.items()}
        return states | {"framework": self._framework.random_state(self._device)}

    def restore(self, state: State) -> None:
        self._framework.set_random_state(state["framework"], self._device)
        for key in self._generators.keys() & state.keys():
            _set_state(self._generators[key], state[key])

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with ExitStack() as stack:
            if self.borrows:
                stack.callback(
                    set_global_state,
                    self._framework,
                    self._device,
                    global_state(self._framework, self._device),
                )
                np.random.seed(seed % 2**32)
                random.seed(seed)
            stack.enter_context(self._framework.seeded(seed, self._device, self.borrows))
            yield


def global_state(framework: Framework, device: str) -> State:
    return Randomness(framework, device, [], borrows=True).state()


def set_global_state(framework: Framework, device: str, state: State) -> None:
    Randomness(framework, device, [], borrows=True).restore(state)


def moved_by_this_thread(framework: Framework, device: str, before: State, seconds: float) -> bool:
    """Whether the process's generators moved in the last `seconds`, and not because another thread draws."""
    if (now := global_state(framework, device)) == before:
        return False
    if threading.active_count() > 1:
        time.sleep(min(0.1 + 2 * seconds, 1.0))
    return threading.current_thread() is threading.main_thread() and global_state(framework, device) == now


def names_global_generators(reach: ObjectGraph) -> bool:
    """Whether the code of a model looks as if it used the process's generators."""
    kinds: set[Any] = {type(it) for it in reach.objects.values()}
    functions = [it for it in reach.objects.values() if type(it) is types.FunctionType]
    return any(map(_class_names_them, kinds)) or any(_names_them(it, 2) for it in functions)


@lru_cache(4096)
def _class_names_them(kind: type) -> bool:
    # Base classes of a library, with their hundreds of helpers, do not compute.
    bases = [base for base in kind.__mro__ if base is kind or "forward" in vars(base)]
    members = (it for base in bases for name, it in vars(base).items() if "init" not in name)
    return any(_names_them(it, 2) for it in members if type(it) is types.FunctionType)


def _names_them(function: types.FunctionType, depth: int) -> bool:
    function = getattr(function, "__wrapped__", function)
    if type(function) is not types.FunctionType or str(function.__module__).partition(".")[0] in _FRAMEWORKS:
        return False
    if any(_TELLING_NAMES.intersection(code.co_names) for code in nested_code(function.__code__)):
        return True
    return bool(depth) and any(
        type(it) is types.FunctionType and _names_them(it, depth - 1) for it in globals_of(function).values()
    )


def _state_of(generator: Any) -> bytes:
    """Bytes, which can be compared."""
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    state = generator.get_state()
    return pickle.dumps(state if isinstance(generator, np.random.RandomState) else state.tolist())


def _set_state(generator: Any, data: bytes) -> None:
    state = pickle.loads(data)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.set_state(generator.get_state().new_tensor(state))


def impose(draws: Iterator[Array], op: Op) -> bool:
    """Replace what a random op drew by the next of `draws`. False if they do not line up."""
    draw = next(draws, None)
    if draw is None or not op.results or draw.shape != op.results[0].shape:
        return False
    target = op.results[0]
    with on_device(device_of(target)):
        target[...] = converted(draw, device_of(target), None).astype(target.dtype)
    return True
