"""Look on at a live model while it trains. Nothing here changes what it computes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gradlab.engines.framework import Module

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Tap:
    """Routes a module's calls through `around(call, args, kwargs)` until it is removed."""

    def __init__(self, module: Module, around: Around) -> None:
        self._module, self._around = module, around
        self._earlier = vars(module).get("_call_impl")
        self._call = module._call_impl
        module.__dict__["_call_impl"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._call, args, kwargs)

    def remove(self) -> None:
        del self._module.__dict__["_call_impl"]
        if self._earlier is not None:
            self._module.__dict__["_call_impl"] = self._earlier

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of a watched model is not watched."""
        return _untapped, (self._module, self._earlier)


def _untapped(module: Module, earlier: Any) -> Any:
    return earlier or partial(type(module)._call_impl, module)
