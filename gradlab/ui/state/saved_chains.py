"""Save the open chain to a file, and open one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from gradlab import examples, nn
from gradlab.backend import Config
from gradlab.backend.devices import gpu_count, gpu_index
from gradlab.examples import Example
from gradlab.report.atomic import write_atomically
from gradlab.ui.chains import data, file
from gradlab.ui.chains.assembly import LossId
from gradlab.ui.chains.fingerprint import fingerprint
from gradlab.ui.chains.layers import Layer
from gradlab.ui.state import editing
from gradlab.ui.state.document import Document
from gradlab.ui.state.session import Session
from gradlab.ui.state.subject import Subject, copy_of


def save(session: Session, path: Path) -> str:
    """Returns a remark on what the file lacks."""
    recipe, subject, setup = editing.recipe_of(session), session.subject, session.setup
    assert subject
    given, mine = subject.given, not subject.name
    parts = {"inputs": given.inputs} if mine and recipe.data.source == "given" else {}
    parts |= {"target": given.target} if mine and recipe.loss == "given" and given.target is not None else {}
    batch = {name: array for name, part in parts.items() if (array := data.as_numpy(part)) is not None}
    lacks = [f"the {name}, which is not an array" for name in parts.keys() - batch.keys()]
    lacks += [f"`{name}`" for name in subject.selection]
    lacks += ["`reference_model`"] * (mine and given.reference_model is not None)
    checks = {**(given.check or {}), "causal": setup.causal}
    if mine or setup.causal != (given.check or {}).get("causal"):
        lacks += [f"`{name}`" for name, value in checks.items() if value is not None]
    loss = (recipe.missing_loss or _loss_id(given.loss)) if mine and recipe.loss == "given" else None
    contents = file.Contents(
        recipe,
        setup.seed,
        session.training,
        (setup.on, setup.against),
        subject.name,
        batch,
        loss,
        setup.patches,
        setup.accepted,
        tuple(lacks),
    )
    content, lacking = file.dumps(contents, forced_mode=setup.training is not None)
    write_atomically(path, content)
    remark = f" The file does not include {', '.join(lacking)}." if lacking else ""
    return remark + _code_remark(contents, path)


def _code_remark(contents: file.Contents, path: Path) -> str:
    """Names the user's own layers and loss, and shows how to pass them."""
    layers = (layer for _, layer in contents.recipe.layers.walk() if layer.own)
    labels = list(
        dict.fromkeys(layer.kind for layer in layers if not contents.example or layer.origin is None)
    )
    lacks, arguments = [], [repr(str(path))]
    if labels:
        lacks.append(f"your layer{'s' * (len(labels) > 1)} {', '.join(map(repr, labels))}")
        arguments.append(f"layers={{{', '.join(f'{label!r}: ...' for label in labels)}}}")
    if (loss := contents.given_loss) and (loss.fingerprint or contents.recipe.missing_loss):
        lacks.append(f"your loss {loss.label}")
        arguments.append("loss=...")
    if not lacks:
        return ""
    return (
        f" A chain file holds no code, so it does not include {' or '.join(lacks)}. "
        f"To open it in another Lab, use `gl.Lab({', '.join(arguments)})`."
    )


class _OwnCode:
    """Finds the user's layers and loss that a file names, among those that the Lab has."""

    def __init__(self, session: Session) -> None:
        documents = [session.document, *session.documents]
        subjects = [document.subject for document in documents if document.subject]
        recipes = [
            *(subject.recipe for subject in subjects),
            *(document.setup.recipe for document in documents),
        ]
        self._offered = editing.offered_layers(session)
        self._layers = [
            (layer.kind, layer.source)
            for recipe in filter(None, recipes)
            for _, layer in recipe.layers.walk()
            if layer.own and layer.source is not None
        ]
        self._layers += [entry for entry in session.own_layers.items() if entry[0] not in self._offered]
        self._losses = [subject.given.loss for subject in subjects if subject.given.loss is not None]
        self._fingerprint = cache(partial(fingerprint, weights=False))
        self.unverified: list[str] = []  # matched by name alone, because the file has no fingerprint

    def layer(self, label: str, saved: str | None) -> nn.Module | None:
        if saved is None:
            if label in self._offered or label.partition(" ")[0] == "Lambda":
                return self._offered.get(label)
            named = next((module for kind, module in self._layers if kind == label), None)
            self.unverified += [repr(label)] * (named is not None)
            return named

        def same(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
            return (module for module in modules if self._fingerprint(module) == saved)

        passed = [self._offered[label]] if label in self._offered else []
        return next(
            chain(same(module for _, module in self._layers), passed, same(self._offered.values())), None
        )

    def loss(self, saved: LossId) -> Any:
        if saved.fingerprint:
            return next(
                (loss for loss in self._losses if _loss_id(loss).fingerprint == saved.fingerprint), None
            )
        if (built_in := getattr(nn, saved.like, None)) and _label(built_in) == saved.label:
            return built_in
        if "lambda" in saved.label.lower():
            return None
        named = next((loss for loss in self._losses if _label(loss) == saved.label), None)
        self.unverified += [saved.label] * (named is not None)
        return named


def load(session: Session, path: Path, given: dict[str, Any], settings: dict[str, Config]) -> str:
    """`given` and `settings` are `gl.Lab`'s arguments, which override the file. Returns remarks."""
    own = _OwnCode(session)
    contents = file.load(path, own.layer)
    recipe, remarks = contents.recipe, [f"The file does not include {lack}." for lack in contents.lacks]
    if contents.example:
        example = examples.load(contents.example)
    else:
        saved = contents.given_loss
        loss = own.loss(saved) if saved and "loss" not in given else None
        batch = contents.batch
        example = Example(nn.Chain().train(contents.training), batch.get("inputs"), batch.get("target"), loss)
        if contents.sides is None and session.subject and not session.subject.name:  # version 1 has no data
            example = replace(session.subject.given, model=example.model, reference_model=None)
        if recipe.loss == "given" and given.get("loss", example.loss) is None:
            if saved and saved.like == "none":
                recipe = replace(recipe, missing_loss=saved)
            else:
                recipe = replace(recipe, loss=saved.like if saved else "none")
                remarks.append(
                    f"The file does not include your loss, so the loss is now `{recipe.loss}`. "
                    "To use yours, open the file with `gl.Lab(path, loss=...)`."
                )
    if own.unverified:
        remarks.append(
            f"This file is from an older gradlab, so {', '.join(dict.fromkeys(own.unverified))} "
            "was matched by name only. Check that it is the code that you saved."
        )
    subject = Subject(replace(example, **given), None if given else contents.example)
    if recipe.data.source == "given" and subject.given.inputs is None:
        loss_name = data.loss_name(subject.given.loss) if recipe.loss == "given" else recipe.loss
        recipe = replace(recipe, data=replace(recipe.data, source="random"), loss=loss_name)
        remarks.append("The file does not include its input data, so the Lab uses random data.")
    if contents.example and subject.recipe:
        sources = {layer.origin: layer.source for _, layer in subject.recipe.layers.walk()}
        recipe = replace(recipe, layers=_with_sources(recipe.layers, sources, set()))

    current = (Config(side.device, side.dtype) for side in (session.setup.on, session.setup.against))
    sides = dict(zip(("on", "against"), contents.sides or current, strict=True)) | settings
    for side, config in sides.items():
        if config.device != "cpu" and gpu_index(config.device) >= gpu_count():
            sides[side] = replace(config, device="cpu")
            remarks.append(
                f"The file uses {config.device}, which is not available, so that side runs on the CPU."
            )
    setup = replace(
        subject.first_setup(sides["on"], sides["against"], contents.seed),
        recipe=recipe,
        training=None if contents.training == subject.given.model.training else contents.training,
        patches=contents.patches,
        accepted=contents.accepted,
    )
    session.add(Document(path.name, subject, setup))
    return "".join(f" {remark}" for remark in remarks)


def _label(loss: Any) -> str:
    if isinstance(loss, partial):  # its repr has an address
        return f"partial({_label(loss.func)})"
    return f"{loss.__module__}.{loss.__qualname__}" if hasattr(loss, "__qualname__") else repr(loss)


def _loss_id(loss: Any) -> LossId:
    like = data.loss_name(loss)
    is_built_in = loss is getattr(nn, like, None)
    return LossId(_label(loss), like, None if is_built_in else fingerprint(loss, weights=True))


def _with_sources(layer: Layer, sources: dict[str | None, Any], used: set[str | None]) -> Layer:
    """An example's layer that was added again from the palette is a copy, with weights of its own."""
    children = tuple(_with_sources(child, sources, used) for child in layer.children)
    if layer.origin not in sources:
        return replace(layer, children=children)
    source = copy_of(sources[layer.origin]) if layer.origin in used else sources[layer.origin]
    used.add(layer.origin)
    return replace(layer, children=children, source=source)
