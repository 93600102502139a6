"""A sound layer that turns the rounding of its input into an error as large as its result."""

from collections.abc import Iterator

from gradlab.diagnose import distances, symptoms
from gradlab.diagnose.alarm import Alarm, alarm, describe
from gradlab.diagnose.arrays import number
from gradlab.diagnose.tracing import Opening
from gradlab.diagnose.trial import Trial
from gradlab.report.steps import Phase

GROUP = "gain"
_ERROR, _WARNING = 0.5, 0.2  # relative error of the result
_LEAST_GAIN = 32
_FEWEST_ELEMENTS = 4  # one sum may come near zero by chance


def check(trial: Trial, explained: set[Phase]) -> Iterator[Alarm]:
    if "forward" in explained or not trial.recorded:
        return
    for name in trial.call.made:
        if name not in trial.tested("forward") or trial.call.outputs[name].size < _FEWEST_ELEMENTS:
            continue
        pair = distances.inherited(trial, "forward", name)
        if pair is None or pair.error_rms <= _WARNING * pair.rms or trial.taint.reaches("forward", name):
            continue
        change, roundoff = trial.change(trial.shaken, "forward", name), trial.roundoff("forward")
        # A result that is zero in exact arithmetic has no size to compare with.
        if pair.rms <= 1e-4 * change or change < _WARNING / 4 * pair.rms:
            continue
        error, handed = pair.error_rms / pair.rms, max(distances.handed_error(trial, "forward"), roundoff / 2)
        if error < max(_WARNING, _LEAST_GAIN * handed):
            continue
        opening = Opening(trial, "forward")
        trial.ops["forward"] = opening.statistics("forward")
        subtracts = any(
            it.written and it.op.name in symptoms.SUBTRACTING and symptoms.shrinks(it) for it in opening.ops
        )
        dtype = trial.dtype("forward")
        evidence = (
            f"The layer is sound, but {dtype} keeps too few bits of what it is given: "
            f"an error of {handed:.2g} "
            f"becomes {error:.0%} of {describe('forward', name)}, a gain of {number(error / handed)}."
        )
        fix = (
            "Keep this layer's input and weights in a wider type from where they are made, "
            "or remove the input's large offset first."
        )
        cause = "cancellation" if subtracts else "precision_loss"
        raised = alarm(trial, ("forward"), cause, evidence, fix, name, may_be_inherited=True, group=GROUP)  # type: ignore[arg-type]
        yield raised if error >= _ERROR else raised.but(severity="warning")
