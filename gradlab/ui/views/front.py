"""The widgets that have a front end of their own: the layer list, the plots, and code to copy."""

from collections.abc import Callable, Mapping
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import anywidget
import ipywidgets as widgets
import traitlets

from gradlab.report.plot import layers, star_label
from gradlab.ui.drawing import inspector, layer_plots, plan, rows, training
from gradlab.ui.state import editing, stepping, toggling
from gradlab.ui.state.session import Session
from gradlab.ui.views.parts import Changes, Parts


def _static(*names: str) -> str:
    return "\n".join((files(__package__) / "static" / name).read_text("utf-8") for name in names)


class _Script(anywidget.AnyWidget):
    """Loads a view's code into the page, and nothing else.

    An anywidget ignores all messages for good if the page is busy for 2 s as it loads. So the view's state
    and messages go through a plain widget, whose id is `channel`.
    """

    _esm: Any = traitlets.Unicode().tag(sync=True)
    channel: Any = traitlets.Unicode().tag(sync=True)


class Library(_Script):
    """Sends plotly.js to a page that asks. As a trait, its 5 MB would hold up every widget after a reload."""

    _css = _static("lab.css")
    _shared: ClassVar["Library | None"] = None

    @classmethod
    def shared(cls) -> "Library":
        if cls._shared is None or cls._shared.comm is None:
            channel, code = widgets.DOMWidget(), _static("common.js", "library.js")
            channel.on_msg(lambda *_: channel.send({}, [_plotly()]))
            cls._shared = cls(_esm=code, channel=channel.model_id, _dom_classes=["gl-hidden"])
        return cls._shared


def _plotly() -> bytes:
    """The file that the plotly package ships, found without the time that importing it takes."""
    spec = find_spec("plotly")
    assert spec and spec.origin
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()


def _by_key(edit: Callable[..., None]) -> Callable[..., None]:
    """A layer's name is its position, which the click before may have changed. Its key stays."""

    def act(session: Session, key: int, **options: Any) -> None:
        if name := editing.recipe_of(session).layers.names().get(key):
            edit(session, name, **options)

    return act


_ACTIONS: Mapping[str, Callable[..., Any]] = {
    "move": stepping.move,
    "go": stepping.go,
    "select": stepping.select,
    "next_finding": stepping.next_finding,
    "step_into": stepping.step_into,
    "step_out": stepping.step_out,
    "choose_op": stepping.choose_op,
    "choose_tensor": stepping.choose_tensor,
    "choose_axes": stepping.choose_axes,
    "choose_plot": Session.choose_plot,
    "add": editing.add,
    "remove": _by_key(editing.remove),
    "move_layer": _by_key(editing.move),
    "set_argument": _by_key(editing.set_argument),
    "set_layer_dtype": toggling.set_layer_dtype,
}


class _Mounted(widgets.DOMWidget):
    """A view's state. Its script draws into a plain element: `mounted` in common.js says why."""

    scripts: ClassVar[tuple[str, ...]]

    def placed(self, parts: Parts) -> Any:
        place = parts.text("mount", f'<div class="gl-place-{self.model_id}">Loading…</div>')
        code = _static("common.js", *self.scripts)
        return parts.box("place", place, parts.make(_Script, "gl-hidden", _esm=code, channel=self.model_id))


class _View(_Mounted):
    def __init__(self, session: Session, **traits: Any) -> None:
        super().__init__(**traits)
        self._session, self._changes = session, Changes()
        self.on_msg(self._act)

    def _act(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        self._session.attempt(lambda: _ACTIONS[message["action"]](self._session, **message["options"]))


class Layers(_View):
    scripts = ("layers.js",)
    listing: Any = traitlets.Dict().tag(sync=True)
    focus: Any = traitlets.Dict().tag(sync=True)

    def draw(self, session: Session) -> None:
        step = session.cursor.step if session.cursor and stepping.rows_match(session) else None
        step = step if stepping.is_on_selection(session) else None
        with self.hold_sync():
            if self._changes.seen("rows", session.report, session.setup, session.prepared):
                model = id(session.document)
                self.listing = {"rows": rows.rows(session), "menu": rows.menu(session), "model": model}
            self.focus = {
                "selected": session.selected,
                "pointings": session.pointings,
                "cursor": step and [step.layer, step.phase],
                "form": rows.form(session),
            }


class Plots(_View):
    scripts = ("paint.js", "plots.js")
    figures: Any = traitlets.Dict().tag(sync=True)
    step: Any = traitlets.Dict(allow_none=True).tag(sync=True)
    stale: Any = traitlets.Bool().tag(sync=True)

    def __init__(self, **traits: Any) -> None:
        super().__init__(**traits)
        self._columns: dict[tuple[str, int], int] = {}

    def draw(self, session: Session) -> None:
        cursor = session.cursor
        with self.hold_sync():
            self.stale = not session.is_current
            planned = session.document.current_plan
            if self._changes.seen("figures", cursor, session.plot, session.trained, planned):
                self._columns = layers(cursor.report) if cursor else {}
                self.figures = self._figures()
            where = (cursor.index, cursor.op, cursor.tensor_name, cursor.axes, cursor.ops) if cursor else ()
            if self._changes.seen("step", cursor, session.selected, *where):
                self.step = self._step(session)

    def _step(self, session: Session) -> dict[str, Any] | None:
        if not (session.cursor and (step := session.cursor.step)):
            return None
        if not stepping.is_on_selection(session):
            return inspector.without_a_step(session.selected or "")
        drawn = inspector.inspect(session.cursor, session.selected if stepping.rows_match(session) else None)
        return (drawn or {}) | {"column": self._columns[step.layer, step.call]}

    def _figures(self) -> dict[str, Any]:
        session = self._session
        report = session.listed_report
        planned = session.document.current_plan
        if planned and session.plot == "plan":
            pair = [plan.tradeoff(planned.plan)]
        elif session.plot == "drift":
            pair = training.drift(session.trained.points if session.trained else ())
        elif report:
            pair = [
                layer_plots.by_layer(report, session.previous, phase, session.plot)
                for phase in ("forward", "backward")
            ]
        else:
            pair = []
        return {
            "plot": session.plot,
            "pair": pair,
            "before": session.previous_label,
            "star": report and star_label(report),
            "checked": bool(report and report.checked),
            "planned": bool(planned),
            "trained": bool(session.trained),
            "buffers": bool(report) and any(step.buffers for step in report.steps),  # type: ignore[union-attr]
        }


class Timeline(_Mounted):
    scripts = ("paint.js", "timeline.js")
    shown: Any = traitlets.Dict().tag(sync=True)


class Snippet(_Mounted):
    scripts = ("snippet.js",)
    text: Any = traitlets.Unicode().tag(sync=True)
