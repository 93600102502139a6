"""A chain as an immutable tree. Every edit gives a new tree, so undo is a list of old ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count

from gradlab import nn
from gradlab.frameworks.modules import join
from gradlab.ui.chains import palette


@dataclass(frozen=True)
class Layer:
    key: int  # stays with the layer through edits and moves, and seeds its weights
    kind: str  # a built-in layer's class, or the label of one of the user's own
    arguments: Mapping[str, str] = field(default_factory=dict)  # as typed, so a mistake can be fixed later
    children: tuple[Layer, ...] = ()
    name: str | None = None  # in a chain that was made from a dict
    own: bool = False
    source: nn.Module | None = None  # the user's layer itself, or the one whose weights this one keeps
    origin: str | None = None  # the source's name in the model that the Lab was given
    missing: str | None = None  # the fingerprint of an own layer that a file names and the Lab lacks
    placeholder: nn.Module | None = None  # holds that layer's saved state, so that saving again keeps it

    @property
    def is_block(self) -> bool:
        return not self.own and self.kind in palette.BLOCKS

    def named_children(self) -> dict[str, Layer]:
        if not any(child.name for child in self.children):
            return {str(index): child for index, child in enumerate(self.children)}
        named: dict[str, Layer] = {}
        for child in self.children:
            name = child.name or f"layer{child.key}"
            while name in named:
                name += "_"
            named[name] = child
        return named

    def walk(self, name: str = "") -> Iterator[tuple[str, Layer]]:
        yield name, self
        for part, child in self.named_children().items():
            yield from child.walk(join(name, part))

    def find(self, name: str | None) -> Layer | None:
        return next((layer for path, layer in self.walk() if path == name), None)

    def names(self) -> dict[int, str]:
        return {layer.key: name for name, layer in self.walk()}

    def new_key(self) -> int:
        return max(self.names()) + 1

    def parent_of(self, layer: Layer) -> Layer:
        return next(
            block for _, block in self.walk() if any(child.key == layer.key for child in block.children)
        )

    def swapped(self, old: Layer, *new: Layer) -> Layer:
        """With `new`, which may be nothing, in the place of `old`."""
        if old.key == self.key:
            return new[0]
        places = (new if child.key == old.key else (child.swapped(old, *new),) for child in self.children)
        return replace(self, children=tuple(layer for place in places for layer in place))

    def moved(self, layer: Layer, by: int) -> Layer:
        """One row up (-1) or down (1): past a layer, into a block, or out of one."""

        def ordered(*layers: Layer) -> tuple[Layer, ...]:
            return layers if by > 0 else layers[::-1]

        parent, rest = self.parent_of(layer), self.swapped(layer)
        index = [child.key for child in parent.children].index(layer.key) + by
        if not 0 <= index < len(parent.children):
            return self if parent is self else rest.swapped(parent, *ordered(parent.swapped(layer), layer))
        other = parent.children[index]
        if other.is_block:
            inside = (layer, *other.children) if by > 0 else (*other.children, layer)
            return rest.swapped(other, replace(other, children=inside))
        return rest.swapped(other, *ordered(other, layer))


EMPTY = Layer(0, "Chain")


def _label(module: nn.Module, taken: set[str]) -> str:
    """The user passes a file's own layers by label, so no two may share one."""
    function = module.fn if isinstance(module, nn.Lambda) else None
    owner = getattr(function, "__self__", None)  # the class of a gl.Function's `apply`
    name = getattr(owner if isinstance(owner, type) else function, "__name__", "")
    name = name if name.isidentifier() else type(module).__name__
    labels = (f"{name} ({number})" if number > 1 else name for number in count(1))
    taken.add(label := next(label for label in labels if label not in taken))
    return label


def describe(model: nn.Module, given: bool = True, first_key: int = 0, labels: Iterable[str] = ()) -> Layer:
    """A module as a tree. What the palette cannot make is kept whole, as one of the user's own layers.

    `given` says that this is the model that the Lab was opened on. `labels` are in use already.
    """
    keys, taken = count(first_key), set(labels)

    def visit(module: nn.Module, path: str, name: str | None) -> Layer:
        layer = Layer(
            next(keys), type(module).__name__, name=name, source=module, origin=path if given else None
        )
        if (values := palette.values_of(module)) is None:
            return replace(layer, kind=_label(module, taken), own=True)
        arguments = {
            argument: palette.as_text(value)
            for argument, value in values.items()
            if argument not in palette.INPUT_AXES or isinstance(value, tuple)
        }
        inside = module._modules if layer.is_block else {}
        numbered = list(inside) == list(map(str, range(len(inside))))
        children = (visit(child, join(path, key), None if numbered else key) for key, child in inside.items())
        return replace(layer, arguments=arguments, children=tuple(children))

    return visit(model, "", None)


def renamer(old: Layer | None, new: Layer | None) -> Callable[[str], str | None]:
    """What a name in one tree is called in the other, or None if that layer is gone."""
    if old is None or new is None or old is new:
        return lambda name: name
    before, after = {name: key for key, name in old.names().items()}, new.names()

    def rename(name: str) -> str | None:
        if name in before:
            return after.get(before[name])
        parent, dot, last = name.rpartition(".")
        if not dot:
            return name  # the loss
        return (renamed := rename(parent)) and f"{renamed}.{last}"

    return rename
