"""Between the open chain and what its file holds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gradlab import examples, nn
from gradlab.backend import Config
from gradlab.backend.devices import gpu_count, gpu_index
from gradlab.examples import Example
from gradlab.report.atomic import write_atomically
from gradlab.ui.chains import data, file
from gradlab.ui.chains.layers import Layer
from gradlab.ui.state import editing
from gradlab.ui.state.document import Document
from gradlab.ui.state.session import Session
from gradlab.ui.state.subject import Subject


def save(session: Session, path: Path) -> str:
    """Returns a remark on what the file lacks."""
    recipe, subject, setup = editing.recipe_of(session), session.subject, session.setup
    assert subject
    given, mine = subject.given, not subject.name
    parts = {"inputs": given.inputs} if mine and recipe.data.source == "given" else {}
    parts |= {"target": given.target} if mine and recipe.loss == "given" and given.target is not None else {}
    batch = {name: array for name, part in parts.items() if (array := data.as_numpy(part)) is not None}
    lacks = [f"the {name}, which is no array" for name in parts.keys() - batch.keys()]
    lacks += [f"`{name}`" for name in subject.selection]
    lacks += ["`reference_model`"] * (mine and given.reference_model is not None)
    checks = {**(given.check or {}), "causal": setup.causal}
    if mine or setup.causal != (given.check or {}).get("causal"):
        lacks += [f"`{name}`" for name, value in checks.items() if value is not None]
    contents = file.Contents(
        recipe,
        setup.seed,
        session.training,
        (setup.on, setup.against),
        subject.name,
        batch,
        (_label(given.loss), data.loss_name(given.loss)) if mine and recipe.loss == "given" else None,
        setup.patches,
        setup.accepted,
        tuple(lacks),
    )
    content, lacking = file.dumps(contents)
    write_atomically(path, content)
    return f" It does not hold {', '.join(lacking)}." if lacking else ""


def load(session: Session, path: Path, given: dict[str, Any], settings: dict[str, Config]) -> str:
    """`given` and `settings` are what `gl.Lab` was told, which goes before the file. Returns remarks."""
    subjects = [it.subject for it in (*session.documents, session.document) if it.subject]
    own = {label: it for subject in subjects for label, it in editing.layers_inside(subject.recipe).items()}
    contents = file.load(path, own | session.own_layers)
    recipe, remarks = contents.recipe, [f"The file does not hold {lack}." for lack in contents.lacks]
    if contents.example:
        example = examples.load(contents.example)
    else:
        label, like = contents.given_loss or (None, "none")
        losses = [getattr(nn, like, None), *(subject.given.loss for subject in subjects)]
        loss = next((loss for loss in losses if loss is not None and _label(loss) == label), None)
        batch = contents.batch
        example = Example(nn.Chain().train(contents.training), batch.get("inputs"), batch.get("target"), loss)
        if contents.sides is None and session.subject and not session.subject.name:  # version 1 has no data
            example = replace(session.subject.given, model=example.model, reference_model=None)
        if recipe.loss == "given" and given.get("loss", example.loss) is None:
            recipe = replace(recipe, loss=like)
            remarks.append(
                "A file holds no code, so this is another loss. Pass yours as gl.Lab(path, loss=...)."
            )
    subject = Subject(replace(example, **given), None if given else contents.example)
    if recipe.data.source == "given" and subject.given.inputs is None:
        loss_name = data.loss_name(subject.given.loss) if recipe.loss == "given" else recipe.loss
        recipe = replace(recipe, data=replace(recipe.data, source="random"), loss=loss_name)
        remarks.append("The file does not hold the data that it was saved with, so this is random data.")
    if contents.example and subject.recipe:
        sources = {it.origin: it.source for _, it in subject.recipe.layers.walk()}
        recipe = replace(recipe, layers=_with_sources(recipe.layers, sources))

    current = (Config(it.device, it.dtype) for it in (session.setup.on, session.setup.against))
    sides = dict(zip(("on", "against"), contents.sides or current, strict=True)) | settings
    for side, config in sides.items():
        if config.device != "cpu" and gpu_index(config.device) >= gpu_count():
            sides[side] = replace(config, device="cpu")
            remarks.append(
                f"It was saved for {config.device}, which is not here, so that side runs on the CPU."
            )
    setup = replace(
        subject.first_setup(sides["on"], sides["against"], contents.seed),
        recipe=recipe,
        training=None
        if contents.example and contents.training == subject.given.model.training
        else contents.training,
        patches=contents.patches,
        accepted=contents.accepted,
    )
    session.add(Document(path.name, subject, setup))
    return "".join(f" {remark}" for remark in remarks)


def _label(loss: Any) -> str:
    """Tells a loss from others, in this kernel and the next."""
    return f"{loss.__module__}.{loss.__qualname__}" if hasattr(loss, "__qualname__") else repr(loss)


def _with_sources(layer: Layer, sources: dict[str | None, Any]) -> Layer:
    children = tuple(_with_sources(child, sources) for child in layer.children)
    return replace(layer, children=children, source=sources.get(layer.origin, layer.source))
