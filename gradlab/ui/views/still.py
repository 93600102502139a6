"""The verdict and a plot as plain HTML, which a saved notebook shows when there is no kernel."""

import secrets
from typing import Any

from IPython.display import HTML, display

from gradlab.report import page
from gradlab.ui.state.session import Session
from gradlab.ui.views.parts import Changes, Parts


class Still:
    def __init__(self, parts: Parts) -> None:
        self._class, self._changes = f"gl-still-{secrets.token_hex(4)}", Changes()
        self._handle: Any = None
        # Part of the Lab, so the still is hidden for just as long as the Lab is in the page.
        self.cover = parts.text("hidden", f"<style>.{self._class} {{ display: none }}</style>")

    def display(self, session: Session) -> None:
        self._handle = display(self._html(session), display_id=self._class)

    def draw(self, session: Session) -> None:
        if self._handle and self._changes.seen("report", session.report):
            self._handle.update(self._html(session))

    def _html(self, session: Session) -> HTML:
        shown = page.fragment(session.cursor.report, table=False) if session.cursor else ""
        # With no kernel, the output before this one holds an error in place of the Lab.
        error = f".jp-OutputArea-child:has(+ * .{self._class}):not(:has(.gl-lab))"
        return HTML(
            f'<div class="{self._class}"><style>{error} {{ display: none }}</style>'
            f"<p>Run this cell to use the Lab.</p>{shown}</div>"
        )
