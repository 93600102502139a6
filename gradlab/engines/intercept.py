"""The one way in which a module's calls are taken over, in a private copy or in a live model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gradlab.engines.framework import Module

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Tap:
    """Routes a module's calls through `around(call, args, kwargs)` until it is removed."""

    def __init__(self, module: Module, around: Around) -> None:
        self._module, self._around = module, around
        self.earlier = vars(module).get("_call_impl")
        self.call = module._call_impl
        module.__dict__["_call_impl"] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.call, args, kwargs)

    def remove(self) -> None:
        del self._module.__dict__["_call_impl"]
        if self.earlier is not None:
            self._module.__dict__["_call_impl"] = self.earlier

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of a watched model is not watched, and needs no gradlab."""
        return partial, (_call_beneath(self._module),)


def _call_beneath(module: Module) -> Callable[..., Any]:
    call = vars(module).get("_call_impl")
    while isinstance(call, Tap):
        call = call.earlier
    return call or partial(type(module)._call_impl, module)


def untapped(module: Module) -> dict[str, Any]:
    """The entries that a copy of the module has in place of its taps."""
    return {"_call_impl": _call_beneath(module)} if isinstance(vars(module).get("_call_impl"), Tap) else {}
