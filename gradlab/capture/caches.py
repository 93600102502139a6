"""Track the tensors that layers store in a cache argument, so that they are not attributed to a parent."""

from gradlab.frameworks.protocols import Framework, Tensor
from gradlab.trace.call import Call


class Caches:
    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._left: dict[int, tuple[Tensor, int, int]] = {}  # by id: the tensor, its version and the time

    def __contains__(self, tensor: Tensor) -> bool:
        left = self._left.get(id(tensor))
        return left is not None and left[1] == self._framework.version_of(tensor)

    def note(self, call: Call, held: dict[str, Tensor], untouched: set[int]) -> None:
        """Update the records after a call.

        `held` is what its arguments hold now, and `untouched` is the part that did not change.
        """
        for tensor in held.values():
            if id(tensor) not in untouched:
                self._left[id(tensor)] = tensor, self._framework.version_of(tensor), call.started

    def left_inside(self, call: Call, tensors: dict[str, Tensor]) -> set[str]:
        """The names of the tensors that a child of the call stored, and that have not changed since."""
        return {name for name, t in tensors.items() if t in self and self._left[id(t)][2] > call.started}
