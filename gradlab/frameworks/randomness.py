"""A run's random numbers, kept apart from those of the rest of the process.

Another thread may be drawing from the process's generators. So a run has generators of its own, and in its
thread `np.random`, `random` and the framework draw from those. A library that took hold of a global generator
when it was imported, as `scipy.stats` does, cannot be redirected. Only for it does a run borrow them.
"""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from gradlab.backend.devices import Array, device_of, on_device
from gradlab.frameworks.events import private_run
from gradlab.frameworks.protocols import Framework
from gradlab.frameworks.redirect import redirected
from gradlab.kernels.layout import converted
from gradlab.trace.ops import Op

State = dict[object, Any]
# The functions of these modules are the methods of one global generator each.
_MODULES: dict[str, Any] = {"numpy": np.random, "python": random}
_GLOBAL = {"numpy": np.random.mtrand._rand, "python": random.random.__self__}  # type: ignore[attr-defined]


class _PrivateGenerator:
    """A run's replacement for a global generator.

    The state is read around every layer, and few layers draw. So it is cached until the next draw.
    """

    def __init__(self, generator: Any, borrowed: bool) -> None:
        self._generator, self._borrowed = generator if borrowed else type(generator)(0), borrowed
        self._state: bytes | None = None

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        self._state = None
        return getattr(self._generator, method)(*args, **kwargs)

    def state(self) -> bytes:
        self._state = self._state if self._state and not self._borrowed else _state_of(self._generator)
        return self._state

    def restore(self, state: bytes) -> None:
        if state != self._state or self._borrowed:
            _set_state(self._generator, state)
            self._state = state


class Randomness:
    """All the generators that a copy of a model can draw from."""

    def __init__(self, framework: Framework, device: str, own: list[Any], borrows: bool = False) -> None:
        """`own` are the generators that the copy holds."""
        self._framework, self._device, self._own = framework, device, list(own)
        self._private = {key: _PrivateGenerator(generator, borrows) for key, generator in _GLOBAL.items()}
        self._borrows = borrows
        self._replacements = {
            (module, name): partial(self._private[key].call, name)
            for key, module in _MODULES.items()
            for name in module.__all__
            if hasattr(_GLOBAL[key], name)
        }

    def add(self, generator: Any) -> None:
        self._own.append(generator)

    def state(self) -> State:
        state: State = dict(enumerate(map(_state_of, self._own)))
        state.update((key, generator.state()) for key, generator in self._private.items())
        return state | {"framework": self._framework.random_state(self._device)}

    def restore(self, state: State) -> None:
        self._framework.set_random_state(state["framework"], self._device)
        for key, private in self._private.items():
            private.restore(state[key])
        for index, generator in enumerate(self._own):
            if index in state:
                _set_state(generator, state[index])

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Draw from the run's own generators. PyTorch's ops also need `OpHooks.private_draws`."""
        before = host_state() if self._borrows else {}
        try:
            for private in self._private.values():
                private.call("seed", seed % 2**32)
            with private_run(), self._framework.seeded(seed, self._device), redirected(self._replacements):
                yield
        finally:
            set_host_state(before)


def host_state() -> State:
    """The state of the global generators of NumPy and Python."""
    return {key: _state_of(generator) for key, generator in _GLOBAL.items()}


def set_host_state(state: State) -> None:
    for key, generator in _GLOBAL.items():
        if key in state:
            _set_state(generator, state[key])


def global_state(framework: Framework, device: str) -> Callable[[], State]:
    """The state of the process's generators now, from which `Randomness.restore` can start a run.

    It is taken at every training step and seldom used, so it is only put into that form when asked for.
    """
    raw = {"numpy": _GLOBAL["numpy"].get_state(), "python": _GLOBAL["python"].getstate()}
    own = framework.random_state(device)
    return lambda: {key: pickle.dumps(state) for key, state in raw.items()} | {"framework": own}


def _state_of(generator: Any) -> bytes:
    """As bytes, so that two states can be compared with ==."""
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
    """Replace a random op's result by the next of `draws`. Returns False if the two do not match."""
    draw = next(draws, None)
    if draw is None or not op.results or draw.shape != op.results[0].shape:
        return False
    target = op.results[0]
    with on_device(device_of(target)):
        target[...] = converted(draw, device_of(target), None).astype(target.dtype)
    return True
