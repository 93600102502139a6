"""Float32 products that the GPU runs with float16's precision."""

from collections.abc import Iterator

from gradlab.diagnose.alarm import Alarm, alarm
from gradlab.diagnose.trial import Trial
from gradlab.report.findings import Remedy
from gradlab.report.steps import Phase


def check(trial: Trial, explained: set[Phase]) -> Iterator[Alarm]:
    if trial.recorded and trial.tf32_errors:
        phase, error = next(iter(trial.tf32_errors.items()))
        evidence = (
            "Its products run in TF32, which keeps 11 of float32's 24 bits: "
            f"the result moves by {error:.2g} of its size."
        )
        fix = (
            "If the low bits matter, switch TF32 off, as Config(tf32=False) does: tried, "
            "and that is the difference."
        )
        raised = alarm(trial, phase, "tf32", evidence, fix, numeric=False, group="TF32")
        yield raised.but(severity="warning", remedies=(Remedy("tf32", "off", True),))
