"""Run `gl.check` once, on the first batch."""

from dataclasses import replace

from gradlab.frameworks.protocols import Tensor
from gradlab.report import Finding
from gradlab.watch.checks.base import Check, Context
from gradlab.watch.records import Pass, Step
from gradlab.watch.rerun import Reruns
from gradlab.watch.tape import Call

_AXIS = "If your input is meant to be (time, batch, ...), run `gl.check` with `batch_axis=1` instead."


class FirstBatch(Check):
    subject = "leaks and missing gradients on the first batch"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.is_done = not self.options.check
        self._has_run = False
        # One batch need not use every layer. So these are findings only if some weights never get a gradient.
        self._doubts: list[Finding] = []
        self._unused: list[Tensor] = []

    def before_step(self, step: Step) -> None:
        if not self._has_run and step.latest and step.latest.calls:
            self._run(step.latest)
            weights = [w for module in step.latest.modules for w in self.models.parts(module).weights]
            self._unused = [weight for weight in weights if weight.requires_grad] * bool(self._doubts)
        if reached := [weight for weight in self._unused if weight.grad is not None]:
            sizes = self.framework.squares([weight.grad for weight in reached]).each()
            used = {id(weight) for weight, size in zip(reached, sizes, strict=True) if size}
            self._unused = [weight for weight in self._unused if id(weight) not in used]

    def finish(self, first_call: Call | None) -> None:
        if first_call and not self._has_run:
            self._run(Pass(first_call.step, first_call.site, cotangents={first_call: {}}))
        for finding in self._doubts if self._unused else ():
            self.log.add(finding, 0)
        self._doubts = []

    def close(self) -> None:
        self._unused = []

    def _run(self, backward: Pass) -> None:
        self._has_run = True
        if self.models.step_with_peers:
            return self.log.note_blind_spot(
                "gl.check was not run on the first batch, since the model is sharded."
            )
        report = next(iter(Reruns(self.framework, self.models, backward, []))).check()
        report.findings = [
            replace(finding, fix=f"{finding.fix} {_AXIS}") if finding.cause == "batch_leak" else finding
            for finding in report.findings
        ]
        errors = [finding for finding in report.findings if finding.severity == "error"]
        if report.unexamined:
            if errors and errors[0].cause == "crash":  # a NaN has its own alarm
                self.log.note_blind_spot(f"gl.check could not run a copy of the model. {errors[0].evidence}")
            return None
        # With no backward pass, nobody needs gradients.
        is_trained = backward.source is not None or any(backward.cotangents.values())
        others = [finding for finding in report.findings if finding.cause != "no_gradient" or is_trained]
        self.log.check = replace(report, findings=others)
        self._doubts = [finding for finding in errors if finding.cause == "no_gradient"]
        for finding in errors:
            if finding not in self._doubts and not self.log.has(finding.cause):
                self.log.add(finding)
        return None
