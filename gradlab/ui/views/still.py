"""Plain HTML, which a saved notebook shows in a widget's place when there is no kernel."""

import secrets
from typing import Any

from IPython.display import HTML, display

from gradlab.ui.views.parts import Parts


class Still:
    def __init__(self, parts: Parts, hint: str) -> None:
        self._class, self._hint = f"gl-still-{secrets.token_hex(4)}", hint
        self._handle: Any = None
        # Part of the widget, so the still is hidden for just as long as the widget is in the page.
        self.cover = parts.text("hidden", f"<style>.{self._class} {{ display: none }}</style>")

    @property
    def is_displayed(self) -> bool:
        return self._handle is not None

    def display(self, content: str) -> None:
        self._handle = display(self._html(content), display_id=self._class)

    def update(self, content: str) -> None:
        if self._handle:
            self._handle.update(self._html(content))

    def _html(self, content: str) -> HTML:
        # With no kernel, the output before this one holds an error in place of the widget.
        error = f".jp-OutputArea-child:has(+ * .{self._class}):not(:has(.gl-lab))"
        return HTML(
            f'<div class="{self._class}"><style>{error} {{ display: none }}</style>'
            f"<p>{self._hint}</p>{content}</div>"
        )
