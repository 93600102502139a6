"""The layer list, and the form of its selected row."""

from typing import Any

from gradlab.trace import Report, Step
from gradlab.ui.chains import data, palette
from gradlab.ui.chains.assembly import Assembly, Part
from gradlab.ui.chains.layers import Layer
from gradlab.ui.drawing import words
from gradlab.ui.state import editing
from gradlab.ui.state.session import Session
from gradlab.ui.state.stepping import rows_match

Row = dict[str, Any]
_WORST_FIRST = ("error", "warning", "unjudged", "clean")


def _assembly(session: Session) -> Assembly | None:
    return session.prepared and session.prepared.assembly


def rows(session: Session) -> list[Row]:
    """Parents before their children. A parent's `inside` is the worst status below it."""
    report = session.report if rows_match(session) else None
    found: dict[str, Row] = {}
    below: dict[str, list[str]] = {"": []}

    def row(name: str) -> Row:
        if name not in found:
            parent, _, label = name.rpartition(".")
            if parent:
                row(parent)
            found[name] = {"name": name, "label": label or "(model)", "parent": parent or None}
            below[parent] += [name] if name else []
            below.setdefault(name, [])
        return found[name]

    if recipe := session.setup.recipe:
        assembly = _assembly(session)
        for name, layer in list(recipe.layers.walk())[1:]:
            part = assembly and assembly.parts.get(layer.key) or Part()
            row(name).update(kind=layer.kind, shape=words.shape(part.shape), problem=part.problem)
            row(name)["detail"] = "" if layer.own else palette.call_text(layer.kind, _values(layer, part))
        if recipe.loss != "none" and recipe.layers.children:
            row("loss").update(problem=assembly and assembly.loss_problem)
    for step in report.steps if report else ():
        _mark(row(step.layer), step, report)
    if recipe and "loss" in found and session.subject:
        name = data.loss_name(session.subject.given.loss) if recipe.loss == "given" else recipe.loss
        found["loss"].update(kind="", detail="" if name == "none" else name)
    for name, dtype in session.setup.on.layers.items():
        if name in found:
            found[name]["dtype"] = dtype

    def flatten(name: str) -> list[Row]:
        inner = [it for child in below[name] for it in flatten(child)]
        if inner:
            statuses = {it.get(phase) for it in inner for phase in ("forward", "backward")}
            found[name]["inside"] = next((it for it in _WORST_FIRST if it in statuses), "")
            found[name]["shape"] = found[name].get("shape") or found[below[name][-1]].get("shape", "")
        return [found[name], *inner]

    listed = [it for name in below[""] if name != "loss" for it in flatten(name)]
    return listed + ([found[""]] if "" in found else []) + (flatten("loss") if "loss" in found else [])


def _values(layer: Layer, part: Part) -> dict[str, Any]:
    """A key may have been another kind of layer when the chain was last assembled."""
    return part.values if part.values.keys() <= palette.defaults(layer.kind).keys() else {}


def _mark(row: Row, step: Step, report: Report | None) -> None:
    assert report
    row[step.phase] = min(report.status(step), row.get(step.phase, "clean"), key=_WORST_FIRST.index)
    row.setdefault("kind", "" if step.layer == "loss" and step.kind == "Lambda" else step.kind)
    if step.output and not row.get("shape"):
        row["shape"] = words.shape(step.output.shape)
    if step.call:
        row["calls"] = max(step.call + 1, row.get("calls", 0))


def menu(session: Session) -> dict[str, Any] | None:
    if session.setup.recipe is None:
        return None
    return {"builtin": palette.MENU, "own": list(editing.own_layers(session))}


def form(session: Session) -> dict[str, Any] | None:
    name, recipe = session.selected, session.setup.recipe
    if name is None or session.subject is None:
        return None
    drawn: dict[str, Any] = {"name": name, "dtype": session.setup.on.layers.get(name, ""), "fields": []}
    if not name or recipe is None or (layer := recipe.layers.find(name)) is None:
        return drawn
    assembly = _assembly(session)
    values = _values(layer, assembly and assembly.parts.get(layer.key) or Part())
    for argument, default in ({} if layer.own else palette.defaults(layer.kind)).items():
        if argument in palette.INPUT_AXES:
            hint = f"auto: {values[argument]}" if argument in values else "auto"
        else:
            hint = "needed" if default is palette.REQUIRED else str(default)
        choices = ["True", "False"] if isinstance(default, bool) else palette.CHOICES.get(argument)
        drawn["fields"].append(
            {"name": argument, "text": layer.arguments.get(argument, ""), "hint": hint, "choices": choices}
        )
    return drawn | {"kind": layer.kind, "key": layer.key, "block": layer.is_block}
