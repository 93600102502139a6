"""Run code as soon as the user imports a library. Importing it earlier would bypass the user's settings."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any


@contextmanager
def after_import(name: str, action: Callable[[], None]) -> Iterator[None]:
    """Call `action` now if the module is imported, or else once the block has imported it."""
    if sys.modules.get(name) is not None:
        action()
        yield
        return
    sys.meta_path.insert(0, finder := _Finder(name, action))
    try:
        yield
    finally:
        finder.is_waiting = False
        sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self.is_waiting = name, action, True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or not self.is_waiting:
            return None
        self.is_waiting = False  # so that the other finders answer
        try:
            spec = find_spec(name)
        finally:
            self.is_waiting = True
        if spec and (loader := spec.loader):

            def exec_module(module: Any) -> None:
                del loader.exec_module
                loader.exec_module(module)
                if self.is_waiting:
                    self.is_waiting = False
                    self._action()

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
