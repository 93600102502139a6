"""What a layer leaves in a cache that it was given. Its parent only carries that on, and did not make it."""

from typing import Any

from gradlab.frameworks.protocols import Framework, Tensor
from gradlab.frameworks.tree import is_plain, leaves


class Caches:
    """The tensors that the children of one call have left."""

    def __init__(self, framework: Framework) -> None:
        self._framework, self._left = framework, dict[int, tuple[Tensor, int]]()

    def note(self, arguments: dict[str, Any], given: dict[str, Tensor], untouched: set[str]) -> set[str]:
        """After a child's call. Returns the names of the tensors inside objects, which it may write into."""
        kind = self._framework.tensor_type
        if all(isinstance(it, kind) or is_plain(it) for it in arguments.values()):
            return set()
        cached = given.keys() - leaves(arguments, kind, objects=False).keys()
        before = {id(it) for name, it in given.items() if name in untouched or name not in cached}
        for tensor in leaves(arguments, kind).values():
            if id(tensor) not in before:
                self._left[id(tensor)] = tensor, self._framework.version_of(tensor)
        return cached

    def among(self, value: Any, path: str = "") -> set[str]:
        """The names of those in `value` that are as they were left."""
        tensors = leaves(value, self._framework.tensor_type, path) if self._left else {}
        return {
            name
            for name, it in tensors.items()
            if id(it) in self._left and self._left[id(it)][1] == self._framework.version_of(it)
        }
