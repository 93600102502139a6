"""Small ipywidgets, tied to a session."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets


class Changes:
    """Tells when something has to be drawn again. Large objects are compared by identity."""

    def __init__(self) -> None:
        self._last: dict[Any, tuple[Any, ...]] = {}

    def seen(self, key: Any, *values: Any) -> bool:
        last, self._last[key] = self._last.get(key), values
        if last is None or len(last) != len(values):
            return True
        return not all(
            a is b or (isinstance(a, int | float | str) and a == b) for a, b in zip(last, values, strict=True)
        )


class Parts:
    def __init__(self, session: Any = None) -> None:
        """Only buttons and fields need a `Session`."""
        self.session = session
        self._changes = Changes()
        self._writing = False
        # Each widget would otherwise open a model of its own for each of these.
        self._layout = widgets.Layout()
        self._styles: dict[type, Any] = {}
        self._made: list[Any] = [self._layout]

    def make(self, kind: Any, *classes: str, **traits: Any) -> Any:
        if style := kind.class_traits().get("style"):
            if style.klass not in self._styles:
                self._styles[style.klass] = style.klass()
            traits["style"] = self._styles[style.klass]
        widget = kind(layout=self._layout, _dom_classes=classes, **traits)
        self._made.append(widget)
        return widget

    def box(self, name: str, *children: Any) -> Any:
        return self.make(widgets.Box, *(f"gl-{word}" for word in name.split()), children=children)

    def text(self, name: str, html: str = "") -> Any:
        return self.make(widgets.HTML, "gl-text", f"gl-{name}", value=html)

    def button(self, label: str, action: Callable[..., Any], *args: Any, tip: str = "") -> Any:
        """The action is called with the session and `args`."""
        button = self.make(widgets.Button, description=label, tooltip=tip)
        button.on_click(lambda _: self.session.attempt(action, self.session, *args))
        return button

    def field(self, kind: Any, label: str, action: Callable[..., Any] | None = None, **traits: Any) -> Any:
        """The action is called with the session and the new value."""
        field = self.make(
            kind, "gl-field", f"gl-field-{label.lower().replace(' ', '-')}", description=label, **traits
        )

        def changed(change: Any) -> None:
            with self.session.lock:
                if action and not self._writing:
                    self._changes.seen(field)  # so the redraw puts back a value that is refused
                    self.session.attempt(action, self.session, change["new"])

        field.observe(changed, "value")
        return field

    def write(self, field: Any, value: Any, options: Mapping[str, str] | None = None) -> None:
        """Only when the state has changed, so that a redraw never undoes what is being typed."""
        if self._changes.seen(field, value, str(options)):
            self._writing = True
            try:
                if options is not None:
                    field.options = [(label, key) for key, label in options.items()]
                field.value = value
            finally:
                self._writing = False

    def close(self) -> None:
        for widget in (*self._made, *self._styles.values()):
            widget.close()


class Switch:
    """One of a few. Plain buttons, since ToggleButtons cannot disable a single choice."""

    def __init__(
        self, parts: Parts, name: str, labels: Mapping[Any, str], action: Callable[..., Any]
    ) -> None:
        self.buttons = {key: parts.button(label, action, key) for key, label in labels.items()}
        self.box = parts.box(f"switch {name}", *self.buttons.values())

    def draw(self, chosen: Any) -> None:
        for key, button in self.buttons.items():
            flag(button, "gl-chosen", key == chosen)


def bundle(widget: Any, text: str) -> dict[str, Any]:
    """What displays it. By hand, since ipywidgets 7 has no method that gives this."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view, "text/plain": text}


def flag(widget: Any, name: str, on: Any) -> None:
    if bool(on) != (name in widget._dom_classes):
        (widget.add_class if on else widget.remove_class)(name)


def show(widget: Any, visible: Any) -> None:
    flag(widget, "gl-hidden", not visible)


def tint(widget: Any, status: str) -> None:
    others = (cls for cls in widget._dom_classes if not cls.startswith("gl-is-"))
    if f"gl-is-{status}" not in widget._dom_classes:
        widget._dom_classes = (*others, f"gl-is-{status}")
