"""The recipe of `gl.check`: one training pass for gradient flow and the loss, and then the leak tests."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gradlab.backend import Config
from gradlab.check.batch import describe
from gradlab.check.dependence import Maps, dependence
from gradlab.check.flow import Flow
from gradlab.check.leaks import Leaks
from gradlab.check.runner import Runner
from gradlab.check.training_pass import TrainingPass
from gradlab.compare.inspector import RUN_LOCK
from gradlab.compare.selection import Accept, Selection
from gradlab.frameworks.modules import walk
from gradlab.replay.engine import engine_for
from gradlab.report import Finding, Report, Step
from gradlab.report.builder import build_report
from gradlab.report.findings import traceback_text
from gradlab.trace.call import Crash


class Checker:
    """The arguments are those of `gl.check`."""

    def __init__(
        self,
        model: Any,
        inputs: Any,
        loss: Any = None,
        target: Any = None,
        causal: bool | None = None,
        attention_mask: Any = None,
        document_ids: Any = None,
        *,
        batch_axis: int | None = None,
        time_axis: int | None = None,
        on: Config | str | None = None,
        seed: int = 0,
        accept: Accept = None,
    ) -> None:
        engine = self._engine = engine_for(model, inputs, loss, target, seed)
        device = (
            Config.parse(on, device=engine.best_device, dtype="float64").device if on else engine.best_device
        )
        engine.require(config := Config(device, "float64"))
        self._selection = Selection(engine.layer_names(), None, None, accept)
        self._batch = describe(engine.task, causal, attention_mask, document_ids, batch_axis, time_axis)
        self._runner = Runner(engine.task, config)
        self._leaks: Leaks | None = None

    def report(self) -> Report:
        with RUN_LOCK, self._engine.guarded({self._runner.config.device}):
            notes: list[str] = []
            step = self._training_pass(notes)
            if stop := _crash(*step.crash) if step.crash else _nonfinite(step):
                why = (
                    "The other checks were skipped, because they need a run that finishes with finite "
                    "results."
                )
                return self._report(step, [stop], ["that the model runs"], notes, why)
            flow, leaks = Flow(step), self._leak_tests(step)
            findings = [*leaks.findings(), *_loss_findings(step), *flow.findings()]
        checked = [*leaks.checked, "gradient flow", *["the loss"] * step.has_loss]
        notes += [*leaks.notes, *flow.notes]
        notes += ["The loss was not checked: pass `loss` and `target`."] * (not step.has_loss)
        if self._runner.normalises_batches:
            notes.append(
                "Batch norm mixes samples in training mode by design, so the leak checks used its "
                "running statistics."
            )
        return self._report(step, findings, checked, notes)

    def dependence(self) -> Maps:
        """What each layer's result depends on. It takes up to 32 more runs."""
        with RUN_LOCK, self._engine.guarded({self._runner.config.device}):
            leaks = self._leaks or self._leak_tests(self._training_pass([]))
            return dependence(leaks)

    def _training_pass(self, notes: list[str]) -> TrainingPass:
        """In float64 and with gradients for the inputs, unless the model cannot take that."""
        runner, task = self._runner, self._runner.task
        first = None
        for dtype in dict.fromkeys(("float64", self._engine.dtype.name)):
            runner.config = replace(runner.config, dtype=dtype)
            step = TrainingPass(runner, self._batch).run()
            # Reentrant checkpointing passes gradients on only if an input needs one, as ours do.
            hides = any(not visit.tracked for visit in step.visits) and step.input_gradients
            if (step.crash or hides) and not task.tracked_inputs:
                step = TrainingPass(runner, self._batch, tracks_inputs=False).run()
                runner.task = task.with_inputs({}, refusal="as given")
            if not step.crash:
                if first and first.crash:
                    why = Crash("forward", first.crash[0]).summary
                    notes.append(
                        f"The model cannot run in float64 ({why}). In {dtype}, a slight leak can be missed."
                    )
                return step
            first = first or step
        return step

    def _leak_tests(self, step: TrainingPass) -> Leaks:
        batch, self._runner.evaluates = self._batch, step.draws
        is_guess = batch.time_axis is None
        if is_guess and batch.batch_axis is not None and batch.data.ndim > 1:
            has_positions = (
                batch.data.ndim > 2
                or batch.data.dtype.kind in "iu"
                or bool(batch.causal)
                or batch.real is not None
                or batch.documents is not None
            )
            given = batch.real if batch.real is not None else batch.documents
            channels_first = (
                given.ndim == 3 and given.shape[1] == 1 if given is not None else step.convolves_input
            )
            if batch.data.ndim == 3 and batch.batch_axis == 0 and channels_first:
                batch.time_axis = 2
            elif has_positions:
                batch.time_axis = int(batch.batch_axis == 0)
        self._leaks = Leaks(self._runner, batch)
        # With as many channels as positions, the input may have been transposed for the convolution.
        if (
            is_guess
            and batch.causal
            and batch.time_axis == 2
            and batch.data.shape[1] == batch.data.shape[2] > 1
        ):
            batch.time_axis = 1
            batch.time_axis = 1 if self._leaks.is_causal() else 2
        return self._leaks

    def _report(
        self,
        step: TrainingPass,
        findings: list[Finding],
        checked: list[str],
        notes: list[str],
        *unexamined: str,
    ) -> Report:
        engine, config = self._engine, self._runner.config
        findings = [self._selection.mark(finding) for finding in findings]
        notes += [
            f"The accepted {finding.cause} in `{finding.layer}` hides any later leak of that kind."
            for finding in findings
            if finding.accepted and finding.cause.endswith("_leak")
        ]
        return build_report(
            engine.kind,
            config,
            config,
            _steps(step, findings),
            findings,
            unexamined,
            seed=self._runner.task.seed,
            notes=notes,
            environment=engine.environment(config),
            checked=checked,
        )


def _crash(error: Exception, visit: Any, in_backward: bool) -> Finding:
    layer, call = visit.key if visit and not in_backward else ("", 0)
    evidence = f"It raised {Crash('forward', error).summary.rstrip('.')}."
    text = traceback_text(error)
    phase: Any = "backward" if in_backward else "forward"
    return Finding(layer, phase, "error", "crash", evidence, "See the traceback.", call, traceback=text)


def _nonfinite(step: TrainingPass) -> Finding | None:
    """NaN hides what every other test looks for."""
    fix = "Check the inputs, and run `gl.compare`, which names the op. Then check again."
    last = step.outputs.get(step.visits[-1].key)
    if last and (last.tested.nans or (last.tested.infs and step.has_loss and not last.shape)):
        spoiled = (key for key, stats in step.outputs.items() if stats.tested.nans)
        (layer, call), words = (
            next(spoiled, step.visits[-1].key),
            "Its output contains NaN or Inf, even in float64.",
        )
        return Finding(layer, "forward", "error", "singularity", words, fix, call)
    for name, stats in step.gradients.items():
        if stats.tested.nans or stats.tested.infs:
            words = (
                f"The gradient of `{name}` contains NaN or Inf, even in float64. It is the first such "
                "gradient in the backward pass."
            )
            return Finding(name.rpartition(".")[0], "backward", "error", "singularity", words, fix)
    return None


def _loss_findings(step: TrainingPass) -> Iterator[Finding]:
    """The first of each cause. Outside a loss, a subtraction may broadcast on purpose."""
    seen = set()
    for finding in sorted(step.findings, key=lambda finding: finding.severity):
        if finding.cause not in seen and (step.has_loss or finding.cause != "broadcast"):
            seen.add(finding.cause)
            yield finding


def _steps(step: TrainingPass, findings: list[Finding]) -> list[Step]:
    dtype, blamed = step.runner.config.dtype, {(f.layer, f.call, f.phase) for f in findings}
    weights: dict[str, list[Any]] = {}
    for name, stats in step.gradients.items():
        weights.setdefault(name.rpartition(".")[0], []).append(stats)
    forward, backward = [], []
    for visit in step.visits:
        output, incoming = step.outputs.get(visit.key), step.incoming.get(visit.key)
        forward.append(
            Step(visit.layer, "forward", visit.kind, visit.index, dtype, (output,) if output else ())
        )
        tensors = (*filter(None, [incoming]), *(weights.get(visit.layer, ()) if not visit.index else ()))
        if tensors:
            backward.append(Step(visit.layer, "backward", visit.kind, visit.index, dtype, tensors))
    steps = forward + backward[::-1]
    task = step.runner.task
    kinds = {name: task.framework.kind(module) for name, module in walk(task.model)}
    for layer, call, phase in sorted(blamed - {(s.layer, s.call, s.phase) for s in steps}):
        steps.insert(
            len(forward) if phase == "forward" else len(steps), Step(layer, phase, kinds.get(layer, ""), call)
        )
    return steps
