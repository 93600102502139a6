"""The whole Lab as one widget."""

from gradlab.report import page
from gradlab.ui.state.session import Session, failure_notice
from gradlab.ui.views.bars import NoticeBar, StepBar, Toolbar, VerdictBar
from gradlab.ui.views.drawers import Drawers
from gradlab.ui.views.front import Layers, Library, Plots
from gradlab.ui.views.parts import Changes, Parts, flag
from gradlab.ui.views.still import Still


class Window:
    def __init__(self, session: Session) -> None:
        self._session, self._parts = session, Parts(session)
        parts = self._parts
        library = Library.shared()
        self.plots, self.layers = parts.make(Plots, session=session), parts.make(Layers, session=session)
        self._drawers, self._verdict, self._notice = Drawers(parts), VerdictBar(parts), NoticeBar(parts)
        self._toolbar, self._steps = Toolbar(parts), StepBar(parts, self._drawers.tabs.box)
        self._still, self._changes = Still(parts, "Run this cell to use the Lab."), Changes()
        self.box = parts.box(
            "lab column",
            self._toolbar.box,
            self._verdict.box,
            self._steps.box,
            self._drawers.box,
            self._notice.box,
            parts.box("main", self.layers.placed(parts), self.plots.placed(parts)),
            library,
            self._still.cover,
        )

    def draw(self) -> None:
        session = self._session
        bars = self._toolbar, self._verdict, self._drawers, self._steps
        for part in (self.plots, self.layers, *bars):
            try:
                part.draw(session)
            except Exception as error:  # it would otherwise reach only a log
                session.notice = failure_notice(error)
        self._notice.draw(session)
        flag(self.box, "gl-working", session.jobs)
        if self._still.is_displayed and self._changes.seen("report", session.report):
            self._still.update(self._picture())

    def display_still(self) -> None:
        self._still.display(self._picture())

    def _picture(self) -> str:
        cursor = self._session.cursor
        return page.fragment(cursor.report, table=False) if cursor else ""

    def close(self) -> None:
        self._parts.close()
