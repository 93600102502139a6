"""Changes to a chain, its data and its loss."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from gradlab import nn
from gradlab.ui.chains import data, palette
from gradlab.ui.chains.assembly import Recipe
from gradlab.ui.chains.layers import Layer, describe
from gradlab.ui.state.session import Session
from gradlab.ui.state.subject import copy_of

# The palette's layers whose labels the user chose. The Lab makes up the labels of the others.
_offered: WeakSet[nn.Module] = WeakSet()


def recipe_of(session: Session) -> Recipe:
    if session.setup.recipe is None:
        raise ValueError("Only a gradlab nn.Chain with one input array can be edited in the Lab.")
    return session.setup.recipe


def _layer(session: Session, name: str) -> tuple[Layer, Layer]:
    root = recipe_of(session).layers
    if not name or (layer := root.find(name)) is None:
        raise ValueError(f"The chain has no layer {name!r}.")
    return root, layer


def _change(session: Session, **changes: Any) -> None:
    session.change(session.setup.with_recipe(replace(recipe_of(session), **changes)))


def offer(session: Session, layers: Mapping[str, Any]) -> None:
    """Put the user's own modules and functions in the palette."""
    for label, layer in layers.items():
        module = session.own_layers[str(label)] = copy_of(nn.Chain([layer])[0])
        _offered.add(module)


def offered_layers(session: Session) -> dict[str, nn.Module]:
    """Those that the user passed by label, as `gl.Lab(layers=...)`."""
    return {label: module for label, module in session.own_layers.items() if module in _offered}


def layers_inside(recipe: Recipe | None) -> dict[str, nn.Module]:
    layers = [layer for _, layer in recipe.layers.walk()] if recipe else []
    return {layer.kind: layer.source for layer in layers if layer.own and layer.source is not None}


def own_layers(session: Session) -> dict[str, nn.Module]:
    """Those that were offered, and those that came inside the model."""
    given = session.subject.recipe if session.subject else None
    return layers_inside(session.setup.recipe) | layers_inside(given) | session.own_layers


def add(session: Session, kind: str, *, own: bool = False, inside: bool = False) -> None:
    """After the selected layer, or at the end of the selected block."""
    root = recipe_of(session).layers
    if own:
        given = session.subject and session.subject.recipe
        source = own_layers(session)[kind]
        origins = (
            [layer.origin for _, layer in given.layers.walk() if layer.source is source] if given else []
        )
        new = Layer(root.new_key(), kind, own=True, source=copy_of(source), origin=next(iter(origins), None))
    else:
        new = Layer(root.new_key(), kind, palette.starters(kind))
    _insert(session, new, inside)


def add_module(session: Session, layer: Any) -> None:
    """From Python: any module or function, with its weights, at the end of the chain."""
    root, module = recipe_of(session).layers, copy_of(nn.Chain([layer])[0])
    new = describe(module, False, root.new_key(), own_layers(session))
    for _, added in new.walk():
        if added.own and added.source is not None:
            session.own_layers[added.kind] = added.source
    session.selected = None
    _insert(session, new, False)


def _insert(session: Session, new: Layer, inside: bool) -> None:
    root, name = recipe_of(session).layers, session.selected or ""
    while (anchor := root.find(name)) is None:  # the loss, or a part of a layer
        name = name.rpartition(".")[0]
    if anchor is root or (inside and anchor.is_block):
        root = root.swapped(anchor, replace(anchor, children=(*anchor.children, new)))
    else:
        root = root.swapped(anchor, anchor, new)
    _change(session, layers=root)
    session.selected = root.names()[new.key]


def remove(session: Session, name: str) -> None:
    root, layer = _layer(session, name)
    keys = list(root.names())
    rest = root.swapped(layer)
    _change(session, layers=rest)
    session.selected = rest.names()[keys[keys.index(layer.key) - 1]] or next(
        iter(rest.named_children()), None
    )


def move(session: Session, name: str, by: int) -> None:
    root, layer = _layer(session, name)
    _change(session, layers=root.moved(layer, by))


def set_argument(session: Session, name: str, argument: str, text: str) -> None:
    root, layer = _layer(session, name)
    if layer.own or argument not in palette.defaults(layer.kind):
        raise ValueError(f"{layer.kind} has no argument {argument!r} to edit.")
    arguments = {key: value for key, value in {**layer.arguments, argument: text.strip()}.items() if value}
    _change(session, layers=root.swapped(layer, replace(layer, arguments=arguments)))


def set_data(session: Session, **changes: Any) -> None:
    recipe = recipe_of(session)
    assert session.subject
    loss, original, given = recipe.loss, session.subject.recipe, session.subject.given
    if changes.get("source") == "given" and original:
        changes, loss = vars(original.data), original.loss
    elif changes.get("source", "given") != "given" and loss == "given" and given.target is not None:
        loss = data.loss_name(given.loss)
    _change(session, data=replace(recipe.data, **changes), loss=loss)


def set_loss(session: Session, name: str) -> None:
    _change(session, loss=name)
