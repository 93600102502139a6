"""Judge the ends of a run. The layers' findings must explain any difference there that rounding does not."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from gradlab.backend.devices import is_array, namespace
from gradlab.backend.dtypes import is_float, limits
from gradlab.backend.seeds import private_generator
from gradlab.capture.policy import Window
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm
from gradlab.judge.measure.ends import Ends
from gradlab.judge.measure.sides import Sides
from gradlab.report import Finding, Step
from gradlab.report.findings import Cause, Severity
from gradlab.report.steps import Phase
from gradlab.report.text import off, percent
from gradlab.stats.arrays import compare_arrays, noise, relative, total_of, wide
from gradlab.trace.call import Op

_LEAST_NOISE = 2.0**-18  # float32 sums and library ops are off by many roundings
_NOISE_MARGIN = 4  # times the largest effect of that noise
_NOISE_DRAWS = 3  # each is tried both ways, so that one of them flips any ReLU that rounding flipped


def unexamined(sides: Sides) -> Iterator[str]:
    """Why the ends could not be compared. A crash has a finding of its own."""
    if sides.crashes:
        return
    ends, tested = sides.ends, sides.tested
    if ends.broken_reference:
        fix = "Compare against a wider dtype, such as float64."
        if sides.separate_models and sides.against.dtype == "float64":
            fix = "Run gl.compare on the reference_model alone to find the layer that produces them."
        yield (
            f"The reference run on {sides.against} is itself broken: {ends.broken_reference} contains "
            f"NaN or Inf there, but is finite in the tested run. {fix}"
        )
    if not tested.outputs:
        yield "The model returned no tensor that gradlab can examine."
    for call in tested.calls:
        if call.layer == "" and "forward" in call.unseen:
            yield f"The model's {call.unseen['forward']}, which cannot be examined."
    if any(call.summary.hidden_draws for call in tested.calls):
        yield "A fused op draws random numbers that the reference run cannot repeat. Compare in eval mode."


def without_gradient(sides: Sides) -> Iterator[Alarm]:
    """Layers that ran with trainable weights, and that backward never reached. They have no backward step."""
    run = sides.tested
    leaves = {call.layer: call for call in reversed(run.calls) if not call.children}
    missed = [name for name in run.weights if name not in run.gradients and name.rpartition(".")[0] in leaves]
    if missed and not sides.crashes and not set(missed) & set(sides.ends.unmatched):
        call = min((leaves[name.rpartition(".")[0]] for name in missed), key=lambda call: call.ended)
        evidence = (
            f"{len(missed)} of {len(run.weights)} trainable parameters get no gradient, although their "
            "layers run. This is the first such layer. Their backward passes could not be checked."
        )
        fix = (
            "Look for `detach`, `no_grad` or an unused result after it. If this is intended, set "
            "`requires_grad=False`."
        )
        finding = Finding(call.layer, "backward", "warning", "no_gradient", evidence, fix, call.index)
        yield Alarm(finding, -1, may_be_inherited=True)


def notes(ends: Ends) -> Iterator[str]:
    """Notes on integer outputs, for a model that has no floating-point output."""
    for name, share in ends.integers.items():
        if share and not ends.outputs:
            yield f"{percent(share)} of the integers in `{name}` differ from the reference's."


@dataclass(frozen=True)
class Rounding:
    """The rounding of the lowest-precision dtype in a run."""

    roundoff: float
    subnormal: float


def unexplained(sides: Sides, steps: list[Step], rounding: Rounding, seed: int) -> Alarm | None:
    """For a run in which no layer is at fault, though some of what it did was not examined layer by layer."""
    ends = sides.ends
    suspects = {
        end: error for end, error in ends.errors.items() if error > thresholds.LIMIT * rounding.roundoff
    }
    structure, size = ends.structure, max(2 * rounding.roundoff, _LEAST_NOISE)
    for draw, sign in ((draw, sign) for draw in range(_NOISE_DRAWS) for sign in (1, -1)):
        if not (suspects or structure):
            return None
        listener = partial(_add_noise, sign * size, sign * rounding.subnormal, private_generator(seed + draw))
        if (run := sides.reference.record(Window(set(), sides.reference.scale), listener)).crash:
            continue
        noisy = sides.ends_of(run)
        structure = None if noisy.structure else structure
        moved = {end: error for end, error in noisy.errors.items() if math.isfinite(error)}
        # Integers differ only at ties, so one more is no multiple of those that noise changed.
        suspects = {
            end: error for end, error in suspects.items() if error > _NOISE_MARGIN * moved.get(end, 0)
        }
    if structure:
        return _at_first_leap(steps, "forward", f"The model's {structure}.", None, sides)
    if not suspects:
        return None
    end, error = next(iter(suspects.items()))
    if end == "the parameter gradients":
        missing = ", which has a gradient in one run only" * (ends.worst_gradient in ends.unmatched)
        evidence = (
            f"The parameter gradients are {off(error)}. The largest difference is in "
            f"`{ends.worst_gradient}`{missing}."
        )
        return _at_first_leap(steps, "backward", evidence, error, sides)
    how = (
        f"differs in {percent(error)} of its elements"
        if end.strip("`") in ends.integers
        else f"is {off(error)}"
    )
    return _at_first_leap(
        steps, "forward", f"Compared with the reference, the model's {end} {how}.", error, sides
    )


def _add_noise(size: float, floor: float, generator: np.random.Generator, op: Op) -> None:
    for array in () if op.view or op.random or op.only_copies else op.results:
        if is_float(array.dtype) and array.size and array.flags.c_contiguous | array.flags.f_contiguous:
            xp, values = namespace(array), wide(array)
            step = xp.where(
                xp.isfinite(values) & (abs(values) != 1), size * values + floor * xp.sign(values), 0
            )
            array[...] = (values + step * noise(values, generator)).astype(array.dtype)


def _at_first_leap(
    steps: list[Step], phase: Phase, evidence: str, error: float | None, sides: Sides
) -> Alarm:
    """An error at the first layer whose result shows a large share of the difference."""
    least = min(error or 1.0, 1.0) / 4
    own = [step for step in steps if step.phase == phase]
    leaps = (step for step in own if any((tensor.total or 0) > least for tensor in step.tensors))
    step = next(leaps, None) or next((step for step in own if step.unjudged), None)
    layer, index = (step.layer, step.call) if step else ("", 0)
    evidence += " Rounding cannot explain that, and neither does any layer that could be judged."
    if step:
        evidence += " The difference first appears in this layer" + (
            f", which was not judged because {step.unjudged}." if step.unjudged else "."
        )
    fix = (
        "Compare the two models' code and settings up to this layer, and the order of their layers."
        if sides.separate_models
        else "Look for code here that depends on the dtype, the device, or state outside the layer."
    )
    cause: Cause = "mismatch" if phase == "forward" else "unknown"
    call = sides.tested.find((layer, index))
    return Alarm(
        Finding(layer, phase, "error", cause, evidence, fix, index, error=error), call.ended if call else 0
    )


def long_sums(sides: Sides) -> Iterator[Alarm]:
    """A weight that many calls use gets the sum of their gradients, which autograd adds up in the
    weight's dtype.
    """
    run, terms = sides.tested, defaultdict(list)
    for call in run.calls:
        for name, weight in call.weights.items():
            if call.gradients.get(name) is not None:
                terms[weight].append((call, call.gradients[name]))
    for weight, found in terms.items():
        final, parts = run.gradients.get(weight, []), [part for _, part in found]
        hooked = any(call.layer == weight for call in run.hook_calls)
        if (
            len(parts) < thresholds.MANY_TERMS
            or len(final) != 1
            or hooked
            or not all(map(is_array, final + parts))
        ):
            continue
        pair = compare_arrays(final[0], total_of(parts))
        harm = pair.error_rms * math.sqrt(final[0].size) / (sides.ends.gradient_norm or math.inf)
        rounding = limits(final[0].dtype).roundoff * pair.rms
        if pair.error_rms > thresholds.LIMIT * rounding and harm > thresholds.HARMLESS_GRADIENT:
            error, call = relative(pair), found[0][0]
            evidence = (
                f"Each call's gradient for `{weight}` is correct, but autograd adds up {len(parts):,} "
                "of them in "
                f"{final[0].dtype}, and the sum is {off(error)}."
            )
            fix = "Keep this layer's weights in float32."
            severity: Severity = "error" if error >= thresholds.LARGE_SHARE else "warning"
            finding = Finding(
                call.layer, "backward", severity, "accumulation", evidence, fix, call.index, error=error
            )
            yield Alarm(finding, call.ended, may_be_inherited=True)


def headline_output(ends: Ends, sides: Sides) -> float | None:
    """The error of the worst output. A scalar, such as a loss, counts only if there is no other."""
    larger = [error for name, error in ends.outputs.items() if sides.tested.outputs[name].size > 1]
    return max(larger or ends.outputs.values(), default=None)
