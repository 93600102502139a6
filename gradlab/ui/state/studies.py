"""Longer runs on the present model: every dtype at once, training, a precision plan, a reproducer."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gradlab
from gradlab.backend import Config
from gradlab.backend.devices import why_no_gpu
from gradlab.diagnose.comparer import Comparer, Drift
from gradlab.examples import Example
from gradlab.nn.arguments import whole, within
from gradlab.ui.state import sharing
from gradlab.ui.state.session import Notice, Session
from gradlab.ui.state.subject import Setup, options_of
from gradlab.ui.state.toggling import DTYPES, in_dtype
from gradlab.ui.state.worker import Job

MOST_STEPS = 10_000


def _study(session: Session, label: str, work: Callable[[Job, Comparer, Example, Setup], None]) -> None:
    """It waits its turn behind the comparison, which prepares the model."""
    setup = session.setup

    def when_ready(job: Job) -> None:
        prepared = session.prepared
        if not (prepared and prepared.comparer and prepared.example and prepared.serves(setup)):
            raise ValueError("That needs a model that runs.")
        work(job, prepared.comparer, prepared.example, setup)

    for job in session.jobs:
        job.cancelled |= job.label == label
    session.notice = None
    session.start(label, when_ready)


def variant(on: Config, device: str, dtype: str) -> Config:
    return replace(in_dtype(on, dtype), device=on.device if on.device.startswith(device) else device)


def survey(session: Session) -> None:
    """Fill in the overview: the verdict for each device and dtype."""

    def work(job: Job, comparer: Comparer, example: Example, setup: Setup) -> None:
        devices = ["cpu"] if why_no_gpu() else ["cpu", "cuda"]
        cells = [(device, dtype) for device in devices for dtype in DTYPES]
        for done, cell in enumerate(cells):
            job.done, job.total, on = done, len(cells), variant(setup.on, *cell)
            result: Any = session.overview.get(cell)
            if session.is_current and on == setup.on:
                result = session.report
            try:
                result = result or comparer.report(on, setup.against, lambda *_: job.check(), try_fixes=False)
            except Exception as error:
                result = str(error)
            with session.publishing(job):
                session.overview = {**session.overview, cell: result}

    _study(session, "Trying every device and dtype", work)


def train(session: Session, steps: int, optimizer: str, rate: float) -> None:
    within("The number of steps", whole("The number of steps", steps), 1, MOST_STEPS)
    within("The learning rate", rate, 0)

    def work(job: Job, comparer: Comparer, example: Example, setup: Setup) -> None:
        points: list[Drift] = []
        drawn = 0.0
        for point in comparer.drift(setup.on, setup.against, steps, optimizer, rate):
            job.check()
            points.append(point)
            if time.monotonic() - drawn > 0.3 or len(points) == steps:
                with session.publishing(job):
                    job.done, job.total, session.drift = len(points), steps, tuple(points)
                drawn = time.monotonic()

    session.drift, session.plot = (), "drift"
    _study(session, "Training both sides", work)


def _repair(name: str, example: Example, setup: Setup, **options: Any) -> Any:
    options |= options_of(example, setup.seed)
    return getattr(gradlab, name)(
        example.model, example.inputs, on=setup.on, against=setup.against, **options
    )


def plan_precision(session: Session) -> None:
    def work(job: Job, comparer: Comparer, example: Example, setup: Setup) -> None:
        plan = _repair("plan_precision", example, setup, progress=session.progress_of(job))
        with session.publishing(job):
            if plan.ok:
                session.change(replace(setup, on=plan.config))
            text = str(plan).replace(plan.code, "").strip()
            session.notice = Notice("done", text, plan.code) if plan.ok else Notice("failed", text)

    _study(session, "Planning the precision", work)


def shrink(session: Session) -> None:
    finding = session.report and session.report.culprit

    def work(job: Job, comparer: Comparer, example: Example, setup: Setup) -> None:
        reproducer = _repair("shrink", example, setup, finding=finding)
        with session.publishing(job):
            path = sharing.unused("test_repro", ".py")
            reproducer.save(path)
            session.notice = Notice(
                "done", f"Saved {path.resolve()}, a test that fails until this is mended.", str(reproducer)
            )

    _study(session, "Shrinking the failure", work)
