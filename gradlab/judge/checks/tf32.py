"""Float32 products that the GPU runs with float16's precision."""

from collections.abc import Iterator

from gradlab.judge.alarm import Alarm, warning
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.report.findings import Remedy
from gradlab.report.text import percent


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    if facts.recorded and facts.tf32_errors:
        phase, error = next(iter(facts.tf32_errors.items()))
        evidence = (
            "This layer's matrix products run in TF32, which keeps 11 of float32's 24 significant bits. "
            f"That changes the result by {percent(error)}."
        )
        fix = (
            "If you need full float32 precision, switch TF32 off with Config(tf32=False). That removes "
            "this difference."
        )
        raised = warning(facts, phase, "tf32", evidence, fix, numeric=False, group="TF32")
        yield raised.but(remedies=(Remedy("tf32", "off", True),))
