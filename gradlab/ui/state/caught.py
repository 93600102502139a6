"""A training step that a watch caught: opening it, and what to show when it has been run again."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradlab.frameworks import framework_for
from gradlab.frameworks.modules import walk
from gradlab.report import Report, text
from gradlab.report.report import load
from gradlab.trace.call import LOSS
from gradlab.watch import TrainingFault
from gradlab.watch.saved_step import SavedStep


@dataclass(frozen=True)
class Caught:
    report: Report  # the watch's own, with its layers named as in the module that is run again
    random_state: Any
    has_loss: bool  # a file holds no code

    @property
    def label(self) -> str:
        return f"Training step {self.report.environment.get('step', '')}".strip()

    def after_a_change(self, report: Report) -> Report:
        """A comparison cannot see a spike, or bad data in a loss that it lacks.

        So no setting clears those.
        """
        kept = [f for f in self.report.findings if f.phase == "update" or f.cause == "invalid_data"]
        places = {(finding.layer, finding.phase) for finding in kept}
        others = [f for f in report.findings if (f.layer, f.phase) not in places]
        notes = ["The loss is not in the file, so it was not run."] * (not self.has_loss)
        return replace(report, findings=[*kept, *others], notes=[*notes, *report.notes])

    def beside(self, rerun: Report) -> Report:
        """The watch saw what really happened, so its findings stand."""
        seen, again = (
            {(f.layer, f.phase) for f in report.findings if f.severity == "error" and f.phase != "update"}
            for report in (self.report, rerun)
        )
        if seen == again:
            return replace(self.report, steps=rerun.steps, inspector=rerun.inspector)
        reasons = ["The loss is not in the file: pass `loss=` to run it too."] * (not self.has_loss)
        reasons += ["The file has no random state, so dropout draws other masks."] * (not self.random_state)
        outcome = text.headline(rerun, rerun.culprit) if rerun.culprit else "no fault."
        note = f"That is what the watch saw. When the step is run again here, the result differs: {outcome}"
        return replace(self.report, notes=[" ".join([note, *reasons]), *self.report.notes])


def names_a_file(inputs: Any) -> bool:
    """A model may take text, but no text looks like this."""
    is_name = isinstance(inputs, str) and re.search(r"\.\w+$|gradlab-", inputs) and "\n" not in inputs
    return bool(is_name) or isinstance(inputs, os.PathLike)


def from_fault(fault: TrainingFault, loss: Any) -> tuple[dict[str, Any], Caught] | None:
    """`compare`'s arguments. None if the fault has only a report."""
    if fault.report is None:
        raise ValueError(
            f"This process has no report of that fault. Open the file that rank {fault.rank} saved."
        )
    return fault._step and _opened(*fault._step, fault.report, loss)


def from_file(model: Any, name: str | os.PathLike[str], loss: Any) -> tuple[dict[str, Any], Caught]:
    path = Path(name).expanduser()
    if not path.is_file():
        others = sorted(other.name for other in path.parent.glob("*.gradlab"))[:5]
        hint = f" That folder has {', '.join(others)}." if others else ""
        raise FileNotFoundError(
            f"Cannot open {path}: there is no such file in {path.resolve().parent}.{hint}"
        )
    report = load(path.with_suffix(".gradlab") if path.suffix == ".npz" else path)
    if not (saved := path.with_suffix(".npz")).is_file():
        raise ValueError(
            f"{path} cannot be run again: the batch that gl.watch saves with a step, {saved.name}, is not "
            f"beside it. Open the report alone, with gl.Lab({str(name)!r})."
        )
    step, framework = SavedStep.load(saved), framework_for(model)
    if not isinstance(model, framework.module_type):
        raise TypeError("A saved step needs the module that was trained, as in gl.Lab(model, path).")
    modules = dict(walk(framework.innermost(model)))
    # In a run with several models, a layer's name begins with its model's.
    names = [name for name in (step.layer, step.layer.partition(".")[2]) if name in modules]
    if not names:
        raise ValueError(f"The step is of another model: this one has no layer `{step.layer}`.")
    return _opened(modules[names[0]], step, report, loss)


def _opened(module: Any, step: SavedStep, report: Report, loss: Any) -> tuple[dict[str, Any], Caught]:
    prefix = f"{step.layer}." if step.layer else ""

    def renamed(item: Any) -> Any:
        return replace(item, layer="" if item.layer == step.layer else item.layer.removeprefix(prefix))

    if not step.outline["state"]["dict"]:  # no weights were saved, which would show a model that does not fit
        inside = {
            s.layer.removeprefix(prefix) for s in report.steps if s.layer.startswith(prefix) and s.output
        }
        if missing := sorted(inside - {LOSS, *dict(walk(module))}):
            raise ValueError(f"The step is of another model: this one has no layer `{missing[0]}`.")
    arguments = step.arguments(module, loss)
    report = replace(
        report, steps=list(map(renamed, report.steps)), findings=list(map(renamed, report.findings))
    )
    return arguments, Caught(report, step.random_state(), bool(loss or step.loss))
