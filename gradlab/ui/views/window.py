"""The whole Lab as one widget."""

from gradlab.ui.state.session import Session, failure_notice
from gradlab.ui.views.bars import StepBar, Toolbar, VerdictBar
from gradlab.ui.views.drawers import Drawers
from gradlab.ui.views.front import Layers, Plots
from gradlab.ui.views.parts import Parts, flag


class Window:
    def __init__(self, session: Session) -> None:
        self._session, self._parts = session, Parts(session)
        parts = self._parts
        # First, so that the browser reads plotly while Python gets on with the rest.
        self.plots, self.layers = Plots(session), Layers(session)
        self._drawers, self._verdict = Drawers(parts), VerdictBar(parts)
        self._toolbar, self._steps = Toolbar(parts), StepBar(parts, self._drawers.tabs.box)
        self.box = parts.box(
            "lab column",
            self._toolbar.box,
            self._verdict.box,
            self._steps.box,
            self._drawers.box,
            parts.box("main", self.layers, self.plots),
        )

    def draw(self) -> None:
        session = self._session
        for part in (self.plots, self.layers, self._toolbar, self._drawers, self._steps):
            try:
                part.draw(session)
            except Exception as error:  # it would otherwise reach only a log
                session.notice = failure_notice(error)
        self._verdict.draw(session)
        flag(self.box, "gl-working", session.jobs)

    def close(self) -> None:
        self.plots.close()
        self.layers.close()
        self._parts.close()
