"""A gradient that was wrong in the real run, though the layer gets it right when it runs alone."""

from collections.abc import Iterator

from gradlab.backend.dtypes import limits
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.checks.repeat import difference
from gradlab.judge.measure.measurement import Measurement
from gradlab.kernels.layout import differing
from gradlab.report.text import off
from gradlab.stats.arrays import compare_arrays, relative, relative_error

_TIMES_WORSE = 4  # than the replay. Sums in another order are about as far from the exact value
_FIX = (
    "Save what backward needs separately for each call, with `ctx.save_for_backward` instead of a shared "
    "workspace, an attribute or a buffer. Copy any tensor that later code overwrites."
)


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    call = facts.call
    if any(child.drift > thresholds.DRIFT for child in call.children.values()):
        state.unjudged.setdefault(
            "backward", "the backward pass recomputed the child layers on different inputs"
        )
    if not facts.recorded or state.is_settled("backward") or "backward" in state.unjudged or state.varies:
        return
    if not (facts.needs_replay or facts.sketch_gaps) or facts.replayed.crash:
        return
    if (found := _largest_change(facts)) is None:
        return
    name, error = found
    evidence = (
        f"In the model's backward pass, {describe(facts.call, 'backward', name)} is {off(error)}. The layer "
        "gives a different result when it is run alone on the same inputs, so a value that its "
        "backward pass reads was changed after its forward pass."
    )
    # The library's own rules keep no state, and a parent adds up what its children return.
    victim = not facts.op_summary.own_rules and not call.is_hook
    raised = alarm(
        facts, "backward", "wrong_backward", evidence, _FIX, name, numeric=False, may_be_inherited=victim
    )
    yield raised.but(error=error)


def _largest_change(facts: Measurement) -> tuple[str, float] | None:
    """A gradient that differs between the real run and a replay, and by how much."""
    real, alone = facts.tested("backward"), facts.replayed.grads
    if facts.needs_replay and (found := difference(facts, "backward", real, alone)):
        return found[0], relative_error(real[found[0]], alone[found[0]])
    # A rule of the user's runs the same kernels on the same values, so even a change within the limit shows.
    pairs = {name: (real[name], alone[name]) for name in real if name in alone and facts.op_summary.own_rules}
    for name in differing(pairs) if not facts.call.children else ():
        score, exact = facts.score("backward", name), facts.counterpart(facts.exact, "backward", name)
        if score and exact is not None and alone[name].shape == exact.shape:
            usual = compare_arrays(alone[name], exact).error_rms
            if score.pair.error_rms > max(score.budget, _TIMES_WORSE * usual):
                return name, relative_error(*pairs[name])
    limit = thresholds.LIMIT * (facts.roundoff("backward") + facts.summing("backward"))
    for name, gap in facts.sketch_gaps.items():
        if gap.disagreements or gap.error_rms > limit * gap.rms + limits(real[name].dtype).smallest_normal:
            return name, relative(gap)
    return None
