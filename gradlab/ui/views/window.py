"""The whole Lab as one widget."""

from gradlab.ui.state.session import Session, failure_notice
from gradlab.ui.views.bars import NoticeBar, StepBar, Toolbar, VerdictBar
from gradlab.ui.views.drawers import Drawers
from gradlab.ui.views.front import Layers, Library, Plots
from gradlab.ui.views.parts import Parts, flag
from gradlab.ui.views.still import Still


class Window:
    def __init__(self, session: Session) -> None:
        self._session, self._parts = session, Parts(session)
        parts = self._parts
        library = Library.shared()
        self.plots, self.layers = parts.make(Plots, session=session), parts.make(Layers, session=session)
        self._drawers, self._verdict, self._notice = Drawers(parts), VerdictBar(parts), NoticeBar(parts)
        self._toolbar, self._steps = Toolbar(parts), StepBar(parts, self._drawers.tabs.box)
        self.still = Still(parts)
        self.box = parts.box(
            "lab column",
            self._toolbar.box,
            self._verdict.box,
            self._steps.box,
            self._drawers.box,
            self._notice.box,
            parts.box("main", self.layers, self.plots),
            library,
            self.still.cover,
        )

    def draw(self) -> None:
        session = self._session
        bars = self._toolbar, self._verdict, self._drawers, self._steps
        for part in (self.plots, self.layers, *bars, self.still):
            try:
                part.draw(session)
            except Exception as error:  # it would otherwise reach only a log
                session.notice = failure_notice(error)
        self._notice.draw(session)
        flag(self.box, "gl-working", session.jobs)

    def close(self) -> None:
        self._parts.close()
