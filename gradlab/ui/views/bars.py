"""The bars above the plots: the toggles, the verdict with its buttons, and the stepping buttons."""

from html import escape
from typing import Any

import ipywidgets as widgets

from gradlab import examples
from gradlab.backend.devices import why_no_gpu
from gradlab.explain.fixes import BY_PRECISION
from gradlab.ui.drawing import verdict, words
from gradlab.ui.state import stepping, studies, toggling
from gradlab.ui.state.document import Document
from gradlab.ui.state.session import Session
from gradlab.ui.views.front import Snippet
from gradlab.ui.views.parts import Parts, Switch, flag, show, tint

_EMPTY = "(empty)"
_MAY_BE_MEANT = (
    "wrong_backward",
    "mismatch",
    "batch_leak",
    "future_leak",
    "padding_leak",
    "document_leak",
    "no_gradient",
    "broadcast",
)


class Toolbar:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._menu = parts.field(widgets.Dropdown, "Model", self._open)
        self._sides = {side: self._side(side) for side in ("on", "against")}
        self._autocast = parts.button("autocast", toggling.toggle_autocast, tip="Keep float32 weights")
        self._mode = Switch(parts, "mode", {True: "train mode", False: "eval mode"}, toggling.set_training)
        for button in self._mode.buttons.values():
            button.tooltip = "As model.train() and model.eval(): it matters to dropout and batch norm"
        on, against = ([switch.box for switch in switches] for switches in self._sides.values())
        self._toggles = [
            parts.box("group on", parts.text("label", "Tested"), *on, self._autocast),
            parts.box("group against", parts.text("label", "Reference"), *against),
            self._mode.box,
        ]
        self._caption, self._no_gpu = parts.text("caption"), parts.text("no-gpu")
        self._changed = parts.button("", toggling.clear_fixes, tip="Take these changes back")
        self._progress = parts.text("progress")
        self._busy = parts.box("group busy", self._progress, parts.button("Cancel", Session.cancel))
        self.box = parts.box(
            "column",
            parts.box("bar toolbar", self._menu, *self._toggles),
            parts.box("bar captions", self._caption, self._changed, self._busy, self._no_gpu),
        )

    def _side(self, side: Any) -> tuple[Switch, Switch]:
        return (
            Switch(
                self._parts,
                "device",
                {"cpu": "CPU", "cuda": "GPU"},
                lambda session, it: toggling.set_device(session, side, it),
            ),
            Switch(
                self._parts,
                "dtype",
                toggling.DTYPES,
                lambda session, it: toggling.set_dtype(session, side, it),
            ),
        )

    @staticmethod
    def _entries(session: Session) -> dict[str, Document]:
        """An example that is as it came has its entry already."""
        return {
            document.subject.name
            if document.subject and document.subject.name and not document.holds_work
            else f"#{document.label}": document
            for document in session.documents
        } | {f"#{document.label}": document for document in session.inherited}

    def _open(self, session: Session, entry: str) -> None:
        if document := self._entries(session).get(entry):
            session.resume(document)
        elif entry == _EMPTY:
            session.open_empty()
        else:
            session.open_example(entry)

    def draw(self, session: Session) -> None:
        subject, setup, entries = session.subject, session.setup, self._entries(session)
        options = {
            key: entry.label + ", changed" * bool(entry.is_stock and entry.subject and entry.subject.name)
            for key, entry in entries.items()
            if key.startswith("#")
        }
        entry = next((key for key, entry in entries.items() if entry is session.document), None)
        self._parts.write(
            self._menu, entry, options | {_EMPTY: "New chain"} | {name: name for name in examples.names()}
        )
        reason = why_no_gpu() if subject else None
        for side, (devices, dtypes) in self._sides.items():
            config = getattr(setup, side)
            devices.draw(config.device.partition(":")[0])
            dtypes.draw(config.autocast or config.dtype)
            for key, button in (devices.buttons | dtypes.buttons).items():
                missing = key == "cuda" and reason
                button.disabled, button.tooltip = subject is None or bool(missing), missing or key
        show(self._toggles[1], not (session.report and session.report.checked))  # a check has one side
        self._mode.draw(session.training)
        show(self._mode.box, subject and hasattr(subject.given.model, "train"))
        show(self._autocast, subject and subject.is_torch)
        flag(self._autocast, "gl-chosen", setup.on.autocast)

        self._caption.value = words.as_html(verdict.caption(session))
        flag(self._caption, "gl-saved", subject is None)
        self._no_gpu.value = (
            f"<details><summary>No GPU here</summary>{escape(reason)}</details>" if reason else ""
        )
        changes = [f"layer {name or '(model)'} in {dtype}" for name, dtype in setup.on.layers.items()]
        changes = [f"{len(changes)} layers in another dtype"] if len(changes) > 2 else changes
        changes += [f"loss × {setup.on.loss_scale:,g}"] * (setup.on.loss_scale != 1)
        changes += [f"{name}: {patch.kind} {patch.value}" for name, patch in setup.patches.items()]
        changes += [
            f"{name or 'the model'}: {', '.join(causes)} accepted" for name, causes in setup.accepted.items()
        ]
        self._changed.description = f"With {', '.join(changes)}  ✕"
        show(self._changed, subject and changes)

        job = next((job for job in session.jobs if not job.cancelled), None)
        show(self._busy, job)
        if job:
            amount = f'value="{job.done}" max="{job.total or 1}"'
            self._progress.value = f"<progress {amount}></progress> {escape(job.label)}"


class VerdictBar:
    def __init__(self, parts: Parts) -> None:
        self._text = parts.text("sentence")
        self._fixes = [
            parts.button("", self._fix, index, tip="Apply this fix, and compare again") for index in (0, 1)
        ]
        flag(self._fixes[0], "gl-primary", True)
        self._show = parts.button("Go to it", stepping.show_culprit, tip="Move the cursor to this finding")
        self._accept = parts.button(
            "This is intended", toggling.accept_culprit, tip="Show it only as a warning from now on"
        )
        self._plan = parts.button(
            "Plan precision",
            studies.plan_precision,
            tip="Find the fewest layers that need float32, and switch to that",
        )
        self._shrink = parts.button(
            "Save a minimal test",
            studies.shrink,
            tip="Save a pytest file with the smallest input that shows this fault",
        )
        self._again = parts.button("Run again", Session.run)
        buttons = parts.box(
            "bar actions", *self._fixes, self._plan, self._shrink, self._accept, self._show, self._again
        )
        self.box = parts.box("verdict", self._text, buttons)

    @staticmethod
    def _fix(session: Session, index: int) -> None:
        for fix in toggling.fixes(session)[index : index + 1]:
            toggling.apply_fix(session, fix)

    def draw(self, session: Session) -> None:
        said, fixes = verdict.verdict(session), toggling.fixes(session)
        self._text.value = verdict.as_html(said)
        tint(self.box, said.status)
        flag(self.box, "gl-stale", session.jobs and not session.is_current)
        for index, button in enumerate(self._fixes):
            show(button, index < len(fixes))
            button.description = fixes[index].label if index < len(fixes) else ""
        report = session.report if session.is_current else None
        culprit = report.culprit if report and session.subject else None
        show(self._show, report and report.findings)
        show(
            self._plan,
            culprit and culprit.cause in BY_PRECISION and session.setup.on.dtype != "float64",
        )
        flag(self._plan, "gl-primary", not fixes)
        is_in_a_layer = culprit and culprit.phase != "update" and culprit.cause != "invalid_data"
        show(self._shrink, is_in_a_layer and not session.is_checks_fault)
        show(self._accept, culprit and culprit.cause in _MAY_BE_MEANT)
        runnable = (
            not session.prepared or session.prepared.comparer or not session.prepared.serves(session.setup)
        )
        show(self._again, not session.is_current and not session.jobs and runnable)


class NoticeBar:
    def __init__(self, parts: Parts) -> None:
        self._text, self._snippet = parts.text("sentence"), parts.make(Snippet)
        dismiss = parts.button("✕", setattr, "notice", None, tip="Dismiss")
        self.box = parts.box("notice", parts.box("column", self._text, self._snippet.placed(parts)), dismiss)

    def draw(self, session: Session) -> None:
        show(self.box, notice := session.notice)
        if notice:
            tint(self.box, "error" if notice.kind == "failed" else "idle")
            self._text.value = f'<p role="status">{words.as_html(notice.text)}</p>'
            self._snippet.text = notice.code


class StepBar:
    def __init__(self, parts: Parts, tabs: Any) -> None:
        self._first = parts.button("⇤", stepping.go, 0, tip="To the first layer (Home)")
        self._back = parts.button("◂ Previous", stepping.move, -1, tip="The layer that ran before (←)")
        self._forward = parts.button(
            "Next ▸", stepping.move, 1, tip="The layer that runs next: forward, then backward (→)"
        )
        self._finding = parts.button(
            "Next finding", stepping.next_finding, tip="The next layer with a finding (N)"
        )
        self._into = parts.button(
            "", self._into_or_out, tip="Go through this layer's operations one by one (I, and O to leave)"
        )
        self._position = parts.text("position")
        self._undo, self._redo = parts.button("Undo", Session.undo), parts.button("Redo", Session.redo)
        self._history = parts.box("switch", self._undo, self._redo)
        moves = parts.box("switch", self._first, self._back, self._forward)
        left = parts.box("group", moves, self._finding, self._into, self._position)
        self.box = parts.box("bar steps", left, parts.box("group tabs", self._history, tabs))

    @staticmethod
    def _into_or_out(session: Session) -> None:
        inside = session.cursor and session.cursor.op is not None
        (stepping.step_out if inside else stepping.step_into)(session)

    def draw(self, session: Session) -> None:
        cursor = session.cursor
        inside = cursor is not None and cursor.op is not None
        self._first.disabled = self._back.disabled = not cursor or not (cursor.index or inside)
        self._forward.disabled = not cursor or not (cursor.index < len(cursor.report.steps) - 1 or inside)
        self._finding.disabled = not cursor or not cursor.report.findings
        self._into.disabled = not cursor or not (cursor.report.inspector or cursor.ops)
        self._into.description = "Leave the layer" if inside else "Look inside"
        self._position.value = verdict.position(cursor)
        self._undo.disabled, self._redo.disabled = not session.past, not session.future
        show(self._history, session.subject)
