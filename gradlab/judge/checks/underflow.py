"""Values that become zero because the type cannot hold them. No layer is wrong: each only rounds."""

from collections.abc import Iterator

from gradlab.backend.dtypes import float32, limits
from gradlab.judge import thresholds
from gradlab.judge.alarm import Alarm, alarm, describe
from gradlab.judge.check_state import CheckState
from gradlab.judge.measure import distances
from gradlab.judge.measure.budget import perturbed_feed
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.replays import PHASES
from gradlab.report.steps import Phase
from gradlab.stats.arrays import number, relative_error, rms
from gradlab.trace.call import LOSS, Outcome

GROUPS: dict[Phase, str] = {"forward": "lost values", "backward": "lost gradients"}
_FIXES: dict[Phase, str] = {
    "forward": "Scale the values up, or keep them in bfloat16 or float32 until a later layer scales them up.",
    "backward": "Use loss scaling: multiply the loss before `backward()`, then divide the gradients.",
}


def check(facts: Measurement, state: CheckState) -> Iterator[Alarm]:
    for phase in PHASES if facts.recorded else ():
        for name, tested in facts.tested(phase).items():
            if state.is_settled(phase):
                break
            # Only a zero can have been lost.
            if name in facts.actual.buffers or not facts.values(phase, name).exponents[0]:
                continue
            least, distance = limits(tested.dtype).smallest_subnormal, distances.total(facts, phase, name)
            if distance is None or not _floor(facts, phase) <= distance.rms < thresholds.NEAR_LEAST * least:
                continue
            if not ((pair := distances.true_total(facts, phase, name)) and pair.squares):
                continue
            lost = pair.flushed_squares / pair.squares
            if lost < thresholds.PARTLY_LOST or _is_zero_anyway(facts, phase, name):
                continue
            if (
                phase == "backward"
                and facts.feed.cotangents
                and not any(map(rms, facts.feed.cotangents.values()))
            ):
                continue  # it was lost before it came here
            if phase == "backward" and _is_stopped(facts, name, pair.rms):
                continue
            if (inherited := distances.inherited(facts, phase, name)) is None:
                continue
            evidence = (
                f"{lost:.0%} of the values in {describe(facts.call, phase, name)} underflowed to zero. "
                f"Their typical magnitude in the reference run is {number(pair.rms)}, and "
                f"{tested.dtype}'s smallest positive number is {number(least)}."
            )
            weight = {"may_be_inherited": True, "group": GROUPS[phase], "tolerance": thresholds.USELESS}
            raised = alarm(facts, phase, "underflow", evidence, _FIXES[phase], name, **weight).but(
                error=lost**0.5
            )
            severe = lost >= thresholds.MOSTLY_LOST and inherited.error_rms < thresholds.DROWNED * pair.rms
            yield raised if severe else raised.but(severity="warning")


def _floor(facts: Measurement, phase: Phase) -> float:
    return thresholds.FLOAT64_NOISE * (facts.sides.tested.config.loss_scale if phase == "backward" else 1)


def _is_stopped(facts: Measurement, name: str, size: float) -> bool:
    """Whether the layer, like a flat tanh, passes on so little gradient that float32 loses it too."""
    feed = facts.reference_feed
    incoming = max(map(rms, feed.cotangents.values()), default=0.0)
    # A mean over a large batch makes the loss's own gradient tiny, so there the size proves nothing.
    if facts.oracle is None or facts.call.layer == LOSS or size >= thresholds.VANISHED * incoming:
        return False
    single = facts.oracle(facts.feed.updated(feed), dtype=float32, lifted=False)
    return name in single.of("backward") and _is_replaced(facts, single, "backward", name)


def _is_zero_anyway(facts: Measurement, phase: Phase, name: str) -> bool:
    """A value that is zero in exact arithmetic is noise in the reference run: a perturbation replaces it."""
    if facts.oracle is None:
        return True
    noisy = perturbed_feed(facts.feed.updated(facts.reference_feed), thresholds.NOISE_PROBE, facts.sides.seed)
    return _is_replaced(facts, facts.oracle(noisy), phase, name)


def _is_replaced(facts: Measurement, outcome: Outcome, phase: Phase, name: str) -> bool:
    value = outcome.of(phase).get(name)
    return value is None or relative_error(value, facts.reference.of(phase)[name]) > thresholds.REPLACED
