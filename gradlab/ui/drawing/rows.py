"""The layer list, and the form of its selected row."""

from typing import Any

from gradlab.report import Step, notation
from gradlab.ui.chains import data, palette
from gradlab.ui.chains.assembly import Part
from gradlab.ui.drawing import marks
from gradlab.ui.state import editing
from gradlab.ui.state.session import Session
from gradlab.ui.state.stepping import rows_match

Row = dict[str, Any]
_WORST_FIRST = ("error", "warning", "unjudged", "affected", "clean")


def _parts(session: Session) -> dict[tuple[int, str], Part]:
    """From the last assembly, which may be an edit behind. A key may since have gone to another kind."""
    if not session.prepared or not (assembly := session.prepared.assembly):
        return {}
    return {(spec.key, spec.kind): assembly.parts[spec.key] for _, spec in assembly.recipe.layers.walk()}


class _Tree:
    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        self._below: dict[str | None, list[str]] = {None: []}

    def row(self, name: str) -> Row:
        if name not in self.rows:
            parent, _, label = name.rpartition(".")
            if parent:
                self.row(parent)
            self.rows[name] = {"name": name, "label": label or "(model)", "parent": parent or None}
            self._below[parent or None].append(name)
            self._below[name] = []
        return self.rows[name]

    def flat(self, parent: str | None = None) -> list[Row]:
        """The model's own code and the loss come last, as they run last."""
        listed = []
        for name in sorted(self._below[parent], key=lambda child: {"": 1, "loss": 2}.get(child, 0)):
            row, inner = self.rows[name], self.flat(name)
            if inner:
                statuses = {inner_row.get(phase) for inner_row in inner for phase in ("forward", "backward")}
                row["inside"] = next((status for status in _WORST_FIRST if status in statuses), "")
            listed += [row, *inner]
        return listed


def rows(session: Session) -> list[Row]:
    """Parents before their children. A parent's `inside` is the worst status below it."""
    tree, parts = _Tree(), _parts(session)
    if (recipe := session.setup.recipe) and session.subject:
        for name, layer in list(recipe.layers.walk())[1:]:
            part = parts.get((layer.key, layer.kind), Part())
            detail = "" if layer.own else palette.call_text(layer.kind, part.values)
            tree.row(name).update(
                kind=layer.kind, detail=detail, shape=notation.shape(part.shape), problem=part.problem
            )
        if recipe.loss != "none" and recipe.layers.children:
            loss = data.loss_name(session.subject.given.loss) if recipe.loss == "given" else recipe.loss
            assembly = session.prepared.assembly if session.prepared else None
            problem = assembly.loss_problem if assembly else None
            tree.row("loss").update(kind="", detail="" if loss == "none" else loss, problem=problem)
    if (report := session.report) and rows_match(session):
        for step in report.steps:
            _mark(tree.row(step.layer), step, marks.status(report, step))
    for name in session.setup.on.layers.keys() & tree.rows.keys():
        tree.rows[name]["dtype"] = session.setup.on.layers[name]
    return tree.flat()


def _mark(row: Row, step: Step, status: str) -> None:
    row[step.phase] = min(status, row.get(step.phase, "clean"), key=_WORST_FIRST.index)
    row.setdefault("kind", "" if step.layer == "loss" and step.kind in ("Lambda", "loss") else step.kind)
    # A parent's step also holds what it hands to its children, as "child:input".
    results = (
        tensor for tensor in step.tensors if tensor.role == "output" and tensor.name.startswith("output")
    )
    if not row.get("shape") and (
        result := next((result for result in results if ":" not in result.name), None)
    ):
        row["shape"] = notation.shape(result.shape)
    if step.twin not in (None, step.layer):
        row["twin"] = step.twin or "(model)"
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
    values = _parts(session).get((layer.key, layer.kind), Part()).values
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
