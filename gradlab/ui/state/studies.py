"""Longer runs on the present model: every dtype at once, training, a precision plan, a reproducer."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gradlab.backend import Config
from gradlab.backend.devices import why_no_gpu
from gradlab.compare.comparer import Comparer, Drift
from gradlab.compare.request import Request
from gradlab.nn.arguments import whole, within
from gradlab.repair.plan import plan_for
from gradlab.repair.shrinker import reproducer_for
from gradlab.report import Finding, Report
from gradlab.ui.state import sharing, worker
from gradlab.ui.state.checking import merged
from gradlab.ui.state.document import Planning, Training
from gradlab.ui.state.session import Notice, Session
from gradlab.ui.state.subject import Setup
from gradlab.ui.state.toggling import DTYPES, in_dtype
from gradlab.ui.state.worker import Job
from gradlab.watch.update_check import UpdateCheck

MOST_STEPS = 10_000
SURVEYING, TRAINING = "Trying every device and dtype", "Training"
_JUDGED_EVERY = 100  # steps, as in gl.watch


def _study(session: Session, label: str, work: Callable[[Job, Comparer, Setup], None]) -> None:
    """It waits its turn behind the comparison, which prepares the model."""
    setup = session.setup

    def when_ready(job: Job) -> None:
        prepared = session.prepared
        if not (prepared and prepared.comparer and prepared.serves(setup)):
            raise ValueError("That needs a model that runs.")
        work(job, prepared.comparer, setup)

    for job in session.jobs:
        job.cancelled |= job.label == label
    session.notice = None
    session.start(label, when_ready)


def variant(on: Config, device: str, dtype: str) -> Config:
    return replace(in_dtype(on, dtype), device=on.device if on.device.startswith(device) else device)


def survey(session: Session) -> None:
    """Fill in the overview: the verdict for each device and dtype."""

    def work(job: Job, comparer: Comparer, setup: Setup) -> None:
        devices = ["cpu"] if why_no_gpu() else ["cpu", "cuda"]
        cells = [(device, dtype) for device in devices for dtype in DTYPES]
        for done, cell in enumerate(cells):
            job.done, job.total, on = done, len(cells), variant(setup.on, *cell)
            result: Any = session.overview.get(cell)
            if session.is_current and on == setup.on:
                result = session.report
            try:
                if not result:
                    result = comparer.report(on, setup.against, lambda *_: job.check(), try_fixes=False)
                    result = merged(
                        session.subject.as_shown(result) if session.subject else result, session.current_check
                    )
            except Exception as error:
                result = str(error)
            with session.publishing(job):
                session.overview = {**session.overview, cell: result}

    _study(session, SURVEYING, work)


def _last_output(report: Report) -> Any:
    return next((step.output for step in reversed(report.steps) if step.output), None)


def train(session: Session, steps: int, optimizer: str, rate: float) -> None:
    within("The number of steps", whole("The number of steps", steps), 1, MOST_STEPS)
    within("The learning rate", rate, 0)
    subject, recipe = session.subject, session.setup.recipe
    if subject and subject.caught and not subject.caught.has_loss:
        raise ValueError(
            "The step's file holds no loss to train on. Open it as gl.Lab(model, path, loss=...)."
        )
    if (
        recipe
        and recipe.loss == "none"
        and session.report
        and (result := _last_output(session.report))
        and result.shape
    ):
        raise ValueError("Training needs a loss. Choose one under Setup.")

    def work(job: Job, comparer: Comparer, setup: Setup) -> None:
        points: list[Drift] = []
        findings: dict[tuple[str, str], Finding] = {}
        drawn = 0.0

        def judge(framework: Any, stepper: Any, weights: dict[str, Any]) -> None:
            gradients = [weight.grad for weight in weights.values() if weight.grad is not None]
            # The optimizer is not to blame for gradients that are NaN already.
            if len(points) % _JUDGED_EVERY == 0 and math.isfinite(sum(framework.squares(gradients).each())):
                check = UpdateCheck(
                    framework, stepper, {id(weight): name for name, weight in weights.items()}
                )
                for finding in check.findings():
                    findings.setdefault((finding.cause, finding.fix), finding)

        for point in comparer.drift(setup.on, setup.against, steps, optimizer, rate, judge):
            job.check()
            worker.run_brief_work()
            points.append(point)
            if time.monotonic() - drawn > 0.3 or len(points) == steps:
                with session.publishing(job):
                    job.done, job.total = len(points), steps
                    session.document.trained = Training(setup, steps, tuple(points), tuple(findings.values()))
                drawn = time.monotonic()

    session.document.trained, session.plot = Training(session.setup, steps), "drift"
    _study(session, TRAINING, work)


def _request(session: Session) -> Request:
    assert session.prepared and session.prepared.request
    return session.prepared.request


def plan_precision(session: Session, tolerance: float | None = None) -> None:
    # Another tolerance starts from where the last plan did, or a looser one could never drop a layer.
    earlier = session.document.current_plan if tolerance is not None else None

    def work(job: Job, comparer: Comparer, setup: Setup) -> None:
        setup = earlier.setup if earlier else setup
        plan = plan_for([_request(session)], setup.on, setup.against, session.progress_of(job), tolerance)
        with session.publishing(job):
            if plan.tradeoff:
                session.document.planned = Planning(setup, plan)
            if plan.ok and plan.float_layers:
                session.notice = Notice("done", "Leave these layers in float:", str(plan))
            elif plan.ok:
                session.change(replace(setup, on=plan.config))
                session.notice = Notice("done", "The tested side now follows this plan:", str(plan))
            elif plan.not_run:
                session.notice = Notice("failed", "The model could not be run in a wider dtype.", str(plan))
            elif plan.report.ok:
                session.notice = Notice("failed", "No precision plan meets this tolerance.", str(plan))
            else:
                session.notice = Notice("failed", "No precision plan fixes this model.", str(plan))
            if plan.tradeoff:
                session.choose_plot("plan")

    _study(session, "Planning the precision", work)


def shrink(session: Session) -> None:
    finding = session.report.culprit if session.report else None

    def work(job: Job, comparer: Comparer, setup: Setup) -> None:
        reproducer = reproducer_for(
            _request(session), setup.on, setup.against, session.progress_of(job), finding
        )
        with session.publishing(job):
            path = reproducer.save(sharing.unused("test_repro", ".py", ".npz"), quiet=True).resolve()
            text = f"Saved {path}. Run it with pytest: it fails until the layer is fixed."
            if "fill_in(" in path.read_text("utf-8"):
                text = f"Saved {path}. Part of it could not be written: see its call of `fill_in`."
            session.notice = Notice("done", text, f"{reproducer}\n\n{reproducer.saved}")

    _study(session, "Finding the smallest failing input", work)
