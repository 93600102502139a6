"""Gradients that become zero because the type cannot hold them. No layer errs: each only rounds."""

from collections.abc import Iterator

from gradlab.backend.dtypes import limits
from gradlab.diagnose.alarm import Alarm, alarm, describe
from gradlab.diagnose.arrays import compare_arrays, number, relative_error
from gradlab.diagnose.budget import shaken_feed
from gradlab.diagnose.trial import Trial
from gradlab.trace.steps import Phase, TensorStats

GROUP = "lost gradients"
_NOISE = 1e-14  # what float64 leaves of a gradient that is zero in exact arithmetic
_ERROR, _WARNING = 0.5, 0.1  # of the gradient's squared norm


def check(trial: Trial, explained: set[Phase]) -> Iterator[Alarm]:
    if explained or not trial.recorded:
        return
    for name, tested in trial.tested("backward").items():
        bounds, pair = limits(tested.dtype), trial.total("backward", name)
        if pair is None or (inherited := trial.inherited("backward", name)) is None:
            continue
        lost = pair.flushed_squares / pair.squares if pair.squares else 0.0
        if lost < _WARNING or pair.rms > 4 * bounds.smallest_subnormal or _is_zero_anyway(trial, name):
            continue
        evidence = (
            f"In the reference run {describe('backward', name)} has a typical size of {number(pair.rms)}, and "
            f"{tested.dtype}'s smallest number is {number(bounds.smallest_subnormal)}: {lost:.0%} of it became zero."
        )
        fix = "Scale the loss up before backward, and the gradients down after it."
        raised = alarm(
            trial, "backward", "underflow", evidence, fix, name, may_be_inherited=True, group=GROUP
        )
        yield (
            raised
            if lost >= _ERROR and inherited.error_rms < 10 * pair.rms
            else raised.but(severity="warning")
        )


def is_lost(gradient: TensorStats) -> bool:
    if gradient.reference is None or not (
        gradient.tested.zeros and gradient.total and gradient.total**2 >= _ERROR
    ):
        return False
    return _NOISE < gradient.reference.rms < limits(gradient.tested.dtype).smallest_normal


def _is_zero_anyway(trial: Trial, name: str) -> bool:
    """A gradient that is zero in exact arithmetic is noise in the reference run: any shake replaces it."""
    feed, reference = trial.reference
    if trial.oracle is None:
        return True
    value = reference.grads[name]
    shaken = trial.oracle(shaken_feed(trial.feed.updated(feed), 1e-6, trial.sides.seed)).grads.get(name)
    upstream = max((compare_arrays(a, a).rms for a in feed.cotangents.values()), default=0.0)
    return (
        shaken is None
        or relative_error(shaken, value) > 0.1
        or upstream < _NOISE * trial.sides.tested.config.loss_scale
    )
