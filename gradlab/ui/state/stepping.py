"""Moving the cursor. The selected row follows it."""

from gradlab.ui.state.session import Notice, Session
from gradlab.ui.state.worker import Job


def rows_match(session: Session) -> bool:
    """False between an edit and its report, when a name may mean another layer in each."""
    return session.reported is not None and session.reported.layers == session.setup.layers


def is_on_selection(session: Session) -> bool:
    """False if the selected row did not run, and has no layer inside it that did."""
    step, name = session.cursor.step if session.cursor else None, session.selected
    return not (step and name and rows_match(session)) or f"{step.layer}.".startswith(f"{name}.")


def _follow(session: Session) -> None:
    if session.cursor and session.cursor.step and rows_match(session):
        session.selected = session.cursor.step.layer
        session.pointings += 1


def move(session: Session, by: int) -> None:
    if session.cursor:
        session.cursor.move(by)
        _follow(session)


def go(session: Session, index: int) -> None:
    if session.cursor:
        session.cursor.go(index)
        _follow(session)


def next_finding(session: Session) -> None:
    if session.cursor:
        session.cursor.next_finding()
        _follow(session)


def show_culprit(session: Session) -> None:
    if (report := session.report) and (finding := report.culprit or next(iter(report.findings), None)):
        select(session, finding.layer, finding.position[2], finding.call)


def select(session: Session, layer: str, phase: str | None = None, call: int | None = None) -> None:
    session.selected = layer
    session.pointings += 1
    if session.cursor and rows_match(session):
        session.cursor.visit(layer, phase, call)


def step_into(session: Session) -> None:
    cursor = session.cursor
    if cursor is None or (step := cursor.step) is None or cursor.op is not None:
        return
    if cursor.ops:
        cursor.enter()
        return
    index = cursor.index
    _follow(session)

    def work(job: Job) -> None:
        ops = cursor.report.ops(step)
        with session.publishing(job):
            cursor.opened[index] = ops
            if not ops:
                saved = "A saved report keeps the operations only of layers that have a finding."
                session.notice = Notice(
                    "done", "This layer ran no operations." if cursor.report.inspector else saved
                )
            elif cursor.index == index:
                cursor.enter()

    session.start("Opening the layer", work, is_brief=True)


def step_out(session: Session) -> None:
    if session.cursor:
        session.cursor.op = None


def choose_op(session: Session, index: int) -> None:
    if session.cursor and 0 <= index < len(session.cursor.ops):
        session.cursor.op = index


def choose_tensor(session: Session, name: str) -> None:
    if session.cursor:
        session.cursor.tensor_name, session.cursor.axes = name, None


def choose_axes(session: Session, rows: int, columns: int) -> None:
    if session.cursor:
        session.cursor.axes = rows, columns
