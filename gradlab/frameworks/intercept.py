"""The one way in which a module's calls are taken over, in a private copy or in a live model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gradlab.frameworks.protocols import Module

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
ATTRIBUTES = ("_call_impl", "forward")


class Tap:
    """Routes a module's calls through `around(call, args, kwargs)` until it is removed."""

    def __init__(self, module: Module, around: Around, attribute: str = "_call_impl") -> None:
        self._module, self._around, self._attribute = module, around, attribute
        self.earlier = vars(module).get(attribute)
        self.__wrapped__ = getattr(module, attribute)  # trainers read the signature of `forward`
        module.__dict__[attribute] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, args, kwargs)

    def remove(self) -> None:
        if vars(self._module).get(self._attribute) is not self:  # somebody has wrapped it since
            self._around = _straight_through
            return
        del self._module.__dict__[self._attribute]
        if self.earlier is not None:
            self._module.__dict__[self._attribute] = self.earlier

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of a watched model is not watched, and needs no gradlab."""
        return partial, (_beneath(self._module, self._attribute),)


def _straight_through(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return call(*args, **kwargs)


def _beneath(module: Module, attribute: str) -> Callable[..., Any]:
    call = vars(module).get(attribute)
    while isinstance(call, Tap):
        call = call.earlier
    return call or partial(getattr(type(module), attribute), module)


def without_taps(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes as they would be untapped."""
    for attribute in ATTRIBUTES:
        while isinstance(tap := state.get(attribute), Tap):
            state = {
                key: it for key, it in (state | {attribute: tap.earlier}).items() if key != attribute or it
            }
    return state
