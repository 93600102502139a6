"""The heart of a Lab: its setup and history, its latest report, and the work in the background."""

import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

from gradlab import examples, nn
from gradlab.backend import Config
from gradlab.backend.devices import best_device
from gradlab.diagnose.comparer import Drift
from gradlab.diagnose.pipeline import Progress
from gradlab.engines import engine_for
from gradlab.examples import Example
from gradlab.report import Report, Step
from gradlab.ui.chains.assembly import Recipe
from gradlab.ui.chains.layers import renamer
from gradlab.ui.state import worker
from gradlab.ui.state.cursor import Cursor, Place
from gradlab.ui.state.subject import Prepared, Setup, Subject
from gradlab.ui.state.worker import Job

_SECONDS_BETWEEN_REDRAWS = 0.2  # the server drops messages that come in a burst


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
        self.plot: Literal["error", "size", "drift"] = "error"
        self._depth = 0
        self.clear()

    def clear(self) -> None:
        self._start(None, Setup(Config(), Config()))

    def _start(self, subject: Subject | None, setup: Setup) -> None:
        self.cancel()
        self.subject, self.setup = subject, setup  # there is no subject in a saved report
        self.past: list[Setup] = []
        self.future: list[Setup] = []
        self.prepared: Prepared | None = None
        self.reported: Setup | None = None  # the setup that the report is of
        self.cursor: Cursor | None = None
        self.selected: str | None = None  # the cursor's layer, or a row that has no step
        self.previous: dict[Place, Step] = {}
        self.previous_label = ""
        self.overview: dict[tuple[str, str], Report | str] = {}
        self.drift: tuple[Drift, ...] = ()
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
    def report(self) -> Report | None:
        return self.cursor.report if self.cursor else None

    @property
    def is_current(self) -> bool:
        return self.reported == self.setup

    @property
    def training(self) -> bool:
        model = self.subject and self.subject.given.model
        return getattr(model, "training", True) if self.setup.training is None else self.setup.training

    # Opening

    def open(self, subject: Subject, on: Config | str | None, against: Config | str, seed: int) -> None:
        dtype = engine_for(subject.given.model, subject.given.inputs, None, None, seed).dtype.name
        on = Config(best_device(), dtype) if on is None else Config.parse(on, dtype=dtype)
        against = Config.parse(against, device="cpu", dtype="float64")
        recipe = Recipe() if subject.given.inputs is None else subject.recipe
        self._start(subject, Setup(on, against, recipe, seed))
        self.run()

    def open_example(self, name: str) -> None:
        example = examples.load(name)
        self.open(Subject(example, name), example.on, "cpu/float64", 0)

    def open_empty(self) -> None:
        on, against = (Config(it.device, it.dtype) for it in (self.setup.on, self.setup.against))
        if self.subject is None:
            on, against = Config(best_device()), Config("cpu", "float64")
        self._start(Subject(Example(nn.Chain(), None)), Setup(on, against, Recipe()))
        self.run()

    def open_report(self, report: Report) -> None:
        self._start(None, Setup(report.on, report.against, seed=report.seed))
        self._show(report, self.setup)

    def resume(self, subject: Subject | None, setup: Setup) -> None:
        self._start(subject, setup)
        self.run()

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
        old, self.setup = self.setup, setup
        if self.selected is not None:
            self.selected = renamer(old.layers, setup.layers)(self.selected)
        if replace(old, on=replace(old.on, device=setup.on.device, dtype=setup.on.dtype)) != setup:
            self.overview = {}
        self.drift, self.notice = (), None
        self.plot = "error" if self.plot == "drift" else self.plot
        self.run()

    # Background work

    def start(self, label: str, work: Callable[[Job], None]) -> Job:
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

        worker.submit(attend)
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
        subject, setup, last = self.subject, self.setup, self.prepared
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
                    report = prepared.comparer.report(setup.on, setup.against, self.progress_of(job))
                    report.notes += prepared.notes
                    with self.publishing(job):
                        self._show(report, setup)
            except Exception as error:
                with self.publishing(job):
                    self.failure = error

        self.start("Comparing", work)

    def _show(self, report: Report, setup: Setup) -> None:
        old, cursor = self.cursor, Cursor(report)
        if old and self.reported:
            rename = renamer(self.reported.layers, setup.layers)
            self.previous = {
                (name, step.call, step.phase): step
                for step in old.report.steps
                if (name := rename(step.layer)) is not None
            }
            self.previous_label = "before" if old.report.on == report.on else f"before: {old.report.on}"
            if old.step and self.selected is not None:
                cursor.visit(self.selected, old.step.phase, old.step.call)
                cursor.tensor_name, cursor.axes = old.tensor_name, old.axes
        self.cursor, self.reported = cursor, setup
        if self.selected is None and cursor.step:
            self.selected = cursor.step.layer


def failure_notice(error: BaseException) -> Notice:
    """gradlab's own messages say enough. Anything else comes with its traceback."""
    if isinstance(error, ValueError | OSError | MemoryError) or type(error).__module__.startswith("gradlab"):
        return Notice("failed", str(error))
    return Notice("failed", f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))
