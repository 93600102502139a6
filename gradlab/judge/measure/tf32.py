"""Whether a float32 layer's products ran in TF32, which sets its budget."""

import math
from collections.abc import Iterable, Iterator

from gradlab.backend.dtypes import float32
from gradlab.backend.tf32 import TF32_ROUNDOFF
from gradlab.judge import thresholds
from gradlab.judge.measure.replays import PHASES, Replays
from gradlab.report.steps import Phase
from gradlab.stats.arrays import relative, relative_error


def errors_of(facts: Replays) -> dict[Phase, float]:
    """How much the results change when TF32 is switched off, if the layer uses it."""
    call, config, proved = facts.call, facts.sides.tested.config, facts.sides.in_tf32
    products = call.compiled or any(op.is_product and float32 in op.dtypes for op in facts.op_summary.ops)
    if config.device == "cpu" or config.tf32 is False or facts.dtype("backward") != float32 or not products:
        return {}
    own = list(_own_errors(facts)) if facts.oracle and facts.oracle.precise else []
    if own and all(error <= thresholds.LEAST_TF32 * TF32_ROUNDOFF / 2 for _, error in own):
        return {}
    # A builtin layer's kernel follows from its shapes. One proof then serves all that are like it.
    form = (
        call.kind,
        *((argument.shape, argument.strides) for argument in (facts.feed.arguments | call.outputs).values()),
    )
    if call.builtin and form in proved and (errors := _like_tf32(own)):
        return errors
    errors = _like_tf32(_changes_without_it(facts))
    if errors and call.builtin:
        proved.add(form)
    return errors


def _own_errors(facts: Replays) -> Iterator[tuple[Phase, float]]:
    """Inf for a tensor that has no exact value."""
    for phase in PHASES:
        for name in facts.tested(phase):
            judged = facts.counterpart(facts.exact, phase, name) is not None
            yield phase, relative(facts.examined(phase, name).pair) if judged else math.inf


def _changes_without_it(facts: Replays) -> Iterator[tuple[Phase, float]]:
    strict = facts.rerun(tf32=False)
    for phase in PHASES:
        for name, array in facts.tested(phase).items():
            if name in strict.of(phase):
                yield phase, relative_error(array, strict.of(phase)[name])


def _like_tf32(errors: Iterable[tuple[Phase, float]]) -> dict[Phase, float]:
    """Each phase's largest error of a size that TF32 makes."""
    found: dict[Phase, float] = {}
    for phase, error in errors:
        # Gradients that are zero in exact arithmetic differ by any amount; they say nothing of TF32.
        if thresholds.LEAST_TF32 < error / TF32_ROUNDOFF < thresholds.MOST_TF32:
            found[phase] = max(error, found.get(phase, 0.0))
    return found
