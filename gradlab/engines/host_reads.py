"""Notice when a user's gl.Function reads its CuPy arrays from the host. CuPy has no hook for that."""

from collections.abc import Callable
from functools import cache
from typing import Any

from gradlab.backend.devices import Array, device_of, is_array, namespace_of


@cache
def _counting_type() -> Any:
    base = namespace_of("cuda").ndarray

    class Counting(base):  # type: ignore[misc, valid-type]
        on_read: Callable[[Array], None] | None = None

        def __array_finalize__(self, parent: Any) -> None:
            self.on_read = getattr(parent, "on_read", None)

        def get(self, *args: Any, **kwargs: Any) -> Any:
            # float(), int(), bool(), item() and tolist() all come through here.
            if self.on_read:
                self.on_read(plain(self))
            return plain(self).get(*args, **kwargs)

    return Counting


def counting_reads(value: Any, on_read: Callable[[Array], None]) -> Any:
    if not is_array(value) or device_of(value) == "cpu":
        return value
    view = value.view(type=_counting_type())
    view.on_read = on_read
    return view


def plain(value: Any) -> Any:
    return (
        value.view(type=namespace_of("cuda").ndarray)
        if is_array(value) and hasattr(value, "on_read")
        else value
    )
