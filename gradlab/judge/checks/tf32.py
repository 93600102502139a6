"""Float32 products that the GPU runs with float16's precision."""

from collections.abc import Iterator

from gradlab.judge.alarm import Alarm, warning
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure.measurement import Measurement
from gradlab.report.findings import Remedy


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    if facts.recorded and facts.tf32_errors:
        phase, error = next(iter(facts.tf32_errors.items()))
        evidence = (
            "Its products run in TF32, which keeps 11 of float32's 24 bits: "
            f"the result moves by {error:.2g} of its size."
        )
        fix = "If the low bits matter, switch TF32 off with Config(tf32=False). That removes this difference."
        raised = warning(facts, phase, "tf32", evidence, fix, numeric=False, group="TF32")
        yield raised.but(remedies=(Remedy("tf32", "off", True),))
