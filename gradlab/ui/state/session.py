"""The heart of a Lab: its setup and history, its latest report, and the work in the background."""

import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal

from gradlab import examples, nn
from gradlab.backend import Config
from gradlab.backend.devices import best_device
from gradlab.compare.pipeline import Progress
from gradlab.examples import Example
from gradlab.report import Report, Step
from gradlab.ui.chains.layers import renamer
from gradlab.ui.state import worker
from gradlab.ui.state.caught import Caught
from gradlab.ui.state.checking import CHECKING, Checked, checker_for, merged
from gradlab.ui.state.cursor import Cursor, Place
from gradlab.ui.state.document import Document, Training
from gradlab.ui.state.subject import Prepared, Setup, Subject
from gradlab.ui.state.worker import Job

Plot = Literal["error", "size", "drift", "plan"]
_SECONDS_BETWEEN_REDRAWS = 0.2  # the server drops messages that come in a burst
_sessions: "weakref.WeakKeyDictionary[Session, None]" = weakref.WeakKeyDictionary()  # the oldest first


@dataclass(frozen=True)
class Notice:
    """The outcome of something that the user asked for."""

    kind: Literal["done", "failed"]
    text: str
    code: str = ""  # to copy: Python, or a traceback


class Session:
    """Change it only inside `with session.changing()`, from any thread. Listeners are then told."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.listeners: list[Callable[[], None]] = []
        self.own_layers: dict[str, nn.Module] = {}
        self.jobs: list[Job] = []
        self.plot: Plot = "error"
        self.pointings = 0  # counts the user's moves: each brings the selected row into view
        self.file_format = ""  # that the user has chosen for saving
        self._depth = 0
        self.clear()

    def inherit(self) -> bool:
        """Offer what the user changed in this kernel's other Labs. Running a cell again replaces its Lab."""
        changed: list[Document] = []
        for other in list(_sessions):
            with other.lock:
                changed = [document for document in other.documents if document.has_changes]
            for document in changed:
                label = f"Earlier Lab {len(self.inherited) + 1}: {document.label}"
                copy = replace(document, label=label, past=[*document.past], future=[*document.future])
                self.inherited.append(replace(copy, is_stock=False))
        _sessions[self] = None
        return any(document.past for document in changed)  # in the latest, which this one may have replaced

    def clear(self) -> None:
        _sessions.pop(self, None)
        self.inherited: list[Document] = []  # in the menu too
        self.documents: list[Document] = []  # the menu's: the open one, and all that hold work
        self.lent: list[Example] = []  # to generated code, which finds them while they are held here
        self._start(Document("", None, Setup(Config(), Config()), is_stock=True))

    def _start(self, document: Document) -> None:
        self.cancel()
        self.document = document
        self.prepared: Prepared | None = None
        self.compared: Report | None = None
        self.checked: Checked | None = None
        self.report: Report | None = None  # the comparison's, with the check's findings
        self._follows_edit = False  # the report is the first of an edited chain
        self.reported: Setup | None = None  # the setup that the report is of
        self.cursor: Cursor | None = None
        self.selected: str | None = None  # the cursor's layer, or a row that has no step
        self.previous: dict[Place, Step] = {}
        self.previous_label = ""
        self.overview: dict[tuple[str, str], Report | str] = {}
        self.choose_plot("error" if self.plot == "drift" else self.plot)
        self.notice: Notice | None = None
        self.failure: Exception | None = None  # why the latest comparison gave no report

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.lock:
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    for listener in self.listeners:
                        listener()

    def attempt(self, action: Callable[..., Any], *args: Any, **options: Any) -> None:
        """For a widget's callback, whose exceptions would otherwise reach only a log."""
        with self.changing():
            try:
                action(*args, **options)
            except Exception as error:
                self.notice = failure_notice(error)

    @property
    def subject(self) -> Subject | None:
        return self.document.subject

    @property
    def setup(self) -> Setup:
        return self.document.setup

    @property
    def past(self) -> list[Setup]:
        return self.document.past

    @property
    def future(self) -> list[Setup]:
        return self.document.future

    @property
    def trained(self) -> Training | None:
        return self.document.trained

    @property
    def listed_report(self) -> Report | None:
        """The report, with a chain's layers under the names that the list gives them."""
        return self.cursor.report if self.cursor else None

    def is_busy_with(self, label: str) -> bool:
        return any(job.label == label and not job.cancelled for job in self.jobs)

    @property
    def is_current(self) -> bool:
        return self.reported == self.setup

    @property
    def current_check(self) -> Checked | None:
        return self.checked if self.checked and self.checked.serves(self.setup) else None

    @property
    def is_checks_fault(self) -> bool:
        """Whether the culprit comes from the check, so that no comparison shows it."""
        checked = self.current_check
        return bool(
            self.report and checked and checked.report and self.report.culprit in checked.report.findings
        )

    @property
    def training(self) -> bool:
        model = self.subject and self.subject.given.model
        return getattr(model, "training", True) if self.setup.training is None else self.setup.training

    def choose_plot(self, plot: Plot) -> None:
        self.plot = "error" if plot == "plan" and not self.document.current_plan else plot

    # Opening

    def open(self, subject: Subject, on: Config | str | None, against: Config | str, seed: int) -> None:
        setup = subject.first_setup(on, against, seed)
        blank = subject.given.inputs is None
        label = (
            subject.caught.label if subject.caught else subject.name or ("Chain" if blank else "Your model")
        )
        self.add(Document(label, subject, setup, is_stock=blank or bool(subject.name)))

    def open_example(self, name: str) -> None:
        example = examples.load(name)
        self.open(Subject(example, name), example.on, "cpu/float64", 0)

    def open_empty(self) -> None:
        on, against = (Config(side.device, side.dtype) for side in (self.setup.on, self.setup.against))
        if self.subject is None:
            on, against = Config(best_device()), Config("cpu", "float64")
        self.open(Subject(Example(nn.Chain(), None)), on, against, 0)

    def open_report(self, report: Report, label: str = "The report") -> None:
        self.add(Document(label, None, Setup(report.on, report.against, seed=report.seed), report))

    def add(self, document: Document) -> None:
        taken = {document.label for document in self.documents if document.holds_work}
        labels = (f"{document.label} {number}" if number > 1 else document.label for number in count(1))
        document.label = next(label for label in labels if label not in taken)
        self.resume(document)

    def resume(self, document: Document) -> None:
        kept = [other for other in self.documents if other.holds_work or other is document]
        self.documents = kept + [document] * (document not in kept)
        self.inherited = [other for other in self.inherited if other is not document]
        self._start(document)
        if document.report:
            self.plot = "size" if document.report.checked else self.plot
            self._show(document.report, document.setup)
        elif caught := self._caught(document.setup):
            self._show(caught.report, document.setup)
        self.run()

    def _caught(self, setup: Setup) -> Caught | None:
        """The watch's verdict is about the step as it was run, and about no other settings."""
        first = self.past[0] if self.past else self.setup
        return self.subject.caught if self.subject and setup == first else None

    # History

    def change(self, setup: Setup) -> None:
        if self.subject is None:
            raise ValueError("A saved report cannot be run again. Give gl.Lab the model itself.")
        if setup != self.setup:
            self.past.append(self.setup)
            self.future.clear()
            self._switch(setup)

    def undo(self) -> None:
        if self.past:
            self.future.append(self.setup)
            self._switch(self.past.pop())

    def redo(self) -> None:
        if self.future:
            self.past.append(self.setup)
            self._switch(self.future.pop())

    def _switch(self, setup: Setup) -> None:
        old, self.document.setup = self.setup, setup
        if self.selected is not None:
            self.selected = _followed(self.selected, old, setup)
        if replace(old, on=replace(old.on, device=setup.on.device, dtype=setup.on.dtype)) != setup:
            self.overview = {}
        self.notice = None
        self.choose_plot("error" if self.plot == "drift" else self.plot)
        self.run()

    # Background work

    def start(self, label: str, work: Callable[[Job], None], is_brief: bool = False) -> Job:
        job = Job(label)
        self.jobs.append(job)

        def attend() -> None:
            problem = None
            try:
                job.check()
                work(job)
            except worker.Cancelled:
                pass
            except BaseException as error:  # a layer may even call sys.exit, and the thread must live
                problem = failure_notice(error)
            try:
                with self.changing():
                    self.jobs.remove(job)
                    if problem and not job.cancelled:
                        self.notice = problem
            except Exception:
                traceback.print_exc()
            finally:
                job.finished.set()

        worker.submit(attend, is_brief)
        return job

    @contextmanager
    def publishing(self, job: Job) -> Iterator[None]:
        """A job's results are dropped if a later change has replaced it."""
        with self.changing():
            job.check()
            yield

    def progress_of(self, job: Job) -> Progress:
        drawn = time.monotonic()

        def advance(done: int, total: int) -> None:
            nonlocal drawn
            job.check()
            job.done, job.total = done, total
            if time.monotonic() - drawn > _SECONDS_BETWEEN_REDRAWS:
                with self.changing():
                    drawn = time.monotonic()

        return advance

    def cancel(self) -> None:
        for job in self.jobs:
            job.cancelled = True

    def wait(self, timeout: float | None = None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            with self.lock:
                if not self.jobs:
                    return
                job = self.jobs[0]
            if not job.finished.wait(deadline and max(deadline - time.monotonic(), 0)):
                raise TimeoutError(f"The Lab is still at work after {timeout} s: {job.label}.")

    def run(self) -> None:
        self.cancel()
        self.failure = None
        subject, setup, last, caught = self.subject, self.setup, self.prepared, self._caught(self.setup)
        if subject is None:
            return

        def work(job: Job) -> None:
            try:
                prepared = last if last and last.serves(setup) else subject.prepare(setup)
                if prepared is not last:
                    with self.publishing(job):
                        self.prepared = prepared
                if prepared.comparer:
                    worker.make_room_for(prepared.comparer)

                    def show(report: Report) -> None:
                        report = caught.beside(report) if caught else subject.as_shown(report)
                        with self.publishing(job):
                            self._show(replace(report, notes=[*report.notes, *prepared.notes]), setup)

                    def show_early(report: Report) -> None:
                        job.label = "Trying fixes"
                        show(report)

                    progress = self.progress_of(job)
                    show(prepared.comparer.report(setup.on, setup.against, progress, on_verdict=show_early))
            except Exception as error:
                with self.publishing(job):
                    if caught:  # its verdict stands
                        self.notice = Notice("failed", f"The step could not be run again: {error}")
                    else:
                        self.failure = error

        self.start("Comparing", work)
        if self.document.is_checked:
            self.check()

    def check(self) -> None:
        """It waits its turn behind the comparison, which prepares the model and gives the first verdict."""
        subject, setup, known = self.subject, self.setup, self.current_check
        if subject is None or (known and known.is_finished) or self.is_busy_with(CHECKING):
            return

        def work(job: Job) -> None:
            prepared, checked = self.prepared, Checked(setup)
            if not (prepared and prepared.comparer and prepared.serves(setup)):
                return

            def publish(checked: Checked) -> None:
                with self.publishing(job):
                    self.checked, self.overview = checked, {}
                    if self.compared and self.is_current:
                        self._point_at(merged(self.compared, checked), setup)

            try:
                checker, notes = checker_for(subject, prepared, setup)
                report = checker.report()
                publish(checked := Checked(setup, replace(report, notes=[*notes, *report.notes])))
                maps = checker.dependence()
            except Exception as error:
                publish(replace(checked, failure=failure_notice(error).text or type(error).__name__))
            else:
                with self.publishing(job):
                    self.checked = replace(checked, maps=maps)

        self.start(CHECKING, work)

    def _show(self, report: Report, setup: Setup) -> None:
        if (old := self.cursor) and self.reported and self.reported != setup:
            rename = renamer(self.reported.layers, setup.layers)
            self.previous = {
                (name, step.call, step.phase): step
                for step in old.report.steps
                if (name := rename(step.layer)) is not None
            }
            self.previous_label = "before" if old.report.on == report.on else f"before: {old.report.on}"
            self._follows_edit = self.reported.layers != setup.layers
        self.compared = report
        self._point_at(merged(report, self.current_check), setup)

    def _point_at(self, report: Report, setup: Setup) -> None:
        """Make it the report that is shown. The cursor stays, unless there is a new culprit."""
        old, cursor = self.cursor, Cursor(_as_listed(report, setup))
        if old:
            new, known = report.culprit, old.report.culprit
            # While a chain is being edited, the form stays on the user's layer.
            is_news = new and not (known and (known.layer, known.phase) == (new.layer, new.phase))
            if is_news and not self._follows_edit:
                self.selected = None
            elif old.step and self.selected is not None:
                cursor.visit(self.selected, old.step.phase, old.step.call)
                cursor.tensor_name, cursor.axes = old.tensor_name, old.axes
        self.cursor, self.report, self.reported = cursor, report, setup
        if self.selected is None and cursor.step:
            self.selected = cursor.step.layer


def _followed(name: str, old: Setup, new: Setup) -> str | None:
    """A layer's new name. For one that is gone, that of the layer before it, after which Add goes on."""
    rename, names = renamer(old.layers, new.layers), list(old.layers.names().values()) if old.layers else []
    before = names[1 : names.index(name)] if name in names else []
    parent = name.rpartition(".")[0]
    siblings = [other for other in before if other.rpartition(".")[0] == parent]
    candidates = (rename(other) for other in [name, *reversed(siblings), *[parent] * bool(parent)])
    return next((other for other in candidates if other is not None), None)


def _as_listed(report: Report, setup: Setup) -> Report:
    kinds = {name: layer.kind for name, layer in setup.layers.walk()} if setup.layers else {}
    return replace(
        report, steps=[replace(step, kind=kinds.get(step.layer, step.kind)) for step in report.steps]
    )


def failure_notice(error: BaseException) -> Notice:
    """gradlab's own messages say enough. Anything else comes with its traceback."""
    if isinstance(error, ValueError | OSError | MemoryError) or type(error).__module__.startswith("gradlab"):
        return Notice("failed", str(error))
    return Notice("failed", f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))
