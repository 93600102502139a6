"""The ways into a model that a training loop takes: calling it, its `forward`, or one of its children."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from gradlab.frameworks.intercept import Tap
from gradlab.frameworks.modules import join
from gradlab.frameworks.protocols import Framework, Module

Begin = Callable[[str, Module, tuple[Any, ...], dict[str, Any]], Any]  # returns None to let a call pass


class Entries:
    """Calls `begin` and `end` round each outermost call. Once the model is called, only that is tapped."""

    def __init__(
        self, framework: Framework, model: Module, begin: Begin, end: Callable[[Any, Any], None]
    ) -> None:
        self._framework, self._model, self._inside = framework, model, False
        self._begin, self._end = begin, end
        self._enter, self._leave = framework.uncompiled(self._on_entry), framework.uncompiled(self._on_exit)
        self._main = [self._tap("", model, framework.call_attribute(model))]
        if framework.is_compiled(model):
            self._others = []
        else:
            self._others = [
                self._tap("", model, "forward"),
                *(self._tap(*child, framework.call_attribute(child[1])) for child in _children(model)),
            ]

    def _tap(self, name: str, module: Module, attribute: str) -> Tap:
        return Tap(module, partial(self._around, name, module, attribute), attribute)

    def remove(self) -> None:
        while self._others or self._main:
            (self._others or self._main).pop().remove()

    def _around(
        self,
        name: str,
        module: Module,
        attribute: str,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if self._inside:
            return call(*args, **kwargs)
        token = self._enter(name, module, attribute, args, kwargs)
        try:
            result = call(*args, **kwargs)
        except BaseException:
            self._leave(token, None)
            raise
        self._leave(token, result)
        return result

    def _on_entry(self, name: str, module: Module, attribute: str, args: Any, kwargs: Any) -> Any:
        while module is self._model and attribute != "forward" and self._others:
            self._others.pop().remove()
        skipped = self._framework.is_tracing() or self._framework.in_backward()
        token = None if skipped else self._begin(name, module, args, kwargs)
        self._inside = True
        return token

    def _on_exit(self, token: Any, result: Any) -> None:
        self._inside = False
        if token is not None:
            self._end(token, result)


def _children(module: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """Through lists and dicts of modules, which are never called."""
    for key, child in module._modules.items():
        if child is not None and type(child).__name__ in ("ModuleList", "ModuleDict"):
            yield from _children(child, join(prefix, key))
        elif child is not None and next(iter(child.parameters()), None) is not None:
            yield join(prefix, key), child
