"""Panels that open under the stepping bar. Each is built when it is first opened."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import ipywidgets as widgets

from gradlab.backend.devices import why_no_gpu
from gradlab.ui.chains import data
from gradlab.ui.drawing import flow, verdict, words
from gradlab.ui.state import editing, script, sharing, studies, toggling
from gradlab.ui.state.checking import CHECKING
from gradlab.ui.state.session import Notice, Session
from gradlab.ui.views.parts import Changes, Parts, Switch, flag, show, tint


class Drawer(Protocol):
    box: Any

    def draw(self, session: Session) -> None: ...


class SetupDrawer:
    def __init__(self, parts: Parts) -> None:
        def field(kind: Any, label: str, name: str, **traits: Any) -> Any:
            return parts.field(
                kind, label, lambda session, it: editing.set_data(session, **{name: it}), **traits
            )

        self._parts = parts
        self._data = {
            "source": field(widgets.Dropdown, "Data", "source"),
            "shape": field(widgets.Text, "Sample shape", "shape", continuous_update=False),
            "mean": field(widgets.FloatText, "Mean", "mean"),
            "scale": field(widgets.FloatText, "Scale", "scale"),
            "batch": field(widgets.IntText, "Batch", "batch"),
        }
        self._loss = parts.field(widgets.Dropdown, "Loss", editing.set_loss)
        self._seed = parts.field(widgets.IntText, "Seed", toggling.set_seed)
        self._scale = parts.field(
            widgets.FloatText,
            "Loss scale",
            lambda session, it: toggling.configure(session, "on", loss_scale=it),
        )
        self.box = parts.box("bar drawer setup", *self._data.values(), self._loss, self._seed, self._scale)

    def draw(self, session: Session) -> None:
        write, recipe = self._parts.write, session.setup.recipe
        write(self._seed, session.setup.seed)
        write(self._scale, session.setup.on.loss_scale)
        source = recipe and recipe.data.source
        wanted = {"shape": source != "given", "mean": source == "random", "scale": source == "random"}
        for name, field in {**self._data, "loss": self._loss}.items():
            show(field, recipe and wanted.get(name, True))
        if recipe and session.subject:
            given = session.subject.given
            sources = {
                key: source
                for key, source in data.SOURCES.items()
                if key != "given" or given.inputs is not None
            }
            own_loss = recipe.loss == "given" or (given.loss is not None and source == "given")
            write(
                self._loss,
                recipe.loss,
                {key: loss for key, loss in data.LOSSES.items() if key != "given" or own_loss},
            )
            for name, field in self._data.items():
                write(field, getattr(recipe.data, name), sources if name == "source" else None)


class OverviewDrawer:
    def __init__(self, parts: Parts) -> None:
        self._changes = Changes()
        self._cells = {
            (device, dtype): parts.button("", self._choose, device, dtype)
            for device in ("cpu", "cuda")
            for dtype in toggling.DTYPES
        }
        grid = [parts.text("label", dtype) for dtype in ("", *toggling.DTYPES)]
        for device, label in (("cpu", "CPU"), ("cuda", "GPU")):
            grid += [parts.text("label", label), *(self._cells[device, dtype] for dtype in toggling.DTYPES)]
        self.box = parts.box("drawer overview", *grid)

    @staticmethod
    def _choose(session: Session, device: str, dtype: str) -> None:
        if (device, dtype) in session.overview or session.is_busy_with(studies.SURVEYING):
            toggling.configure(session, "on", **vars(studies.variant(session.setup.on, device, dtype)))
        else:
            studies.survey(session)

    def draw(self, session: Session) -> None:
        on, reason = session.setup.on, why_no_gpu()
        missing = len(session.overview) < len(self._cells) / (2 if reason else 1)
        if session.is_current and self._changes.seen("survey", session.report) and missing:
            studies.survey(session)
        coming = any(not job.cancelled for job in session.jobs)
        for (device, dtype), button in self._cells.items():
            button.disabled = device == "cuda" and bool(reason)
            cell = (
                ("idle", "no GPU", reason)
                if button.disabled
                else verdict.cell(session.overview.get((device, dtype)), coming)
            )
            status, button.description, button.tooltip = cell
            tint(button, status)
            flag(button, "gl-current", on.device.startswith(device) and dtype == (on.autocast or on.dtype))


class FlowDrawer:
    def __init__(self, parts: Parts) -> None:
        labels = {None: "auto", True: "causal", False: "not causal"}
        self._causal = Switch(parts, "causal", labels, toggling.set_causal)
        self._causal.buttons[None].tooltip = "A transformers model says itself whether it is causal"
        self._causal.buttons[True].tooltip = "No output may depend on a later position"
        self._again, self._maps = parts.button("Check again", Session.run), parts.text("dependence")
        hint = parts.text("label", "Select a layer, or go through them, to see where a leak enters.")
        self.box = parts.box(
            "column drawer flow", parts.box("bar", self._causal.box, self._again, hint), self._maps
        )

    def draw(self, session: Session) -> None:
        if not session.document.is_checked:
            toggling.show_flow(session)
        checked, runs = session.current_check, session.prepared and session.prepared.comparer
        show(
            self._again, runs and not (checked and checked.is_finished) and not session.is_busy_with(CHECKING)
        )
        self._causal.draw(session.setup.causal)
        self._maps.value = flow.as_html(session)


class TrainDrawer:
    def __init__(self, parts: Parts) -> None:
        fields = [
            parts.field(widgets.IntText, "Steps", value=30),
            parts.field(widgets.Dropdown, "Optimizer", options=["SGD", "Adam", "RAdam"]),
            parts.field(widgets.FloatText, "Learning rate", value=0.001),
        ]
        run = parts.button(
            "Train tested and reference",
            lambda session: studies.train(session, *(member.value for member in fields)),
        )
        flag(run, "gl-primary", True)
        self._result = parts.text("result")
        self.box = parts.box("bar drawer train", *fields, run, self._result)

    def draw(self, session: Session) -> None:
        lines = verdict.training(session, session.is_busy_with(studies.TRAINING))
        self._result.value = "".join(f"<p>{words.as_html(line)}</p>" for line in lines)


class PlanDrawer:
    def __init__(self, parts: Parts) -> None:
        tolerance = parts.field(widgets.FloatText, "Tolerance", value=0.01)
        run = parts.button(
            "Find the cheapest plan", lambda session: studies.plan_precision(session, tolerance.value)
        )
        flag(run, "gl-primary", True)
        hint = parts.text(
            "label", "The relative error to allow in the outputs, and in the gradients of a loss."
        )
        self.box = parts.box("bar drawer plan", tolerance, run, hint)

    def draw(self, session: Session) -> None:
        """The result appears in the notice and in the plots."""


def _choose_format(session: Session, what: str) -> None:
    session.file_format = what


class ShareDrawer:
    def __init__(self, parts: Parts) -> None:
        name = parts.field(widgets.Text, "Save as", value="gradlab")
        self._parts, self._files = parts, parts.field(widgets.Dropdown, "Open", self._open_listed)
        other = parts.field(widgets.Text, "File", placeholder="a report's or chain's path")
        self._format = parts.field(widgets.Dropdown, "Format", _choose_format)
        tip = "An earlier file is never replaced"
        save = parts.button("Save", lambda session: sharing.save_as(session, name.value), tip=tip)
        self._code = parts.button("Python code", self._show_code, tip="This chain as code to copy")
        load = parts.button("Open", lambda session: sharing.load(session, other.value))
        groups = (
            parts.box("group", name, self._format, save),
            self._code,
            parts.box("group", self._files, other, load),
        )
        self.box = parts.box("bar drawer share", *groups)

    @staticmethod
    def _open_listed(session: Session, name: str) -> None:
        if name:
            sharing.load(session, name)

    @staticmethod
    def _show_code(session: Session) -> None:
        session.notice = Notice("done", "This chain as Python:", script.code(session))

    def draw(self, session: Session) -> None:
        files = {name: name for name in sharing.files_here()}
        self._parts.write(self._files, "", {"": "a file in this folder" if files else "no file here"} | files)
        show(self._code, session.setup.recipe)
        formats = sharing.formats(session)
        self._parts.write(self._format, sharing.chosen_format(session), formats)


_DRAWERS: dict[str, Callable[[Parts], Drawer]] = {
    "Setup": SetupDrawer,
    "Overview": OverviewDrawer,
    "Flow": FlowDrawer,
    "Plan": PlanDrawer,
    "Train": TrainDrawer,
    "Share": ShareDrawer,
}


class Drawers:
    def __init__(self, parts: Parts) -> None:
        self._makers = {name: partial(make, parts) for name, make in _DRAWERS.items()}
        self._made: dict[str, Drawer] = {}
        self._open: str | None = None
        self._changes = Changes()
        self.tabs = Switch(parts, "drawers", {name: name for name in _DRAWERS}, self._toggle)
        self.box = parts.box("column")

    def _toggle(self, session: Session, name: str) -> None:
        self._open = None if self._open == name else name
        if name not in self._made:
            self._made[name] = self._makers[name]()
            self.box.children = tuple(drawer.box for drawer in self._made.values())

    def draw(self, session: Session) -> None:
        is_new = self._changes.seen("document", id(session.document))
        if is_new and not self._open and session.subject and session.subject.given.check is not None:
            self._toggle(session, "Flow")
        if session.subject is None and self._open != "Share":
            self._open = None
        self.tabs.draw(self._open)
        for name, button in self.tabs.buttons.items():
            show(button, session.subject or name == "Share")
        show(self.box, self._open)
        for name, drawer in self._made.items():
            show(drawer.box, name == self._open)
        if self._open:
            self._made[self._open].draw(session)
